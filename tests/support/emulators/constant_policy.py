"""A policy service for the simulator's arm that needs no LeRobot. Its weights file holds the wrist angle, as text."""

from pathlib import Path

import numpy as np

CHUNK_LENGTH = 60


class ConstantPolicyService:
    """Keeps the shoulder and the elbow where they are, and commands one wrist angle."""

    def load(self, directory, robot_type, blank_observation):
        self._wrist_rad = float(Path(directory, "model.safetensors").read_text())
        sizes = {"chunk_length": CHUNK_LENGTH, "execution_length": 5, "action_width": 3}
        return {"description": Path(directory).name, "history_offsets": [0], "uses_rtc": False, **sizes}

    def predict(self, observations, task, reset, elapsed_rows, delay_rows):
        shoulder_rad, elbow_rad, _ = observations[-1]["observation.state"]
        return np.tile([shoulder_rad, elbow_rad, self._wrist_rad], (CHUNK_LENGTH, 1))


def create_service():
    return ConstantPolicyService()
