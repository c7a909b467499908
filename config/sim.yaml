# PushCube: a simulated planar arm pushes a cube to a target. It needs no hardware.
robot_type: pushcube
fps: 30
features:
  observation.images.world: {topic: /sim/cam/world/compressed}
  observation.images.wrist: {topic: /sim/cam/wrist/compressed}
  observation.state: {topic: /sim/joint_states, joints: [shoulder, elbow, wrist]}
  # With the positions of the cube and the target, a small policy learns the task in minutes:
  # observation.environment_state: {topic: /sim/environment_state, joints: [cube_x, cube_y, target_x, target_y]}
  action: {topic: /sim/joint_command, joints: [shoulder, elbow, wrist]}
record: [/sim/environment_state, /sim/success]
devices:
  sim: {type: sim}
# For `clapboard rollout`, in radians and radians per second.
policy:
  limits:
    shoulder: {min: 0.3, max: 3.3, max_speed: 6}
    elbow: {min: -2.6, max: -0.1, max_speed: 6}
    wrist: {min: -2.8, max: 1.2, max_speed: 6}
