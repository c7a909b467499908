"""Serve a recorded camera's frames as JPEG, cropped and resized as export stores them."""

import threading
from collections.abc import Iterator

from clapboard.common.arrays import Pixels
from clapboard.images.convert import convert_to_jpeg, encode_jpeg
from clapboard.images.headers import PACKET_CODECS, UnreadableImageError
from clapboard.images.recorded_clip import RecordedClip, build_recorded_clip, read_rgb_frame
from clapboard.images.stream_info import read_stream_info
from clapboard.recording.image_reader import read_images
from clapboard.timeline.tracks import CameraTrack

# A video topic's decoder stays open for this many frames, so that playback does not restart at a keyframe for each.
DECODER_CLIP_FRAME_COUNT = 90


class JpegFrameReader:
    """Random access to the frames of one camera track. It is thread-safe."""

    def __init__(self, track: CameraTrack) -> None:
        self.track = track
        self._lock = threading.Lock()
        # For a video topic: the clip that is being decoded, its frame iterator, and the indexes that remain in it.
        self._decoder: tuple[RecordedClip, Iterator[Pixels]] | None = None
        self._remaining_indexes = range(0)

    def read_jpeg(self, index: int) -> bytes:
        """Return the frame at `index` of the track's `capture_ns`. Raises UnreadableImageError if that fails."""
        track = self.track
        if not 0 <= index < len(track.frame_indexes):
            raise UnreadableImageError(f"{track.topic} has no image {index}.")
        frame_index, codec = int(track.frame_indexes[index]), read_stream_info(track.stream).codec
        if codec == "mjpeg":
            (message,) = read_images(track.stream.refs.select_frames(slice(frame_index, frame_index + 1)))
            return convert_to_jpeg(message, track.camera)
        if codec not in PACKET_CODECS:
            return encode_jpeg(read_rgb_frame(track.stream, track.camera, frame_index))
        with self._lock:
            return encode_jpeg(self._decode_video_frame(index))

    def _decode_video_frame(self, index: int) -> Pixels:
        """Advance the open decoder to `index`, or start a new clip there if it has passed or cannot reach it."""
        # Cleared first, so that an exception invalidates the decoder.
        track, indexes, self._remaining_indexes = self.track, self._remaining_indexes, range(0)
        if self._decoder is None or index not in indexes:
            indexes = range(index, min(index + DECODER_CLIP_FRAME_COUNT, len(track.frame_indexes)))
            clip = build_recorded_clip(track.stream, track.camera, track.frame_indexes[indexes.start : indexes.stop])
            self._decoder = clip, clip.rgb_frames()
        clip, frames = self._decoder
        for _ in range(indexes.start, index + 1):
            rgb = next(frames)
        self._remaining_indexes = range(index + 1, indexes.stop)
        if track.frame_indexes[index] in clip.corrupt_frames:
            raise UnreadableImageError(f"Frame {track.frame_indexes[index]} of {track.topic} is corrupt.")
        return rgb
