"""Paint the simulator's sprites from signed distance fields, once per camera resolution.

Lengths are in meters, in the object's frame. Unnamed numbers here affect only the appearance.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from clapboard.common.arrays import Floats, Floats32, Pixels
from clapboard.sim.world import CUBE_HALF_M, PADDLE_HALF_WIDTH_M, PADDLE_THICKNESS_M, SUCCESS_RADIUS_M

Color = tuple[int, int, int]
# (left, right, bottom, top)
Bounds = tuple[float, float, float, float]

CUBE_RGB = {"red": (222, 62, 56), "blue": (48, 112, 222), "yellow": (246, 196, 44), "green": (56, 172, 92)}
SHELL_RGB, CHARCOAL_RGB, STEEL_RGB, ORANGE_RGB = (238, 240, 243), (48, 52, 60), (150, 158, 170), (244, 128, 40)
SHADOW_WIDTH_M = 0.012
TABLE_BOUNDS: Bounds = (-0.5, 0.5, -0.2, 0.6)


@dataclass(frozen=True)
class Sprite:
    """The image of one object."""

    # BGRA with premultiplied alpha. Columns run along x, and rows along y.
    pixels: Pixels
    # The position of the center of the first pixel, in the object's frame.
    origin_m: tuple[float, float]


class _Canvas:
    """A transparent RGBA image that covers `bounds`, plus a margin for the shadow."""

    def __init__(self, bounds: Bounds, pixels_per_m: float) -> None:
        left, right, bottom, top = bounds
        margin = SHADOW_WIDTH_M + 2 / pixels_per_m
        self.pixels_per_m = pixels_per_m
        self.x = np.arange(left - margin, right + margin, 1 / pixels_per_m, dtype=np.float32)[None, :]
        self.y = np.arange(bottom - margin, top + margin, 1 / pixels_per_m, dtype=np.float32)[:, None]
        self.rgba = np.zeros((self.y.size, self.x.size, 4), np.float32)

    def compute_box_distance(self, bounds: Bounds, radius: float) -> Floats32:
        """Return each pixel's signed distance (negative inside) to the box `bounds` with corners of `radius`."""
        left, right, bottom, top = bounds
        x = np.abs(self.x - (left + right) / 2) - (right - left) / 2 + radius
        y = np.abs(self.y - (bottom + top) / 2) - (top - bottom) / 2 + radius
        outside = np.hypot(x.clip(min=0), y.clip(min=0))
        inside = np.maximum(x, y).clip(max=0)
        distance: Floats32 = outside + inside - radius
        return distance

    def compute_disc_distance(self, x: float, y: float, radius: float) -> Floats32:
        """Return each pixel's signed distance to the disc of `radius` centered at (`x`, `y`)."""
        return self.compute_box_distance((x - radius, x + radius, y - radius, y + radius), radius)

    def fill_shape(self, distance: Floats32 | Floats, color: Color, opacity: float = 1.0, bevel_m: float = 0.0) -> None:
        """Paint `color` where `distance` is negative. A border of width `bevel_m` is darkened."""
        # The edge is antialiased over 1.2 pixels, so its brightness does not depend on its subpixel position.
        coverage = opacity * np.clip(0.5 - distance * self.pixels_per_m / 1.2, 0, 1)
        brightness = 1 - 0.3 * np.clip(1 + distance / bevel_m, 0, 1)[..., None] ** 2 if bevel_m else np.float32(1)
        self.rgba *= 1 - coverage[..., None]
        self.rgba[..., :3] += coverage[..., None] * brightness * np.array(color, np.float32)
        self.rgba[..., 3] += 255 * coverage

    def draw_raised_shape(self, distance: Floats32, color: Color) -> None:
        """Paint a beveled shape where `distance` is negative, with a soft shadow around it."""
        shadow = 0.38 * np.clip(1 - distance / SHADOW_WIDTH_M, 0, 1) ** 2
        self.rgba *= 1 - shadow[..., None]
        self.rgba[..., 3] += 255 * shadow
        self.fill_shape(distance, color, bevel_m=0.005)

    def draw_servo(self, radius: float) -> None:
        """Paint a servo horn of `radius` at the origin."""
        self.fill_shape(self.compute_disc_distance(0, 0, radius), CHARCOAL_RGB)
        self.fill_shape(self.compute_disc_distance(0, 0, 0.35 * radius), ORANGE_RGB)
        for x, y in ((1, 0), (0, 1), (-1, 0), (0, -1)):
            self.fill_shape(self.compute_disc_distance(0.68 * radius * x, 0.68 * radius * y, 0.11 * radius), STEEL_RGB)

    def to_sprite(self) -> Sprite:
        """Return the canvas as an 8-bit sprite."""
        pixels = np.clip(self.rgba[..., [2, 1, 0, 3]] + 0.5, 0, 255).astype(np.uint8, order="C")
        return Sprite(pixels, (float(self.x[0, 0]), float(self.y[0, 0])))


