"""The HTTP routes of the live view."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypedDict

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from clapboard.errors import ClapboardError
from clapboard.images.convert import convert_to_jpeg
from clapboard.rig.features import Camera
from clapboard.station.views.references import read_reference_views


class LiveCameraStatus(TypedDict):
    """The JSON status of one camera."""

    feature: str
    # Why there is no image to show.
    error: str | None
    # Changes with each new image. Text, since JavaScript cannot represent a nanosecond timestamp exactly.
    image_id: str | None
    rate_hz: float


class LiveStatus(TypedDict):
    """The JSON status of a station."""

    cameras: list[LiveCameraStatus]
    # The latest JSON message of each of these two nodes, or None if it is neither recent nor final.
    console: dict[str, Any] | None
    recorder: dict[str, Any] | None
    errors: list[str]


class LiveFeed(Protocol):
    """The source of the live view's data. The ROS node implements it."""

    def poll_status(self) -> LiveStatus:
        """Process the messages that have arrived, and return the station's status."""

    def encode_latest_jpeg(self, feature: str) -> bytes:
        """Return a camera's image as of the last `poll_status`. Raises ClapboardError if there is no recent one."""


def build_live_router(feed: LiveFeed, cameras: Mapping[str, Camera], views_path: Path | None) -> APIRouter:
    """Return the routes that serve `feed`, and the reference images of `cameras` from the views file `views_path`."""
    router = APIRouter()

    @router.get("/live")
    def get_status() -> Response:
        return JSONResponse(feed.poll_status())

    @router.get("/live/image")
    def get_image(feature: str) -> Response:
        """Cameras are addressed by feature key, since a restarted server may list them in another order."""
        return Response(feed.encode_latest_jpeg(feature), media_type="image/jpeg")

    @router.get("/live/reference")
    def get_reference_image(feature: str) -> Response:
        """The image is cropped, rotated and resized like the live one."""
        if not views_path:
            raise ClapboardError("A simulated rig has no reference views.")
        reference = read_reference_views(views_path).get(feature)
        if not reference or feature not in cameras:
            raise ClapboardError(f"{feature} has no reference view yet.", "The next good take stores one.")
        return Response(convert_to_jpeg(reference.image, cameras[feature]), media_type="image/jpeg")

    return router
