"""Compares the cameras of a growing recording with their reference views, and stores those that are missing."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.images.convert import encode_jpeg
from clapboard.images.frame_reader import FrameReader
from clapboard.images.geometry import Geometry
from clapboard.images.image import Image
from clapboard.images.stream_info import read_stream_info
from clapboard.images.thumbnails import iter_gray_thumbnails
from clapboard.images.views.comparison import compare_views
from clapboard.images.views.view import VIEW_FRAME_COUNT, VIEW_WIDTH_PX, View, build_view
from clapboard.messages.streams import ImageMessage, ImageStream
from clapboard.recording.reader import Recording
from clapboard.rig.features import Camera
from clapboard.station.views.references import (
    ReferenceView,
    format_view_changes,
    read_reference_views,
    write_reference_views,
)

COMPARISON_PERIOD_NS = 10 * NS_PER_S
# The period while a camera has no image yet, or a change is unconfirmed or is being undone.
FAST_COMPARISON_PERIOD_NS = NS_PER_S
THUMBNAIL_WIDTH_PX = 2 * VIEW_WIDTH_PX
RESET_ADVICE = "If the change is intended, press Shift-V in the console."


class ViewStatus(NamedTuple):
    """The result of the comparisons so far."""

    # One message per moved or swapped camera.
    alerts: tuple[str, ...] = ()
    # Why the views file cannot be read or written, if so.
    warnings: tuple[str, ...] = ()


class ViewMonitor:
    """Monitors `cameras`, by feature, against the views file `path`. The file is read again for each comparison."""

    def __init__(self, cameras: Mapping[str, Camera], path: Path) -> None:
        self._cameras = cameras
        self._path = path
        self._last_comparison_ns = self._period_ns = 0
        # By camera feature. They change only if two consecutive comparisons agree, since a person may block a view.
        self._change_messages: dict[str, str] = {}
        self._last_changed_cameras: set[str] = set()
        self._read_error = self._write_error = ""

    def compare_if_due(self, build_recording: Callable[[], Recording], end_ns: int) -> ViewStatus | None:
        """Compare each camera's last image. Returns None if that is not due at the receive time `end_ns`."""
        if abs(end_ns - self._last_comparison_ns) < self._period_ns:
            return None
        references = {camera: reference.view for camera, reference in self._read_references().items()}
        views: dict[str, View] = {}
        for camera, stream in self._iter_color_streams(build_recording()) if references else ():
            # Export and the take's validation report a stream that cannot be decoded.
            with suppress(ClapboardError):
                if view := _read_view(stream, [len(stream.digests) - 1]):
                    views[camera] = view
        messages = format_view_changes(compare_views(references, views))
        is_confirmed = not references or messages.keys() == self._last_changed_cameras
        if is_confirmed and messages.keys() != self._change_messages.keys():
            self._change_messages = messages
        self._last_changed_cameras = set(messages)
        is_settled = (
            not (messages or self._change_messages) and views.keys() >= references.keys() & self._cameras.keys()
        )
        self._last_comparison_ns = end_ns
        self._period_ns = COMPARISON_PERIOD_NS if is_settled else FAST_COMPARISON_PERIOD_NS
        return ViewStatus(
            tuple(f"{message} {RESET_ADVICE}" for message in self._change_messages.values()),
            tuple(filter(None, (self._read_error, self._write_error))),
        )

    def store_missing_references(self, recording: Recording, take: Take) -> None:
        """Store the view in `take` of each camera that has no reference view. The times of `take` are receive times."""
        references, new_references = self._read_references(), {}
        if self._read_error:
            return
        for camera, stream in self._iter_color_streams(recording):
            with suppress(ClapboardError):
                if camera not in references and (reference := _read_reference(stream, take)):
                    new_references[camera] = reference
        try:
            if new_references:
                write_reference_views(self._path, references | new_references)
                self._change_messages, self._period_ns = {}, 0
            self._write_error = ""
        except OSError as error:
            self._write_error = f"A moved camera will not be found: {self._path} cannot be written ({error.strerror})."

    def _read_references(self) -> dict[str, ReferenceView]:
        try:
            references, self._read_error = read_reference_views(self._path), ""
        except (ClapboardError, OSError) as error:
            references, self._read_error = {}, f"A moved camera will not be found: {error}"
        return references

    def _iter_color_streams(self, recording: Recording) -> Iterator[tuple[str, ImageStream]]:
        """Yield the feature and the stream of each color camera that has an image in `recording`."""
        for feature, camera in self._cameras.items():
            with suppress(ClapboardError):
                stream = recording.get_image_stream(camera.topic)
                if len(stream.digests) and not read_stream_info(stream).is_depth:
                    yield feature, stream


def _read_view(stream: ImageStream, frame_indexes: list[int]) -> View | None:
    """Return the view in `frame_indexes`, or None if all of those frames are corrupt."""
    thumbnails = iter_gray_thumbnails(stream, np.array(frame_indexes), THUMBNAIL_WIDTH_PX)
    frames = [gray for gray in thumbnails if gray is not None]
    return build_view(frames) if frames else None


def _read_reference(stream: ImageStream, take: Take) -> ReferenceView | None:
    """Return the view of `stream` during `take`, or None if it is blank or has too few frames to show motion."""
    receive_ns = stream.times.receive_ns
    indexes = np.flatnonzero((receive_ns >= take.start_ns) & (receive_ns <= take.end_ns) & ~stream.is_corrupt)
    if len(indexes) < VIEW_FRAME_COUNT:
        return None
    view = _read_view(stream, indexes[np.linspace(0, len(indexes) - 1, VIEW_FRAME_COUNT).astype(int)].tolist())
    (image,) = FrameReader.from_stream(stream, indexes[:1]).iter_images(indexes[:1])
    return ReferenceView(view, _encode_image(image)) if view and image and not view.is_blank else None


def _encode_image(image: Image) -> ImageMessage:
    width, height = image.size
    jpeg = encode_jpeg(image.to_rgb(Geometry((0, 0, width, height), 0, width, height)))
    return ImageMessage("jpeg", jpeg, is_compressed=True)
