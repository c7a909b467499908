"""Read the topics that segmentation uses besides the features, with their times on the timeline."""

from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.errors import ClapboardError
from clapboard.rig.episodes import JumpSignal
from clapboard.rig.features import Source
from clapboard.timeline.timeline import Timeline

EMPTY_MESSAGE_TYPE = "std_msgs/msg/Empty"


class ScalarSignal(NamedTuple):
    """One number per message, in time order."""

    # Receive times, mapped onto the timeline.
    times_ns: Ints
    values: Floats


def read_scalar_signal(timeline: Timeline, source: Source) -> ScalarSignal:
    """Read `source`, which must select exactly one number. An Empty message has the value 1."""
    topic = timeline.recording.get_topic(source.topic)
    if topic.type_name == EMPTY_MESSAGE_TYPE or not len(topic):
        return ScalarSignal(timeline.map_receive_times(topic.times.receive_ns), np.ones(len(topic)))
    data = timeline.recording.read_numeric_source(source)
    if len(data.names) != 1:
        raise ClapboardError(
            f"{source.topic} has {len(data.names)} numeric fields ({', '.join(data.names)}); segmentation needs one.",
            f"Select it in the rig's episodes section, as in {{topic: {source.topic}, fields: [PATH]}}.",
        )
    (stream,) = data.streams
    times_ns = timeline.map_receive_times(stream.times.receive_ns)
    order = np.argsort(times_ns, kind="stable")
    return ScalarSignal(times_ns[order], stream.values[order, 0])


def find_jumps(timeline: Timeline, signal: JumpSignal) -> Ints:
    """Return [jumps, 2]: the times of each two consecutive messages in which a column differs by over `signal.by`."""
    feature_series = [
        series for key in timeline.rig.sources for series in timeline.get_series(key) if series.topic == signal.topic
    ]
    jumps_ns = [np.empty((0, 2), np.int64)]
    for stream in timeline.recording.read_numeric_source(signal).streams:
        times_ns = timeline.map_receive_times(stream.times.receive_ns)
        # If the topic is also a feature, use its capture times, so that no row on either side contains the jump.
        for series in feature_series:
            _, stream_indexes, series_indexes = np.intersect1d(
                stream.times.message_index, series.message_index, return_indices=True
            )
            times_ns[stream_indexes] = series.capture_ns[series_indexes]
        indexes = np.flatnonzero(np.abs(np.diff(stream.values, axis=0)).max(axis=1) > signal.by)
        jumps_ns.append(np.stack([times_ns[indexes], times_ns[indexes + 1]], axis=1))
    return np.unique(np.concatenate(jumps_ns), axis=0)
