"""Worker services that need no LeRobot, and an interpreter that serves them in place of any other."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np


class EchoService:
    """Has generic methods, and those of a policy whose task selects its behavior."""

    def echo(self, value):
        return value

    def get_variables(self):
        return dict(os.environ)

    def prompt(self):
        return input()

    def hang(self, path):
        Path(path).write_text(str(os.getpid()))
        time.sleep(300)

    def load(self, directory, robot_type, blank_observation):
        sizes = {"chunk_length": 2, "execution_length": 1, "action_width": 1}
        return {"description": "echo", "history_offsets": [-2, 0], "uses_rtc": False, **sizes}

    def predict(self, observations, task, reset, elapsed_rows, delay_rows):
        """Return the observed states, negated after a reset."""
        if task == "hang":
            time.sleep(300)
        return np.array([observation["observation.state"] for observation in observations]) * (-1 if reset else 1)


class CartService:
    """The device service of a robot on a cart, whose settings name the files that log its actions and inject faults."""

    def create(self, role, settings):
        self._directory, self._state = Path(settings["directory"]), {"lift.pos": 0.0, "x.vel": 0.0}
        names = list(self._state)
        return {
            "robot_type": "cart",
            "state_names": settings.get("state_names", names),
            "action_names": names if role == "follower" else [],
            "is_depth_by_camera": {"top-1": False},
            "has_degree_scale": False,
            "supports_hold": False,
        }

    def connect(self):
        self._log_call("connect")

    def read(self):
        while (self._directory / "hang").exists():
            time.sleep(0.01)
        if (self._directory / "fail").exists():
            raise ConnectionError("no status packet")
        return {"stamp_ns": time.time_ns(), "duration_ns": 0, "values": list(self._state.values()), "images": {}}

    def send_action(self, action):
        self._state = action
        self._log_call(action)

    def disconnect(self):
        pass

    def _log_call(self, call):
        with (self._directory / "calls.jsonl").open("a") as file:
            file.write(f"{json.dumps(call)}\n")


class FakeService(EchoService, CartService):
    pass


def create_service():
    return FakeService()


def write_echo_python(directory, service_module=__name__):
    """Write an executable that takes a worker's command line and serves `service_module`. Returns its path."""
    path = directory / "python"
    root = Path(__file__).parents[3]
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{root}:$PYTHONPATH" exec "{sys.executable}" "$1" {service_module} "$3"\n')
    path.chmod(0o755)
    return path
