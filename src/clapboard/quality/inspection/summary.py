"""Inspect a recording: its topics and clocks, and what an export would do with its takes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S
from clapboard.common.progress import Progress
from clapboard.episodes.control_history import ControlHistory, read_control_history
from clapboard.episodes.corrections.rig import resolve_corrected_rig
from clapboard.episodes.corrections.store import load_corrections
from clapboard.episodes.evaluation import ExclusionCode, ExclusionReason, evaluate_takes
from clapboard.episodes.feature_selection import FeatureSelection, select_exported_features
from clapboard.episodes.follower_gaps import find_all_gaps
from clapboard.episodes.segmentation.marks import replay_marks
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import META_KEYS, parse_marks
from clapboard.quality.inspection.model import GapSummary, InspectedTake, Inspection, YieldSummary
from clapboard.quality.inspection.topics import analyze_topics
from clapboard.quality.inspection.trials import find_trial
from clapboard.recording.reader import Recording, open_recording
from clapboard.rig.calibration import Latency
from clapboard.rig.loader import RigFile
from clapboard.rig.model import Rig
from clapboard.rig.timing import ImageTiming
from clapboard.timeline.builder import build_timeline
from clapboard.timeline.clocks.timebase import Timebase
from clapboard.timeline.latency.measure import measure_latencies, measure_recordings
from clapboard.timeline.latency.selection import select_latencies
from clapboard.timeline.timeline import Timeline


class _TakeSummaries(NamedTuple):
    takes: list[InspectedTake]
    warnings: list[str]


def inspect_recording(
    path: Path,
    rig_file: RigFile | None = None,
    message_directories: Sequence[Path] = (),
    include_depth: bool = False,
    latencies: Mapping[str, Latency] | None = None,
) -> Inspection:
    """Inspect the recording at `path` with `rig_file`, or else with its embedded rig if it has one.

    `latencies` come from `measure_export_latencies`. By default, they are measured on this recording alone.

    Raises ClapboardError if `rig_file` does not fit the recording. An embedded rig that does not fit is only a
    warning, since this is the command that shows why.
    """
    recording = open_recording(path, message_directories)
    warnings, features, timeline = list(recording.warnings), None, None
    has_corrected_rig = False
    # An invalid corrections file is reported below.
    with suppress(ClapboardError):
        has_corrected_rig = bool(load_corrections(recording).rig)
    if rig_file or recording.rig_text or has_corrected_rig:
        try:
            features, timeline = _build_export_timeline(recording, rig_file, include_depth, latencies)
        except ClapboardError as error:
            if rig_file:
                raise
            warnings.append(f"Its rig cannot be used: {error}")
    else:
        warnings.append(
            "It has no rig, so latency is not measured. Generate one with `clapboard init`, and give it with --rig."
        )
    if features and features.excluded_depth_cameras:
        keys = ", ".join(features.excluded_depth_cameras)
        warnings.append(f"Depth cameras ({keys}) are not exported, so their gaps do not count. --depth includes them.")
    topics, timebase, clock_warnings = analyze_topics(recording, timeline)
    start_ns, end_ns = timebase.map_receive_times(np.array([recording.start_ns, recording.end_ns])).tolist()
    if timeline and features:
        takes, take_warnings = _summarize_evaluated_takes(timeline, features, start_ns)
    else:
        takes, take_warnings = _summarize_marked_takes(recording, timebase, start_ns, end_ns)
    return Inspection(
        name=recording.name,
        path=str(path),
        duration_s=_round_to_seconds(end_ns - start_ns),
        has_rig=timeline is not None,
        topics=topics,
        takes=takes,
        warnings=[*warnings, *clock_warnings, *take_warnings],
        latencies=dict(timeline.latencies) if timeline else {},
        image_ages_ms=dict(timeline.image_ages_ms) if timeline else {},
        gaps=_summarize_gaps(timeline, start_ns) if timeline else [],
    )


def measure_export_latencies(
    paths: Sequence[Path],
    override: RigFile | None,
    message_directories: Sequence[Path],
    include_depth: bool,
    progress: Progress,
) -> dict[Path, dict[str, Latency]]:
    """Return the latencies that one export of all `paths` would apply. Recordings that have no timeline are omitted."""
    rigs: dict[Path, Rig] = {}
    calibrations = []

    def iter_timelines() -> Iterator[Timeline]:
        for index, path in enumerate(paths):
            progress("Measuring latency", index, len(paths))
            try:
                recording = open_recording(path, message_directories)
                rig_file, _, timeline = _build_uncorrected_timeline(recording, override, include_depth)
            except ClapboardError:
                # `inspect_recording` reports it.
                continue
            rigs[path] = timeline.rig
            calibrations.append(rig_file.calibration)
            yield timeline

    measurements = measure_recordings(iter_timelines())
    return dict(zip(rigs, select_latencies(measurements, list(rigs.values()), calibrations), strict=True))


def build_corrected_timeline(recording: Recording, override: RigFile | None, include_depth: bool = False) -> Timeline:
    """Return the timeline, with features and latencies, that an export of only this recording would use."""
    _, timeline = _build_export_timeline(recording, override, include_depth)
    return timeline


def compute_yields(inspections: Sequence[Inspection]) -> list[YieldSummary]:
    """Group the takes of `inspections` by each metadata key that any of them has, and count the accepted ones."""
    all_takes = [take for inspection in inspections for take in inspection.takes]
    summaries = []
    for key in META_KEYS:
        takes_by_value: dict[str | None, list[InspectedTake]] = defaultdict(list)
        for take in all_takes:
            takes_by_value[take.meta.get(key) or None].append(take)
        if all(value is None for value in takes_by_value):
            continue
        for value, takes in takes_by_value.items():
            accepted_durations_s = [take.duration_s for take in takes if take.is_accepted]
            summaries.append(
                YieldSummary(
                    key=key,
                    value=value,
                    take_count=len(takes),
                    accepted_count=len(accepted_durations_s),
                    accepted_duration_s=round(sum(accepted_durations_s), 3),
                )
            )
    return summaries


def _build_uncorrected_timeline(
    recording: Recording, override: RigFile | None, include_depth: bool
) -> tuple[RigFile, FeatureSelection, Timeline]:
    rig_file = resolve_corrected_rig(recording, override)
    features = select_exported_features(recording, rig_file.rig, include_depth=include_depth)
    return rig_file, features, build_timeline(recording, features.timeline_rig)


def _build_export_timeline(
    recording: Recording, override: RigFile | None, include_depth: bool, latencies: Mapping[str, Latency] | None = None
) -> tuple[FeatureSelection, Timeline]:
    rig_file, features, timeline = _build_uncorrected_timeline(recording, override, include_depth)
    if latencies is None:
        (latencies,) = select_latencies([measure_latencies(timeline)], [timeline.rig], [rig_file.calibration])
    return features, timeline.with_latencies(latencies).with_timing(ImageTiming(rig_file.rig.timing or "exposure"))


def _summarize_gaps(timeline: Timeline, origin_ns: int) -> list[GapSummary]:
    return [
        GapSummary(
            feature=gap.feature,
            kind=gap.kind.value,
            start_s=_round_to_seconds(gap.start_ns - origin_ns),
            duration_s=_round_to_seconds(gap.end_ns - gap.start_ns),
            reason=gap.reason,
        )
        for gap in find_all_gaps(timeline, timeline.start_ns, timeline.end_ns)
    ]


def _summarize_evaluated_takes(timeline: Timeline, features: FeatureSelection, origin_ns: int) -> _TakeSummaries:
    """Evaluate the takes as export does. If the recording cannot be segmented, the error is the only warning."""
    try:
        evaluation = evaluate_takes(timeline, features)
    except ClapboardError as error:
        return _TakeSummaries([], [str(error)])
    takes = [
        _summarize_take(result.take, result.exclusion, evaluation.history, origin_ns) for result in evaluation.takes
    ]
    return _TakeSummaries(takes, [*evaluation.warnings, *evaluation.history.warnings])


def _summarize_marked_takes(recording: Recording, timebase: Timebase, start_ns: int, end_ns: int) -> _TakeSummaries:
    """Evaluate the marked takes by their outcome alone, which needs no rig."""
    marks, mark_warnings = parse_marks(recording.read_marks())
    stamps_ns = timebase.map_receive_times(np.array([mark.stamp_ns for mark in marks], np.int64)).tolist()
    mapped_marks = [replace(mark, stamp_ns=stamp_ns) for mark, stamp_ns in zip(marks, stamps_ns, strict=True)]
    log = replay_marks(mapped_marks, start_ns, end_ns)
    history, takes = read_control_history(recording, timebase), []
    for take in log.takes:
        exclusion = None if take.outcome == "success" else ExclusionReason(ExclusionCode(take.outcome), take.outcome)
        takes.append(_summarize_take(take, exclusion, history, start_ns))
    return _TakeSummaries(takes, [*mark_warnings, *log.warnings])


def _summarize_take(
    take: Take, exclusion: ExclusionReason | None, history: ControlHistory, origin_ns: int
) -> InspectedTake:
    return InspectedTake(
        number=take.number,
        start_s=_round_to_seconds(take.start_ns - origin_ns),
        duration_s=_round_to_seconds(take.end_ns - take.start_ns),
        task=take.task,
        outcome=take.outcome,
        meta=take.meta,
        is_accepted=exclusion is None,
        reason=exclusion.message if exclusion else None,
        reason_code=exclusion.code if exclusion else None,
        trial=find_trial(take, history),
    )


def _round_to_seconds(duration_ns: int) -> float:
    """Return `duration_ns` in seconds, to the nearest millisecond."""
    return round(duration_ns / NS_PER_S, 3)
