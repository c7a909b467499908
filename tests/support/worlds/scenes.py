"""Grayscale renderings of a synthetic arm, from its wrist or from a fixed camera, and visual disturbances.

A renderer is a function of (time_s, follower_joints, leader_joints) that returns an image of RENDER_SIZE.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

RENDER_SIZE = (640, 480)
FRAME_WIDTH, FRAME_HEIGHT = 320, 240
SUBPIXEL_BITS = 4
# The longest time between two renderings that are blended into one frame.
MAX_SUBFRAME_INTERVAL_S = 0.005
# The rotation axis and length of each link, base first, and the pose that motion is added to.
LINK_AXES = "zyyyxz"
LINK_LENGTHS_M = (0.06, 0.16, 0.15, 0.06, 0.04, 0.05)
REST_POSE_RAD = np.array([0.0, -1.1, 1.3, 0.8, 0.0, 0.0])


class LinkPose(NamedTuple):
    start: np.ndarray
    end: np.ndarray
    orientation: np.ndarray


def generate_texture(rng):
    """Return a background of random rectangles over multi-scale noise."""
    layers = [
        cv2.resize(rng.normal(size=(3 * scale, 4 * scale)), RENDER_SIZE, interpolation=cv2.INTER_CUBIC)
        for scale in (2, 8, 40)
    ]
    image = np.clip(130 + 22 * layers[0] + 14 * layers[1] + 8 * layers[2], 0, 255).astype(np.uint8)
    for x, y, width, height, gray in rng.integers([0, 0, 8, 8, 30], [640, 480, 70, 70, 230], (40, 5)).tolist():
        cv2.rectangle(image, (x, y), (x + width, y + height), gray, -1)
    return image


def generate_plain_texture(rng):
    """Return a blank table under uneven light, with one edge and three small objects."""
    shading = cv2.resize(rng.normal(size=(3, 4)), RENDER_SIZE, interpolation=cv2.INTER_CUBIC)
    image = np.clip(rng.uniform(150, 210) + 5 * shading, 0, 255).astype(np.uint8)
    draw_line(image, (-50, rng.uniform(0, 40)), (690, rng.uniform(0, 40)), 100, 80)
    for x, y, gray, width in rng.uniform([80, 120, 60, 14], [560, 420, 130, 36], (3, 4)):
        draw_line(image, (x, y), (x + 8, y), gray, width)
    return image


@cache
def load_video_frames(path: Path):
    """Return every frame of a sample video in grayscale, at FRAME_WIDTH by FRAME_HEIGHT."""
    import av

    with av.open(path) as video:
        frames = video.decode(video=0)
        return [frame.to_ndarray(width=FRAME_WIDTH, height=FRAME_HEIGHT, format="gray") for frame in frames]


def sample_video_texture(path, rng):
    """Return a random frame of the video at `path` as a background."""
    frames = load_video_frames(path)
    return cv2.resize(frames[rng.integers(len(frames))], RENDER_SIZE, interpolation=cv2.INTER_CUBIC)


def draw_line(image, start, end, gray, width):
    """Draw an antialiased line with subpixel end points."""
    start, end = _convert_to_fixed_point(start), _convert_to_fixed_point(end)
    cv2.line(image, start, end, int(gray), max(round(width), 1), cv2.LINE_AA, SUBPIXEL_BITS)


def build_wrist_renderer(rng, texture):
    """Return the renderer of a camera on the last link. It sees a table, past two fingers fixed in the image."""
    focal_px = rng.uniform(380, 560)
    camera_matrix = np.array([[focal_px, 0, 320], [0, focal_px, 240], [0, 0, 1]])
    mount_rotation = _build_rotation("y", 0.45) @ np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]])
    # Texture pixels to meters on the table, which lies below the base.
    texture_to_table = np.array([[0.0011, 0, -0.1], [0, 0.0011, -0.26], [0, 0, -0.25]])

    def render_image(time_s, follower_joints, leader_joints):
        _, position, orientation = _compute_link_poses(follower_joints * 0.7)[-1]
        rotation = (orientation @ mount_rotation).T
        homography = camera_matrix @ rotation @ (texture_to_table - np.outer(position, [0, 0, 1]))
        image = cv2.warpPerspective(texture, homography, RENDER_SIZE, borderMode=cv2.BORDER_REFLECT)
        draw_line(image, (200, 500), (280, 330), 190, 50)
        draw_line(image, (440, 500), (360, 330), 170, 50)
        return image

    return render_image


def build_fixed_renderer(rng, texture, pixels_per_m, is_featureless, shows_follower, shows_leader, link_width_m=0.03):
    """Return the renderer of a fixed camera. At 600 `pixels_per_m`, a default arm covers about 1.5% of the image."""
    appearance = (pixels_per_m, is_featureless, link_width_m)
    draw_follower = _build_arm_painter(rng, (90 if shows_leader else 200, 330), *appearance)
    draw_leader = _build_arm_painter(rng, (370, 360), *appearance)

    def render_image(time_s, follower_joints, leader_joints):
        image = texture.copy()
        if shows_follower:
            draw_follower(image, follower_joints)
        if shows_leader:
            draw_leader(image, leader_joints)
        return image

    return render_image


def build_video_renderer(path, first_frame_index):
    """Return a renderer that plays the video at `path`, independently of the joints."""
    frames = load_video_frames(path)

    def render_image(time_s, follower_joints, leader_joints):
        return cv2.resize(frames[(first_frame_index + round(time_s * 30)) % len(frames)], RENDER_SIZE)

    return render_image


def add_moving_hand(renderer, rng):
    """Wrap `renderer` with a hand, larger than the arm, that moves in and out of the image."""
    frequencies_hz, phases = rng.uniform(0.05, 0.6, (2, 3)), rng.random((2, 3))

    def render_image(time_s, follower_joints, leader_joints):
        image = renderer(time_s, follower_joints, leader_joints)
        palm = np.array([520, 200]) + np.sin(2 * np.pi * (frequencies_hz * time_s + phases)).sum(axis=1) * 70
        draw_line(image, palm, palm + np.array([260, 90]), 165, 60)
        for finger in range(4):
            draw_line(image, palm, palm + np.array([-70, 22 * finger - 45]), 150 + 12 * finger, 13)
        return image

    return render_image


def add_overlay(renderer, rng):
    """Wrap `renderer` with a burned-in clock and a binary frame counter."""

    def render_image(time_s, follower_joints, leader_joints):
        image = renderer(time_s, follower_joints, leader_joints)
        image[:32] = np.repeat(255 * (round(time_s * 30) >> np.arange(16) & 1), 40)
        cv2.putText(image, f"{time_s:08.3f}", (20, 460), cv2.FONT_HERSHEY_SIMPLEX, 1.4, 255, 3)
        return image

    return render_image


def add_changing_light(renderer, rng):
    """Wrap `renderer` with an exposure that oscillates and steps, and with rolling bands of mains flicker."""
    oscillation_hz, step_period_s = rng.uniform(0.2, 1.2), rng.uniform(1.5, 4)
    row_fractions = np.arange(RENDER_SIZE[1])[:, None] / RENDER_SIZE[1]

    def render_image(time_s, follower_joints, leader_joints):
        exposure = 0.85 + 0.2 * np.sin(2 * np.pi * oscillation_hz * time_s) + 0.2 * (time_s // step_period_s % 2)
        gains = exposure * (1 + 0.05 * np.sin(2 * np.pi * (100 * time_s + 2 * row_fractions)))
        return cv2.convertScaleAbs(renderer(time_s, follower_joints, leader_joints) * gains.astype(np.float32))

    return render_image


def render_jpegs(renderer, motion, exposures_s, rng, noise_std, shutter_s, readout_s=0.0):
    """Return one JPEG per exposure, with sensor noise.

    Each row integrates over `shutter_s`, and the last row starts `readout_s` after the first. `exposures_s` are the
    midpoints of the middle row's integration.
    """
    offsets_s, row_weights = _compute_subframe_weights(shutter_s, readout_s)
    noise = rng.normal(0, noise_std, (2 * FRAME_HEIGHT, 2 * FRAME_WIDTH)).astype(np.float32)
    # [frames, subframes]
    times_s = exposures_s[:, None] + offsets_s
    follower_joints, leader_joints = (
        motion.interpolate_positions(signal, times_s.ravel()).reshape(*times_s.shape, -1)
        for signal in ("actual", "commanded")
    )
    jpegs = []
    for frame_inputs in zip(times_s, follower_joints, leader_joints, strict=True):
        subframes = [
            cv2.resize(image, (FRAME_WIDTH, FRAME_HEIGHT), interpolation=cv2.INTER_AREA)
            for image in map(renderer, *frame_inputs)
        ]
        y, x = rng.integers(FRAME_HEIGHT), rng.integers(FRAME_WIDTH)
        frame = np.einsum("sy,syx->yx", row_weights, subframes) + noise[y : y + FRAME_HEIGHT, x : x + FRAME_WIDTH]
        _, encoded = cv2.imencode(".jpg", np.clip(frame, 0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 85])
        jpegs.append(encoded.tobytes())
    return jpegs


def _compute_subframe_weights(shutter_s, readout_s):
    """Return each subframe's time offset in seconds, and its weight in each row as [subframes, rows]."""
    span_s = shutter_s + readout_s
    if not span_s:
        return np.zeros(1), np.ones((1, FRAME_HEIGHT), np.float32)
    offsets_s = np.linspace(-span_s / 2, span_s / 2, math.ceil(span_s / MAX_SUBFRAME_INTERVAL_S) + 1)
    # [rows, samples]: the times over which each row integrates. Each is interpolated between two subframes.
    sample_offsets_s = np.add.outer(
        np.linspace(-readout_s / 2, readout_s / 2, FRAME_HEIGHT), np.linspace(-shutter_s / 2, shutter_s / 2, 33)
    )
    weights = [np.interp(sample_offsets_s, offsets_s, one_hot).mean(axis=1) for one_hot in np.eye(len(offsets_s))]
    return offsets_s, np.array(weights, np.float32)


