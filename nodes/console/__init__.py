"""The console node: ROS subscriptions and terminal handling around `clapboard.station.console`."""
