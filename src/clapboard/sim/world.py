"""PushCube's physics: first-order servos, and a quasi-static cube that moves only while the paddle pushes it."""

import math
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.sim.arm import LIMITS_RAD, Joints, Pose, compute_link_poses

CONTROL_HZ = 100
CAMERA_HZ = 30
TICK_NS = NS_PER_S // CONTROL_HZ
SERVO_LAG_S = 0.04
# The fraction of its error that a servo removes per tick, chosen so that it lags a ramp by SERVO_LAG_S.
SERVO_GAIN = 1 / (SERVO_LAG_S * CONTROL_HZ)
# A speed limit of 6 rad/s.
MAX_STEP_RAD = 6.0 / CONTROL_HZ

CUBE_COLORS = ("red", "blue", "yellow", "green")
CUBE_HALF_M = 0.02
PADDLE_HALF_WIDTH_M = 0.032
PADDLE_THICKNESS_M = 0.008
PADDLE_FRICTION = 0.8
# How far a cube that is pushed at a corner rotates toward the paddle's face, per meter of pushing.
TURN_RAD_PER_M = 25.0
SUCCESS_RADIUS_M = 0.035
# The bounds of a random scene: the cube's x, y and heading, and the target's x and y.
MIN_SCENE_VALUES = (-0.07, 0.21, -0.4, 0.11, 0.19)
MAX_SCENE_VALUES = (-0.03, 0.28, 0.4, 0.16, 0.30)


class Scene(NamedTuple):
    """The objects on the table. `target` is an (x, y) position in meters."""

    cube: Pose
    target: tuple[float, float]
    color: str

    @property
    def task(self) -> str:
        """The instruction for this scene."""
        return f"push the {self.color} cube to the target"

    @property
    def is_solved(self) -> bool:
        """Whether the cube's center is within SUCCESS_RADIUS_M of the target."""
        return math.dist(self.cube[:2], self.target) <= SUCCESS_RADIUS_M


class State(NamedTuple):
    """The complete state of the simulation at one time."""

    joints: Joints
    scene: Scene


def sample_scene(rng: np.random.Generator) -> Scene:
    """Return a scene with a random cube pose, target position and cube color."""
    x, y, heading, target_x, target_y = rng.uniform(MIN_SCENE_VALUES, MAX_SCENE_VALUES).tolist()
    return Scene(Pose(x, y, heading), (target_x, target_y), CUBE_COLORS[rng.integers(len(CUBE_COLORS))])


def step_world(state: State, command: Joints) -> State:
    """Return the state one tick later. `command` is clipped to the joint limits."""
    joints = tuple(
        angle + _clip_magnitude(SERVO_GAIN * (min(max(setpoint, min_angle), max_angle) - angle), MAX_STEP_RAD)
        for angle, setpoint, (min_angle, max_angle) in zip(state.joints, command, LIMITS_RAD, strict=True)
    )
    cube = _push_cube(state.scene.cube, compute_link_poses(state.joints)[-1], compute_link_poses(joints)[-1])
    return State(joints, state.scene._replace(cube=cube))


def interpolate_state(before: State, after: State, fraction: float) -> State:
    """Return the state at `fraction` (0 to 1) between two consecutive ticks. A change of scene is not interpolated."""

    def interpolate_values(start: tuple[float, ...], end: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(a + fraction * (b - a) for a, b in zip(start, end, strict=True))

    scene = before.scene
    if scene.target == after.scene.target:
        scene = scene._replace(cube=Pose(*interpolate_values(scene.cube, after.scene.cube)))
    return State(interpolate_values(before.joints, after.joints), scene)


def _push_cube(cube: Pose, previous_paddle: Pose, paddle: Pose) -> Pose:
    """Return the cube's pose after it is moved out of the paddle, along the axis of least penetration."""
    forward_m, lateral_m = _transform_to_paddle_frame(paddle, cube)
    skew_rad = math.remainder(cube.heading - paddle.heading, math.pi / 2)
    cube_extent_m = CUBE_HALF_M * (math.cos(skew_rad) + abs(math.sin(skew_rad)))
    center_offset_m = forward_m + PADDLE_THICKNESS_M / 2
    face_penetration_m = cube_extent_m + PADDLE_THICKNESS_M / 2 - abs(center_offset_m)
    edge_penetration_m = cube_extent_m + PADDLE_HALF_WIDTH_M - abs(lateral_m)
    if face_penetration_m <= 0 or edge_penetration_m <= 0:
        return cube
    heading = cube.heading
    if edge_penetration_m < face_penetration_m:
        lateral_m += math.copysign(edge_penetration_m, lateral_m)
    else:
        forward_m += math.copysign(face_penetration_m, center_offset_m)
        # Friction opposes sliding along the face, up to the Coulomb limit.
        slip_m = _transform_to_paddle_frame(previous_paddle, cube)[1] - lateral_m
        lateral_m += _clip_magnitude(slip_m, PADDLE_FRICTION * face_penetration_m)
        heading -= _clip_magnitude(skew_rad, TURN_RAD_PER_M * face_penetration_m)
    cos, sin = math.cos(paddle.heading), math.sin(paddle.heading)
    return Pose(paddle.x + forward_m * cos - lateral_m * sin, paddle.y + forward_m * sin + lateral_m * cos, heading)


def _transform_to_paddle_frame(paddle: Pose, cube: Pose) -> tuple[float, float]:
    """Return the cube's (forward, lateral) position relative to the center of the paddle's face, in meters."""
    x, y, cos, sin = cube.x - paddle.x, cube.y - paddle.y, math.cos(paddle.heading), math.sin(paddle.heading)
    return x * cos + y * sin, y * cos - x * sin


def _clip_magnitude(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
