"""clapboard review"""

import os
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

EXPORT_PANEL, LIVE_PANEL, SERVER_PANEL = "As for export", "Live", "Server"
# A tenth of Python's default, so that a thread that checks takes cannot hold the GIL for long during a seek.
THREAD_SWITCH_INTERVAL_S = 0.0005
# The main thread only waits for Ctrl-C, which interrupts the sleep.
IDLE_SLEEP_S = 3600


def _define_option(panel: str, help_text: str, *flags: str, **options: Any) -> Any:
    return typer.Option(*flags, help=help_text, rich_help_panel=panel, show_default=False, **options)


def run_review(
    recordings: Annotated[
        list[Path] | None,
        typer.Argument(help="Bag directories, bag files, or directories that contain several.", show_default=False),
    ] = None,
    output_directory: Annotated[
        Path,
        typer.Option("--out", help="The dataset that the page exports to. The page can change its last component."),
    ] = Path("dataset"),
    rig: Annotated[
        str | None, typer.Option(help="A rig file or the name of a shipped rig, to use instead of the recording's.")
    ] = None,
    segment: Annotated[
        Literal["marks", "annotations", "idle", "done", "whole"] | None,
        _define_option(EXPORT_PANEL, "The method that finds takes."),
    ] = None,
    annotations: Annotated[
        Path | None, _define_option(EXPORT_PANEL, "A JSON, YAML or CSV file that lists the takes.")
    ] = None,
    task: Annotated[str | None, _define_option(EXPORT_PANEL, "The task of takes that have none.")] = None,
    on_gap: Annotated[
        Literal["skip", "split"], _define_option(EXPORT_PANEL, "Exclude a take that has a gap, or split it there.")
    ] = "skip",
    keep_failed: Annotated[bool, _define_option(EXPORT_PANEL, "Export failed takes too.", "--keep-failed")] = False,
    policy_takes: Annotated[
        Literal["exclude", "include", "corrections"] | None,
        _define_option(EXPORT_PANEL, "What to export of the takes in which a policy had control."),
    ] = None,
    timing: Annotated[
        Literal["exposure", "arrival"] | None,
        _define_option(EXPORT_PANEL, "How the dataset's images are timed against its state."),
    ] = None,
    include_depth: Annotated[bool, _define_option(EXPORT_PANEL, "Show and export depth cameras.", "--depth")] = False,
    message_directories: Annotated[
        list[Path] | None, _define_option(EXPORT_PANEL, "A directory of .msg files that the bag lacks.", "--msg-folder")
    ] = None,
    live: Annotated[
        bool, _define_option(LIVE_PANEL, "Show the cameras of --rig and the console's state.", "--live")
    ] = False,
    namespace: Annotated[
        str, _define_option(LIVE_PANEL, "The station's ROS namespace. A simulated rig's is /sim.")
    ] = "",
    host: Annotated[
        str,
        _define_option(
            SERVER_PANEL, "Listen on this address instead of 127.0.0.1. Beyond loopback, a token is required."
        ),
    ] = "",
    port: Annotated[
        int, _define_option(SERVER_PANEL, "The port to listen on; by default, any free one.", min=0, max=65535)
    ] = 0,
    require_token: Annotated[
        bool, _define_option(SERVER_PANEL, "Require a token on loopback too, for a shared machine.", "--token")
    ] = False,
    browser: Annotated[bool, _define_option(SERVER_PANEL, "Open the page in a browser.")] = True,
) -> None:
    """Review recordings in a browser, correct their takes, and export."""
    from clapboard.common.runtime_tuning import suspend_garbage_collection
    from clapboard.errors import ClapboardError

    if not recordings and not live:
        raise ClapboardError("Name the recordings to review, or watch a station with --live --rig RIG.")
    if live and not rig:
        raise ClapboardError("--live needs a rig that names the cameras.", "Add --rig, as for `clapboard record`.")
    # Takes are checked in the background. A seek must not wait for that, either for a core or for the GIL.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    sys.setswitchinterval(THREAD_SWITCH_INTERVAL_S)
    with suspend_garbage_collection():
        import signal

        from clapboard.common.terminal_output import print_message, print_result, show_progress
        from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
        from clapboard.export.settings import ExportSettings
        from clapboard.web.app import build_app
        from clapboard.web.review.routes import build_review_router
        from clapboard.web.review.session_cache import SessionCache
        from clapboard.web.server import LOOPBACK_ADDRESS, open_browser, serve_app

    with ExitStack() as stack:
        review_router = live_router = None
        if recordings:
            settings = ExportSettings(
                output_directory=output_directory,
                rig=rig,
                message_directories=tuple(message_directories or ()),
                segmentation=SegmentationSettings(segment=segment, annotations=annotations, task=task),
                acceptance=AcceptanceRules(on_gap, keep_failed, policy_takes=policy_takes),
                timing=timing,
                include_depth=include_depth,
            )
            with show_progress() as progress:
                sessions = SessionCache(recordings, settings, progress)
            for warning in sessions.warnings:
                print_message(warning)
            stack.callback(sessions.export_job.cancel)
            review_router = build_review_router(sessions)
        if live and rig:
            from clapboard.cli.ros import require_ros

            require_ros()
            from clapboard.nodes.live_view import open_live_router

            live_router = stack.enter_context(open_live_router(rig, namespace))
        app = build_app(review_router, live_router)
        url = stack.enter_context(serve_app(app, host or LOOPBACK_ADDRESS, port, require_token))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print_result(url)
            print_message("Open that URL in a browser. Each edit is saved immediately. Press Ctrl-C to stop.")
            if browser:
                open_browser(url)
            while True:
                time.sleep(IDLE_SLEEP_S)
