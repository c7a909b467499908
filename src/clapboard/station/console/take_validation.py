"""Predicts whether export will accept a take, by running export's evaluation on part of a growing recording."""

from collections.abc import Collection
from dataclasses import dataclass

from clapboard.episodes.evaluation import evaluate_takes
from clapboard.episodes.feature_selection import select_exported_features
from clapboard.episodes.segmentation.marks import replay_marks
from clapboard.episodes.settings import AcceptanceRules, SegmentationSettings
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.marks import parse_marks
from clapboard.recording.reader import Recording
from clapboard.rig.model import Rig
from clapboard.timeline.builder import build_timeline

SEGMENT_BY_MARKS = SegmentationSettings(segment="marks", corrections=False)
# A take of a rollout is not faulty for being one, so the operator must not be told to repeat it.
INCLUDE_POLICY_TAKES = AcceptanceRules(policy_takes="include")


@dataclass(frozen=True)
class TakeValidation:
    """The result of evaluating one take with export's default options."""

    # None if export will accept the take.
    exclusion_reason: str | None
    # The take's task according to export, which also reads the rig's task topic.
    task: str | None = None
    # A fault that does not exclude the take, such as an undecided clock or an unmarked step.
    warning: str = ""


def validate_takes(recording: Recording, rig: Rig, start_times_ns: Collection[int]) -> dict[int, TakeValidation]:
    """Evaluate the takes whose start marks have the timestamps `start_times_ns`. The result is keyed by those.

    If the recording cannot be aligned at all, that error becomes the exclusion reason of every take.
    """
    try:
        features = select_exported_features(recording, rig)
        timeline = build_timeline(recording, features.timeline_rig, can_decode_images=False)
        evaluation = evaluate_takes(timeline, features, SEGMENT_BY_MARKS, INCLUDE_POLICY_TAKES)
    except ClapboardError as error:
        # The path would fill the line that the console has for a take.
        reason = str(error).replace(str(recording.path), "the recording")
        return dict.fromkeys(start_times_ns, TakeValidation(reason))
    # Evaluated takes are on the timeline's clock and include pre-roll, so their marks are looked up by take number.
    marks, _ = parse_marks(recording.read_marks())
    marked_takes = replay_marks(marks, recording.start_ns, recording.end_ns).takes
    topics = [topic for item in features.restrict_timeline(timeline).find_undecided_clocks() for topic in item.topics]
    warning = f"the clock of {', '.join(topics)} is undecided: export may need 'clock' in the rig" if topics else ""
    return {
        start_ns: TakeValidation(
            result.exclusion.message if result.exclusion else None,
            result.take.task,
            warning or _format_step_warning(result.take, rig),
        )
        for result in evaluation.takes
        if (start_ns := marked_takes[result.take.number].start_ns) in start_times_ns
    }


def _format_step_warning(take: Take, rig: Rig) -> str:
    """Return a warning if the subtasks of `take` lack the last step of its task, and otherwise an empty string."""
    steps = rig.console.steps_by_task.get(take.task or "", ())
    is_incomplete = bool(steps) and all(subtask.name != steps[-1] for subtask in take.subtasks)
    return f"its last step, '{steps[-1]}', was not marked" if is_incomplete else ""
