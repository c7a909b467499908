"""Convert annotations to takes, and takes to an annotation file."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

from clapboard.common.arrays import NS_PER_MS, NS_PER_S
from clapboard.common.files.operations import write_atomically
from clapboard.common.files.user_files import dump_yaml
from clapboard.episodes.annotations.columns import ANNOTATION_KEYS
from clapboard.episodes.annotations.file_reader import RowLocation, escape_formula
from clapboard.episodes.annotations.model import Annotation, Boundary
from clapboard.episodes.boundaries import convert_to_receive_ns
from clapboard.episodes.subtasks.model import UNLABELED, Subtask, Subtasks
from clapboard.episodes.take import Take
from clapboard.errors import ClapboardError
from clapboard.timeline.timeline import Timeline

# An annotation may end this long after the recording, since its length is often rounded up.
END_TOLERANCE_S = 0.1
# A shorter time between a subtask's end and the next start is the effect of rounding, and not an unlabeled interval.
MIN_UNLABELED_NS = 110 * NS_PER_MS


def build_annotated_takes(timeline: Timeline, annotations: Sequence[Annotation]) -> list[Take]:
    """Return one take per annotation, in time order. A take's number is its index in `annotations`.

    Raises ClapboardError for an annotation that is reversed, is outside the recording or overlaps another.
    """
    takes = []
    for number, annotation in enumerate(annotations):
        start_ns = _resolve_boundary_ns(timeline, annotation.start, annotation.location)
        end_ns = _resolve_boundary_ns(timeline, annotation.end, annotation.location)
        if end_ns < start_ns:
            raise ClapboardError(
                f"{annotation.location}: it ends at {annotation.end}, before its start at {annotation.start}.",
                "Swap them.",
            )
        take = Take(number, start_ns, end_ns, annotation.task, annotation.outcome, annotation.meta)
        takes.append(replace(take, subtask_changes=_resolve_subtasks(timeline, annotation, take)))
    takes.sort(key=lambda take: (take.start_ns, take.end_ns))
    for previous_take, take in pairwise(takes):
        previous, current = annotations[previous_take.number], annotations[take.number]
        # A take may start at the second at which another ends, but not at the same frame, which both would include.
        shares_frame = previous.end.in_frames and current.start.in_frames and current.start.value <= previous.end.value
        if shares_frame or take.start_ns < previous_take.end_ns:
            raise ClapboardError(
                f"{current.location}: it starts at {current.start}, within {previous.location.format_row()}, "
                f"which runs from {previous.start} to {previous.end}.",
                "Takes must not overlap: move one of those boundaries.",
            )
    return takes


def build_annotation_rows(timeline: Timeline, takes: Sequence[Take]) -> list[dict[str, Any]]:
    """Return rows for `save_annotations` that load as `takes`. Takes are clipped to the recording."""
    recording = timeline.recording

    def convert_to_seconds(capture_ns: int) -> float:
        receive_ns = min(max(convert_to_receive_ns(timeline, capture_ns), recording.start_ns), recording.end_ns)
        return (receive_ns - recording.start_ns) / NS_PER_S

    def build_row(start_ns: int, end_ns: int, **cells: Any) -> dict[str, Any]:
        interval = {"start_s": convert_to_seconds(start_ns), "end_s": convert_to_seconds(end_ns)}
        return {"recording": recording.path.absolute().name, **interval, **cells}

    rows = []
    for take in takes:
        rows.append(
            build_row(take.start_ns, take.end_ns, task=take.task, outcome=take.outcome, exact=True, **take.meta)
        )
        for subtask, following in pairwise([*take.subtasks, Subtask(take.end_ns, UNLABELED)]):
            if subtask.name:
                rows.append(build_row(subtask.start_ns, following.start_ns, subtask=subtask.name))
    return [row for row in rows if row["start_s"] < row["end_s"]]


def save_annotations(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write `rows`, of any number of recordings, as JSON, YAML or CSV according to the suffix of `path`."""
    row_list, suffix = list(rows), path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(row_list, ensure_ascii=False, indent=2) + "\n"
    elif suffix in (".yaml", ".yml"):
        text = dump_yaml(row_list)
    elif suffix == ".csv":
        text = _format_csv(row_list)
    else:
        raise ClapboardError(f"The suffix of {path} is not an annotation format.", "Use .csv, .json or .yaml.")
    write_atomically(path, text)


