"""A scripted operator that imitates human reaching: overlapping minimum-jerk strokes, a correction, and tremor."""

import math

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.sim.arm import HOME_POSE, solve_inverse_kinematics
from clapboard.sim.world import CONTROL_HZ, CUBE_HALF_M, Scene

DURATION_RANGE_S = (3.4, 4.2)
# The (start, end) of each stroke as a fraction of the take: approach, push, correct, retract, return home.
STROKE_INTERVALS = ((0.0, 0.24), (0.17, 0.58), (0.50, 0.68), (0.69, 0.84), (0.74, 1.0))
MAX_STROKE_JITTER_FRACTION = 0.02
# The paddle's distance behind the cube before the push, and after retracting.
STANDOFF_M = 0.045
# The push stops this far short, and the corrective stroke covers the rest.
UNDERSHOOT_RANGE_M = (0.015, 0.035)
PUSH_ERROR_STD_M = 0.003
FINAL_ERROR_STD_M = 0.002
# A failed take ends this far from the target, on the near side and up to MAX_MISS_ANGLE_RAD off the x axis.
MISS_DISTANCE_RANGE_M = (0.06, 0.08)
MAX_MISS_ANGLE_RAD = 1.0
# The standard deviation of the tremor in x (m), y (m) and heading (rad).
TREMOR_STD = (0.002, 0.002, 0.03)
TREMOR_FREQUENCY_RANGE_HZ = (0.5, 2.5)
TREMOR_COMPONENT_COUNT = 8


def generate_demonstration(
    scene: Scene, should_succeed: bool, rng: np.random.Generator, duration_s: float | None = None
) -> Floats:
    """Return the [tick, joint] commands of one take in `scene`, which starts and ends at the home pose.

    `duration_s` defaults to a random value in DURATION_RANGE_S.
    """
    duration_s = duration_s or rng.uniform(*DURATION_RANGE_S)
    progress = np.linspace(0, 1, round(duration_s * CONTROL_HZ))[:, None]
    intervals = np.array(STROKE_INTERVALS)
    intervals.flat[1:-1] += rng.uniform(-MAX_STROKE_JITTER_FRACTION, MAX_STROKE_JITTER_FRACTION, intervals.size - 2)
    stroke_weights = _evaluate_minimum_jerk((progress - intervals[:, 0]) / (intervals[:, 1] - intervals[:, 0]))
    path = np.array(HOME_POSE) + stroke_weights @ np.diff(_sample_waypoints(scene, should_succeed, rng), axis=0)
    path += np.sin(np.pi * progress) * _generate_tremor(progress * duration_s, rng)
    return solve_inverse_kinematics(path)


def _sample_waypoints(scene: Scene, should_succeed: bool, rng: np.random.Generator) -> Floats:
    """Return the paddle's (x, y, heading) at the start, and at the end of each stroke."""
    cube, goal = np.array(scene.cube[:2]), np.array(scene.target)
    if not should_succeed:
        angle = math.pi + rng.uniform(-MAX_MISS_ANGLE_RAD, MAX_MISS_ANGLE_RAD)
        goal += rng.uniform(*MISS_DISTANCE_RANGE_M) * np.array([math.cos(angle), math.sin(angle)])
    direction = (goal - cube) / np.linalg.norm(goal - cube)
    heading = math.atan2(direction[1], direction[0])
    final = goal - CUBE_HALF_M * direction + rng.normal(0, FINAL_ERROR_STD_M, 2)
    push_end = final - rng.uniform(*UNDERSHOOT_RANGE_M) * direction + rng.normal(0, PUSH_ERROR_STD_M, 2)
    positions = (cube - STANDOFF_M * direction, push_end, final, final - STANDOFF_M * direction)
    return np.array([HOME_POSE, *((*position, heading) for position in positions), HOME_POSE])


def _evaluate_minimum_jerk(progress: Floats) -> Floats:
    """Return the minimum-jerk profile, which rises from 0 to 1 over that range of `progress`."""
    t = np.clip(progress, 0, 1)
    return t**3 * (10 - 15 * t + 6 * t**2)


def _generate_tremor(times_s: Floats, rng: np.random.Generator) -> Floats:
    """Return [time, (x, y, heading)] noise for `times_s` [time, 1], as a sum of random sinusoids."""
    shape = (TREMOR_COMPONENT_COUNT, 1, len(TREMOR_STD))
    components = np.sin(2 * np.pi * (rng.uniform(*TREMOR_FREQUENCY_RANGE_HZ, shape) * times_s + rng.random(shape)))
    tremor: Floats = components.sum(axis=0) * np.array(TREMOR_STD) * math.sqrt(2 / TREMOR_COMPONENT_COUNT)
    return tremor
