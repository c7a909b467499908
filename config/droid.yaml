# DROID's `cartesian_position` convention at 15 Hz: the absolute position in meters, fixed-axis roll, pitch and yaw, and
# a gripper that is 0 when open and 1 when closed. Copy this file, and change the topics and frames to yours.
robot_type: franka
fps: 15
features:
  observation.images.exterior_image_1_left:
    topic: /camera/world/color/image_raw/compressed
    resize: &size {width: 320, height: 180}
  observation.images.wrist_image_left: {topic: /camera/wrist/color/image_raw/compressed, resize: *size}
  observation.state:
    - {tf: {parent: panda_link0, child: panda_link8}, rotation: rpy}
    # A Robotiq 2F-85 closes at 0.8 rad.
    - {topic: /joint_states, joints: [finger_joint], names: [gripper], scale: &closed 1.25}
  action:
    # The target of the Cartesian controller: a PoseStamped of panda_link8 in panda_link0.
    - {topic: /target_pose, rotation: rpy}
    # Published only on change. Before the first message, the gripper is assumed to be open.
    - topic: /gripper_controller/commands
      fields: [data]
      names: [gripper]
      scale: *closed
      on_silence: hold
      initial: 0
devices:
  pedal: {type: pedal, optional: true}
