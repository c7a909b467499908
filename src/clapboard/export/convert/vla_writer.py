"""Writes one episode as a Robo-DM trajectory: a Matroska file with one stream per feature, timed in milliseconds.

The format stores images as video packets and every other value as a pickle. Clapboard never reads these files.
"""

import heapq
import pickle
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.stream import Stream
from av.video.stream import VideoStream

from clapboard.dataset.model import Episode
from clapboard.dataset.video.clips import VideoClip
from clapboard.dataset.video.packets import iter_clip_packets

TIME_BASE = Fraction(1, 1000)
# Fixed, so that the output does not depend on the Python version.
PICKLE_PROTOCOL = 4


class _PickledFeature(NamedTuple):
    dtype: str
    # Of one row.
    shape: tuple[int, ...]
    rows: Iterable[object]


def write_vla(path: Path, episode: Episode, videos: Mapping[str, VideoClip], fps: float) -> None:
    """Write `episode` to `path`. `videos` has a clip for each camera to include, and its packets must be copyable."""
    times_s = np.arange(episode.length) / fps
    # Lists unpickle under any NumPy version, and arrays do not.
    features = {
        key: _PickledFeature(str(values.dtype), values.shape[1:], (row.tolist() for row in values))
        for key, values in episode.values.items()
    }
    features["timestamp"] = _PickledFeature("float64", (), times_s.tolist())
    features["language_instruction"] = _PickledFeature("str", (), episode.row_tasks or [episode.task] * episode.length)
    times_ms = np.rint(times_s * 1000).astype(int).tolist()

    with av.open(str(path.absolute()), "w", format="matroska") as container:
        packet_iterators = []
        for key, clip in videos.items():
            packets = iter_clip_packets(clip)
            first_packet = next(packets)
            video_stream = container.add_stream_from_template(cast(VideoStream, first_packet.stream), opaque=True)
            _configure_stream(video_stream, key, "uint8", (clip.shape.height, clip.shape.width, 3))
            packet_iterators.append(_assign_timestamps(video_stream, chain([first_packet], packets), times_ms))
        for key, (dtype, shape, rows) in features.items():
            stream = container.add_stream("rawvideo")
            _configure_stream(stream, key, dtype, shape)
            packet_iterators.append(_assign_timestamps(stream, map(_build_pickle_packet, rows), times_ms))
        for packet in heapq.merge(*packet_iterators, key=lambda packet: packet.pts or 0):
            container.mux_one(packet)


def _configure_stream(stream: Stream, key: str, dtype: str, shape: tuple[int, ...]) -> None:
    """Set the time base of `stream`, and the metadata from which Robo-DM reads the feature's name and type."""
    stream.time_base = TIME_BASE
    stream.metadata["FEATURE_NAME"] = key.replace(".", "/")
    # Robo-DM drops the last character before it parses the shape.
    stream.metadata["FEATURE_TYPE"] = f"dtype={dtype}; shape={shape})"


def _build_pickle_packet(value: object) -> "av.Packet[Any]":
    packet = av.Packet(pickle.dumps(value, PICKLE_PROTOCOL))
    packet.is_keyframe = True
    return packet


def _assign_timestamps(
    stream: Stream, packets: "Iterable[av.Packet[Any]]", times_ms: list[int]
) -> "Iterator[av.Packet[Any]]":
    """Yield each of `packets`, assigned to `stream` with the corresponding entry of `times_ms` as its timestamp."""
    for packet, time_ms in zip(packets, times_ms, strict=True):
        packet.stream = stream
        packet.time_base = TIME_BASE
        packet.pts = packet.dts = time_ms
        packet.duration = 0
        yield packet
