"""Synthetic recordings with known exposure times.

world = make_world("fixed", seed=3)
directory = record_world(world, tmp_path / "take", TimestampModel(latency_s=0.08))
"""

from dataclasses import dataclass

import numpy as np

from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import open_recording
from clapboard.timeline.builder import build_timeline
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.worlds import scenes
from tests.support.worlds.motion import (
    Motion,
    generate_multisine_motion,
    generate_random_motion,
    generate_reaching_motion,
    load_teleoperation_generator,
    simulate_motion,
)

CAMERA = "observation.images.cam"
RIG_TEXT = f"""\
features:
  {CAMERA}: {{topic: /cam}}
  observation.state: {{topic: /joint_states}}
  action: {{topic: /command}}
"""
SAMPLE_VIDEOS = ("umi_cup_720p.mp4", "wrist_640x480_a.mp4", "wrist_640x480_b.mp4")
DISTURBANCES_BY_SEED = (scenes.add_moving_hand, None, scenes.add_overlay, None, scenes.add_changing_light)


@dataclass(frozen=True)
class World:
    """An arm's motion, and a camera's frames of it with their true exposure times."""

    motion: Motion
    exposures_s: np.ndarray
    jpegs: list


@dataclass(frozen=True)
class TimestampModel:
    """How a camera's messages are stamped and delivered.

    stamp = exposure + latency + offset + drift * exposure
    arrival = exposure + max(latency, 0) + delay + exponential jitter
    """

    latency_s: float = 0.0
    delay_s: float = 0.004
    jitter_s: float = 0.0003
    offset_s: float = 0.0
    drift: float = 0.0
    has_stamps: bool = True


EXACT_TIMESTAMPS = TimestampModel()


def make_world(
    scene,
    seed,
    samples_directory=None,
    duration_s=20.0,
    generator=None,
    disturbance="by seed",
    rate_hz=30,
    shutter_s=0.0,
    readout_s=0.0,
    **motion_options,
):
    """Simulate and render a world. `motion_options` go to `simulate_motion`, and the shutter's to `render_jpegs`.

    `scene` is "wrist", "fixed", "bare" (a featureless arm), "leader", "both arms", "empty", "footage" (real video),
    or a function from an rng to a renderer. `seed` selects the texture, and by default the motion `generator` and the
    `disturbance`. With `samples_directory`, real video and real teleoperation are among the choices.
    """
    rng = np.random.default_rng([seed, 1])
    generators = [
        generate_random_motion,
        generate_reaching_motion,
        generate_multisine_motion,
        load_teleoperation_generator(samples_directory) if samples_directory else generate_random_motion,
    ]
    motion = simulate_motion(generator or generators[seed % len(generators)], seed, duration_s, **motion_options)
    renderer = scene(rng) if callable(scene) else _build_renderer(scene, seed, rng, samples_directory)
    if disturbance == "by seed":
        disturbance = DISTURBANCES_BY_SEED[seed % len(DISTURBANCES_BY_SEED)]
    if disturbance:
        renderer = disturbance(renderer, rng)
    exposures_s = rng.uniform(0, 0.03) + make_sample_times(duration_s - 0.03, rate_hz * rng.uniform(0.999, 1.001))
    jpegs = scenes.render_jpegs(renderer, motion, exposures_s, rng, rng.uniform(1.5, 4), shutter_s, readout_s)
    return World(motion, exposures_s, jpegs)


def build_bag(world, timestamps=EXACT_TIMESTAMPS, span_s=(0, np.inf), joint_scale=1.0, bag=None):
    """Add the part of `world` in `span_s` to `bag` or a new one. Joints and commands have exact stamps, at 100 Hz."""
    bag, rng = bag or BagBuilder(), np.random.default_rng(len(world.jpegs[0]))
    start_s, end_s = span_s
    for exposure_s, jpeg in zip(world.exposures_s, world.jpegs, strict=True):
        if start_s <= exposure_s < end_s:
            stamp_offset_s = timestamps.latency_s + timestamps.offset_s + timestamps.drift * exposure_s
            bag.add_stamped_message(
                "/cam",
                "sensor_msgs/msg/CompressedImage",
                exposure_s,
                {"format": "jpeg", "data": jpeg},
                delay_s=max(timestamps.latency_s, 0) + timestamps.delay_s + rng.exponential(timestamps.jitter_s),
                stamp_offset_s=stamp_offset_s if timestamps.has_stamps else None,
            )
    times_s = make_sample_times(min(end_s, world.exposures_s[-1]), 100, start_s)
    for topic, signal in (("/joint_states", "measured"), ("/command", "commanded")):
        positions = world.motion.read_encoders(signal, times_s) * joint_scale
        bag.add_joint_states(topic, times_s, [f"joint_{index}" for index in range(positions.shape[1])], positions)
    return bag


def record_world(world, directory, timestamps=EXACT_TIMESTAMPS, rig_text=RIG_TEXT, **bag_options):
    """Write `world` as a recording and return `directory`. `bag_options` go to `build_bag`."""
    return build_bag(world, timestamps, **bag_options).write_recording(directory, rig_text=rig_text)


def load_timeline(directory):
    """Return the timeline of the recording in `directory` under its embedded rig, with no measured latency applied."""
    recording = open_recording(directory)
    return build_timeline(recording, resolve_rig(recording, None).rig)


def _build_renderer(scene, seed, rng, samples_directory):
    video_path = samples_directory / "footage" / SAMPLE_VIDEOS[seed % len(SAMPLE_VIDEOS)] if samples_directory else None
    texture = scenes.sample_video_texture(video_path, rng) if video_path and seed % 7 else scenes.generate_texture(rng)
    pixels_per_m = rng.uniform(550, 850)
    if scene == "wrist":
        return scenes.build_wrist_renderer(rng, texture)
    if scene == "footage":
        return scenes.build_video_renderer(video_path, int(rng.integers(600)))
    return scenes.build_fixed_renderer(
        rng,
        texture,
        pixels_per_m,
        is_featureless=scene == "bare",
        shows_follower=scene not in ("leader", "empty"),
        shows_leader=scene in ("leader", "both arms"),
    )
