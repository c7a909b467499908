"""Opens MP4 files and reads their packets. PyAV is imported on first use, so an export from cached video skips it."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from clapboard.dataset.errors import translate_read_errors

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video.stream import VideoStream

# The denominator of the NTSC rates, such as 30000/1001.
MAX_FRAME_RATE_DENOMINATOR = 1001


def compute_frame_rate(fps: float) -> Fraction:
    """Return `fps` as the fraction that a video stream stores."""
    return Fraction(fps).limit_denominator(MAX_FRAME_RATE_DENOMINATOR)


@contextmanager
def translate_video_errors(path: Path) -> Iterator[None]:
    """Convert an FFmpeg, I/O or parsing error that the block raises to a `CorruptDatasetError` that names `path`."""
    import av

    with translate_read_errors(path):
        try:
            yield
        except FileNotFoundError:
            raise
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from None


def open_video(source: Path | BinaryIO) -> "InputContainer":
    """Open an MP4 file for reading. Raises ValueError if it has no video stream.

    The format is fixed and the path is absolute, so that FFmpeg never takes a file for a playlist or a name for a URL.
    """
    import av

    container = av.open(str(source.absolute()) if isinstance(source, Path) else source, "r", format="mp4")
    if not container.streams.video:
        container.close()
        raise ValueError("it holds no video")
    return container


def iter_packets(path: Path, start_s: float, max_count: int, fps: float) -> "Iterator[Packet[VideoStream]]":
    """Yield up to `max_count` packets in decoding order, starting with that of the frame at `start_s`.

    A packet is valid only until the iterator ends.
    """
    frame_period_s = 1 / fps
    with translate_video_errors(path), open_video(path) as container:
        stream = container.streams.video[0]
        # A seek goes to the preceding keyframe. The margin keeps rounding from skipping a keyframe at `start_s`.
        container.seek(round((start_s + frame_period_s / 4) / float(stream.time_base or 1)), stream=stream)
        count = 0
        for packet in container.demux(stream):
            if count == max_count or not packet.size:
                return
            if get_packet_time_s(packet) > start_s - frame_period_s / 2:
                count += 1
                yield packet


def get_packet_time_s(packet: "Packet[VideoStream]") -> float:
    """Return the presentation time of `packet` in seconds."""
    return (packet.pts or 0) * packet.time_base.numerator / packet.time_base.denominator
