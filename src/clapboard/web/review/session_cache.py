"""The recordings under review, opened on demand on the timelines that export builds for them."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from clapboard.common.progress import Progress, ignore_progress
from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.store import check_corrections_files
from clapboard.errors import ClapboardError
from clapboard.export.settings import ExportSettings
from clapboard.export.sources import load_distinct_sources
from clapboard.recording.discovery import find_recordings
from clapboard.recording.reader import open_recording
from clapboard.web.review.dropped_takes import find_dropped_takes
from clapboard.web.review.export_job import ExportJob
from clapboard.web.review.session import ReviewSession

MAX_OPEN_SESSIONS = 4


class SessionCache:
    """A thread-safe LRU cache of review sessions, and the export job for all of their recordings."""

    def __init__(self, paths: Sequence[Path], settings: ExportSettings, progress: Progress = ignore_progress) -> None:
        """Find and index the recordings in `paths`, and measure their latencies as an export with `settings` would."""
        all_paths, self._settings = find_recordings(paths), settings
        self.export_job = ExportJob(all_paths, settings)
        self._sources = load_distinct_sources(all_paths, settings, None, progress)
        # One copy of each recording.
        self.recording_paths = self._sources.paths
        self.warnings = [*check_corrections_files(paths, all_paths), *self._sources.warnings]
        self._histories: list[dict[str, Corrections]] = [{} for _ in self.recording_paths]
        self._sessions: OrderedDict[int, ReviewSession] = OrderedDict()
        self._opening_locks = [threading.Lock() for _ in self.recording_paths]
        self._sessions_lock = threading.Lock()
        self._pinned_index = 0
        # An invalid option then fails in the terminal, before the page opens.
        self.open_session(0)

    def open_session(self, index: int, *, pin: bool = False) -> ReviewSession:
        """Return the session of `recording_paths[index]`.

        The last one opened with `pin` is never evicted, so it stays open while the page loads the others.
        """
        if not 0 <= index < len(self.recording_paths):
            raise ClapboardError(f"There is no recording {index}.", "Reload the page.")
        with self._opening_locks[index]:
            session = self._sessions.get(index)
            if session is None:
                timeline = self._sources.get_features(index).restrict_timeline(self._sources.get_timeline(index))
                copies = [
                    open_recording(path, self._settings.message_directories)
                    for path in self._sources.input_recordings[index].copy_paths
                    if path != self.recording_paths[index]
                ]
                find_dropped = partial(self._find_dropped_takes, index)
                session = ReviewSession(timeline, self._settings, self._histories[index], copies, find_dropped)
            with self._sessions_lock:
                self._sessions[index] = session
                self._sessions.move_to_end(index)
                if pin:
                    self._pinned_index = index
                if len(self._sessions) > MAX_OPEN_SESSIONS:
                    del self._sessions[next(other for other in self._sessions if other != self._pinned_index)]
            return session

    def _find_dropped_takes(self, index: int, editor: TakeEditor) -> set[int]:
        return find_dropped_takes(self.export_job.output_directory, self._sources.input_recordings[index], editor)
