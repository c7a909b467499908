"""Concatenates and cuts videos by copying their packets, without re-encoding."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from clapboard.common.files.operations import carry_over_file
from clapboard.dataset.video.container import (
    compute_frame_rate,
    get_packet_time_s,
    iter_packets,
    open_video,
    translate_video_errors,
)
from clapboard.errors import ClapboardError

if TYPE_CHECKING:
    from av import Packet
    from av.video.stream import VideoStream


def concatenate_videos(sources: Iterable[Path | BinaryIO], output_path: Path, fps: float) -> None:
    """Write the MP4 `sources` to `output_path` as one video. They must have equal encoder settings and no B-frames."""

    def iter_source_packets() -> "Iterator[Packet[VideoStream]]":
        for source in sources:
            error_context = translate_video_errors(source) if isinstance(source, Path) else nullcontext()
            with error_context, open_video(source) as container:
                yield from (packet for packet in container.demux(video=0) if packet.size)

    remux_packets(iter_source_packets(), output_path, fps)


def can_concatenate(first_path: Path, second_path: Path) -> bool:
    """Return whether the two videos have equal codec parameters and no B-frames, as `concatenate_videos` requires."""
    with translate_video_errors(first_path), open_video(first_path) as container:
        codec_context = container.streams.video[0].codec_context
        extradata, has_b_frames = codec_context.extradata, codec_context.has_b_frames
    with translate_video_errors(second_path), open_video(second_path) as container:
        return container.streams.video[0].codec_context.extradata == extradata and not has_b_frames


def extract_frames(path: Path, start_s: float, frame_count: int, output_path: Path, fps: float) -> None:
    """Copy `frame_count` frames from the keyframe at `start_s` to `output_path`.

    `path` must belong to a dataset that is being replaced, because a whole file is carried over as a hard link.
    Raises ClapboardError if the frames are not stored in presentation order, starting with a keyframe.
    """
    first_frame, frame_rate = round(start_s * fps), float(compute_frame_rate(fps))
    with translate_video_errors(path), open_video(path) as container:
        is_whole_file = first_frame == 0 and container.streams.video[0].frames == frame_count
    if is_whole_file:
        carry_over_file(path, output_path)
        return

    def iter_validated_packets() -> "Iterator[Packet[VideoStream]]":
        """Yield `frame_count` packets. Raise unless they start at a keyframe and are in presentation order."""
        copied_count = 0
        for packet in iter_packets(path, first_frame / frame_rate, frame_count, frame_rate):
            is_in_order = round(get_packet_time_s(packet) * frame_rate) == first_frame + copied_count
            if not is_in_order or (copied_count == 0 and not packet.is_keyframe):
                break
            yield packet
            copied_count += 1
        if copied_count < frame_count:
            raise ClapboardError(
                f"{path} does not hold {frame_count} frames in order from a keyframe at {start_s:g} s, so that "
                "episode cannot be copied.",
                advice="Export its recording again.",
            )

    remux_packets(iter_validated_packets(), output_path, fps)


def remux_packets(packets: "Iterable[Packet[VideoStream]]", output_path: Path, fps: float) -> None:
    """Write `packets` to an MP4 file, with timestamps from 0 at a constant `fps` in the time base that LeRobot uses."""
    import av

    time_base = 1 / compute_frame_rate(fps)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    # An existing file may be a hard link into the dataset that is being replaced, which writing into it would modify.
    output_path.unlink(missing_ok=True)
    with av.open(str(output_path), "w", format="mp4", options={"movflags": "faststart"}) as container:
        output_stream = extradata = None
        for frame_index, packet in enumerate(packets):
            input_stream = cast("VideoStream", packet.stream)
            if output_stream is None:
                output_stream = container.add_stream_from_template(input_stream, opaque=True)
                output_stream.time_base = time_base
                extradata = input_stream.codec_context.extradata
            elif packet.is_keyframe and input_stream.codec_context.extradata != extradata:
                raise ClapboardError(
                    f"The videos for {output_path.name} differ in size or encoder, so they cannot be joined."
                )
            packet.stream = output_stream
            packet.time_base = time_base
            packet.pts = packet.dts = frame_index
            packet.duration = 1
            container.mux_one(packet)
