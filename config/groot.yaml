# GR00T's `xyz+rot6d` convention: the absolute position in meters, the first two rows of the rotation matrix, and the
# gripper. Copy this file, change the topics and frames to yours, and export with `--policy groot`.
robot_type: ur5e
fps: 30
features:
  observation.images.world: {topic: /camera/world/color/image_raw/compressed}
  observation.images.wrist: {topic: /camera/wrist/color/image_raw/compressed}
  observation.state:
    # GR00T would read `rot6d_columns` as the inverse rotation, without an error.
    - {tf: {parent: base_link, child: tool0}, rotation: rot6d_rows}
    - {topic: /joint_states, joints: [finger_joint], names: [gripper]}
  action:
    # The target of the Cartesian controller: a PoseStamped of tool0 in base_link. GR00T's loader makes it relative.
    - {topic: /target_pose, rotation: rot6d_rows}
    # Published only on change. Before the first message, the gripper is assumed to be open.
    - {topic: /gripper_controller/commands, fields: [data], names: [gripper], on_silence: hold, initial: 0}
devices:
  pedal: {type: pedal, optional: true}
