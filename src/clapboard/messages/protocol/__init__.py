"""The topic names and JSON messages that Clapboard's nodes exchange. Nothing here imports ROS or a driver."""
