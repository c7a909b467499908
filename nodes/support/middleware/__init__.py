"""The adapter for all that differs between ROS distributions and middlewares. Nothing else uses rclpy's internals."""
