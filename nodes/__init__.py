"""ROS 2 nodes, installed as clapboard.nodes: the only code that imports rclpy."""

import os
import signal

from clapboard.station.node_process import PARENT_PID_VARIABLE

# `ros2 launch` stops nodes with SIGINT. A node that is still importing exits at once, without a traceback.
if PARENT_PID_VARIABLE in os.environ:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
