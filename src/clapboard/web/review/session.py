"""One recording under review: its takes as export evaluates them, and the edits to its corrections file."""

import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import xxhash

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.episodes.control_history import read_control_history
from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.store import lock_corrections, save_shared_corrections, select_corrections
from clapboard.episodes.evaluation import ExclusionCode, TakeEvaluation, evaluate_take
from clapboard.episodes.follower_gaps import find_all_gaps
from clapboard.episodes.segmentation.idle import Activity, compute_activity
from clapboard.episodes.segmentation.segmenter import Segmenter
from clapboard.episodes.subtasks.proposals import find_gripper_events, propose_boundaries
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.export.settings import ExportSettings
from clapboard.images.convert import read_output_shape
from clapboard.recording.reader import Recording
from clapboard.timeline.timeline import Timeline
from clapboard.web.app import ConflictError, to_json_text
from clapboard.web.review.edits import CheckoutEdit, Edit
from clapboard.web.review.frames import JpegFrameReader
from clapboard.web.review.responses import (
    CameraJson,
    ExclusionJson,
    FindingJson,
    GapJson,
    IntervalJson,
    ProposalsJson,
    RecordingSummary,
    SubtaskJson,
    TakeCheckJson,
    TakeEventsJson,
    TakeJson,
    TaskStepsJson,
)

if TYPE_CHECKING:
    from clapboard.web.review.take_checks import TakeChecker

MAX_LISTED_GAPS = 2000
# Not an ExclusionCode: export does not exclude a take without a task, but fails.
NO_TASK_EXCLUSION = ExclusionJson(code="no_task", message="no task: export fails until it has one")
DROPPED_EXCLUSION = ExclusionJson(
    code=ExclusionCode.DROPPED.value,
    message="dropped from the dataset with `clapboard drop`. Moving one of its boundaries restores it",
)


