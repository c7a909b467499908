format_version: 1
robot_type: two_joint_arm
fps: 30
calibration: calibration.yaml
features:
  observation.images.world: {topic: /cam/compressed}
  observation.state: {topic: /joint_states, joints: [a, b]}
  action: {topic: /command, joints: [a, b], convert: rad_to_deg}
