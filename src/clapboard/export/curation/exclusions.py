"""Turns accepted takes of a plan into excluded ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from clapboard.common.arrays import NS_PER_S
from clapboard.dataset.sidecar.model import ExclusionInfo
from clapboard.episodes.evaluation import ExclusionCode
from clapboard.export.plan import Aspect, ExportPlan, PlannedTake, Span

# The reason to exclude each take, by its recording's content ID and its span. Those are equal in every plan.
FlaggedTakes = Mapping[tuple[str, Span | None], str]


def exclude_take(take: PlannedTake, code: ExclusionCode, reason: str) -> PlannedTake:
    """Return `take`, which must have episodes, with none and with one exclusion that covers all of it."""
    first, last = take.episodes[0].info, take.episodes[-1].info
    origin_ns = take.recording.info.start_ns
    # Release 0.1.0 stored no span, and a later export needs one to recognize the take.
    span = take.stored_span or Span(
        origin_ns + round(first.start_s * NS_PER_S), origin_ns + round((last.start_s + last.duration_s) * NS_PER_S)
    )
    exclusion = ExclusionInfo(
        take_number=first.take_number,
        take_span_ns=span,
        task=first.task,
        duration_s=(span.end_ns - span.start_ns) / NS_PER_S,
        reason=reason,
        code=code.value,
    )
    return PlannedTake(take.recording, span, (), (exclusion,))


def map_reasons_to_takes(plan: ExportPlan, reasons_by_episode: Mapping[int, str]) -> FlaggedTakes:
    """Return the takes of `plan` that have an episode whose index is in `reasons_by_episode`, with the first reason."""
    takes = [take for take in plan.takes for _ in take.episodes]
    return {
        (takes[index].recording.info.content_id, takes[index].stored_span): reason
        for index, reason in sorted(reasons_by_episode.items(), reverse=True)
    }


def exclude_flagged_takes(
    takes: Sequence[PlannedTake], flagged_takes: FlaggedTakes, *, reapply: bool
) -> tuple[list[PlannedTake], list[PlannedTake]]:
    """Return `takes` with those in `flagged_takes` excluded, and the takes of the existing dataset that this removes.

    Without `reapply`, a take that the existing dataset has is retained, with a conflict.
    """
    results, removed_takes = [], []
    for take in takes:
        reason = flagged_takes.get((take.recording.info.content_id, take.stored_span))
        if reason is None or not take.episodes:
            results.append(take)
        elif take.existing_index is not None and not reapply:
            results.append(replace(take, conflicts=(Aspect.SELECTION,)))
        else:
            results.append(exclude_take(take, ExclusionCode.FINDING, reason))
            if take.previous:
                removed_takes.append(replace(take.previous, exclusions=results[-1].exclusions))
    return results, removed_takes
