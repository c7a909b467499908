"""Score idle segmentation on recordings with known episodes: simulated ones, and real motion between added rests."""

from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import SegmentationSettings
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.bags import BagBuilder, to_timestamp_ns
from tests.support.episodes.takes import load_timeline

RATE_HZ = 30
BOUNDARY_TOLERANCE_S = 0.2
# One count of a 12-bit encoder, as on hobby servos.
ENCODER_STEP_RAD = 2 * np.pi / 4096
REST_RANGE_S = (2.5, 6.0)


class SegmentationScore(NamedTuple):
    episode_count: int
    # Episodes for which a take has both boundaries within BOUNDARY_TOLERANCE_S.
    detected_count: int
    # Takes that overlap no episode, or that are the second in one episode.
    spurious_count: int


def load_real_episodes(samples, feature="action"):
    """Return three Reachy 2 episodes of ten seconds from the sample directory, each [frames, 19] in radians."""
    table = pq.read_table(next((samples / "lerobot").glob("*/data/*/*.parquet")))
    values, episode_indexes = np.array(table[feature].to_pylist()), np.array(table["episode_index"].to_pylist())
    return [values[episode_indexes == index] for index in np.unique(episode_indexes)]


def quantize_values(values, rng, jitter_counts=0.5, step=ENCODER_STEP_RAD):
    """Return `values` as an encoder reads them: with normal noise of `jitter_counts`, in multiples of `step`."""
    return np.rint(values / step + rng.normal(0, jitter_counts, values.shape)) * step


def record_motion_timeline(directory, action, field="position", state=None, episodes_section="{}"):
    """Record `action` and optionally `state`, both [samples, joints] at RATE_HZ, and return the timeline."""
    names, times_s = [f"j{column}" for column in range(action.shape[1])], np.arange(len(action)) / RATE_HZ
    bag = BagBuilder().add_joint_states("/command", times_s, names, action, field)
    features = f"action: {{topic: /command, joints: {names}, field: {field}}}"
    if state is not None:
        bag.add_joint_states("/state", times_s, names, state)
        features += f", observation.state: {{topic: /state, joints: {names}}}"
    return load_timeline(bag.write_recording(directory, f"features: {{{features}}}\nepisodes: {episodes_section}"))


def score_simulated_motion(directory, episode_count, seed, noise_rad=0.001):
    """Score a PushCube recording with joint noise of `noise_rad`."""
    outcomes = np.random.default_rng(seed).choice(["success", "failed"], episode_count).tolist()
    truth = synthesize(directory, Scenario(outcomes, rest_s=2.5, seed=seed, cameras=(), joint_noise_rad=noise_rad))
    return _score_timeline(load_timeline(directory), [(take.start_ns, take.end_ns) for take in truth.takes])


def score_real_motion(directory, episode_count, seed, episodes, scale=1.0, jitter_counts=0.5):
    """Score random clips of `episodes`, read by a 12-bit encoder and multiplied by `scale`."""
    rng = np.random.default_rng(seed)
    values, intervals_s = _join_with_rests(_iter_real_clips(episodes, episode_count, rng), rng)
    return _score_action(directory, scale * quantize_values(values, rng, jitter_counts), intervals_s)


def score_real_velocities(directory, episode_count, seed, episodes, noise_rad_per_s=0.002):
    """Score random clips of `episodes`, differentiated to velocity commands."""
    rng = np.random.default_rng(seed)
    values, intervals_s = _join_with_rests(_iter_real_clips(episodes, episode_count, rng), rng)
    velocities = np.diff(values, axis=0, append=values[-1:]) * RATE_HZ
    return _score_action(directory, rng.normal(velocities, noise_rad_per_s), intervals_s, field="velocity")


def score_gripper_motion(directory, episode_count, seed, gripper_range, arm_scale=1.0):
    """Score episodes in which only a gripper moves, from 0 to `gripper_range`. The arm's unit is `arm_scale`."""
    rng = np.random.default_rng(seed)
    clips = _iter_gripper_clips(episode_count, rng, gripper_range)
    values, intervals_s = _join_with_rests(clips, rng, np.r_[rng.uniform(-2, 2, 6), 0])
    arm = arm_scale * quantize_values(values[:, :6], rng)
    gripper = quantize_values(values[:, 6], rng, step=gripper_range / 1000)
    return _score_action(directory, np.c_[arm, gripper], intervals_s)


def _iter_real_clips(episodes, clip_count, rng):
    """Yield complete episodes and random parts of them, half of each in reverse."""
    for _ in range(clip_count):
        clip = episodes[rng.integers(len(episodes))]
        if rng.random() < 0.5:
            length = rng.integers(2 * RATE_HZ, len(clip))
            clip = clip[rng.integers(len(clip) - length + 1) :][:length]
        yield clip[::-1] if rng.random() < 0.5 else clip


def _iter_gripper_clips(clip_count, rng, gripper_range):
    """Yield clips of six constant joints, and a gripper that closes and opens a few times with short pauses."""
    for _ in range(clip_count):
        widths = [0.0]
        for stroke in range(2 * rng.integers(1, 4)):
            target_width = 0.0 if stroke % 2 else rng.uniform(0.6, 1) * gripper_range
            widths += [widths[-1]] * (rng.integers(RATE_HZ) if stroke else 0)
            widths += list(np.linspace(widths[-1], target_width, rng.integers(8, 25))[1:])
        yield np.c_[np.zeros((len(widths), 6)), widths]


def _join_with_rests(clips, rng, pose=None):
    """Return `clips` with a rest around each, offset to be continuous from `pose`, and their intervals in seconds."""
    parts, intervals_s = [], []
    for clip in [*clips, None]:
        pose = clip[0] if pose is None else pose
        parts.append(np.tile(pose, (round(rng.uniform(*REST_RANGE_S) * RATE_HZ), 1)))
        if clip is not None:
            start_index = sum(map(len, parts))
            parts.append(clip - clip[0] + pose)
            intervals_s.append((start_index / RATE_HZ, (start_index + len(clip) - 1) / RATE_HZ))
            pose = parts[-1][-1]
    return np.concatenate(parts), intervals_s


def _score_action(directory, action, intervals_s, **options):
    intervals_ns = [(to_timestamp_ns(start_s), to_timestamp_ns(end_s)) for start_s, end_s in intervals_s]
    return _score_timeline(record_motion_timeline(directory, action, **options), intervals_ns)


def _score_timeline(timeline, intervals_ns):
    """Compare default idle segmentation with the true episodes, `intervals_ns`."""
    takes = segment_recording(timeline, SegmentationSettings(segment="idle")).takes
    tolerance_ns = BOUNDARY_TOLERANCE_S * 1e9
    detected_count = sum(
        any(max(abs(take.start_ns - start_ns), abs(take.end_ns - end_ns)) <= tolerance_ns for take in takes)
        for start_ns, end_ns in intervals_ns
    )
    overlapped_intervals = {
        next(((start, end) for start, end in intervals_ns if take.start_ns < end and take.end_ns > start), None)
        for take in takes
    } - {None}
    return SegmentationScore(len(intervals_ns), detected_count, len(takes) - len(overlapped_intervals))
