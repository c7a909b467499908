# Two SO-101 pairs, three USB cameras and a pedal, under the names that lerobot-record gives bi_so_follower.
# Numbered device names change between boots: in your own copy, use those in /dev/serial/by-id and /dev/v4l/by-path.
robot_type: bi_so_follower
fps: 30
features:
  observation.images.top: {topic: top/image_raw/compressed}
  observation.images.left_wrist: {topic: left_wrist/image_raw/compressed}
  observation.images.right_wrist: {topic: right_wrist/image_raw/compressed}
  observation.state:
    - topic: left_follower/joint_states
      joints: &joints [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
      names: &left [left_shoulder_pan.pos, left_shoulder_lift.pos, left_elbow_flex.pos,
        left_wrist_flex.pos, left_wrist_roll.pos]
      convert: rad_to_deg
    - {topic: left_follower/joint_states, joints: [gripper], names: [left_gripper.pos], scale: 100}
    - topic: right_follower/joint_states
      joints: *joints
      names: &right [right_shoulder_pan.pos, right_shoulder_lift.pos, right_elbow_flex.pos,
        right_wrist_flex.pos, right_wrist_roll.pos]
      convert: rad_to_deg
    - {topic: right_follower/joint_states, joints: [gripper], names: [right_gripper.pos], scale: 100}
  action:
    - {topic: left_leader/joint_states, joints: *joints, names: *left, convert: rad_to_deg}
    - {topic: left_leader/joint_states, joints: [gripper], names: [left_gripper.pos], scale: 100}
    - {topic: right_leader/joint_states, joints: *joints, names: *right, convert: rad_to_deg}
    - {topic: right_leader/joint_states, joints: [gripper], names: [right_gripper.pos], scale: 100}
devices:
  # Three cameras rarely fit on one USB 2 controller.
  top: {type: camera, path: /dev/video0, topic: top/image_raw/compressed}
  left_wrist: {type: camera, path: /dev/video2, topic: left_wrist/image_raw/compressed}
  right_wrist: {type: camera, path: /dev/video4, topic: right_wrist/image_raw/compressed}
  left_follower:
    type: arm
    model: so101
    role: follower
    port: /dev/ttyACM0
    topic: left_follower/joint_states
    commands: left_leader/joint_states
  left_leader:
    type: arm
    model: so101
    role: leader
    port: /dev/ttyACM1
    topic: left_leader/joint_states
  right_follower:
    type: arm
    model: so101
    role: follower
    port: /dev/ttyACM2
    topic: right_follower/joint_states
    commands: right_leader/joint_states
  right_leader:
    type: arm
    model: so101
    role: leader
    port: /dev/ttyACM3
    topic: right_leader/joint_states
  pedal: {type: pedal, optional: true}
