# A humanoid with 32 joints, run by its own drivers: 64 state columns, 32 action columns, and three cameras.
# Copy this file, and change the topics and joints to yours. If the robot's computer has a different clock from the
# recorder's, export corrects its offset and drift.
robot_type: humanoid
fps: 30
features:
  observation.images.head: {topic: /camera/head/image_raw/compressed}
  observation.images.left_wrist: {topic: /camera/left_wrist/image_raw/compressed}
  observation.images.right_wrist: {topic: /camera/right_wrist/image_raw/compressed}
  observation.state:
    - topic: /joint_states
      joints: &joints [
        left_hip_pitch, left_hip_roll, left_hip_yaw, left_knee, left_ankle_pitch, left_ankle_roll, right_hip_pitch,
        right_hip_roll, right_hip_yaw, right_knee, right_ankle_pitch, right_ankle_roll, waist_yaw, waist_pitch,
        neck_yaw, neck_pitch, left_shoulder_pitch, left_shoulder_roll, left_shoulder_yaw, left_elbow,
        left_wrist_roll, left_wrist_pitch, left_wrist_yaw, left_gripper, right_shoulder_pitch, right_shoulder_roll,
        right_shoulder_yaw, right_elbow, right_wrist_roll, right_wrist_pitch, right_wrist_yaw, right_gripper]
    - topic: /joint_states
      joints: *joints
      field: velocity
      names: [
        left_hip_pitch.vel, left_hip_roll.vel, left_hip_yaw.vel, left_knee.vel, left_ankle_pitch.vel,
        left_ankle_roll.vel, right_hip_pitch.vel, right_hip_roll.vel, right_hip_yaw.vel, right_knee.vel,
        right_ankle_pitch.vel, right_ankle_roll.vel, waist_yaw.vel, waist_pitch.vel, neck_yaw.vel, neck_pitch.vel,
        left_shoulder_pitch.vel, left_shoulder_roll.vel, left_shoulder_yaw.vel, left_elbow.vel, left_wrist_roll.vel,
        left_wrist_pitch.vel, left_wrist_yaw.vel, left_gripper.vel, right_shoulder_pitch.vel,
        right_shoulder_roll.vel, right_shoulder_yaw.vel, right_elbow.vel, right_wrist_roll.vel,
        right_wrist_pitch.vel, right_wrist_yaw.vel, right_gripper.vel]
  action: {topic: /joint_commands, joints: *joints}
record: [/imu/*]
devices:
  pedal: {type: pedal, optional: true}
