# An SO-101 (or SO-100) pair, two USB cameras and a pedal. See docs/guide/so101.md.
# Numbered device names change between boots: in your own copy, use those in /dev/serial/by-id and /dev/v4l/by-id.
robot_type: so_follower
fps: 30
features:
  observation.images.front: {topic: front/image_raw/compressed}
  observation.images.wrist: {topic: wrist/image_raw/compressed}
  # The units of lerobot-record: degrees, and 0 to 100 for the gripper.
  observation.state:
    - topic: follower/joint_states
      joints: &joints [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
      names: &names [shoulder_pan.pos, shoulder_lift.pos, elbow_flex.pos, wrist_flex.pos, wrist_roll.pos]
      convert: rad_to_deg
    - {topic: follower/joint_states, joints: [gripper], names: [gripper.pos], scale: 100}
  action:
    - {topic: leader/joint_states, joints: *joints, names: *names, convert: rad_to_deg}
    - {topic: leader/joint_states, joints: [gripper], names: [gripper.pos], scale: 100}
devices:
  front: {type: camera, path: /dev/video0, topic: front/image_raw/compressed}
  wrist: {type: camera, path: /dev/video2, topic: wrist/image_raw/compressed}
  # To use a calibration made with LeRobot, add its id, as in `id: my_follower_arm`.
  follower:
    type: arm
    model: so101
    role: follower
    port: /dev/ttyACM0
    topic: follower/joint_states
    commands: leader/joint_states
  leader:
    type: arm
    model: so101
    role: leader
    port: /dev/ttyACM1
    topic: leader/joint_states
  # A press starts or stops a take, and a long press discards it.
  # With three pedals, add `buttons: {a: start_stop, b: fail, c: discard}`.
  pedal: {type: pedal, optional: true}
# For `clapboard rollout`, in the dataset's units. Narrow them to your workspace. The follower also stays within its
# calibrated range. If you have an unused pedal, add `handover` to its buttons.
policy:
  limits:
    shoulder_pan.pos: {min: -110, max: 110, max_speed: 150}
    shoulder_lift.pos: {min: -110, max: 110, max_speed: 150}
    elbow_flex.pos: {min: -100, max: 100, max_speed: 150}
    wrist_flex.pos: {min: -100, max: 100, max_speed: 150}
    wrist_roll.pos: {min: -160, max: 160, max_speed: 150}
    gripper.pos: {min: 0, max: 100, max_speed: 300}