class ReviewSession:
    """The state of one recording in the review server. Its methods are thread-safe."""

    def __init__(
        self,
        timeline: Timeline,
        settings: ExportSettings,
        history: dict[str, Corrections],
        copies: Sequence[Recording],
        find_dropped_takes: Callable[[TakeEditor], Container[int]],
    ) -> None:
        """`timeline` has only the exported features. `copies` of its recording share its corrections.

        `history` maps revisions to corrections, for undo. The caller owns it, since it outlives the session.
        `find_dropped_takes` returns the numbers of the takes that the dataset to export to has dropped.
        """
        self._find_dropped_takes = find_dropped_takes
        self.timeline, self._settings, self._history = timeline, settings, history
        self._copies = [timeline.recording, *copies]
        self.origin_ns = timeline.map_receive_times(timeline.recording.start_ns)
        self._control_history = read_control_history(timeline.recording, timeline.timebase)
        self.frame_readers = [JpegFrameReader(track) for track in timeline.cameras.values()]
        self._edit_lock, self._checker_lock = threading.Lock(), threading.Lock()
        self._checker: TakeChecker | None = None
        # By boundaries and outcome, so that an edit evaluates only the takes that it changed.
        self._evaluations: dict[tuple[object, ...], TakeEvaluation] = {}
        self._load_takes(select_corrections(self._copies))

    def to_capture_ns(self, time_s: float) -> int:
        """Convert seconds from the recording's first message to a capture time."""
        return self.origin_ns + round(time_s * NS_PER_S)

    def load_summary(self) -> RecordingSummary:
        """Return the summary, including any change that another program has made to the corrections file."""
        with self._edit_lock:
            self._reload_if_changed()
            return self._build_summary()

    def apply_edit(self, revision: str, edit: Edit) -> RecordingSummary:
        """Apply and save `edit`, and return the new summary. Raises ConflictError if `revision` is not current."""
        with self._edit_lock, lock_corrections(self.timeline.recording.path):
            self._reload_if_changed()
            if revision != self._revision:
                raise ConflictError(
                    f"{self.timeline.recording.name} was edited in another tab or program, so nothing was saved.",
                    "The page now shows those edits; repeat yours.",
                )
            if isinstance(edit, CheckoutEdit):
                if edit.revision not in self._history:
                    raise ClapboardError("That edit is too old to undo.", "Revert the take instead.")
                self._store_corrections(self._history[edit.revision])
            else:
                corrections = edit.apply_to(self._editor, self.to_capture_ns).corrections
                if corrections != self._editor.corrections:
                    self._store_corrections(corrections)
            return self._build_summary()

    def propose_takes(self, rest_s: float | None) -> ProposalsJson:
        """Run idle segmentation with `rest_s`, or with the rig's value if it is None."""
        config = replace(self._settings.segmentation, idle_rest_s=rest_s).apply_to(self._segmenter.config).idle
        intervals_ns = compute_activity(self.timeline, config).take_intervals_ns.tolist()
        intervals = [self._build_interval(start_ns, end_ns) for start_ns, end_ns in intervals_ns if start_ns < end_ns]
        return {"rest_s": config.rest_s, "intervals": intervals}

    def find_take_events(self, start_s: float, end_s: float) -> TakeEventsJson:
        """Return the proposed subtask boundaries and the gripper events of the take from `start_s` to `end_s`."""
        take = Take(-1, self.to_capture_ns(start_s), self.to_capture_ns(end_s), None)
        proposals = propose_boundaries(self.timeline, take, self._activity)
        return {
            "boundaries": [{"time_s": self._to_time_s(capture_ns), "kind": kind} for capture_ns, kind in proposals],
            "gripper_events_s": list(map(self._to_time_s, find_gripper_events(self.timeline, take))),
        }

    def check_take(self, start_s: float, end_s: float) -> TakeCheckJson:
        """Return the jerk, and the warnings and errors of the checks, of the take from `start_s` to `end_s`."""
        # This imports OpenCV, which would delay the page's first images.
        from clapboard.web.review.take_checks import Interval, TakeChecker

        interval = Interval(self.to_capture_ns(start_s), self.to_capture_ns(end_s))
        if interval.end_ns < interval.start_ns:
            raise ClapboardError("A take must end after it starts.")
        with self._checker_lock:
            if self._checker is None:
                successes = [take for take in self._editor.takes if take.outcome == "success"]
                baseline_intervals = [Interval(take.start_ns, take.end_ns) for take in successes]
                self._checker = TakeChecker(self.timeline, baseline_intervals or [interval])
            timed_findings, jerk = self._checker.check_interval(interval)
        findings: list[FindingJson] = [
            {
                **self._build_interval(*finding_interval),
                "severity": finding.severity,
                "message": finding.message,
                "advice": finding.advice,
            }
            for finding, finding_interval in timed_findings
        ]
        return {"findings": findings, "jerk": jerk}

    def _load_takes(self, stored_corrections: Corrections) -> None:
        """Segment the recording again. `stored_corrections` is the current content of its corrections file."""
        segmenter = Segmenter(self.timeline, self._settings.segmentation, corrections=stored_corrections)
        self._segmenter, self._editor = segmenter, segmenter.build_editor()
        self._record_revision(stored_corrections)

    def _reload_if_changed(self) -> None:
        stored_corrections = select_corrections(self._copies)
        if stored_corrections.rig != self._editor.corrections.rig:
            raise ClapboardError("The recording's corrected rig has changed.", "Start `clapboard review` again.")
        if _compute_revision(stored_corrections, self.timeline.recording) != self._revision:
            self._load_takes(stored_corrections)

    def _store_corrections(self, corrections: Corrections) -> None:
        """Write the corrections file, and update the takes.

        The file remains when it has no entries, which tells an export that the edits were reverted, and not lost.
        """
        editor = replace(self._editor, corrections=corrections.model_copy(update={"segment": self._segmenter.method}))
        editor.validate_entries()
        save_shared_corrections(self._copies, editor.corrections)
        self._editor = editor
        self._record_revision(editor.corrections)

    def _record_revision(self, corrections: Corrections) -> None:
        self._revision = _compute_revision(corrections, self.timeline.recording)
        self._history[self._revision] = corrections

    def _build_summary(self) -> RecordingSummary:
        timeline, editor = self.timeline, self._editor
        warnings = [*timeline.recording.warnings, *timeline.warnings, *self._segmenter.warnings, *editor.warnings]
        for feature, track in timeline.cameras.items():
            if track.latency_ns:
                warnings.append(f"{feature}: a latency of {track.latency_ns / NS_PER_MS:.1f} ms is subtracted.")
        takes, dropped_numbers = self._segmenter.assign_labels(editor.takes), self._find_dropped_takes(editor)
        return {
            **self._build_interval(timeline.start_ns, timeline.end_ns),
            "fps": timeline.rig.fps,
            "cameras": self._cameras,
            "gaps": self._gaps,
            "revision": self._revision,
            "takes": [self._summarize_take(take, take.number in dropped_numbers) for take in takes],
            "task_steps": self._task_steps,
            "warnings": [to_json_text(warning) for warning in warnings],
        }

    def _summarize_take(self, take: Take, is_dropped: bool) -> TakeJson:
        """Return the page's JSON for `take`, with its evaluation, which is cached by boundaries and outcome."""
        cache_key = take.start_ns, take.end_ns, take.core_start_ns, take.core_end_ns, take.outcome
        if cache_key not in self._evaluations:
            config, rules = self._segmenter.config, self._settings.acceptance
            self._evaluations[cache_key] = evaluate_take(take, self.timeline, self._control_history, config, rules)
        evaluation = self._evaluations[cache_key]
        episode_count = len(evaluation.accepted_spans)
        reasons = dict.fromkeys(span.exclusion for span in evaluation.spans if span.exclusion)
        exclusions = [ExclusionJson(code=reason.code.value, message=reason.message) for reason in reasons]
        if episode_count and is_dropped:
            episode_count, exclusions = 0, [DROPPED_EXCLUSION]
        elif episode_count and not take.task:
            episode_count, exclusions = 0, [NO_TASK_EXCLUSION, *exclusions]
        return {
            **self._build_interval(evaluation.take.start_ns, evaluation.take.end_ns),
            "number": take.number,
            "task": take.task and to_json_text(take.task),
            "outcome": take.outcome,
            "is_corrected": self._editor.is_corrected(take.number),
            "episode_count": episode_count,
            "exclusions": exclusions,
            "subtasks": self._summarize_subtasks(take, evaluation.take.start_ns, evaluation.take.end_ns),
        }

    def _summarize_subtasks(self, take: Take, start_ns: int, end_ns: int) -> list[SubtaskJson]:
        """Return the subtasks of `take` within [start_ns, end_ns], which omits any roll that evaluation removed."""
        subtasks = take.subtasks
        boundaries_ns = [*(min(max(subtask.start_ns, start_ns), end_ns) for subtask in subtasks), end_ns]
        return [
            {**self._build_interval(*boundaries_ns[index : index + 2]), "index": index, "name": to_json_text(name)}
            for index, (_, name) in enumerate(subtasks)
            if boundaries_ns[index] < boundaries_ns[index + 1]
        ]

    @cached_property
    def _task_steps(self) -> list[TaskStepsJson]:
        return [
            {"task": to_json_text(task), "steps": list(map(to_json_text, steps))}
            for task, steps in self._segmenter.steps_by_task.items()
        ]

    @cached_property
    def _activity(self) -> Activity | None:
        """None if motion cannot be detected in this recording, which leaves only the gripper events to propose."""
        try:
            return compute_activity(self.timeline, self._segmenter.config.idle)
        except ClapboardError:
            return None

    @cached_property
    def _cameras(self) -> list[CameraJson]:
        cameras = []
        for feature, track in self.timeline.cameras.items():
            shape, timeout_s = read_output_shape(track.stream, track.camera), track.dropout_timeout_ns / NS_PER_S
            cameras.append(
                CameraJson(feature=feature, width=shape.width, height=shape.height, dropout_timeout_s=timeout_s)
            )
        return cameras

    @cached_property
    def _gaps(self) -> list[GapJson]:
        timeline = self.timeline
        # A `lost_frames` gap would cover the entire recording.
        gaps = [gap for gap in find_all_gaps(timeline, timeline.start_ns, timeline.end_ns) if gap.is_splittable]
        return [
            {**self._build_interval(gap.start_ns, gap.end_ns), "message": gap.reason} for gap in gaps[:MAX_LISTED_GAPS]
        ]

    def _build_interval(self, start_ns: int, end_ns: int) -> IntervalJson:
        return {"start_s": self._to_time_s(start_ns), "end_s": self._to_time_s(end_ns)}

    def _to_time_s(self, capture_ns: int) -> float:
        return (capture_ns - self.origin_ns) / NS_PER_S


def _compute_revision(corrections: Corrections, recording: Recording) -> str:
    """A file without entries has the revision of no file, so that undoing the first edit returns to that.

    It depends on `recording`, so that a server which is restarted with other recordings rejects an old page's edits.
    """
    text = corrections.model_dump_json(exclude=set() if corrections.takes else {"segment"})
    return xxhash.xxh3_64_hexdigest(f"{recording.path!r} {text}".encode())
