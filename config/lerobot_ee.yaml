# LeRobot's end-effector convention: the absolute position in meters, a rotation vector, and the gripper in its own
# units. GR00T, UMI and diffusion_policy read this form too. Copy this file, and change the topics and frames to yours.
robot_type: ur5e
fps: 30
features:
  observation.images.world: {topic: /camera/world/color/image_raw/compressed}
  observation.images.wrist: {topic: /camera/wrist/color/image_raw/compressed}
  observation.state:
    - tf: {parent: base_link, child: tool0}
      rotation: rotation_vector
      names: &pose [ee.x, ee.y, ee.z, ee.wx, ee.wy, ee.wz]
    - {topic: /joint_states, joints: [finger_joint], names: [ee.gripper_pos]}
  action:
    # The target of the Cartesian controller: a PoseStamped of tool0 in base_link.
    - {topic: /target_pose, rotation: rotation_vector, names: *pose}
    # Published only on change. Before the first message, the gripper is assumed to be open.
    - {topic: /gripper_controller/commands, fields: [data], names: [ee.gripper_pos], on_silence: hold, initial: 0}
devices:
  pedal: {type: pedal, optional: true}
