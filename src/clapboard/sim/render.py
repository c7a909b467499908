"""Render the simulated cameras. Sprites are warped with interpolation, so subpixel motion is visible."""

import math
from typing import Literal, cast

import cv2
import numpy as np

from clapboard.common.arrays import Floats, Pixels
from clapboard.sim import sprites
from clapboard.sim.arm import LINK_LENGTHS_M, Pose, compute_link_poses
from clapboard.sim.world import CUBE_COLORS, State

View = Literal["world", "wrist"]
VIEWS: tuple[View, ...] = ("world", "wrist")

VIEW_WIDTH_M = {"world": 0.58, "wrist": 0.30}
# A camera's pose is the table position at the center of its image, and the direction that points up in the image.
WORLD_CAMERA_POSE = Pose(-0.025, 0.165, math.pi / 2)
# The wrist camera is centered this far in front of the paddle.
WRIST_CAMERA_OFFSET_M = 0.07
ORIGIN = Pose(0.0, 0.0, 0.0)
UPPER_ARM_RADIUS_M = 0.024
FOREARM_RADIUS_M = 0.02
JPEG_QUALITY = 85
# Noise is generated once, for this many images, because generating it per frame would cost more than rendering.
NOISE_POOL_IMAGE_COUNT = 4
# Noise is stored as uint8, with this value representing zero.
NOISE_BIAS = 128


class SimCamera:
    """A downward camera that is fixed above the table (`world`) or mounted on the wrist (`wrist`).

    `size` is (width, height) in pixels. `noise` is the standard deviation of the sensor noise, in gray levels.
    """

    def __init__(self, view: View, size: tuple[int, int] = (320, 240), noise: float = 2.0, seed: int = 0) -> None:
        self._view, self._size = view, size
        self._pixels_per_m = pixels_per_m = size[0] / VIEW_WIDTH_M[view]
        self._table, self._target = sprites.paint_table(pixels_per_m), sprites.paint_target(pixels_per_m)
        self._cubes = {color: sprites.paint_cube(color, pixels_per_m) for color in CUBE_COLORS}
        upper_arm_m, forearm_m, hand_m = LINK_LENGTHS_M
        self._hand = sprites.paint_hand(hand_m, pixels_per_m)
        if view == "world":
            self._links = (
                sprites.paint_link(upper_arm_m, UPPER_ARM_RADIUS_M, pixels_per_m),
                sprites.paint_link(forearm_m, FOREARM_RADIUS_M, pixels_per_m),
            )
            self._background = self._render_table(WORLD_CAMERA_POSE)
            self._draw_sprite(self._background, sprites.paint_base(pixels_per_m), ORIGIN, WORLD_CAMERA_POSE)
        self._rng = np.random.default_rng([seed, view == "wrist"])
        samples = self._rng.standard_normal(NOISE_POOL_IMAGE_COUNT * 3 * size[0] * size[1], np.float32)
        self._noise_pool = np.clip(NOISE_BIAS + 0.5 + noise * samples, 0, 255).astype(np.uint8)

    def render_bgr(self, state: State) -> Pixels:
        """Return the [height, width, 3] BGR image of `state`. Each call adds different noise."""
        *link_poses, hand_pose, paddle = compute_link_poses(state.joints)
        scene = state.scene
        layers = [(self._target, Pose(*scene.target, 0.0)), (self._cubes[scene.color], scene.cube)]
        if self._view == "world":
            camera_pose, image = WORLD_CAMERA_POSE, self._background.copy()
            layers += zip(self._links, link_poses, strict=True)
        else:
            x = paddle.x + WRIST_CAMERA_OFFSET_M * math.cos(paddle.heading)
            y = paddle.y + WRIST_CAMERA_OFFSET_M * math.sin(paddle.heading)
            camera_pose = Pose(x, y, paddle.heading)
            image = self._render_table(camera_pose)
        for sprite, pose in (*layers, (self._hand, hand_pose)):
            self._draw_sprite(image, sprite, pose, camera_pose)
        noise_offset = self._rng.integers(self._noise_pool.size - image.size)
        noise = self._noise_pool[noise_offset : noise_offset + image.size].reshape(image.shape)
        cv2.addWeighted(image, 1, noise, 1, -NOISE_BIAS, image)
        return image

    def render_jpeg(self, state: State) -> bytes:
        """Return the image of `state`, encoded as JPEG."""
        return cv2.imencode(".jpg", self.render_bgr(state), [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()

    def _render_table(self, camera_pose: Pose) -> Pixels:
        transform = self._compute_transform(self._table, ORIGIN, camera_pose)
        return cast(Pixels, cv2.warpAffine(self._table.pixels, transform, self._size, borderMode=cv2.BORDER_REFLECT))

    def _compute_transform(self, sprite: sprites.Sprite, pose: Pose, camera_pose: Pose) -> Floats:
        """Return the 2x3 affine map from the pixels of `sprite`, placed at `pose`, to the pixels of the image."""
        # Points and rotations are complex numbers. The image's y axis points down, which negates the second row.
        camera_rotation = complex(math.sin(camera_pose.heading), math.cos(camera_pose.heading))
        sprite_rotation = complex(math.cos(pose.heading), math.sin(pose.heading))
        origin_m = complex(pose.x - camera_pose.x, pose.y - camera_pose.y) + sprite_rotation * complex(*sprite.origin_m)
        origin_px = origin_m * camera_rotation * self._pixels_per_m
        rotation = sprite_rotation * camera_rotation
        width, height = self._size
        return np.array(
            [
                [rotation.real, -rotation.imag, (width - 1) / 2 + origin_px.real],
                [-rotation.imag, -rotation.real, (height - 1) / 2 - origin_px.imag],
            ]
        )

    def _draw_sprite(self, image: Pixels, sprite: sprites.Sprite, pose: Pose, camera_pose: Pose) -> None:
        """Alpha-blend `sprite` at `pose` onto `image` in place. Only the sprite's bounding box is warped."""
        transform = self._compute_transform(sprite, pose, camera_pose)
        height, width = sprite.pixels.shape[:2]
        xs, ys = (transform @ ((0, width, 0, width), (0, 0, height, height), (1, 1, 1, 1))).tolist()
        left, top = max(int(min(xs)), 0), max(int(min(ys)), 0)
        right, bottom = min(int(max(xs)) + 1, self._size[0]), min(int(max(ys)) + 1, self._size[1])
        if left >= right or top >= bottom:
            return
        transform[:, 2] -= (left, top)
        warped = cv2.warpAffine(sprite.pixels, transform, (right - left, bottom - top))
        transparency = cv2.cvtColor(cv2.bitwise_not(cv2.extractChannel(warped, 3)), cv2.COLOR_GRAY2BGR)
        region = image[top:bottom, left:right]
        cv2.add(cv2.multiply(region, transparency, scale=1 / 255), cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR), region)
