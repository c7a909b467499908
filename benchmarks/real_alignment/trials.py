"""Measure latencies as export does, on recordings of real episodes."""

from dataclasses import replace

from clapboard.rig.calibration import Calibration
from clapboard.timeline.latency.measure import measure_recordings
from clapboard.timeline.latency.selection import combine_measurements, select_latencies
from tests.support.worlds.recordings import load_timeline


def measure_recording(path):
    """Return the `Latency` of each camera that an export of only the recording at `path` applies."""
    return _measure_timeline(load_timeline(path))


def measure_pooled(paths):
    """Return each camera's combined `Latency`, and those that one export of all `paths` applies to each recording."""
    timelines = [load_timeline(path) for path in paths]
    measurements = measure_recordings(timelines, worker_count=1)
    applied = select_latencies(measurements, [timeline.rig for timeline in timelines], [Calibration()] * len(paths))
    combined = {camera: combine_measurements([cameras[camera] for cameras in measurements]) for camera in applied[0]}
    return combined, applied


def measure_mismatches(video_path, joint_paths):
    """Return the `Latency` of each camera of `video_path` against the joints of each of `joint_paths`."""
    timeline = load_timeline(video_path)
    return [_measure_timeline(_replace_joints(timeline, load_timeline(path))) for path in joint_paths]


def _measure_timeline(timeline):
    (latencies,) = select_latencies(measure_recordings([timeline], worker_count=1), [timeline.rig], [Calibration()])
    return latencies


def _replace_joints(timeline, other):
    """Return `timeline` with the state and action of `other`, moved so that both episodes start together."""
    offset_ns = timeline.recording.start_ns - other.recording.start_ns
    numeric = {
        feature: tuple(replace(series, capture_ns=series.capture_ns + offset_ns) for series in all_series)
        for feature, all_series in other.numeric.items()
    }
    return replace(timeline, numeric=numeric)
