"""Decode H.264 and H.265 topics. Each message is one frame's Annex B packet, and depends on earlier packets."""

import re
import threading
from collections.abc import Iterator
from typing import Literal, NamedTuple

import av
from av.video.codeccontext import VideoCodecContext

from clapboard.images.decoding.ffmpeg import open_decoder

_START_CODE = b"\0\0\1"
_NAL_UNIT_START = re.compile(_START_CODE + b"(?=..)", re.DOTALL)
# NAL unit types by codec. A closed keyframe is an IDR or BLA picture.
_SLICE_TYPES = {"h264": range(6), "hevc": range(32)}
_CLOSED_KEYFRAME_TYPES = {"h264": range(5, 6), "hevc": range(16, 21)}
_PARAMETER_SET_TYPES = {"h264": {7, 8}, "hevc": {32, 33, 34}}
# An open keyframe is a CRA picture in H.265, and is marked by a recovery-point SEI message in H.264.
_HEVC_CRA_TYPE = 21
_H264_SEI_TYPE = 6
_SEI_RECOVERY_POINT = 6

# FFmpeg conceals a missing reference frame or a corrupt slice, and reports it only in its log, with these prefixes.
_MISSING_REFERENCE_PREFIXES = ("Frame num gap", "Could not find ref")
_CORRUPT_SLICE_PREFIXES = ("concealing", "error while decoding", "decode_slice_header error")
# FFmpeg's log level is global to the process.
_LOG_LEVEL_LOCK = threading.Lock()


class _NalUnit(NamedTuple):
    unit_type: int
    # Without the start code.
    data: bytes


class _DecodeResult(NamedTuple):
    frames: list[av.VideoFrame]
    is_corrupt: bool
    is_reference_missing: bool = False


class PacketDecoder:
    """Decodes packets in order. After a lost or corrupt packet, it outputs nothing until the next keyframe."""

    def __init__(self, codec: str, parameter_sets: bytes = b"") -> None:
        """`codec` is "h264" or "hevc". Pass `parameter_sets` if the encoder sent them only in an earlier packet."""
        self.codec = codec
        self.parameter_sets = parameter_sets
        # None while waiting for a keyframe.
        self._context: VideoCodecContext | None = None

    def decode_packet(self, data: bytes, packet_index: int) -> list[av.VideoFrame]:
        """Decode `data`, and return the frames that are now complete. Each has its own packet's index as `pts`."""
        self.parameter_sets = extract_parameter_sets(data, self.codec) or self.parameter_sets
        frames: list[av.VideoFrame] = []
        if self._context:
            if _is_metadata_packet(data, self.codec):
                return []
            result = _decode_with_error_detection(self._context, data, packet_index)
            if not result.is_corrupt and not result.is_reference_missing:
                return result.frames
            frames = [frame for frame in result.frames + self.flush() if frame.pts != packet_index]
        if classify_keyframe(data, self.codec):
            self._context = open_decoder(self.codec)
            result = _decode_with_error_detection(self._context, self.parameter_sets + data, packet_index)
            if not result.is_corrupt:
                return frames + result.frames
            self._context = None
        return frames

    def flush(self) -> list[av.VideoFrame]:
        """Return the frames that are buffered for reordering. Decoding then resumes at a keyframe."""
        context, self._context = self._context, None
        try:
            return context.decode(None) if context else []
        except av.FFmpegError:
            return []


def classify_keyframe(data: bytes, codec: str) -> Literal["closed", "open"] | None:
    """Return the GOP type that the packet `data` starts, or None if decoding cannot start there.

    Frames just after an open keyframe may still refer to frames before it.
    """
    is_open = False
    for unit in _iter_nal_units(data, codec):
        if unit.unit_type in _CLOSED_KEYFRAME_TYPES[codec]:
            return "closed"
        if codec == "hevc":
            is_open |= unit.unit_type == _HEVC_CRA_TYPE
        else:
            is_open |= unit.unit_type == _H264_SEI_TYPE and unit.data[1] == _SEI_RECOVERY_POINT
    return "open" if is_open else None


def extract_parameter_sets(data: bytes, codec: str) -> bytes:
    """Return the parameter-set NAL units of `data` in Annex B format, or b"" unless all types are present."""
    units = [unit for unit in _iter_nal_units(data, codec) if unit.unit_type in _PARAMETER_SET_TYPES[codec]]
    if {unit.unit_type for unit in units} != _PARAMETER_SET_TYPES[codec]:
        return b""
    return b"".join(_START_CODE + unit.data for unit in units)


def _is_metadata_packet(data: bytes, codec: str) -> bool:
    """Return whether `data` is a well-formed packet without slices, such as one with only parameter sets."""
    has_slice = any(unit.unit_type in _SLICE_TYPES[codec] for unit in _iter_nal_units(data, codec))
    return not has_slice and data.startswith(b"\0\0")


def _iter_nal_units(data: bytes, codec: str) -> Iterator[_NalUnit]:
    for unit in _NAL_UNIT_START.split(data)[1:]:
        if len(unit) >= 2:
            yield _NalUnit(unit[0] & 0x1F if codec == "h264" else unit[0] >> 1 & 0x3F, unit)


def _decode_with_error_detection(context: VideoCodecContext, data: bytes, packet_index: int) -> _DecodeResult:
    """Decode one packet, and search FFmpeg's log for the errors that it concealed."""
    if not data:
        return _DecodeResult([], is_corrupt=True)
    packet = av.Packet(data)
    packet.pts = packet_index
    with _LOG_LEVEL_LOCK, av.logging.Capture() as log_records:
        previous_level, previous_skip_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.DEBUG)
        av.logging.set_skip_repeated(False)
        try:
            frames = context.decode(packet)
        except av.FFmpegError:
            return _DecodeResult([], is_corrupt=True)
        finally:
            av.logging.set_level(previous_level)
            av.logging.set_skip_repeated(previous_skip_repeated)
    return _DecodeResult(
        frames,
        is_corrupt=any(text.startswith(_CORRUPT_SLICE_PREFIXES) for _, _, text in log_records),
        is_reference_missing=any(text.startswith(_MISSING_REFERENCE_PREFIXES) for _, _, text in log_records),
    )
