"""Starts and stops the programs of a recorder load test, and compares what was sent with what was recorded."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from clapboard.recording.reader import open_recording
from clapboard.station.node_process import PARENT_PID_VARIABLE, NodeProcess
from tests.support.recorder_load import programs

REPOSITORY = Path(__file__).parents[3]


class LoadReport(NamedTuple):
    """What the publisher sent: the message count per topic, and the wall-clock time of each stop mark."""

    sent_counts: dict[str, int]
    stop_times_ns: list[int]


def write_load_rig(directory, extra_text=""):
    """Write the rig file of the load's topics, followed by `extra_text`, and return its path."""
    path = directory / "rig.yaml"
    path.write_text(programs.RIG_TEXT + extra_text)
    return path


def start_program(ros, name, command_prefix=(), **parameters):
    """Start the function `name` of `programs` as a node with the ROS `parameters`, and return its process."""
    values = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
    command = NodeProcess(name, name, values).command
    ros_arguments = command[command.index("--ros-args") :]
    environment = {**os.environ, PARENT_PID_VARIABLE: str(os.getpid())}
    return ros.start(
        *command_prefix, sys.executable, "-m", programs.__name__, name, *ros_arguments, env=environment, cwd=REPOSITORY
    )


def start_load(ros, **parameters):
    """Start `publish_load` with the ROS `parameters`, and return its process once it is publishing."""
    publisher = start_program(ros, "publish_load", **parameters)
    publisher.wait_for_output(programs.READY_LINE)
    return publisher


def stop_load(publisher):
    """Stop the process from `start_load`, and return its LoadReport."""
    return LoadReport(**json.loads(next(line for line in publisher.stop().splitlines() if line.startswith("{"))))


def count_missing_messages(recording_directory, expected_counts):
    """Return, per topic of `expected_counts`, that count minus the number of messages in the recording."""
    topics = open_recording(recording_directory).topics
    return {topic: count - (len(topics[topic]) if topic in topics else 0) for topic, count in expected_counts.items()}


def count_stop_marks(recording_directory):
    """Return the number of stop marks in the recording."""
    return sum('"stop"' in text for _, text in open_recording(recording_directory).read_marks())
