"""Measure how many episodes `--segment idle` detects with its defaults, and how many spurious takes it finds.

python -m benchmarks.segmentation [--recordings 25]
"""

import argparse
import math
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import SAMPLES, print_table
from tests.support.episodes.motion import (
    BOUNDARY_TOLERANCE_S,
    load_real_episodes,
    score_gripper_motion,
    score_real_motion,
    score_real_velocities,
    score_simulated_motion,
)

EPISODES_PER_RECORDING = 20
DEGREES_PER_RADIAN = math.degrees(1)


def iter_cases():
    """Yield (name, score_recording), where `score_recording` takes a directory, an episode count and a seed."""
    yield "Simulated, no noise", partial(score_simulated_motion, noise_rad=0)
    yield "Simulated, 1 mrad of noise", score_simulated_motion
    yield "Gripper only, 0 to 0.04 m", partial(score_gripper_motion, gripper_range=0.04)
    yield (
        "Gripper only, 0 to 100, arm in degrees",
        partial(score_gripper_motion, gripper_range=100, arm_scale=DEGREES_PER_RADIAN),
    )
    if not SAMPLES.is_dir():
        print("Real motion is skipped: the samples are absent.\n")
        return
    actions, states = load_real_episodes(SAMPLES), load_real_episodes(SAMPLES, "observation.state")
    score_actions = partial(score_real_motion, episodes=actions)
    yield "Real commands, radians, 12-bit encoder", score_actions
    yield "Real commands, degrees, 12-bit encoder", partial(score_actions, scale=DEGREES_PER_RADIAN)
    yield "Real joint states, radians, 12-bit encoder", partial(score_real_motion, episodes=states)
    yield "Real commands, 2 counts of jitter", partial(score_actions, jitter_counts=2)
    yield "Real motion as velocity commands", partial(score_real_velocities, episodes=actions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", type=int, default=5, help=f"per case, of {EPISODES_PER_RECORDING} episodes")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.recordings)
    rows = []
    for name, score_recording in iter_cases():
        with TemporaryDirectory() as directory:
            os.environ["XDG_CACHE_HOME"] = directory
            scores = [score_recording(Path(directory, str(seed)), EPISODES_PER_RECORDING, seed) for seed in seeds]
        episode_count, detected_count, spurious_count = np.sum(scores, axis=0)
        rows.append([name, episode_count, f"{detected_count / episode_count:.1%}", spurious_count])
    print_table(["Motion", "Episodes", f"Both ends within {BOUNDARY_TOLERANCE_S} s", "Spurious takes"], rows)


if __name__ == "__main__":
    main()
