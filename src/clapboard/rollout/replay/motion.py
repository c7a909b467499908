"""The actions and states of one take or episode, as the rows of a dataset."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clapboard.common.arrays import Floats


@dataclass(frozen=True)
class RecordedMotion:
    """Row `i` of `actions` and `states` is at `i / fps` seconds. Values are in the dataset's units."""

    # Such as "take 3 of recordings/2026-01-05".
    description: str
    fps: float
    action_names: tuple[str, ...]
    actions: Floats
    state_names: tuple[str, ...]
    states: Floats

    @property
    def duration_s(self) -> float:
        return (len(self.actions) - 1) / self.fps


def write_motion(motion: RecordedMotion, path: Path) -> None:
    """Save `motion` as the npz file `path`, by which it is passed to the replay node."""
    np.savez(path, allow_pickle=False, **vars(motion))


def read_motion(path: Path) -> RecordedMotion:
    """Return the motion that `write_motion` saved in `path`."""
    with np.load(path) as arrays:
        return RecordedMotion(
            str(arrays["description"]),
            float(arrays["fps"]),
            tuple(arrays["action_names"].tolist()),
            arrays["actions"],
            tuple(arrays["state_names"].tolist()),
            arrays["states"],
        )
