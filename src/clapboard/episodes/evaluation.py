"""Decide which takes become episodes. The console, `inspect`, review and export all get their answer here.

features = select_exported_features(recording, rig)
evaluation = evaluate_takes(build_timeline(recording, features.timeline_rig), features)
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from fnmatch import fnmatchcase
from itertools import chain

from clapboard.common.arrays import NS_PER_S
from clapboard.common.text import format_truncated_list
from clapboard.episodes.annotations.model import Annotation
from clapboard.episodes.control_history import ControlHistory, read_control_history
from clapboard.episodes.corrections.file import Corrections
from clapboard.episodes.feature_selection import FeatureSelection
from clapboard.episodes.follower_gaps import MIN_FOLLOWER_GAP_NS, find_all_gaps
from clapboard.episodes.segmentation.pauses import iter_pause_cuts
from clapboard.episodes.segmentation.segmenter import segment_recording
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.episodes.take import Take
from clapboard.rig.episodes import SegmentationConfig, SegmentationMode
from clapboard.timeline.rows import Gap
from clapboard.timeline.timeline import Timeline

# A shorter span between two gaps is of no use for training.
MIN_SPLIT_DURATION_S = 0.5
MAX_LISTED_GAPS = 3


class ExclusionCode(str, Enum):
    """The kinds of reason for which a take, or a span of one, does not become an episode."""

    DISCARDED = "discarded"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    # Its operator, robot_id or note does not match `AcceptanceRules.metadata_filters`.
    FILTERED = "filtered"
    # A policy had control, so it is not a demonstration.
    POLICY = "policy"
    GAP = "gap"
    TOO_LONG = "too_long"
    TOO_SHORT = "too_short"
    # The span has no motion for longer than `max_pause_s`.
    PAUSE = "pause"
    # Export assigns these two: for a finding of `clapboard check` that its options name, and after `clapboard drop`.
    FINDING = "finding"
    DROPPED = "dropped"


@dataclass(frozen=True)
class ExclusionReason:
    """Why a span is excluded. Programs branch on `code`; `message` is for the user."""

    code: ExclusionCode
    message: str

    @property
    def is_outcome(self) -> bool:
        """Whether the reason is the take's outcome, which the operator already knows."""
        return self.code in (ExclusionCode.DISCARDED, ExclusionCode.UNFINISHED, ExclusionCode.FAILED)


@dataclass(frozen=True)
class TakeSpan:
    """All or part of a take, in capture times with both ends included. Without `exclusion`, it becomes an episode."""

    start_ns: int
    end_ns: int
    exclusion: ExclusionReason | None = None

    @property
    def duration_s(self) -> float:
        return (self.end_ns - self.start_ns) / NS_PER_S


@dataclass(frozen=True)
class TakeEvaluation:
    """A take and its spans in time order. It has several if it was split at gaps or pauses, or into corrections."""

    take: Take
    spans: tuple[TakeSpan, ...]

    @property
    def accepted_spans(self) -> list[TakeSpan]:
        return [span for span in self.spans if span.exclusion is None]

    @property
    def excluded_spans(self) -> list[TakeSpan]:
        return [span for span in self.spans if span.exclusion is not None]

    @property
    def exclusion(self) -> ExclusionReason | None:
        """The first span's reason if the take yields no episode, and otherwise None."""
        return None if self.accepted_spans else self.spans[0].exclusion


@dataclass(frozen=True)
class RecordingEvaluation:
    """The result of `evaluate_takes`."""

    # With only the exported features. Build the episodes' rows from this.
    timeline: Timeline
    # In time order, whatever their outcome.
    takes: list[TakeEvaluation]
    # From segmentation.
    warnings: list[str]
    method: SegmentationMode
    history: ControlHistory


def evaluate_takes(
    timeline: Timeline,
    features: FeatureSelection,
    settings: SegmentationSettings | None = None,
    rules: AcceptanceRules | None = None,
    action_columns: Collection[int] | None = None,
    *,
    corrections: Corrections | None = None,
    annotations: Sequence[Annotation] | None = None,
) -> RecordingEvaluation:
    """Segment a recording into takes, and evaluate each against the exported features.

    `timeline` must be built from `features.timeline_rig`. `rules` and `action_columns` are as in `evaluate_take`,
    and `corrections` and `annotations` as in `segment_recording`.
    Raises ClapboardError if the recording cannot be segmented with `settings`.
    """
    segmentation = segment_recording(timeline, settings, corrections=corrections, annotations=annotations)
    exported_timeline = features.restrict_timeline(timeline)
    history = read_control_history(timeline.recording, timeline.timebase)
    takes = [
        evaluate_take(take, exported_timeline, history, segmentation.config, rules, action_columns)
        for take in segmentation.takes
    ]
    return RecordingEvaluation(exported_timeline, takes, segmentation.warnings, segmentation.method, history)


