"""The check that commands make before they import a node, so that the other commands work without ROS."""

from importlib import import_module

from clapboard.errors import ClapboardError


def require_ros() -> None:
    """Raise ClapboardError with installation advice if rclpy cannot be imported."""
    try:
        import_module("rclpy")
    except ImportError as error:
        raise ClapboardError(
            f"This command needs ROS 2, and rclpy is not importable: {str(error).splitlines()[0]}.",
            "Source ROS 2 if you have it, and run in the Clapboard directory: python3 install.py",
        ) from None
