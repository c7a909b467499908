"""An export that runs in a background thread, started and polled by the page."""

import re
import shlex
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from clapboard.dataset.model import DatasetFormat
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from clapboard.episodes.corrections.store import get_corrections_path
from clapboard.errors import AppendRequiredError, ClapboardError, ExistingDatasetError
from clapboard.export.existing.changes import ChangeKind, TakeChange, format_change, format_change_counts
from clapboard.export.settings import ExportSettings
from clapboard.web.app import ConflictError, to_json_text
from clapboard.web.review.edits import RequestModel

COMMAND_LINE_OPTION = re.compile(r"(?<![\w-])--[a-z]")
TERMINAL_ADVICE = "This command does the same export. Add to it any option that a message above names."


class ExportRequest(RequestModel):
    """The options that the page can set. There is no `replace`, so that the page cannot delete a dataset."""

    name: Annotated[str, Field(max_length=200)]
    format: DatasetFormat = "lerobot"
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    append: bool = False


class ExportJob:
    """Runs one export at a time. The page names the dataset; its parent is that of `settings.output_directory`."""

    def __init__(self, recording_paths: Sequence[Path], settings: ExportSettings) -> None:
        self._recording_paths, self._settings = recording_paths, settings
        self._output_directory = (settings.output_directory or Path("dataset")).resolve()
        self._status: dict[str, Any] = {"phase": "idle"}
        self._lock, self._cancel_event = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        # As of the start of the last export.
        self._exported_corrections: list[bytes] = []
        # As of the end of the last export.
        self._sidecar_modified_ns: int | None = None

    @property
    def output_directory(self) -> Path:
        """The dataset of the last export, or else that of the settings."""
        return self._output_directory

    def get_status(self) -> dict[str, Any]:
        """Return the JSON status. `phase` is idle, running, done or failed, and determines the other keys."""
        directory, status = self._output_directory, self._status
        # After `clapboard drop` or another export, the old training command would select the wrong episodes.
        if status["phase"] == "done" and self._read_sidecar_modified_ns() != self._sidecar_modified_ns:
            status = {"phase": "idle"}
        return status | {
            "parent_directory": to_json_text(directory.parent),
            "name": to_json_text(directory.name),
            # Whether takes have been edited since a finished export started.
            "is_outdated": status["phase"] in ("done", "failed")
            and self._read_corrections() != self._exported_corrections,
        }

    def start(self, request: ExportRequest) -> None:
        """Start an export. Raises ClapboardError for an invalid name, and ConflictError if one is running."""
        name = request.name.strip()
        if not name or name.startswith(".") or Path(name).name != name or not name.isprintable():
            raise ClapboardError(
                f"{name!r} is not a valid directory name.",
                "Give a name with no slash and no leading dot. --out sets the parent directory.",
            )
        output_directory = self._output_directory.with_name(name)
        settings = replace(
            self._settings,
            output_directory=output_directory,
            format=request.format,
            # The page cannot tell 0 from no value, so it never clears an existing split.
            validation_fraction=request.validation_fraction or None,
            append=request.append,
        )
        with self._lock:
            if self._status["phase"] == "running":
                raise ConflictError("An export is running.", "Wait for it, or cancel it.")
            self._cancel_event.clear()
            self._output_directory, self._exported_corrections = output_directory, self._read_corrections()
            self._report_progress("Starting", 0, 0)
            self._thread = threading.Thread(target=self._run_export, args=(settings,), daemon=True)
            self._thread.start()

    def cancel(self) -> None:
        """Cancel a running export, and wait until it has removed its temporary files."""
        self._cancel_event.set()
        if self._thread:
            self._thread.join()

    def _read_corrections(self) -> list[bytes]:
        """Return the content of each recording's corrections file, which is empty if it has none."""
        paths = map(get_corrections_path, self._recording_paths)
        return [path.read_bytes() if path.is_file() else b"" for path in paths]

    def _read_sidecar_modified_ns(self) -> int | None:
        path = self._output_directory / SIDECAR_FILE
        return path.stat().st_mtime_ns if path.is_file() else None

    def _report_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        """Update the status. After `cancel`, this raises, which aborts the export that called it."""
        if self._cancel_event.is_set():
            raise ClapboardError("The export was canceled. The output directory is unchanged.")
        self._status = {
            "phase": "running",
            "stage": stage,
            "completed_count": completed_count,
            "total_count": total_count,
        }

    def _run_export(self, settings: ExportSettings) -> None:
        """Run the export, and store its report or its error as the status that the page polls."""
        terminal_help = {
            "terminal_advice": TERMINAL_ADVICE,
            "command": to_json_text(_format_export_command(self._recording_paths, settings)),
        }
        status: dict[str, Any] = {"phase": "failed", "error": "The export failed. See the terminal for the cause."}
        try:
            from clapboard.export.pipeline import export_dataset

            report = export_dataset(self._recording_paths, settings, self._report_progress)
            self._sidecar_modified_ns = self._read_sidecar_modified_ns()
            status = {
                "phase": "done",
                "output_path": to_json_text(report.output_directory),
                "episode_count": len(report.sidecar.episodes),
                "row_count": sum(episode.length for episode in report.sidecar.episodes),
                "changes": [] if report.changes is None else _format_changes(report.changes),
                "warnings": [to_json_text(warning) for warning in report.warnings],
                "training_command": to_json_text(report.training_instructions or ""),
                "running_command": to_json_text(report.running_instructions or ""),
            }
        except (ClapboardError, OSError) as error:
            status["error"] = to_json_text(error)
            if isinstance(error, ClapboardError) and COMMAND_LINE_OPTION.search(error.advice):
                status["error"] = to_json_text(f"{error.cause.rstrip()}\n{_format_dialog_advice(error)}".strip())
                status["terminal_advice"] = to_json_text(error.advice)
        finally:
            self._status = terminal_help | status