def _build_arm_painter(rng, base_px, pixels_per_m, is_featureless, link_width_m):
    """Return a function of (image, joints) that draws an arm in perspective. A featureless arm has no motors."""
    view_rotation = _build_rotation("x", rng.uniform(0.3, 0.9)) @ _build_rotation("z", rng.uniform(-0.7, 0.7))
    is_light = rng.random() < 0.6
    link_grays = rng.uniform(190, 245, 6) if is_light else rng.uniform(15, 60, 6)
    motor_gray, motor_width_px = 40 if is_light else 180, 0.6 * link_width_m * pixels_per_m

    def project_point(point):
        x, depth, height = view_rotation @ point
        return np.asarray(base_px) + np.array([x, -height]) * pixels_per_m / (1 + depth)

    def draw_arm(image, joints):
        links = _compute_link_poses(joints)
        for link, gray in zip(links, link_grays, strict=True):
            draw_line(image, project_point(link.start), project_point(link.end), gray, link_width_m * pixels_per_m)
        if not is_featureless:
            for link in links[1:]:
                motor_end = link.start + link.orientation[:, 0] * 0.018
                draw_line(image, project_point(link.start), project_point(motor_end), motor_gray, motor_width_px)

    return draw_arm


def _compute_link_poses(joints):
    """Return the pose of each of the six links. Missing joints stay at rest, and those after the sixth are ignored."""
    angles = REST_POSE_RAD.copy()
    angles[: len(joints)] += joints[:6]
    position, orientation, links = np.zeros(3), np.eye(3), []
    for index, (axis, length_m, angle) in enumerate(zip(LINK_AXES, LINK_LENGTHS_M, angles, strict=True)):
        orientation = orientation @ _build_rotation(axis, angle)
        end = position + orientation[:, 0 if index else 2] * length_m
        links.append(LinkPose(position, end, orientation))
        position = end
    return links


def _build_rotation(axis, angle_rad):
    return cv2.Rodrigues(np.eye(3)["xyz".index(axis)] * angle_rad)[0]


def _convert_to_fixed_point(point):
    return tuple(np.round(np.asarray(point) * 2**SUBPIXEL_BITS).astype(int).tolist())
