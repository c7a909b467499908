"""Derives the takes and episodes of one recording under one set of settings, either the current or the stored ones."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.names import ACTION
from clapboard.dataset.sidecar.model import (
    RESAMPLING_VERSION,
    EpisodeInfo,
    EpisodeSettings,
    ExclusionInfo,
    RecordingInfo,
)
from clapboard.episodes.boundaries import RECEIVE_SEARCH_MARGIN_NS
from clapboard.episodes.control_history import ControlHistory, read_control_history
from clapboard.episodes.evaluation import (
    ExclusionCode,
    RecordingEvaluation,
    TakeEvaluation,
    TakeSpan,
    evaluate_take,
    evaluate_takes,
)
from clapboard.episodes.segmentation.outcomes import assign_rewards
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.export.column_selection import ColumnSelection
from clapboard.export.plan import NewEpisode, PlannedRecording, PlannedTake, Span, compute_episode_digest
from clapboard.export.sources import Alignment
from clapboard.export.subtask_labels import compute_row_subtasks
from clapboard.export.takes.inputs import TakeInputs
from clapboard.export.takes.recordings import InputRecording
from clapboard.images.clip import Clip
from clapboard.images.recorded_clip import build_recorded_clip
from clapboard.timeline.timeline import Timeline


@dataclass(frozen=True)
class CandidateTake:
    """An evaluated take whose episodes have not been planned yet."""

    evaluation: TakeEvaluation
    span: Span

    @property
    def take(self) -> Take:
        return self.evaluation.take

    @property
    def is_accepted(self) -> bool:
        return self.evaluation.exclusion is None

    @property
    def is_excluded_for_policy(self) -> bool:
        exclusion = self.evaluation.exclusion
        return exclusion is not None and exclusion.code == ExclusionCode.POLICY

    def with_task(self, task: str | None) -> "CandidateTake":
        """Return the candidate with the task `task`."""
        return replace(self, evaluation=replace(self.evaluation, take=replace(self.take, task=task)))


@dataclass(frozen=True, eq=False)
class Derivation:
    """The takes of the recording `input_recording` under `alignment` and `inputs`. Segmentation runs on first use."""

    input_recording: InputRecording
    alignment: Alignment
    # The timeline of `alignment`, with the features that only segmentation reads.
    full_timeline: Timeline
    selection: ColumnSelection
    inputs: TakeInputs
    # Whether to compute `NewEpisode.magnitudes`.
    has_reference: bool

    @cached_property
    def timeline(self) -> Timeline:
        """The timeline with only the exported features."""
        return self.alignment.source.features.restrict_timeline(self.full_timeline)

    @cached_property
    def takes(self) -> list[CandidateTake]:
        """Every take in time order, whether it is accepted or not."""
        return [self._build_candidate(evaluation) for evaluation in self._evaluation.takes]

    @cached_property
    def settings(self) -> EpisodeSettings:
        """The settings as the sidecar stores them."""
        source = self.alignment.source
        return EpisodeSettings(
            rig=source.full_rig_json,
            calibration=source.calibration.latency,
            segmentation=self.inputs.dump_segmentation(),
            acceptance=self.inputs.dump_acceptance(),
        )

    @cached_property
    def recording(self) -> PlannedRecording:
        """The sidecar's entry for the takes of this derivation."""
        timeline, alignment, recording = self.timeline, self.alignment, self.timeline.recording
        corrupt_frames = alignment.get_corrupt_frames_by_camera()
        info = RecordingInfo(
            **self.input_recording.dump_identity(),
            start_ns=recording.start_ns,
            is_clapboard_recording=recording.is_clapboard_recording,
            latency=alignment.latencies,
            image_age_ms={key: age_ms for key, age_ms in timeline.image_ages_ms.items() if key in timeline.cameras},
            shared_clock_topics=[clock.topic for clock in timeline.clocks.values() if clock.kind == "shared"],
            rotation_references={key: list(value) for key, value in timeline.rotation_references.items()},
            corrections=self.inputs.dump_corrections(),
            annotations=self.inputs.dump_annotations(),
            warnings=[
                *recording.warnings,
                *timeline.warnings,
                *(f"{key}: {len(lost)} corrupt image(s) are treated as lost." for key, lost in corrupt_frames.items()),
                *self._evaluation.warnings,
                *self._control_history.warnings,
            ],
        )
        return PlannedRecording(info, alignment.source.rig_json, self.settings, recording.path)

    def has_settings(self, entry: PlannedRecording) -> bool:
        """Return whether the stored `entry` has the options and the annotation rows of this derivation."""
        return entry.settings == self.settings and entry.info.annotations == self.inputs.dump_annotations()

    def plan_take(self, candidate: CandidateTake) -> PlannedTake:
        """Plan an episode for each accepted span of `candidate`, and list its other spans as excluded."""
        take, evaluation = candidate.take, candidate.evaluation
        if evaluation.accepted_spans:
            self.timeline.require_decided_clocks()
        episodes = tuple(
            self._plan_episode(take, candidate.span, span, segment_index)
            for segment_index, span in enumerate(evaluation.accepted_spans)
        )
        exclusions = tuple(
            ExclusionInfo(
                take_number=take.number,
                take_span_ns=candidate.span,
                task=take.task,
                duration_s=span.duration_s,
                reason=span.exclusion.message,
                code=span.exclusion.code.value,
            )
            for span in evaluation.spans
            if span.exclusion
        )
        return PlannedTake(self.recording, candidate.span, episodes, exclusions)

    def shorten_take(self, candidate: CandidateTake, span: Span) -> CandidateTake:
        """Return `candidate` evaluated again with the boundaries `span`."""
        if span == candidate.span:
            return candidate
        start_ns, end_ns = compute_capture_span(self.timeline, span)
        evaluation = evaluate_take(
            replace(candidate.take, start_ns=start_ns, end_ns=end_ns),
            self.timeline,
            self._control_history,
            self.inputs.segmentation.apply_to(self.timeline.rig.episodes),
            self.inputs.acceptance,
            self.selection.column_indices.get(ACTION),
        )
        return CandidateTake(evaluation, span)

    def rebuild_episode(self, info: EpisodeInfo, recording: RecordingInfo) -> NewEpisode:
        """Plan the stored episode `info` of `recording` again, with its boundaries and labels, without segmentation.

        Raises ClapboardError if this copy of the recording lacks data that the episode had.
        """
        timeline = self.timeline
        start_ns, end_ns = compute_capture_interval(timeline, info, recording)
        if gaps := timeline.find_gaps(start_ns, end_ns):
            raise ClapboardError(
                f"Take {info.take_number} of {timeline.recording.path} must be encoded again, and now has a gap: "
                f"{gaps[0].reason}.",
                "Give a complete copy of the recording, or exclude the take with --reapply.",
            )
        take = Take(info.take_number, start_ns, end_ns, info.task, "success" if info.success else "failed", info.meta)
        if reward := timeline.rig.episodes.reward:
            (take,) = assign_rewards([take], timeline, reward)
        episode = self._plan_episode(take, info.take_span_ns, TakeSpan(start_ns, end_ns), info.segment_index)
        subtasks = [(row, name) for row, name in info.subtasks if row < episode.info.length]
        retained_fields = {"held_out": info.held_out, "start_s": info.start_s, "subtasks": subtasks}
        return replace(episode, info=episode.info.model_copy(update=retained_fields))

    @cached_property
    def _evaluation(self) -> RecordingEvaluation:
        inputs = self.inputs
        return evaluate_takes(
            self.full_timeline,
            self.alignment.source.features,
            inputs.segmentation,
            inputs.acceptance,
            self.selection.column_indices.get(ACTION),
            corrections=inputs.corrections,
            annotations=inputs.annotations,
        )

    @cached_property
    def _control_history(self) -> ControlHistory:
        return read_control_history(self.timeline.recording, self.timeline.timebase)

    def _build_candidate(self, evaluation: TakeEvaluation) -> CandidateTake:
        take = evaluation.take
        return CandidateTake(evaluation, compute_receive_span(self.timeline, take.start_ns, take.end_ns))

    def _plan_episode(
        self, take: Take, take_span: tuple[int, int] | None, span: TakeSpan, segment_index: int
    ) -> NewEpisode:
        """Return the episode for `span`, which is segment `segment_index` of `take`, with the digest of its rows."""
        timeline = self.timeline
        rows = timeline.build_rows(span.start_ns, span.end_ns, timeline.rig.fps)
        clips: dict[str, Clip] = {
            key: build_recorded_clip(track.stream, track.camera, rows.frames[key])
            for key, track in timeline.cameras.items()
        }
        rewards = tuple((time_ns, value) for time_ns, value in take.rewards if span.start_ns <= time_ns <= span.end_ns)
        info = EpisodeInfo(
            take_number=take.number,
            take_span_ns=take_span,
            segment_index=segment_index,
            task=take.task or "",
            length=len(rows),
            start_ns=int(rows.time_ns[0]),
            end_ns=int(rows.time_ns[-1]),
            start_s=(span.start_ns - timeline.map_receive_times(timeline.recording.start_ns)) / NS_PER_S,
            duration_s=span.duration_s,
            success=take.outcome == "success",
            total_reward=sum(value for _, value in rewards) if take.rewards else None,
            digest=compute_episode_digest(rows, clips),
            resampling_version=RESAMPLING_VERSION,
            meta=take.meta,
            adjusted_row_count=int(rows.is_adjusted.sum()),
            interventions=self._control_history.find_intervention_rows(rows.time_ns),
            subtasks=compute_row_subtasks(take.subtasks, rows.time_ns),
        )
        magnitudes = {
            key: np.abs(values).max(axis=0).astype(np.float64)[self.selection.column_indices.get(key, slice(None))]
            for key, values in rows.values.items()
            if self.has_reference
        }
        episode_rewards = rewards if take.rewards else None
        return NewEpisode(info, take, span, clips, episode_rewards, self.alignment, self.selection, magnitudes)


