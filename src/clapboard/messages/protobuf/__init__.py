"""Protobuf messages, decoded with the descriptors that their MCAP file embeds and presented as ROS messages."""
