"""The HTTP routes of review. A recording is addressed by its index, so no request can name another file."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse, Response

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.errors import ClapboardError
from clapboard.web.app import to_json_text
from clapboard.web.review.edits import Seconds
from clapboard.web.review.export_job import ExportRequest
from clapboard.web.review.frames import JpegFrameReader
from clapboard.web.review.plot_data import build_plot_series, sample_plotted_features
from clapboard.web.review.session_cache import SessionCache
from clapboard.web.review.transactions import EditRequest, TransactionRunner

PlotWidth = Annotated[int, Query(ge=1, le=10_000)]


def build_review_router(sessions: SessionCache) -> APIRouter:
    """Return the routes that read, edit and export the recordings of `sessions`."""
    router, transactions = APIRouter(), TransactionRunner(sessions)

    def get_frame_reader(index: int, camera_index: int) -> JpegFrameReader:
        readers = sessions.open_session(index, pin=True).frame_readers
        if not 0 <= camera_index < len(readers):
            raise ClapboardError(f"There is no camera {camera_index}.", "Reload the page.")
        return readers[camera_index]

    @router.get("/recordings")
    def list_recording_names() -> list[str]:
        """Return the names, with the parent directory's where two are equal."""
        paths = [path.resolve() for path in sessions.recording_paths]
        counts = Counter(path.name for path in paths)
        return [
            to_json_text(f"{path.parent.name}/{path.name}" if counts[path.name] > 1 else path.name) for path in paths
        ]

    @router.get("/recordings/{index}")
    def get_summary(index: int) -> Response:
        return JSONResponse(sessions.open_session(index).load_summary())

    @router.post("/edits")
    def post_edits(request: EditRequest) -> Response:
        return JSONResponse(transactions.apply_request(request))

    @router.get("/recordings/{index}/cameras/{camera_index}")
    def get_capture_times(index: int, camera_index: int) -> Response:
        """Return each frame's row time as binary float64 seconds from the recording's first message."""
        session, track = sessions.open_session(index), get_frame_reader(index, camera_index).track
        # The page then shows each image with the values that a dataset's row would pair it with.
        age_ns = round(session.timeline.image_ages_ms.get(track.feature, 0) * NS_PER_MS)
        times_s = (track.capture_ns + age_ns - session.origin_ns) / NS_PER_S
        return Response(times_s.tobytes(), media_type="application/octet-stream")

    @router.get("/recordings/{index}/cameras/{camera_index}/{frame_index}")
    def get_image(index: int, camera_index: int, frame_index: int) -> Response:
        return Response(get_frame_reader(index, camera_index).read_jpeg(frame_index), media_type="image/jpeg")

    @router.get("/recordings/{index}/values")
    def get_values(index: int, time_s: Seconds) -> Response:
        session = sessions.open_session(index)
        return JSONResponse(sample_plotted_features(session.timeline, session.to_capture_ns(time_s)))

    @router.get("/recordings/{index}/series")
    def get_plot_series(index: int, start_s: Seconds, end_s: Seconds, width: PlotWidth) -> Response:
        session = sessions.open_session(index)
        start_ns, end_ns = sorted(map(session.to_capture_ns, (start_s, end_s)))
        return JSONResponse(build_plot_series(session.timeline, start_ns, end_ns, width, session.origin_ns))

    @router.get("/recordings/{index}/proposals")
    def get_proposals(index: int, rest_s: Seconds | None = None) -> Response:
        return JSONResponse(sessions.open_session(index).propose_takes(rest_s))

    @router.get("/recordings/{index}/findings")
    def get_findings(index: int, start_s: Seconds, end_s: Seconds) -> Response:
        return JSONResponse(sessions.open_session(index).check_take(start_s, end_s))

    @router.get("/recordings/{index}/events")
    def get_take_events(index: int, start_s: Seconds, end_s: Seconds) -> Response:
        return JSONResponse(sessions.open_session(index).find_take_events(start_s, end_s))

    @router.get("/export")
    def get_export_status() -> dict[str, Any]:
        return sessions.export_job.get_status()

    @router.post("/export")
    def start_export(request: ExportRequest) -> dict[str, Any]:
        sessions.export_job.start(request)
        return sessions.export_job.get_status()

    @router.delete("/export")
    def cancel_export() -> dict[str, Any]:
        sessions.export_job.cancel()
        return sessions.export_job.get_status()

    return router