def _format_dialog_advice(error: ClapboardError) -> str:
    """Return what the dialog's own fields can do about `error`, which is nothing unless it concerns the directory."""
    if not isinstance(error, ExistingDatasetError):
        return ""
    if isinstance(error, AppendRequiredError):
        return 'Select "Keep the episodes already in that directory", or enter another directory.'
    return "Enter another directory."


def _format_export_command(recording_paths: Sequence[Path], settings: ExportSettings) -> str:
    """Return the `clapboard export` command with the `settings` that review and its dialog can set."""
    segmentation, acceptance = settings.segmentation, settings.acceptance
    options = [
        ("--out", settings.output_directory),
        ("--format", settings.format),
        ("--val", settings.validation_fraction),
        ("--append", settings.append),
        ("--rig", settings.rig),
        ("--segment", segmentation.segment),
        ("--annotations", segmentation.annotations),
        ("--task", segmentation.task),
        ("--on-gap", acceptance.on_gap == "split" and "split"),
        ("--keep-failed", acceptance.keep_failed),
        ("--policy-takes", acceptance.policy_takes),
        ("--timing", settings.timing),
        ("--depth", settings.include_depth),
        *(("--msg-folder", directory) for directory in settings.message_directories),
    ]
    arguments = [flag if value is True else f"{flag}={value}" for flag, value in options if value]
    return shlex.join(["clapboard", "export", *map(str, recording_paths), *arguments])


def _format_changes(changes: Sequence[TakeChange]) -> list[str]:
    """Return the counts of `changes`, followed by a line for each take that was changed or removed."""
    lines = [
        f"{change.recording_name}, take {change.take_number}, {change.kind.value}: {format_change(change)}."
        for change in changes
        if change.kind in (ChangeKind.CHANGED, ChangeKind.REMOVED)
    ]
    return [to_json_text(line) for line in (format_change_counts(changes), *lines)]