def _format_csv(rows: list[dict[str, Any]]) -> str:
    output = io.StringIO()
    # Without the byte-order mark, Excel reads the file in the system's legacy encoding.
    output.write("\ufeff")
    writer = csv.DictWriter(output, [key for key in ANNOTATION_KEYS if any(key in row for row in rows)])
    writer.writeheader()
    for row in rows:
        writer.writerow({key: escape_formula(cell) if isinstance(cell, str) else cell for key, cell in row.items()})
    return output.getvalue()


def _resolve_subtasks(timeline: Timeline, annotation: Annotation, take: Take) -> Subtasks:
    """Return the `subtask_changes` of `take`. Raises ClapboardError if one is outside it, or overlaps another."""
    location = annotation.location
    timed_subtasks = [(_resolve_boundary_ns(timeline, item.start, location), item) for item in annotation.subtasks]
    timed_subtasks.sort(key=lambda pair: pair[0])
    changes = [Subtask(take.start_ns, UNLABELED)] if timed_subtasks and timed_subtasks[0][0] > take.start_ns else []
    for (start_ns, subtask), following in zip_longest(timed_subtasks, timed_subtasks[1:]):
        limit_ns, next_subtask = following or (take.end_ns, None)
        end_ns = _resolve_boundary_ns(timeline, subtask.end, location) if subtask.end else limit_ns
        subject = f"{location}: its subtask '{subtask.name:.60}', which starts at {subtask.start},"
        if not take.start_ns <= start_ns <= take.end_ns or end_ns > take.end_ns + MIN_UNLABELED_NS:
            raise ClapboardError(
                f"{subject} is not within the take, from {annotation.start} to {annotation.end}.",
                "Count from the recording's start, as for the take.",
            )
        if end_ns < start_ns:
            raise ClapboardError(f"{subject} ends before that, at {subtask.end}.", "Swap or correct them.")
        if next_subtask and (limit_ns == start_ns or end_ns > limit_ns):
            raise ClapboardError(f"{subject} overlaps '{next_subtask.name:.60}'.", "Move one of their boundaries.")
        changes.append(Subtask(start_ns, subtask.name))
        if subtask.end and subtask.end.in_frames:
            # The last frame is included.
            end_ns += round(NS_PER_S / timeline.rig.fps / 2)
        if limit_ns - end_ns >= MIN_UNLABELED_NS:
            changes.append(Subtask(end_ns, UNLABELED))
    return tuple(changes)


def _resolve_boundary_ns(timeline: Timeline, boundary: Boundary, location: RowLocation) -> int:
    """Return the capture time of `boundary`. Raises ClapboardError, naming `location`, if it is past the end."""
    recording = timeline.recording
    if not boundary.in_frames:
        duration_s = (recording.end_ns - recording.start_ns) / NS_PER_S
        if boundary.value > duration_s + END_TOLERANCE_S:
            raise ClapboardError(
                f"{location}: {boundary} is past the end of {recording.name}, which lasts {duration_s:.2f} s.",
                "Count seconds from its first message.",
            )
        return timeline.map_receive_times(recording.start_ns + round(boundary.value * NS_PER_S))
    if timeline.lead_camera is None:
        raise ClapboardError(
            f"{location}: frame numbers need a camera, and the rig has none.", "Use start_s and end_s."
        )
    stream = timeline.lead_camera.stream
    if boundary.value >= len(stream.times):
        raise ClapboardError(
            f"{location}: {boundary} is past the end of {recording.name}, where {stream.topic} has frames 0 to "
            f"{len(stream.times) - 1}.",
            "Count from 0, with both ends included.",
        )
    return timeline.get_frame_time_ns(int(boundary.value))