def evaluate_take(
    take: Take,
    timeline: Timeline,
    history: ControlHistory,
    config: SegmentationConfig,
    rules: AcceptanceRules | None = None,
    action_columns: Collection[int] | None = None,
) -> TakeEvaluation:
    """Evaluate one take by its outcome, who had control in `history`, its metadata, pauses, gaps and length.

    `timeline` must have only the exported features. A follower that did not follow its commands causes a gap only if
    those commands are among `action_columns`, the exported column indexes of the action; None means all.
    The result's take has its pre-roll and post-roll shortened where they reach a gap.
    """
    take = _shorten_rolls(take, timeline, action_columns)
    rules = rules or AcceptanceRules()
    intervals_ns, min_length_s, control_exclusion = [(take.start_ns, take.end_ns)], config.min_length_s, None
    if rules.policy_takes != "include" and history.find_intervals("policy", take.start_ns, take.end_ns):
        intervals_ns = history.find_intervals("operator", take.start_ns, take.end_ns)
        min_length_s = max(min_length_s, MIN_SPLIT_DURATION_S)
        control_exclusion = _check_policy_take(rules, has_corrections=bool(intervals_ns))
    outcome_exclusion = _check_outcome(take, rules)
    # The reason for a failed take names --keep-failed, which is not enough if a policy had control.
    if control_exclusion and take.outcome == "failed":
        outcome_exclusion = None
    if exclusion := outcome_exclusion or control_exclusion or _check_metadata(take, rules):
        return TakeEvaluation(take, (TakeSpan(take.start_ns, take.end_ns, exclusion),))
    spans: list[TakeSpan] = []
    if config.max_pause_s:
        intervals_ns, spans = _cut_pauses(intervals_ns, take, config.max_pause_s)
    if spans:
        min_length_s = max(min_length_s, MIN_SPLIT_DURATION_S)
    for start_ns, end_ns in intervals_ns:
        span, gaps = TakeSpan(start_ns, end_ns), find_all_gaps(timeline, start_ns, end_ns, action_columns)
        splittable_gaps = [gap for gap in gaps if gap.is_splittable]
        if rules.on_gap == "split" and splittable_gaps:
            spans += _split_at_gaps(span, splittable_gaps, timeline, config)
        else:
            exclusion = _check_gaps(gaps) or _check_length(span.duration_s, min_length_s, config.max_length_s)
            spans.append(replace(span, exclusion=exclusion))
    return TakeEvaluation(take, tuple(sorted(spans, key=lambda span: span.start_ns)))


def _cut_pauses(
    intervals_ns: Sequence[tuple[int, int]], take: Take, max_pause_s: float
) -> tuple[list[tuple[int, int]], list[TakeSpan]]:
    """Return what remains of `intervals_ns` of `take` without its long pauses, and an excluded span for each pause."""
    reason = ExclusionReason(ExclusionCode.PAUSE, f"pause: no motion for over {max_pause_s:g} s")
    remaining_ns, pauses = [], []
    for start_ns, end_ns in intervals_ns:
        cuts_ns = list(iter_pause_cuts(take.rests_ns, start_ns, end_ns, max_pause_s))
        pauses += [TakeSpan(*cut_ns, reason) for cut_ns in cuts_ns]
        boundaries_ns = [start_ns, *chain.from_iterable(cuts_ns), end_ns]
        segments_ns = zip(boundaries_ns[::2], boundaries_ns[1::2], strict=True)
        remaining_ns += [segment_ns for segment_ns in segments_ns if segment_ns[0] < segment_ns[1] or not cuts_ns]
    return remaining_ns, pauses


def _shorten_rolls(take: Take, timeline: Timeline, action_columns: Collection[int] | None) -> Take:
    """Return `take` with its pre-roll starting after any gap in it, and its post-roll ending before any."""
    core_start_ns = take.start_ns if take.core_start_ns is None else max(take.core_start_ns, take.start_ns)
    core_end_ns = take.end_ns if take.core_end_ns is None else min(take.core_end_ns, take.end_ns)
    if core_start_ns > core_end_ns or (core_start_ns, core_end_ns) == (take.start_ns, take.end_ns):
        return take
    # Without the margin, a roll that overlaps only the edge of a follower gap would not see it.
    gaps = find_all_gaps(
        timeline, take.start_ns - MIN_FOLLOWER_GAP_NS, take.end_ns + MIN_FOLLOWER_GAP_NS, action_columns
    )
    start_ns, end_ns = take.start_ns, take.end_ns
    for gap in gaps:
        if gap.is_splittable and gap.start_ns < core_start_ns:
            start_ns = max(start_ns, min(gap.end_ns, core_start_ns))
        if gap.is_splittable and gap.end_ns > core_end_ns:
            end_ns = min(end_ns, max(gap.start_ns, core_end_ns))
    # A gap without a position, such as too many lost frames, may also be due to the rolls alone.
    if gaps and timeline.find_gaps(start_ns, end_ns) and not timeline.find_gaps(core_start_ns, core_end_ns):
        start_ns, end_ns = core_start_ns, core_end_ns
    return replace(take, start_ns=start_ns, end_ns=end_ns)


