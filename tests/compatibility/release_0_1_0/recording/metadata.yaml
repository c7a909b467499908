rosbag2_bagfile_information:
  version: 5
  storage_identifier: mcap
  starting_time: {nanoseconds_since_epoch: 1750000000001000000}
  duration: {nanoseconds: 7000000000}
  message_count: 1610
  topics_with_message_count:
  - topic_metadata: {name: /cam/compressed, type: sensor_msgs/msg/CompressedImage, serialization_format: cdr, 
        offered_qos_profiles: ''}
    message_count: 197
  - topic_metadata: {name: /joint_states, type: sensor_msgs/msg/JointState, serialization_format: cdr, 
        offered_qos_profiles: ''}
    message_count: 701
  - topic_metadata: {name: /command, type: sensor_msgs/msg/JointState, serialization_format: cdr, offered_qos_profiles: ''}
    message_count: 701
  - topic_metadata: {name: /clapboard/marks, type: std_msgs/msg/String, serialization_format: cdr, offered_qos_profiles: ''}
    message_count: 11
  compression_format: ''
  compression_mode: ''
  relative_file_paths: [recording_0.mcap]
  files:
  - path: recording_0.mcap
    starting_time: {nanoseconds_since_epoch: 1750000000001000000}
    duration: {nanoseconds: 7000000000}
    message_count: 1610
