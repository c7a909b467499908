"""Segment a recording into takes: find them, label them, adjust their boundaries, and apply the corrections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clapboard.episodes.annotations.conversion import build_annotated_takes
from clapboard.episodes.annotations.model import Annotation
from clapboard.episodes.annotations.parser import load_annotations
from clapboard.episodes.boundaries import (
    add_pre_and_post_roll,
    clamp_to_timeline,
    separate_adjacent_takes,
    trim_idle_ends,
)
from clapboard.episodes.corrections.editor import TakeEditor
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.corrections.store import find_corrections_path, load_corrections
from clapboard.episodes.segmentation.done import build_done_takes
from clapboard.episodes.segmentation.idle import compute_activity
from clapboard.episodes.segmentation.labels import (
    assign_metadata,
    assign_tasks,
    list_marked_tasks,
    read_published_tasks,
)
from clapboard.episodes.segmentation.mark_clock import read_corrected_marks
from clapboard.episodes.segmentation.marks import invalidate_outcomes, replay_marks
from clapboard.episodes.segmentation.outcomes import assign_outcomes, assign_rewards
from clapboard.episodes.segmentation.pauses import find_rests
from clapboard.episodes.segmentation.pedal_replay import read_pedal_marks
from clapboard.episodes.settings import SegmentationSettings
from clapboard.episodes.subtasks.sources import assign_subtasks, read_published_subtasks
from clapboard.episodes.take import Intervals, Take
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import Mark, parse_marks
from clapboard.messages.protocol.recording_format import is_marks_topic
from clapboard.recording.embedded_rig import resolve_rig
from clapboard.recording.reader import Recording
from clapboard.rig.episodes import SegmentationConfig, SegmentationMode
from clapboard.timeline.timeline import Timeline

# The default `min_length_s` under `idle`. A single command step, such as opening the gripper, is not an episode.
MIN_IDLE_TAKE_S = 0.5
MAX_WARNINGS_IN_ERROR = 3


@dataclass(frozen=True)
class SegmentationResult:
    """The result of `segment_recording`."""

    # In time order, whatever their outcome. A take's task is None if no source provides one.
    takes: list[Take]
    warnings: list[str]
    method: SegmentationMode
    # The rig's `episodes` section with the settings applied. Its length limits apply later, in evaluation.
    config: SegmentationConfig


def segment_recording(
    timeline: Timeline,
    settings: SegmentationSettings | None = None,
    *,
    corrections: Corrections | None = None,
    annotations: Sequence[Annotation] | None = None,
) -> SegmentationResult:
    """Return every take of the timeline's recording, with its corrections and rewards.

    `corrections` replace the recording's corrections file. `annotations`, the rows for this recording, replace the
    file `settings.annotations`.
    Raises ClapboardError if the method is `marks` and there is no take, either marked or added in review.
    """
    settings = settings or SegmentationSettings()
    recording = timeline.recording
    segmenter = Segmenter(timeline, settings, corrections=corrections, annotations=annotations)
    editor = segmenter.build_editor()
    takes, warnings = editor.takes, [*segmenter.warnings, *editor.warnings]
    if segmenter.method == "marks" and not takes:
        cause = f"{recording.name} has no marked take; the pedal may not have worked."
        raise ClapboardError(
            " ".join([cause, *warnings[:MAX_WARNINGS_IN_ERROR]]),
            "Use --segment idle, --segment whole or --annotations FILE, or add takes in `clapboard review`.",
        )
    if correction_count := len(editor.corrections.takes):
        warnings.append(f"Corrections from {_format_corrections_source(recording)}: {correction_count}.")
        takes = segmenter.assign_labels(takes)
    if settings.task and (labeled_count := sum(take.task != settings.task.strip() for take in takes)):
        warnings.append(f"--task is only for takes without one: {labeled_count} of {len(takes)} keep their own.")
    if segmenter.config.reward:
        takes = assign_rewards(takes, timeline, segmenter.config.reward)
    return SegmentationResult(takes, warnings, segmenter.method, segmenter.config)


class Segmenter:
    """The steps of `segment_recording`. Review uses them directly, so that an edit does not repeat the search."""

    def __init__(
        self,
        timeline: Timeline,
        settings: SegmentationSettings,
        *,
        corrections: Corrections | None = None,
        annotations: Sequence[Annotation] | None = None,
    ) -> None:
        self._timeline, self._settings, self._annotations = timeline, settings, annotations
        if corrections is None:
            corrections = load_corrections(timeline.recording) if settings.corrections else Corrections()
        self._corrections = corrections
        self.config = settings.apply_to(timeline.rig.episodes)
        marks, self.warnings = read_corrected_marks(timeline)
        is_unmarked = not timeline.recording.is_clapboard_recording and all(mark.event != "start" for mark in marks)
        if is_unmarked and self.config.segment == "marks":
            marks += read_pedal_marks(timeline.recording, timeline.rig)
        stamps_ns = timeline.map_receive_times(np.array([mark.stamp_ns for mark in marks], np.int64)).tolist()
        mapped_marks = (replace(mark, stamp_ns=stamp_ns) for mark, stamp_ns in zip(marks, stamps_ns, strict=True))
        self._marks: list[Mark] = sorted(mapped_marks, key=lambda mark: mark.stamp_ns or 0)
        if corrections.rig:
            self.warnings.append("The corrected rig in its corrections applies, instead of its embedded rig or --rig.")
        self.method = self._select_method()
        has_min_length = settings.min_length_s is not None or "min_length_s" in timeline.rig.episodes.model_fields_set
        if self.method == "idle" and not has_min_length:
            self.config = self.config.model_copy(update={"min_length_s": MIN_IDLE_TAKE_S})
        # The takes that are annotated as `exact`, which are neither trimmed nor extended.
        self._exact_numbers: set[int] = set()

    def build_editor(self) -> TakeEditor:
        """Find the takes, and return them with the stored corrections. Call this once: it adds to `warnings`."""
        takes = self._find_takes()
        if self.config.success and self.method not in ("marks", "annotations"):
            takes = assign_outcomes(takes, self._timeline, self.config.success)
        takes = self._adjust_boundaries(self._assign_subtasks(self.assign_labels(takes)))
        corrections = self._corrections.model_copy(update={"segment": self.method})
        return TakeEditor(self._timeline, tuple(takes), corrections)

    def assign_labels(self, takes: list[Take]) -> list[Take]:
        """Fill in rests, metadata from marks, and missing tasks from the task topic, marks, the file or settings."""
        if self.config.task_topic and not all(take.task for take in takes):
            takes = assign_tasks(takes, read_published_tasks(self._timeline, self.config.task_topic))
        # Under `marks`, the task of a start mark applies only to that take.
        task_marks = [mark for mark in self._marks if mark.event == "task" or self.method != "marks"]
        takes = assign_metadata(assign_tasks(takes, list_marked_tasks(task_marks)), self._marks)
        default_task = self._timeline.recording.task or (self._settings.task or "").strip() or None
        return [replace(take, task=take.task or default_task, rests_ns=self._rests_ns) for take in takes]

    @cached_property
    def _rests_ns(self) -> Intervals:
        max_pause_s = self.config.max_pause_s
        return find_rests(self._timeline, self.config.idle, max_pause_s) if max_pause_s else ()

    @property
    def steps_by_task(self) -> dict[str, tuple[str, ...]]:
        """The steps of each task. Marks count those that the operator saw, so only a corrected rig replaces them."""
        recording, steps_by_task = self._timeline.recording, self._timeline.rig.console.steps_by_task
        if recording.rig_text and not self._corrections.rig and any(mark.event == "subtask" for mark in self._marks):
            return steps_by_task | resolve_rig(recording).rig.console.steps_by_task
        return steps_by_task

    def _assign_subtasks(self, takes: list[Take]) -> list[Take]:
        """Fill in missing subtasks from the marks and the subtask topic."""
        marks, topic = [mark for mark in self._marks if mark.event == "subtask"], self.config.subtask_topic
        if topic and self._timeline.recording.find_topic(topic):
            marks = sorted(marks + read_published_subtasks(self._timeline, topic), key=lambda mark: mark.stamp_ns or 0)
        elif topic:
            self.warnings.append(f"The rig's episodes.subtask_topic, {topic}, is not in the recording.")
        return assign_subtasks(takes, marks, self.steps_by_task)

    def _select_method(self) -> SegmentationMode:
        """Return the method from the settings, the corrections file, the rig or the recording's content, in order."""
        settings = self._settings
        if self._annotations is not None:
            return "annotations"
        if settings.annotations:
            if settings.segment not in (None, "annotations"):
                raise ClapboardError(
                    f"--annotations and --segment {settings.segment} are different segmentation methods.", "Give one."
                )
            return "annotations"
        method = settings.segment or self._corrections.segment or self.config.segment
        if method == "annotations":
            subject = "Segmentation by annotations" if self.config.segment == method else "This recording's review"
            raise ClapboardError(f"{subject} needs the annotation file.", "Give it with --annotations FILE.")
        has_start_marks = any(mark.event == "start" for mark in self._marks)
        return method or ("marks" if has_start_marks or self._timeline.recording.is_clapboard_recording else "whole")

    def _find_takes(self) -> list[Take]:
        """Return the takes that the segmentation method finds, before their boundaries are adjusted."""
        timeline, recording = self._timeline, self._timeline.recording
        if self.method == "marks":
            _require_single_station(recording)
            log = replay_marks(self._marks, timeline.map_receive_times(recording.start_ns), timeline.end_ns)
            self.warnings += log.warnings
            lost_ranges_ns = [
                timeline.map_receive_times(np.array(range_ns)).tolist()
                for name, topic in recording.topics.items()
                if is_marks_topic(name)
                for range_ns in topic.corrupt_ranges_ns
            ]
            return invalidate_outcomes(log.takes, lost_ranges_ns)
        annotations = self._annotations
        if annotations is None and (path := self._settings.annotations):
            annotations = [entry for entry in load_annotations(path).entries if entry.applies_to(recording.path)]
            if not annotations:
                self.warnings.append(f"{path} has no row for {recording.name}.")
        if annotations is not None:
            self._exact_numbers = {number for number, annotation in enumerate(annotations) if annotation.is_exact}
            return build_annotated_takes(timeline, annotations)
        if self.method == "done":
            return build_done_takes(timeline, self.config)
        if self.method == "whole":
            return [Take(0, timeline.start_ns, timeline.end_ns, None)]
        activity = compute_activity(timeline, self.config.idle)
        intervals_ns = activity.take_intervals_ns.tolist()
        if not intervals_ns:
            self.warnings.append(
                f"The {activity.label} never stays over {activity.threshold:g}. Lower the rig's episodes > idle > "
                "threshold, or choose another feature there."
            )
        return [Take(number, start_ns, end_ns, None) for number, (start_ns, end_ns) in enumerate(intervals_ns)]

    def _adjust_boundaries(self, takes: list[Take]) -> list[Take]:
        """Clamp the takes to the timeline, trim their idle ends, and add pre-roll and post-roll."""
        timeline, config = self._timeline, self.config
        takes = [clamp_to_timeline(take, timeline) for take in takes]
        if config.trim_idle and self.method != "idle" and takes:
            takes = self._trim_takes(takes)
        extended_takes = add_pre_and_post_roll(takes, timeline, config.pre_roll_s, config.post_roll_s)
        return separate_adjacent_takes(self._restore_exact_takes(takes, extended_takes))

    def _trim_takes(self, takes: list[Take]) -> list[Take]:
        """Move each take's boundaries to its first and last motion. Exact and motionless takes are unchanged."""
        motion_intervals_ns = compute_activity(self._timeline, self.config.idle).motion_intervals_ns
        trimmed_takes = []
        for take in takes:
            trimmed_take = trim_idle_ends(take, motion_intervals_ns)
            if trimmed_take is None:
                self.warnings.append(f"Take {take.number} has no motion, and was not trimmed.")
            trimmed_takes.append(trimmed_take or take)
        return self._restore_exact_takes(takes, trimmed_takes)

    def _restore_exact_takes(self, original_takes: list[Take], adjusted_takes: list[Take]) -> list[Take]:
        return [
            original if original.number in self._exact_numbers else adjusted
            for original, adjusted in zip(original_takes, adjusted_takes, strict=True)
        ]


def _format_corrections_source(recording: Recording) -> str:
    """Name the corrections file of `recording`, with its directory if that is another recording."""
    path, bag_path = find_corrections_path(recording), recording.path.resolve()
    if path is None:
        return "a copy or a previous export"
    return path.name if path.parent in (bag_path, bag_path.parent) else f"{path.parent.name}/{path.name}"


def _require_single_station(recording: Recording) -> None:
    """Reject a bag with several stations' takes, as from `ros2 bag record -a`: one's stop would end another's take."""
    mark_topics = [name for name, topic in recording.topics.items() if is_marks_topic(name) and len(topic)]
    if len(mark_topics) < 2:
        return
    topics_with_takes = [
        name
        for name in mark_topics
        if any(mark.event == "start" for mark in parse_marks(recording.read_texts(name))[0])
    ]
    if len(topics_with_takes) > 1:
        raise ClapboardError(
            f"{recording.name} has the takes of several stations ({', '.join(sorted(topics_with_takes))}).",
            "Copy it with only one of those topics, as `ros2 bag convert` can, or use --annotations FILE.",
        )
