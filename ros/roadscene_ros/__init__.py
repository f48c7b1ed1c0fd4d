"""The roadscene daemon as a ROS 2 node."""
