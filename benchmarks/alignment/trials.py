"""Record one world under several timestamp models, and align it with Clapboard and with two baselines."""

import os
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.alignment.worlds import load_world
from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.rig.calibration import Calibration, Latency
from clapboard.timeline.latency.measure import measure_latencies
from clapboard.timeline.latency.result import LagEstimate
from clapboard.timeline.latency.selection import select_latencies
from tests.support.bags import START_NS
from tests.support.worlds.recordings import CAMERA, TimestampModel, load_timeline, record_world

# The parameters of ApproximateTimeSynchronizer.
SLOP_S = 0.02
QUEUE_SIZE = 30

# Case name -> a function from an rng to a timestamp model.
TIMESTAMP_CASES = {
    "true": lambda rng: TimestampModel(delay_s=rng.uniform(0.002, 0.2)),
    "late": lambda rng: TimestampModel(latency_s=rng.uniform(0.03, 0.15)),
    "early": lambda rng: TimestampModel(latency_s=-rng.uniform(0, 1), delay_s=rng.uniform(0.03, 0.1)),
    "drifting": lambda rng: TimestampModel(
        delay_s=rng.uniform(0.01, 0.1),
        offset_s=rng.uniform(2, 9) * rng.choice([-1, 1]),
        drift=rng.uniform(-0.002, 0.002),
    ),
    "unstamped": lambda rng: TimestampModel(delay_s=rng.uniform(0.01, 0.1), jitter_s=0.003, has_stamps=False),
}


class WorldJob(NamedTuple):
    """The trials to run on one world: keys of WORLD_FACTORIES and TIMESTAMP_CASES."""

    world_name: str
    seed: int
    case_names: tuple[str, ...]
    runs_message_filters: bool


@dataclass(frozen=True)
class Trial:
    """One world under one timestamp model. An error is |exposure time - true time of the paired state|, per row."""

    world_name: str
    seed: int
    case_name: str
    timestamps: TimestampModel
    latency: Latency
    estimate: LagEstimate
    clapboard_errors_ms: np.ndarray
    # With clocks fitted, but no latency applied.
    uncorrected_errors_ms: np.ndarray
    nearest_stamp_errors_ms: np.ndarray
    # One per matched set, or None if ApproximateTimeSynchronizer was not run.
    message_filters_errors_ms: np.ndarray | None


def has_message_filters():
    """Return whether ApproximateTimeSynchronizer can be imported."""
    return bool(find_spec("message_filters") and find_spec("rclpy"))


def run_world_trials(job):
    """Return one `Trial` for each case of the `WorldJob`, measured with a cache that only they share."""
    world = load_world(job.world_name, job.seed)
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, XDG_CACHE_HOME=directory):
        rng = np.random.default_rng([job.seed, *job.world_name.encode()])
        return [
            _run_trial(job, world, name, TIMESTAMP_CASES[name](rng), Path(directory) / name) for name in job.case_names
        ]


def _run_trial(job, world, case_name, timestamps, directory):
    exposure_ns = START_NS + np.round(world.exposures_s * NS_PER_S).astype(np.int64)
    timeline = load_timeline(record_world(world, directory, timestamps))
    measurements = measure_latencies(timeline)
    (latencies,) = select_latencies([measurements], [timeline.rig], [Calibration()])
    camera_times, joint_times = (timeline.recording.topics[topic].times for topic in ("/cam", "/joint_states"))
    message_filters_errors_ms = None
    if job.runs_message_filters:
        message_filters_errors_ms = _compute_message_filters_errors_ms(camera_times, joint_times, exposure_ns)
    return Trial(
        world_name=job.world_name,
        seed=job.seed,
        case_name=case_name,
        timestamps=timestamps,
        latency=latencies[CAMERA],
        estimate=measurements[CAMERA].estimate,
        clapboard_errors_ms=_compute_row_errors_ms(timeline.with_latencies(latencies), exposure_ns),
        uncorrected_errors_ms=_compute_row_errors_ms(timeline, exposure_ns),
        nearest_stamp_errors_ms=_compute_nearest_stamp_errors_ms(camera_times, joint_times, exposure_ns),
        message_filters_errors_ms=message_filters_errors_ms,
    )


def _compute_row_errors_ms(timeline, exposure_ns):
    """Return each row's error. The joints' stamps are exact, so a row's time is the true time of its state."""
    rows = timeline.build_rows(timeline.start_ns, timeline.end_ns, timeline.rig.fps)
    return np.abs(rows.time_ns - exposure_ns[rows.frames[CAMERA]]) / NS_PER_MS


def _compute_nearest_stamp_errors_ms(camera_times, joint_times, exposure_ns):
    """Return the errors of pairing each frame with the state nearest to its stamp, or to its arrival if it has none."""
    frame_ns = np.where(camera_times.stamp_ns > 0, camera_times.stamp_ns, camera_times.receive_ns)
    nearest_indexes = np.abs(frame_ns[:, None] - joint_times.stamp_ns).argmin(axis=1)
    return np.abs(joint_times.stamp_ns[nearest_indexes] - exposure_ns) / NS_PER_MS


def _compute_message_filters_errors_ms(camera_times, joint_times, exposure_ns):
    """Return the error of each set that ApproximateTimeSynchronizer matches, given the messages in arrival order."""
    from message_filters import ApproximateTimeSynchronizer, SimpleFilter
    from rclpy.time import Time

    inputs, errors_ns = [SimpleFilter(), SimpleFilter()], []
    synchronizer = ApproximateTimeSynchronizer(inputs, QUEUE_SIZE, SLOP_S)
    synchronizer.registerCallback(lambda image, state: errors_ns.append(image.true_ns - state.true_ns))
    streams = [(camera_times, exposure_ns), (joint_times, joint_times.stamp_ns)]
    arrivals = [
        (receive_ns, input_index, stamp_ns, true_ns)
        for input_index, (times, true_times_ns) in enumerate(streams)
        for receive_ns, stamp_ns, true_ns in np.column_stack([times.receive_ns, times.stamp_ns, true_times_ns]).tolist()
    ]
    for _, input_index, stamp_ns, true_ns in sorted(arrivals):
        header = SimpleNamespace(stamp=Time(nanoseconds=stamp_ns).to_msg())
        inputs[input_index].signalMessage(SimpleNamespace(header=header, true_ns=true_ns))
    return np.abs(errors_ns) / NS_PER_MS