def _split_at_gaps(
    span: TakeSpan, gaps: list[Gap], timeline: Timeline, config: SegmentationConfig
) -> tuple[TakeSpan, ...]:
    """Return an excluded span for each of the sorted `gaps`, and an evaluated span for each interval between them."""
    min_length_s = max(config.min_length_s, MIN_SPLIT_DURATION_S)

    def evaluate_interval(start_ns: int, end_ns: int) -> list[TakeSpan]:
        if end_ns <= start_ns:
            return []
        exclusion = _check_length((end_ns - start_ns) / NS_PER_S, min_length_s, config.max_length_s)
        return [TakeSpan(start_ns, end_ns, exclusion or _check_gaps(timeline.find_gaps(start_ns, end_ns)))]

    spans, start_ns = [], span.start_ns
    for gap in gaps:
        spans += evaluate_interval(start_ns, min(gap.start_ns, span.end_ns))
        spans.append(TakeSpan(max(gap.start_ns, span.start_ns), min(gap.end_ns, span.end_ns), _check_gaps([gap])))
        start_ns = max(start_ns, gap.end_ns)
    return (*spans, *evaluate_interval(start_ns, span.end_ns))


def _check_outcome(take: Take, rules: AcceptanceRules) -> ExclusionReason | None:
    """Return a reason if `take` is discarded or unfinished, or failed without `rules.keep_failed`."""
    if take.outcome == "discarded":
        return ExclusionReason(ExclusionCode.DISCARDED, "discarded")
    if take.outcome == "unfinished" and take.unconfirmed_outcome:
        message = "outcome unknown: corrupt data may hide its stop or discard mark (`clapboard review` restores it)"
        return ExclusionReason(ExclusionCode.UNFINISHED, message)
    if take.outcome == "unfinished":
        return ExclusionReason(ExclusionCode.UNFINISHED, "unfinished: it has no stop mark")
    if take.outcome == "failed" and not rules.keep_failed:
        return ExclusionReason(ExclusionCode.FAILED, "failed (--keep-failed keeps it)")
    return None


def _check_policy_take(rules: AcceptanceRules, has_corrections: bool) -> ExclusionReason | None:
    """Return a reason for a take in which a policy had control, unless `rules` ask for corrections that it has."""
    if rules.policy_takes != "corrections":
        options = "include or corrections" if has_corrections else "include"
        return ExclusionReason(ExclusionCode.POLICY, f"a policy had control (see --policy-takes {options})")
    return None if has_corrections else ExclusionReason(ExclusionCode.POLICY, "the operator made no correction")


def _check_metadata(take: Take, rules: AcceptanceRules) -> ExclusionReason | None:
    """Return a reason if the operator, robot id or note of `take` matches none of its filter's glob patterns."""
    for key, patterns in rules.metadata_filters.items():
        value = take.meta.get(key, "")
        if patterns and not any(value == pattern or fnmatchcase(value, pattern) for pattern in patterns):
            message = f"its {key} is {value or 'not given'}, not {' or '.join(patterns)}"
            return ExclusionReason(ExclusionCode.FILTERED, message)
    return None


def _check_gaps(gaps: list[Gap]) -> ExclusionReason | None:
    """Return a reason that lists `gaps`, or None if there are none."""
    if not gaps:
        return None
    descriptions = dict.fromkeys(gap.reason for gap in gaps)
    return ExclusionReason(ExclusionCode.GAP, f"gap: {format_truncated_list(descriptions, MAX_LISTED_GAPS, '; ')}")


def _check_length(duration_s: float, min_length_s: float, max_length_s: float) -> ExclusionReason | None:
    """Return a reason if `duration_s` is outside the inclusive range from `min_length_s` to `max_length_s`."""
    if duration_s > max_length_s:
        return ExclusionReason(ExclusionCode.TOO_LONG, f"too long: over {max_length_s:g} s")
    if duration_s < min_length_s:
        return ExclusionReason(ExclusionCode.TOO_SHORT, f"too short: under {min_length_s:g} s")
    return None
