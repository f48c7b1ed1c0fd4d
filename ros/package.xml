<?xml version="1.0"?>
<package format="3">
  <name>roadscene_ros</name>
  <version>0.1.0</version>
  <description>The roadscene daemon as a node: image topics in, scene labels out. Install roadscene itself with pip.</description>
  <!-- ROS requires an address here, and the project has none. -->
  <maintainer email="roadscene@example.invalid">The roadscene project</maintainer>
  <license>Apache-2.0</license>

  <exec_depend>diagnostic_msgs</exec_depend>
  <exec_depend>launch_ros</exec_depend>
  <exec_depend>launch_xml</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_srvs</exec_depend>
  <exec_depend>vision_msgs</exec_depend>

  <export>
    <build_type>ament_python</build_type>
  </export>
</package>
