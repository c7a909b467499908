# A ros2_control arm (these are a UR's joints) with two RealSense cameras. Their own drivers run them: copy this file,
# and change the topics and joints to yours.
robot_type: ur5e
fps: 30
features:
  # Launch realsense2_camera with camera_name:=world and camera_name:=wrist. The compressed topics need
  # compressed_image_transport.
  observation.images.world: {topic: /camera/world/color/image_raw/compressed}
  observation.images.wrist: {topic: /camera/wrist/color/image_raw/compressed}
  # With align_depth.enable:=true, for `clapboard export --depth`:
  # observation.images.world_depth: {topic: /camera/world/aligned_depth_to_color/image_raw}
  # Joints are selected by name, because the driver lists them in a different order.
  observation.state:
    - topic: /joint_states
      joints: &arm [shoulder_pan_joint, shoulder_lift_joint, elbow_joint, wrist_1_joint, wrist_2_joint, wrist_3_joint]
    - {topic: /joint_states, joints: [finger_joint]}
  action:
    # These arrays have no names, so list the joints in the order of the controller's `joints` parameter.
    - {topic: /forward_position_controller/commands, fields: [data], names: *arm}
    # With a joint_trajectory_controller instead:
    # - {topic: /joint_trajectory_controller/controller_state, joints: *arm, fields: [reference.positions]}
    # The stock gripper controllers are action servers, whose goals are not a topic. The gripper's action is therefore
    # its position in the next row.
    - {from: next_state, joints: [finger_joint]}
    # With a forward controller for the gripper instead. It publishes only on change:
    # - {topic: /gripper_controller/commands, fields: [data], names: [finger_joint], on_silence: hold, initial: state}
record: [/force_torque_sensor_broadcaster/wrench]
devices:
  pedal: {type: pedal, optional: true}
