"""The worlds of the alignment benchmark. The gantry, planar and PushCube worlds are never used for tuning."""

import inspect
import pickle
import tempfile
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import xxhash

from benchmarks.harness import SAMPLES, prepare_workload
from clapboard.common.arrays import NS_PER_S
from clapboard.recording.image_reader import read_images
from clapboard.recording.reader import open_recording
from clapboard.sim import render as sim_render
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from clapboard.sim.world import TICK_NS
from tests.support.worlds import scenes
from tests.support.worlds.motion import (
    Motion,
    generate_multisine_motion,
    generate_periodic_motion,
    generate_random_motion,
    simulate_motion,
)
from tests.support.worlds.recordings import SAMPLE_VIDEOS, World, make_world


def load_world(name, seed):
    """Return the world of WORLD_FACTORIES[name], which is rendered once and cached until the rendering code changes."""

    def write_world(path):
        path.write_bytes(pickle.dumps(WORLD_FACTORIES[name](seed)))

    return pickle.loads(
        prepare_workload(f"worlds-{_compute_renderer_digest()}/{name} {seed}", write_world).read_bytes()
    )


def make_blurred_world(scene, seed):
    """Return `scene` with a shutter that is open for 15 to 30 ms."""
    return make_world(scene, seed, SAMPLES, shutter_s=np.random.default_rng(seed).uniform(0.015, 0.03))


def make_rolling_shutter_world(scene, seed):
    """Return `scene` with rows that are exposed over 15 to 30 ms, from top to bottom."""
    return make_world(scene, seed, SAMPLES, readout_s=np.random.default_rng(seed).uniform(0.015, 0.03))


def make_plain_world(scene, seed):
    """Return a blank table, seen from the "wrist" or, with the arm, from a "fixed" camera."""

    def build_renderer(rng):
        texture = scenes.generate_plain_texture(rng)
        if scene == "wrist":
            return scenes.build_wrist_renderer(rng, texture)
        return scenes.build_fixed_renderer(rng, texture, rng.uniform(550, 850), False, True, False)

    return make_world(build_renderer, seed, SAMPLES)


def make_thin_arm_world(seed, is_featureless=False, **options):
    """Return an arm with links 3 to 6 pixels wide in a frame of 320, in front of one frame of real footage."""

    def build_renderer(rng):
        texture, pixels_per_m, width_px = _sample_texture(rng), rng.uniform(550, 850), rng.uniform(6, 12)
        return scenes.build_fixed_renderer(
            rng, texture, pixels_per_m, is_featureless, True, False, link_width_m=width_px / pixels_per_m
        )

    return make_world(build_renderer, seed, SAMPLES, **options)


def make_gantry_world(seed):
    """Return a world in which three joints translate and rotate a camera over real footage, with a 15 ms shutter."""

    def build_renderer(rng):
        texture, pixels_per_rad = _sample_texture(rng), rng.uniform(150, 400)

        def render_image(time_s, follower_joints, leader_joints):
            transform = cv2.getRotationMatrix2D((320, 240), np.degrees(follower_joints[2]) / 2, 1.3)
            transform[:, 2] += follower_joints[:2] * pixels_per_rad
            return cv2.warpAffine(texture, transform, scenes.RENDER_SIZE, borderMode=cv2.BORDER_REFLECT)

        return render_image

    return make_world(build_renderer, seed, SAMPLES, joint_count=3, shutter_s=0.015)


def make_planar_arm_world(seed):
    """Return a world with three untextured links and a disk at each joint, in front of real footage."""

    def build_renderer(rng):
        texture, lengths_px, width_px = _sample_texture(rng), rng.uniform(50, 100, 3), rng.uniform(12, 24)

        def render_image(time_s, follower_joints, leader_joints):
            angles = np.cumsum(np.array([-1.4, 0.9, 0.6]) + follower_joints)
            points = np.cumsum([(260, 400), *(lengths_px * np.array([np.cos(angles), np.sin(angles)])).T], axis=0)
            image = texture.copy()
            for start, end in pairwise(points):
                scenes.draw_line(image, start, end, 150, width_px)
            for point in points:
                scenes.draw_line(image, point, point, 235, 1.3 * width_px)
            return image

        return render_image

    return make_world(build_renderer, seed, SAMPLES, joint_count=3)


