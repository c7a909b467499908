"""A third party's LeRobot plug-in: a gantry in meters with a color and a depth camera."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lerobot.robots import Robot, RobotConfig

CAMERA_FPS = 30


@RobotConfig.register_subclass("gantry")
@dataclass
class GantryConfig(RobotConfig):
    # Receives the id of the process that has connected.
    pid_path: Path
    height_m: float = 0.0


class Gantry(Robot):
    config_class = GantryConfig
    name = "gantry"
    is_connected = False
    is_calibrated = True

    def __init__(self, config):
        super().__init__(config)
        self._config, self._position = config, {"z.pos": config.height_m, "x.pos": 0.0}

    @property
    def action_features(self):
        return dict.fromkeys(self._position, float)

    @property
    def observation_features(self):
        return {**self.action_features, "top": (48, 64, 3), "top_depth": (48, 64, 1)}

    def connect(self, calibrate=True):
        self._config.pid_path.write_text(str(os.getpid()))
        self.is_connected = True

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        frame_index = int(time.monotonic() * CAMERA_FPS)
        color, depth = np.full((48, 64, 3), (200, 0, 0), np.uint8), np.full((48, 64, 1), 1500, np.uint16)
        color[:, frame_index % 64], depth[:, frame_index % 64] = 255, 500
        return {**self._position, "top": color, "top_depth": depth}

    def send_action(self, action):
        self._position = dict(action)
        return action

    def disconnect(self):
        self.is_connected = False
