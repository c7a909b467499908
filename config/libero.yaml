# LIBERO's and robosuite's `OSC_POSE` convention. The action is the step from the tool to its target in the base frame,
# where 1 is 0.05 m or 0.5 rad, and a gripper that is -1 when open and 1 when closed. Copy this file, and change the
# topics and frames to yours.
robot_type: panda
fps: 10
features:
  observation.images.image:
    topic: /camera/world/color/image_raw/compressed
    resize: &size {width: 256, height: 256}
  observation.images.wrist_image: {topic: /camera/wrist/color/image_raw/compressed, resize: *size}
  observation.state:
    # LIBERO writes a tool that points down as a rotation vector near (π, 0, 0), not (-π, 0, 0).
    - {tf: {parent: panda_link0, child: panda_hand_tcp}, rotation: rotation_vector, rotation_reference: [1, 0, 0, 0]}
    # In meters. robosuite's second finger moves in the negative direction.
    - {topic: /joint_states, joints: [panda_finger_joint1, panda_finger_joint2], scale: [1, -1]}
  action:
    # The target of the Cartesian controller: a PoseStamped of panda_hand_tcp in panda_link0.
    - topic: /target_pose
      rotation: rotation_vector
      delta: base
      scale: [20, 20, 20, 2, 2, 2]
      names: [dx, dy, dz, dwx, dwy, dwz]
    # One finger's target, from 0 (closed) to 0.04 m (open). Before the first message, it is assumed to be open.
    - topic: /gripper_controller/commands
      fields: [data]
      names: [gripper]
      threshold: 0.02
      scale: -2
      offset: 1
      on_silence: hold
      initial: -1
devices:
  pedal: {type: pedal, optional: true}
