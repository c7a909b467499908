<?xml version="1.0" encoding="UTF-8"?>
<!-- fastdds.xml for nodes that ROS restricts to localhost. ROS then adds its own UDP transport;
     on Humble, one listed here would reach the network despite ROS_LOCALHOST_ONLY. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>clapboard_shm</transport_id>
      <type>SHM</type>
      <maxMessageSize>8388608</maxMessageSize>
      <segment_size>134217728</segment_size>
      <port_queue_capacity>8192</port_queue_capacity>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="clapboard" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>clapboard_shm</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
