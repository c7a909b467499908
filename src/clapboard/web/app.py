"""The FastAPI application: the page, its static files, and the conversion of errors to JSON responses."""

from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from clapboard.errors import ClapboardError

STATIC_DIRECTORY = Path(__file__).parent / "static"


class ConflictError(ClapboardError):
    """The request is based on a state that has since changed. It gets HTTP status 409."""


def build_app(review: APIRouter | None = None, live: APIRouter | None = None) -> FastAPI:
    """Return the application, with the `review` and `live` routers under /api. The page shows a view for each."""
    app = FastAPI(openapi_url=None)

    @app.get("/")
    def get_page() -> FileResponse:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/api/views")
    def get_views() -> dict[str, bool]:
        return {"review": review is not None, "live": live is not None}

    @app.exception_handler(ClapboardError)
    @app.exception_handler(OSError)
    def handle_error(request: Request, error: Exception) -> JSONResponse:
        status_code = HTTPStatus.CONFLICT if isinstance(error, ConflictError) else HTTPStatus.BAD_REQUEST
        return JSONResponse({"error": to_json_text(error)}, status_code)

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        detail = error.errors()[0]
        message = to_json_text(f"{detail['loc'][-1]}: {detail['msg']}.")
        return JSONResponse({"error": message}, HTTPStatus.UNPROCESSABLE_ENTITY)

    for router in filter(None, (review, live)):
        app.include_router(router, prefix="/api")
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY, follow_symlink=True))
    return app


def to_json_text(value: object) -> str:
    """Return `str(value)` with "?" for each surrogate, which a file name can contain and UTF-8 cannot."""
    return str(value).encode(errors="replace").decode()
