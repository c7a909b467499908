<?xml version="1.0"?>
<package format="3">
  <name>clapboard</name>
  <version>0.1.0</version>
  <description>Record robot teleoperation on ROS 2 and export it as aligned LeRobot datasets</description>
  <maintainer email="maintainers@clapboard.example">Clapboard maintainers</maintainer>
  <license>Apache-2.0</license>
  <!-- The Python libraries are listed in pyproject.toml: most are newer than rosdep's. -->
  <exec_depend>rclpy</exec_depend>
  <exec_depend>launch</exec_depend>
  <exec_depend>ros2launch</exec_depend>
  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>geometry_msgs</exec_depend>
  <exec_depend>message_filters</exec_depend>
  <exec_depend>rosgraph_msgs</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>tf2_msgs</exec_depend>
  <exec_depend>trajectory_msgs</exec_depend>
  <export><build_type>ament_python</build_type></export>
</package>
