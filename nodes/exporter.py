"""The `exporter` node: `ros2 run clapboard exporter RECORDING... --out DIR` runs `clapboard export`."""

import sys

from clapboard.cli.main import main as run_cli


def remove_ros_arguments(arguments: list[str]) -> list[str]:
    """Return `arguments` without the `--ros-args ... [--]` sections, which a launch file adds to every node."""
    remaining, is_in_ros_section = [], False
    for argument in arguments:
        if argument == "--ros-args":
            is_in_ros_section = True
        elif not is_in_ros_section:
            remaining.append(argument)
        elif argument == "--":
            is_in_ros_section = False
    return remaining


def main() -> None:
    run_cli(["export", *remove_ros_arguments(sys.argv[1:])])


if __name__ == "__main__":
    main()
