"""Synthetic joint motion: the leader's commands, and the follower's response.

A motion generator is a function of (rng, times_s, joint_count) that returns commands in radians, [times, joints].
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

RATE_HZ = 1000
# Motion extends this far beyond both ends of a recording, so that joint positions exist for any latency.
MARGIN_S = 1.5
ENCODER_RESOLUTION_RAD = 2 * np.pi / 4096


@dataclass(frozen=True)
class Motion:
    """Joint positions in radians from the rest pose, [samples, joints], at RATE_HZ."""

    times_s: np.ndarray
    commanded: np.ndarray
    # At the encoders.
    measured: np.ndarray
    # At the links, which a camera sees. It differs from `measured` by backlash.
    actual: np.ndarray

    def interpolate_positions(self, signal, times_s):
        """Return the field named `signal` at `times_s`, as [times, joints]."""
        return np.column_stack([np.interp(times_s, self.times_s, column) for column in getattr(self, signal).T])

    def read_encoders(self, signal, times_s):
        """Like `interpolate_positions`, quantized to ENCODER_RESOLUTION_RAD."""
        return np.round(self.interpolate_positions(signal, times_s) / ENCODER_RESOLUTION_RAD) * ENCODER_RESOLUTION_RAD


def simulate_motion(generator, seed, duration_s, joint_count=6, backlash_rad=0.0, time_constant_s=0.04, delay_s=0.03):
    """Return the motion of a follower that tracks `generator` with a pure delay and a first-order lag."""
    times_s = np.arange(-MARGIN_S * RATE_HZ, (duration_s + MARGIN_S) * RATE_HZ) / RATE_HZ
    rng = np.random.default_rng(seed)
    commanded = generator(rng, times_s, joint_count)
    measured = _apply_filter(
        commanded, lambda hz: np.exp(-2j * np.pi * hz * delay_s) / (1 + 2j * np.pi * hz * time_constant_s)
    )
    actual = measured
    if backlash_rad:
        actual = _apply_backlash(measured, backlash_rad / 2 * rng.uniform(0.4, 1.6, joint_count))
    return Motion(times_s, commanded, measured, actual)


def generate_random_motion(rng, times_s, joint_count):
    """Return continuous low-pass noise, with a hand's tremor."""
    shape = (len(times_s), joint_count)
    return 0.22 * _generate_noise(rng, shape, rng.uniform(0.4, 0.8)) + 0.002 * _generate_noise(rng, shape, 4)


def generate_reaching_motion(rng, times_s, joint_count):
    """Return minimum-jerk moves of all joints from pose to pose, with pauses."""
    positions, pose, start_s = np.zeros((len(times_s), joint_count)), np.zeros(joint_count), times_s[0]
    while start_s < times_s[-1]:
        duration_s, target = rng.uniform(0.7, 1.6), rng.uniform(-0.4, 0.4, joint_count)
        phase = np.clip((times_s[:, None] - start_s - rng.uniform(0, 0.15, joint_count)) / duration_s, 0, 1)
        positions += (target - pose) * phase**3 * (10 - 15 * phase + 6 * phase**2)
        pose, start_s = target, start_s + duration_s + rng.uniform(-0.2, 0.6)
    return positions + 0.001 * _generate_noise(rng, positions.shape, 3)


def generate_multisine_motion(rng, times_s, joint_count):
    """Return three sine waves of unrelated frequencies per joint: smooth, and never at rest."""
    frequencies_hz = rng.uniform([0.1, 0.3, 0.6], [0.3, 0.6, 1.2], (joint_count, 3))
    waves = np.sin(2 * np.pi * (times_s[:, None, None] * frequencies_hz + rng.random((joint_count, 3))))
    return waves @ np.array([0.25, 0.12, 0.05])


def generate_stick_slip_motion(rng, times_s, joint_count):
    """Return motion that sticks and slips several times per second, as that of hobby servos does."""
    slip_rates = np.maximum(_generate_noise(rng, (len(times_s), joint_count), 7) + 0.3, 0)
    smooth_positions = 0.6 * generate_random_motion(rng, times_s, joint_count)
    positions = np.cumsum(np.gradient(smooth_positions, axis=0) * slip_rates / slip_rates.mean(), axis=0)
    return positions - _apply_filter(positions, lambda hz: hz < 0.05)


def generate_periodic_motion(rng, times_s, joint_count):
    """Return sine waves of one frequency, either all in phase or at random phases."""
    phases = rng.random(joint_count) * rng.integers(2)
    amplitudes = rng.uniform(0.1, 0.25, joint_count)
    return amplitudes * np.sin(2 * np.pi * (rng.uniform(0.3, 2.0) * times_s[:, None] + phases))


def generate_rest_pose(rng, times_s, joint_count):
    """Return zeros: no motion."""
    return np.zeros((len(times_s), joint_count))


@cache
def load_teleoperation_generator(samples_directory: Path):
    """Return a generator that replays a person's teleoperation of a Reachy 2's right arm, from the sample dataset."""
    import pyarrow.parquet as pq

    table = pq.read_table(samples_directory / "lerobot/reachy2_apple_no_video/data/chunk-000/file-000.parquet")
    episode_indexes = np.array(table["episode_index"])
    poses = np.array(table["observation.state"].to_pylist())[:, 8:15]

    def replay_motion(rng, times_s, joint_count):
        steps = np.concatenate([np.diff(poses[episode_indexes == index], axis=0) for index in rng.permutation(3)])
        trajectory = np.cumsum(steps, axis=0)[:, rng.permutation(7)[:joint_count]]
        row_times_s = times_s[0] + np.arange(len(trajectory)) / 30
        positions = np.column_stack([np.interp(times_s, row_times_s, column) for column in trajectory.T])
        return 0.8 * _apply_filter(positions - positions.mean(axis=0), lambda hz: 1 / (1 + (hz / 10) ** 4))

    return replay_motion


def _apply_filter(values, frequency_response):
    """Filter the columns of `values` by `frequency_response`, a function from Hz to complex gain."""
    mirrored = np.concatenate([values, values[::-1]])
    gains = frequency_response(np.fft.rfftfreq(len(mirrored), 1 / RATE_HZ))
    return np.fft.irfft(np.fft.rfft(mirrored, axis=0) * gains[:, None], axis=0)[: len(values)]


def _generate_noise(rng, shape, cutoff_hz):
    """Return low-pass noise with mean 0 and standard deviation 1 in each column."""
    noise = _apply_filter(rng.normal(size=shape), lambda hz: 1 / (1 + (hz / cutoff_hz) ** 4))
    return (noise - noise.mean(axis=0)) / noise.std(axis=0)


def _apply_backlash(positions, half_width_rad):
    """Return link positions that stay still until `positions` has moved `half_width_rad` away from them."""
    links = positions.copy()
    for row in range(1, len(positions)):
        links[row] = np.minimum(
            np.maximum(links[row - 1], positions[row] - half_width_rad), positions[row] + half_width_rad
        )
    return links
