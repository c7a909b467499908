<?xml version="1.0" encoding="UTF-8"?>
<!-- The default shared-memory segment of Fast DDS is 512 KiB, so a raw image is overwritten while it is being sent.
     Give this profile to any driver that publishes raw images. Other computers are reached over UDP as usual. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>clapboard_shm</transport_id>
      <type>SHM</type>
      <maxMessageSize>8388608</maxMessageSize>
      <segment_size>134217728</segment_size>
      <port_queue_capacity>8192</port_queue_capacity>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>clapboard_udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="clapboard" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>clapboard_shm</transport_id>
        <transport_id>clapboard_udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