def make_push_cube_world(seed, camera):
    """Return five takes of the simulator, seen by its "world" or "wrist" `camera`."""
    with tempfile.TemporaryDirectory() as directory:
        truth = synthesize(Path(directory) / "takes", Scenario(takes=("success",) * 5, seed=seed, cameras=(camera,)))
        refs = open_recording(truth.directory).get_image_stream(f"/sim/cam/{camera}/compressed").refs
        jpegs = [bytes(message.data) for message in read_images(refs)]
    motion = Motion(np.arange(len(truth.joints)) * TICK_NS / NS_PER_S, truth.commands, truth.joints, truth.joints)
    return World(motion, (truth.exposure_ns[f"observation.images.{camera}"] - truth.start_ns) / NS_PER_S, jpegs)


def make_leader_world(seed):
    """Return a leader arm, alone or beside a follower that trails it by 30 to 150 ms, sometimes as a pure delay."""
    rng = np.random.default_rng(seed)
    delay_s, time_constant_s = rng.uniform(0.03, 0.1), rng.uniform(0, 0.05)
    scene = "both arms" if seed % 2 else "leader"
    return make_world(scene, seed, SAMPLES, delay_s=delay_s, time_constant_s=time_constant_s if seed % 3 else 0.0)


def make_wrist_or_fixed_world(seed, **options):
    """Return a wrist or a fixed camera's world, alternating every four seeds so that each gets every motion."""
    return make_world("fixed" if seed // 4 % 2 else "wrist", seed, SAMPLES, **options)


def make_unrelated_world(seed):
    """Return a world whose images are independent of its joints: real video, or another arm."""
    if seed % 2:
        return make_world("footage", seed, SAMPLES, disturbance=None)
    generator = generate_multisine_motion if seed % 4 else generate_random_motion
    return replace(make_wrist_or_fixed_world(seed), motion=simulate_motion(generator, seed + 1, 20))


def make_backlash_world(seed):
    """Return a world whose joints have 0.3° to 2° of backlash."""
    return make_wrist_or_fixed_world(seed, backlash_rad=np.random.default_rng(seed).uniform(0.005, 0.035))


@cache
def _compute_renderer_digest():
    modules = map(inspect.getmodule, (load_world, scenes.render_jpegs, simulate_motion, synthesize, sim_render))
    sources = [inspect.getsource(code) for code in (*modules, make_world)]
    return xxhash.xxh32_hexdigest("".join(sources).encode())


def _sample_texture(rng):
    return scenes.sample_video_texture(SAMPLES / "footage" / SAMPLE_VIDEOS[rng.integers(len(SAMPLE_VIDEOS))], rng)


# Name -> a function from a seed to a world. The names also seed the timestamps, so renaming one changes its trials.
WORLD_FACTORIES = {
    "wrist": partial(make_world, "wrist", samples_directory=SAMPLES),
    "gantry": make_gantry_world,
    "PushCube wrist": partial(make_push_cube_world, camera="wrist"),
    "fixed": partial(make_world, "fixed", samples_directory=SAMPLES),
    "planar": make_planar_arm_world,
    "PushCube world": partial(make_push_cube_world, camera="world"),
    "bare": partial(make_world, "bare", samples_directory=SAMPLES),
    "blurred wrist": partial(make_blurred_world, "wrist"),
    "blurred fixed": partial(make_blurred_world, "fixed"),
    "rolling wrist": partial(make_rolling_shutter_world, "wrist"),
    "rolling fixed": partial(make_rolling_shutter_world, "fixed"),
    "plain wrist": partial(make_plain_world, "wrist"),
    "plain fixed": partial(make_plain_world, "fixed"),
    "thin": make_thin_arm_world,
    "thin bare": partial(make_thin_arm_world, is_featureless=True, disturbance=None),
    "Unrelated footage": make_unrelated_world,
    "A still scene": partial(make_world, "empty", samples_directory=SAMPLES),
    "Purely periodic motion": partial(make_wrist_or_fixed_world, generator=generate_periodic_motion),
    "A leader arm in view": make_leader_world,
    "Changing exposure": partial(make_wrist_or_fixed_world, disturbance=scenes.add_changing_light),
    "Backlash of 0.3° to 2°": make_backlash_world,
}
