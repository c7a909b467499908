"""Replays a BagBuilder through the live aligner, on a simulated clock."""

from collections import deque

import numpy as np

from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.serializer import generate_schema_text
from clapboard.timeline.live import LiveAligner
from tests.support.bags import make_sample_times, to_timestamp_ns


def replay_bag(bag, aligner, polls_s):
    """Feed `bag` to `aligner`, polling at `polls_s`. Returns (poll_ns, row) for each row."""
    decoders = {
        topic: LiveDecoder(name, generate_schema_text(name, bag.definitions)) for topic, name in bag.types.items()
    }
    pending, polled_rows = deque(bag.get_sorted_messages()), []
    for poll_ns in map(to_timestamp_ns, polls_s):
        while pending and pending[0][0] <= poll_ns:
            receive_ns, topic, payload = pending.popleft()
            aligner.add(topic, decoders[topic], [payload], [receive_ns])
        polled_rows += [(poll_ns, row) for row in aligner.poll_rows(poll_ns)]
    return polled_rows


def build_verified_rows(bag, timeline, start_s, end_s):
    """Return the exported rows from `start_s` to `end_s`, after asserting that the live aligner gives the same."""
    rig = timeline.rig
    exported = timeline.build_rows(to_timestamp_ns(start_s), to_timestamp_ns(end_s), rig.fps)
    aligner = LiveAligner(rig)
    live_rows = {row.time_ns: row for _, row in replay_bag(bag, aligner, make_sample_times(end_s + 0.2, 10))}
    for feature, values in exported.values.items():
        if not rig.uses_next_state(feature):
            live_values = [live_rows[time_ns].values[feature] for time_ns in exported.time_ns.tolist()]
            np.testing.assert_allclose(live_values, values, rtol=0, atol=1e-9)
            assert aligner.get_column_names(feature) == timeline.get_column_names(feature)
    return exported


def get_row_times_s(rows):
    """Return the times of `rows` in seconds after START_NS."""
    return (rows.time_ns - to_timestamp_ns(0)) / 1e9
