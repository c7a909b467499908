"""Reads a clip as the packets that its video file holds, so that it can be copied without re-encoding."""

from collections.abc import Iterator
from typing import cast

import av
from av.video.stream import VideoStream

from clapboard.dataset.lerobot.layout import TIMESTAMP_TOLERANCE_S
from clapboard.dataset.video.clips import FileClip, VideoClip, is_bt601_yuv420
from clapboard.dataset.video.container import get_packet_time_s, iter_packets


def find_copyable_codec(clip: FileClip) -> str | None:
    """Return the codec of `clip`, such as "av1", if its packets can be copied unchanged. Otherwise return None.

    Copying requires a keyframe at the first row, one packet per row, no B-frames, and depth or BT.601 4:2:0 color.
    """
    if not isinstance(clip, VideoClip):
        return None
    first_frame = next(clip.slice_rows(0, 1).iter_video_frames(), None)
    if first_frame is None or not (clip.shape.depth or is_bt601_yuv420(first_frame)):
        return None
    codec, packet_count = None, 0
    for packet in iter_clip_packets(clip):
        if packet_count == 0:
            if not packet.is_keyframe:
                return None
            codec = cast(VideoStream, packet.stream).codec_context.codec.canonical_name
        time_error_s = get_packet_time_s(packet) - clip.get_row_time_s(clip.start + packet_count)
        if packet.pts != packet.dts or abs(time_error_s) > TIMESTAMP_TOLERANCE_S:
            return None
        packet_count += 1
    return codec if packet_count == len(clip) else None


def iter_clip_packets(clip: VideoClip) -> "Iterator[av.Packet[VideoStream]]":
    """Yield at most one packet per row of `clip`. A packet is valid only until the iterator ends."""
    return iter_packets(clip.path, clip.get_row_time_s(clip.start), len(clip), clip.fps)
