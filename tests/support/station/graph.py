"""Builds a `GraphSnapshot` without ROS."""

import numpy as np

from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.serializer import generate_schema_text
from clapboard.station.graph_snapshot import Endpoint, GraphSnapshot
from clapboard.station.topic_sample import TopicSample
from tests.support.bags import to_timestamp_ns


def build_snapshot(bag, end_s=3.0, **fields):
    """Return the snapshot of a graph in which one best-effort node published the messages of `bag` until `end_s`."""
    samples, publishers = {}, {}
    for name, type_name in bag.types.items():
        payloads = [payload for _, topic, payload in bag.messages if topic == name]
        receive_ns = np.array([receive_ns for receive_ns, topic, _ in bag.messages if topic == name], np.int64)
        decoder = LiveDecoder(type_name, generate_schema_text(type_name, bag.definitions))
        stamp_ns = decoder.read_stamps_ns(payloads) if payloads else None
        samples[name] = TopicSample(name, type_name, receive_ns, payloads, decoder, stamp_ns=stamp_ns)
        publishers[name] = [Endpoint("driver", type_name, is_reliable=False, is_transient_local=False)]
    return GraphSnapshot(end_ns=to_timestamp_ns(end_s), publishers=publishers, samples=samples, **fields)
