"""Applies the edits of one user action to several recordings: to all of them or none, and at most once."""

import threading
from typing import Annotated

from pydantic import Field

from clapboard.errors import ClapboardError
from clapboard.web.app import ConflictError
from clapboard.web.review.edits import CheckoutEdit, Edit, RequestModel
from clapboard.web.review.responses import RecordingSummary
from clapboard.web.review.session_cache import SessionCache

# A tab repeats only its latest request, so this bounds the edits that other tabs can make in the meantime.
MAX_CACHED_RESPONSE_COUNT = 32


class RecordingChange(RequestModel):
    """An edit of the recording at index `recording`, and the revision that the page showed when it was made."""

    recording: int
    revision: str
    edit: Edit


class EditRequest(RequestModel):
    """One user action. The page repeats it with the same `request_id` if no response arrives."""

    request_id: Annotated[str, Field(max_length=100)]
    changes: list[RecordingChange]


class TransactionRunner:
    """Applies edit requests to the recordings of `sessions`, one request at a time."""

    def __init__(self, sessions: SessionCache) -> None:
        self._sessions, self._lock = sessions, threading.Lock()
        # By request ID, oldest first.
        self._responses: dict[str, list[RecordingSummary]] = {}

    def apply_request(self, request: EditRequest) -> list[RecordingSummary]:
        """Save all changes of `request`, and return the new summary for each. If one fails, the others are reverted."""
        with self._lock:
            if request.request_id not in self._responses:
                self._responses[request.request_id] = self._apply_changes(request.changes)
                if len(self._responses) > MAX_CACHED_RESPONSE_COUNT:
                    del self._responses[next(iter(self._responses))]
            return self._responses[request.request_id]

    def _apply_changes(self, changes: list[RecordingChange]) -> list[RecordingSummary]:
        # Locking every recording first would keep all of their timelines in memory, so a failure is compensated.
        summaries: list[RecordingSummary] = []
        try:
            for change in changes:
                summaries.append(self._sessions.open_session(change.recording).apply_edit(change.revision, change.edit))
        except (ClapboardError, OSError) as error:
            saved_changes = zip(changes, summaries, strict=False)
            if names := [name for change, summary in saved_changes if (name := self._revert_change(change, summary))]:
                raise ConflictError(f"The change was saved only in {', '.join(names)}.", str(error)) from error
            raise
        return summaries

    def _revert_change(self, change: RecordingChange, summary: RecordingSummary) -> str | None:
        """Revert `change`, whose result was `summary`. Return the recording's name if that fails."""
        try:
            if summary["revision"] != change.revision:
                checkout = CheckoutEdit(kind="checkout", revision=change.revision)
                self._sessions.open_session(change.recording).apply_edit(summary["revision"], checkout)
        except (ClapboardError, OSError):
            return self._sessions.recording_paths[change.recording].name
        return None