def compute_capture_interval(timeline: Timeline, info: EpisodeInfo, recording: RecordingInfo) -> tuple[int, int]:
    """Return the capture times of the boundaries of the stored episode `info` of `recording`."""
    start_ns = timeline.map_receive_times(recording.start_ns) + round(info.start_s * NS_PER_S)
    return start_ns, start_ns + round(info.duration_s * NS_PER_S)


def compute_receive_span(timeline: Timeline, start_ns: int, end_ns: int) -> Span:
    """Convert capture times to the recorder's clock, with its steps undone so that no two takes can coincide."""
    if timeline.timebase.header_time_map is None:
        return Span(start_ns, end_ns)
    recording = timeline.recording
    receive_ns = range(recording.start_ns - RECEIVE_SEARCH_MARGIN_NS, recording.end_ns + RECEIVE_SEARCH_MARGIN_NS)

    def find_receive_ns(capture_ns: int) -> int:
        index = bisect_left(receive_ns, capture_ns, key=lambda time_ns: _map_to_capture_ns(timeline, time_ns))
        return receive_ns.start + index

    return Span(find_receive_ns(start_ns), find_receive_ns(end_ns))


def compute_capture_span(timeline: Timeline, span: Span) -> Span:
    """Invert `compute_receive_span`."""
    return Span(*(_map_to_capture_ns(timeline, receive_ns) for receive_ns in span))


def _map_to_capture_ns(timeline: Timeline, receive_ns: int) -> int:
    """Invert `compute_receive_span` for one boundary."""
    header_time_map = timeline.timebase.header_time_map
    return int(header_time_map(np.array([receive_ns], np.int64))[0]) if header_time_map else receive_ns