def paint_table(pixels_per_m: float) -> Sprite:
    """Return the opaque BGR table: wooden planks with grain at several scales, which optical flow can track."""
    left, right, bottom, top = TABLE_BOUNDS
    size = round((right - left) * pixels_per_m), round((top - bottom) * pixels_per_m)
    rng = np.random.default_rng(0)
    brightness = np.ones(size[::-1], np.float32)
    for columns, rows, amplitude in ((7, 9, 0.025), (9, 70, 0.035), (36, 230, 0.028), (130, 150, 0.02)):
        cells = rng.normal(0, amplitude, (rows, columns)).astype(np.float32)
        brightness += cv2.resize(cells, size, interpolation=cv2.INTER_CUBIC)
    seam_distance_m = np.abs((bottom + np.arange(size[1]) / pixels_per_m) % 0.13 - 0.065)
    brightness *= (1 - 0.22 * np.exp(-((seam_distance_m / max(0.0012, 0.8 / pixels_per_m)) ** 2)))[:, None]
    channels = [cv2.convertScaleAbs(brightness, alpha=level) for level in (150, 186, 214)]
    return Sprite(np.asarray(cv2.merge(channels), np.uint8), (left, bottom))


def paint_base(pixels_per_m: float) -> Sprite:
    """Return the arm's mounting plate."""
    bounds = (-0.045, 0.045, -0.04, 0.04)
    canvas = _Canvas(bounds, pixels_per_m)
    canvas.draw_raised_shape(canvas.compute_box_distance(bounds, 0.01), CHARCOAL_RGB)
    for x, y in ((0.034, 0.029), (-0.034, 0.029), (0.034, -0.029), (-0.034, -0.029)):
        canvas.fill_shape(canvas.compute_disc_distance(x, y, 0.004), STEEL_RGB)
    return canvas.to_sprite()


def paint_link(length_m: float, radius_m: float, pixels_per_m: float) -> Sprite:
    """Return an arm link that extends `length_m` along x from its joint, with a half-width of `radius_m`."""
    bounds = (-radius_m, length_m + radius_m, -radius_m, radius_m)
    canvas = _Canvas(bounds, pixels_per_m)
    canvas.draw_raised_shape(canvas.compute_box_distance(bounds, radius_m), SHELL_RGB)
    for start in np.linspace(0.24, 0.64, 3) * length_m:
        canvas.fill_shape(
            canvas.compute_box_distance((start, start + 0.13 * length_m, -0.005, 0.005), 0.005), STEEL_RGB
        )
    canvas.draw_servo(0.72 * radius_m)
    return canvas.to_sprite()


def paint_hand(length_m: float, pixels_per_m: float) -> Sprite:
    """Return the last link, with the paddle's face `length_m` along x from the wrist joint."""
    canvas = _Canvas((-0.017, length_m, -PADDLE_HALF_WIDTH_M, PADDLE_HALF_WIDTH_M), pixels_per_m)
    stem = np.minimum(
        canvas.compute_disc_distance(0, 0, 0.017),
        canvas.compute_box_distance((0, length_m - 0.004, -0.008, 0.008), 0.002),
    )
    canvas.draw_raised_shape(stem, SHELL_RGB)
    paddle = (length_m - PADDLE_THICKNESS_M, length_m, -PADDLE_HALF_WIDTH_M, PADDLE_HALF_WIDTH_M)
    canvas.draw_raised_shape(canvas.compute_box_distance(paddle, 0.003), CHARCOAL_RGB)
    canvas.draw_servo(0.012)
    return canvas.to_sprite()


def paint_cube(color: str, pixels_per_m: float) -> Sprite:
    """Return the cube in `color`, which is a key of CUBE_RGB."""
    bounds = (-CUBE_HALF_M, CUBE_HALF_M, -CUBE_HALF_M, CUBE_HALF_M)
    canvas = _Canvas(bounds, pixels_per_m)
    canvas.draw_raised_shape(canvas.compute_box_distance(bounds, 0.004), CUBE_RGB[color])
    canvas.fill_shape(
        np.abs(canvas.compute_box_distance(bounds, 0.009) + 0.007) - 0.0006, (255, 255, 255), opacity=0.35
    )
    return canvas.to_sprite()


def paint_target(pixels_per_m: float) -> Sprite:
    """Return the target, a disc with concentric rings."""
    radius = SUCCESS_RADIUS_M + CUBE_HALF_M
    canvas = _Canvas((-radius, radius, -radius, radius), pixels_per_m)
    canvas.fill_shape(canvas.compute_disc_distance(0, 0, radius), (36, 84, 96), opacity=0.9)
    for ring_radius in (radius - 0.005, 0.026, 0.003):
        canvas.fill_shape(np.abs(canvas.compute_disc_distance(0, 0, ring_radius)) - 0.0012, SHELL_RGB, opacity=0.9)
    return canvas.to_sprite()
