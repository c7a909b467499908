"""Lists the time, keyframe flag and packet size of every frame in an MP4 file, without decoding it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clapboard.common.arrays import Bools, Floats, Ints
from clapboard.dataset.video.container import open_video, translate_video_errors

if TYPE_CHECKING:
    from av import Packet
    from av.video.stream import VideoStream

# No codec starts a packet with this many zero bytes, but a block that the disk lost does.
ZERO_PREFIX_BYTES = 4


@dataclass(frozen=True)
class FrameIndex:
    """The frames of one video. Each array has one entry per frame, in presentation order."""

    # (width, height) in pixels.
    frame_size: tuple[int, int]
    codec: str
    times_s: Floats
    is_keyframe: Bools
    # In bytes. It is 0 for a packet that is truncated or zero-filled.
    packet_sizes: Ints


def scan_frame_index(path: Path) -> FrameIndex:
    """Build the index by reading every packet of the file, which also detects truncated and zero-filled packets.

    Raises CorruptDatasetError if the file is missing or is not an MP4 video.
    """
    with translate_video_errors(path), open_video(path) as container:
        stream = container.streams.video[0]
        frames = [
            (packet.pts or 0, packet.is_keyframe, packet.size if _is_packet_intact(packet) else 0)
            for packet in container.demux(stream)
            if packet.size and not packet.is_discard
        ]
        return _build_frame_index(stream, sorted(frames))


def read_frame_index(path: Path) -> FrameIndex:
    """Build the index from the file's sample table, without reading its packets. Zero-filled packets go undetected.

    Falls back to `scan_frame_index` if the table does not describe the frames as they are presented.
    """
    with translate_video_errors(path), open_video(path) as container:
        stream = container.streams.video[0]
        # PyAV 15, which LeRobot requires, does not expose the table.
        entries = list(getattr(stream, "index_entries", ()))
        # The table has decoding times, which equal presentation times only without B-frames or an edit list.
        if entries and entries[0].timestamp == stream.start_time == 0 and not stream.codec_context.has_b_frames:
            frames = [(entry.timestamp, entry.is_keyframe, entry.size) for entry in entries if not entry.is_discard]
            is_truncated = entries[-1].pos + entries[-1].size > container.size
            if len(frames) == stream.frames and not is_truncated:
                return _build_frame_index(stream, frames)
    return scan_frame_index(path)


def _is_packet_intact(packet: "Packet[VideoStream]") -> bool:
    return not packet.is_corrupt and any(memoryview(packet)[:ZERO_PREFIX_BYTES])


def _build_frame_index(stream: "VideoStream", frames: list[tuple[int, bool, int]]) -> FrameIndex:
    """Build the index of `stream` from one (timestamp in its time base, is keyframe, packet size) tuple per frame."""
    timestamps, keyframe_flags, packet_sizes = np.array(frames, np.int64).reshape(-1, 3).T
    codec_context = stream.codec_context
    return FrameIndex(
        frame_size=(codec_context.width, codec_context.height),
        codec=codec_context.codec.canonical_name,
        times_s=np.asarray(timestamps * float(stream.time_base or 0), np.float64),
        is_keyframe=keyframe_flags > 0,
        packet_sizes=packet_sizes,
    )
