"""Run the review server, as the `clapboard review` command or inside the test's process."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager

from clapboard.export.settings import ExportSettings
from clapboard.web.app import build_app
from clapboard.web.review.routes import build_review_router
from clapboard.web.review.session_cache import SessionCache
from clapboard.web.server import serve_app
from tests.support.episodes.takes import build_ten_second_bag

EXIT_TIMEOUT_S = 90


@contextmanager
def run_review_command(*arguments):
    """Run `clapboard review` in a new process, and yield its URL. Asserts that it exits cleanly on SIGTERM."""
    command = [sys.executable, "-m", "clapboard", "review", "--no-browser", *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as stderr_file,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr_file, text=True
        ) as process,
    ):
        try:
            if url := process.stdout.readline().strip():
                yield url
        finally:
            process.terminate()
            process.wait(EXIT_TIMEOUT_S)
        stderr_file.seek(0)
        stderr = stderr_file.read()
        assert process.returncode == 0, stderr
        assert "Traceback" not in stderr, stderr


@contextmanager
def serve_review(*recording_paths, require_token=False, **settings):
    """Serve the recordings from this process with the ExportSettings fields `settings`, and yield the URL."""
    sessions = SessionCache(recording_paths, ExportSettings(**{"worker_count": 1, **settings}))
    with serve_app(build_app(build_review_router(sessions)), require_token=require_token) as url:
        yield url
    sessions.export_job.cancel()


def build_three_take_bag(**options):
    """Return `build_ten_second_bag(**options)` with takes at 1-3 s, 4-6 s (failed) and 7-9 s."""
    bag = build_ten_second_bag(**options)
    for start_s in (1, 4, 7):
        bag.add_mark(start_s, "start", task="wave").add_mark(start_s + 2, "stop", success=start_s != 4)
    return bag
