"""Apply corrections to takes, and convert the edits made in review to corrections."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Ints
from clapboard.episodes.boundaries import convert_to_receive_ns, separate_adjacent_takes
from clapboard.episodes.corrections.file import Correction, Corrections, SubtaskCorrection
from clapboard.episodes.corrections.store import find_corrections_path
from clapboard.episodes.subtasks.model import Subtask, Subtasks, clip_subtasks, concatenate_subtasks
from clapboard.episodes.subtasks.sources import format_subtask_warnings
from clapboard.episodes.take import Outcome, Take
from clapboard.errors import ClapboardError
from clapboard.timeline.timeline import Timeline

MIN_TAKE_DURATION_NS = NS_PER_MS


@dataclass(frozen=True)
class _CorrectedTakes:
    """The takes after all corrections."""

    takes_by_number: dict[int, Take]
    # Take number -> the index of its entry in `Corrections.takes`.
    entry_indexes: dict[int, int] = field(default_factory=dict)
    # The numbers of the takes with a boundary that a correction sets. These have priority over any that they overlap.
    pinned_numbers: set[int] = field(default_factory=set)
    # The other takes that those replace or shorten, as they were before.
    displaced_takes: dict[int, Take] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TakeEditor:
    """The takes of a recording with their corrections. It is immutable: each edit returns a new editor.

    Methods take capture times, and raise ClapboardError for an invalid edit. An original take keeps its number, and
    added takes are numbered after all of those.
    """

    timeline: Timeline = field(repr=False)
    # The takes from segmentation, before any correction, in time order.
    original_takes: tuple[Take, ...]
    corrections: Corrections

    @property
    def takes(self) -> list[Take]:
        """The corrected takes in time order."""
        takes = self._corrected.takes_by_number.values()
        return separate_adjacent_takes(sorted(takes, key=lambda take: (take.start_ns, take.number)))

    @property
    def warnings(self) -> list[str]:
        """A message for each correction that matches no take, each replaced take, and incomplete subtasks."""
        return [*self._corrected.warnings, *format_subtask_warnings(self.takes)]

    def validate_entries(self) -> None:
        """Raise ClapboardError if the corrections contradict each other."""
        self._resolve_overlaps(self._apply_entries())

    def get_take(self, number: int) -> Take:
        """Return the corrected take `number`. Raises ClapboardError if there is none."""
        if number not in self._corrected.takes_by_number:
            raise ClapboardError(f"{self.timeline.recording.name} has no take {number}.", "Reload the page.")
        return self._corrected.takes_by_number[number]

    def is_corrected(self, number: int) -> bool:
        """Return whether a correction changes or adds the take `number`."""
        return number in self._corrected.entry_indexes

    def edit_take(
        self,
        number: int,
        start_ns: int | None = None,
        end_ns: int | None = None,
        task: str | None = None,
        outcome: Outcome | None = None,
    ) -> "TakeEditor":
        """Change the fields of take `number` that are not None. A take is discarded or restored by its `outcome`."""
        take = self.get_take(number)
        changes: dict[str, Any] = {"task": task, "outcome": outcome}
        if start_ns is not None or end_ns is not None:
            interval_ns = take.start_ns if start_ns is None else start_ns, take.end_ns if end_ns is None else end_ns
            self._require_free_interval(*interval_ns, ignored_number=number)
            changes["start_ns"], changes["end_ns"] = self._convert_to_receive_interval(*interval_ns)
        return self._update_entries({number: changes})

    def label_takes(
        self, numbers: Iterable[int], task: str | None = None, outcome: Outcome | None = None
    ) -> "TakeEditor":
        """Set `task` and `outcome`, unless None, on each take in `numbers`."""
        return self._update_entries({number: {"task": task, "outcome": outcome} for number in numbers})

    def replace_subtasks(self, subtasks_by_number: Mapping[int, Sequence[Subtask]]) -> "TakeEditor":
        """Replace all subtasks of each take. The first starts with its take, and an empty sequence removes them."""
        return self._update_entries(
            {
                number: {"subtasks": self._build_subtask_entries(subtasks)}
                for number, subtasks in subtasks_by_number.items()
            }
        )

    def add_take(
        self, start_ns: int, end_ns: int, task: str | None = None, outcome: Outcome = "success"
    ) -> "TakeEditor":
        """Add a take, which must not overlap another."""
        self._require_free_interval(start_ns, end_ns)
        take = replace(self._build_added_take(-1, start_ns, end_ns), task=task, outcome=outcome)
        return self._replace_entries([*self.corrections.takes, self._build_entry(take)])

    def split_take(self, number: int, split_ns: int) -> "TakeEditor":
        """End take `number` just before `split_ns`, and add the remainder as a take with the same labels."""
        take = self.get_take(number)
        if not take.start_ns + MIN_TAKE_DURATION_NS < split_ns < take.end_ns - MIN_TAKE_DURATION_NS:
            raise ClapboardError(f"Take {number} can be split only between its start and its end.")
        entries = self.edit_take(number, end_ns=split_ns - 1).corrections.takes
        return self._replace_entries([*entries, self._build_entry(replace(take, start_ns=split_ns))])

    def accept_proposals(self, intervals_ns: Iterable[tuple[int, int]], task: str | None = None) -> "TakeEditor":
        """Add a take for each (start_ns, end_ns), with the labels of the existing take that it overlaps most.

        That may be a take which an earlier proposal has replaced. An interval is skipped if it overlaps an earlier
        one, or a take whose boundaries a correction has set.
        """
        corrected, entries = self._corrected, list(self.corrections.takes)
        pinned_takes = [corrected.takes_by_number[number] for number in corrected.pinned_numbers]
        labeled_takes = corrected.takes_by_number | corrected.displaced_takes
        sources = [
            replace(labeled_takes[take.number], start_ns=take.start_ns, end_ns=take.end_ns)
            for take in self.original_takes
        ]
        for start_ns, end_ns in intervals_ns:
            self._require_valid_interval(start_ns, end_ns)
            if _find_most_overlapping(pinned_takes, start_ns, end_ns):
                continue
            pinned_takes.append(Take(-1, start_ns, end_ns, None))
            source = _find_most_overlapping(sources, start_ns, end_ns) or pinned_takes[-1]
            subtasks = _collect_subtasks(sources, start_ns, end_ns)
            take = Take(-1, start_ns, end_ns, task or source.task, source.outcome, subtask_changes=subtasks)
            entries.append(self._build_entry(take))
        return self._replace_entries(entries)

    def revert_takes(self, *numbers: int) -> "TakeEditor":
        """Remove the corrections of the takes in `numbers`. This deletes an added take.

        A part of a split take is merged with an adjacent part instead. If that part has labels of its own, the split
        remains, and only the labels are reverted.
        """
        corrected = self._corrected
        entries: dict[int, Correction | None] = dict(enumerate(self.corrections.takes))
        reverted_numbers = set(numbers) & corrected.entry_indexes.keys()
        for number in reverted_numbers:
            entries[corrected.entry_indexes[number]] = None
        for original, parts in self._list_split_takes():
            part_numbers = {part.number for part in parts}
            if part_numbers & reverted_numbers and part_numbers - reverted_numbers:
                entries |= {corrected.entry_indexes[number]: None for number in part_numbers}
                entries |= self._merge_parts(original, parts, reverted_numbers)
        result = self._replace_entries(entry for entry in entries.values() if entry)
        for original in self.original_takes:
            if original.number in reverted_numbers and original.number not in result._corrected.takes_by_number:
                raise ClapboardError(
                    f"Reverted, take {original.number} would overlap a take whose boundaries you set.",
                    "Select both takes, and revert them together.",
                )
        return result

    def _list_split_takes(self) -> list[tuple[Take | None, list[Take]]]:
        """Return (original take, parts in time order) for each split take. The original is None for an added take."""
        corrected = self._corrected
        groups: dict[int, list[Take]] = {}
        originals = {take.number: take for take in self.original_takes if take.number in corrected.pinned_numbers}
        previous, group_number = None, -1
        for take in self._sort_pinned_takes(corrected):
            if take.number in originals:
                group_number = take.number
            elif original := _find_most_overlapping(originals.values(), take.start_ns, take.end_ns):
                group_number = original.number
            elif previous is None or previous.end_ns + 1 != take.start_ns:
                group_number = take.number
            groups.setdefault(group_number, []).append(take)
            previous = take
        return [(originals.get(number), parts) for number, parts in groups.items() if len(parts) > 1]

    def _merge_parts(
        self, original: Take | None, parts: list[Take], reverted_numbers: set[int]
    ) -> dict[int, Correction | None]:
        """Return the entries, by index, that remain of a split take's `parts` after reverting `reverted_numbers`."""

        def get_labels(take: Take) -> tuple[str | None, Outcome]:
            return take.task, take.outcome

        parts = list(parts)
        for part in [part for part in parts if part.number in reverted_numbers]:
            index = next(index for index, other in enumerate(parts) if other.number == part.number)
            part = parts[index]
            if original:
                part = replace(part, subtask_changes=original.subtask_changes)
            neighbors = [parts[other] for other in (index - 1, index + 1) if 0 <= other < len(parts)]
            if original:
                mergeable_labels = get_labels(part), get_labels(original)
                neighbors = [neighbor for neighbor in neighbors if get_labels(neighbor) in mergeable_labels]
            if original and not neighbors:
                parts[index] = replace(part, task=original.task, outcome=original.outcome)
                continue
            start_ns, end_ns = min(part.start_ns, neighbors[0].start_ns), max(part.end_ns, neighbors[0].end_ns)
            subtasks = _collect_subtasks([part, neighbors[0]], start_ns, end_ns)
            merged = replace(neighbors[0], start_ns=start_ns, end_ns=end_ns, subtask_changes=subtasks)
            parts = [merged if other is neighbors[0] else other for other in parts if other.number != part.number]

        entry_indexes = [self._corrected.entry_indexes[part.number] for part in parts]
        entries: list[Correction | None] = [self._build_entry(part) for part in parts]
        if original:
            index = next((index for index, part in enumerate(parts) if part.number == original.number), 0)
            entries[index] = self._build_difference_entry(original, parts[index])
        return dict(zip(entry_indexes, entries, strict=True))

    def _build_difference_entry(self, original: Take, take: Take) -> Correction | None:
        """Return the entry that turns `original` into `take`, or None if they are equal."""
        changes: dict[str, Any] = {}
        for key in ("start_ns", "end_ns", "task", "outcome"):
            if (value := getattr(take, key)) != getattr(original, key):
                changes[key] = convert_to_receive_ns(self.timeline, value) if key.endswith("_ns") else value
        if take.subtasks != clip_subtasks(original.subtask_changes, take.start_ns, take.end_ns):
            changes["subtasks"] = self._build_subtask_entries(take.subtask_changes)
        was_ns = self._convert_to_receive_interval(original.start_ns, original.end_ns)
        return Correction(was_ns=was_ns, **changes) if changes else None

    def _update_entries(self, changes_by_number: Mapping[int, dict[str, Any]]) -> "TakeEditor":
        """Merge the changes that are not None into the entry of each take, creating the entry if needed."""
        entries = list(self.corrections.takes)
        originals = {take.number: take for take in self.original_takes}
        for number, all_changes in changes_by_number.items():
            changes = {key: value for key, value in all_changes.items() if value is not None}
            if self.is_corrected(self.get_take(number).number):
                index = self._corrected.entry_indexes[number]
                entries[index] = Correction(**dict(entries[index]) | changes)
            else:
                was_ns = self._convert_to_receive_interval(originals[number].start_ns, originals[number].end_ns)
                entries.append(Correction(was_ns=was_ns, **changes))
        return self._replace_entries(entries)

    def _replace_entries(self, entries: Iterable[Correction]) -> "TakeEditor":
        return replace(self, corrections=self.corrections.model_copy(update={"takes": tuple(entries)}))

    def _build_entry(self, take: Take) -> Correction:
        """Return the entry that adds `take`. It omits subtasks that the original takes there have anyway."""
        start_ns, end_ns = self._convert_to_receive_interval(take.start_ns, take.end_ns)
        is_inherited = take.subtasks == self._build_added_take(take.number, take.start_ns, take.end_ns).subtasks
        subtasks = None if is_inherited else self._build_subtask_entries(take.subtask_changes)
        return Correction(start_ns=start_ns, end_ns=end_ns, task=take.task, outcome=take.outcome, subtasks=subtasks)

    def _build_subtask_entries(self, subtasks: Iterable[Subtask]) -> tuple[SubtaskCorrection, ...]:
        return tuple(
            SubtaskCorrection(start_ns=convert_to_receive_ns(self.timeline, start_ns), name=name)
            for start_ns, name in sorted(subtasks, key=lambda subtask: subtask.start_ns)
        )

    def _convert_to_receive_interval(self, start_ns: int, end_ns: int) -> tuple[int, int]:
        return convert_to_receive_ns(self.timeline, start_ns), convert_to_receive_ns(self.timeline, end_ns)

    def _require_valid_interval(self, start_ns: int, end_ns: int) -> None:
        if end_ns - start_ns < MIN_TAKE_DURATION_NS:
            raise ClapboardError("A take must end after it starts.")
        if end_ns <= self.timeline.start_ns or start_ns >= self.timeline.end_ns:
            raise ClapboardError("A take must lie within the recording.")

    def _require_free_interval(self, start_ns: int, end_ns: int, ignored_number: int | None = None) -> None:
        """Raise ClapboardError if the interval is invalid, or overlaps a take other than `ignored_number`."""
        self._require_valid_interval(start_ns, end_ns)
        for take in self.takes:
            if take.number != ignored_number and _compute_overlap_ns(take, start_ns, end_ns) > 0:
                raise ClapboardError(f"That would overlap take {take.number}.", "Shorten or edit that take instead.")

    @cached_property
    def _corrected(self) -> _CorrectedTakes:
        result = self._apply_entries()
        self._resolve_overlaps(result)
        return result

    def _apply_entries(self) -> _CorrectedTakes:
        """Apply each entry to the original take that it matches. One with no match adds a take, if it has both ends."""
        timeline, result = self.timeline, _CorrectedTakes({take.number: take for take in self.original_takes})
        originals_ns = np.array([(take.start_ns, take.end_ns) for take in self.original_takes], np.int64).reshape(-1, 2)
        next_number = max(result.takes_by_number, default=-1) + 1
        for index, entry in enumerate(self.corrections.takes):
            start_ns = None if entry.start_ns is None else timeline.map_receive_times(entry.start_ns)
            end_ns = None if entry.end_ns is None else timeline.map_receive_times(entry.end_ns)
            previous_ns = [timeline.map_receive_times(receive_ns) for receive_ns in entry.was_ns or ()]
            take = self._find_matching_take(originals_ns, *previous_ns) if previous_ns and self.original_takes else None
            if take is not None and take.number in result.entry_indexes:
                raise self._build_conflict_error(
                    result.entry_indexes[take.number],
                    index,
                    f"both apply to the take at {self._format_time(take.start_ns)}",
                    "Merge them into one entry, or remove one.",
                )
            if take is None:
                if start_ns is None or end_ns is None or end_ns < timeline.start_ns or start_ns > timeline.end_ns:
                    time_text = self._format_time(previous_ns[0] if previous_ns else start_ns or 0)
                    result.warnings.append(
                        f"A correction to the take at {time_text} matches no take of the current segmentation, "
                        "and was not applied. Check it in `clapboard review`."
                    )
                    continue
                take, next_number = self._build_added_take(next_number, start_ns, end_ns), next_number + 1
            else:
                take = _set_boundaries(take, start_ns, end_ns)
            if take.end_ns < take.start_ns:
                raise ClapboardError(
                    f"{self._format_origin()}: takes[{index}] makes the take at {self._format_time(take.start_ns)} "
                    "end before it starts.",
                    "Give it both start_ns and end_ns, or remove the entry.",
                )
            take = replace(take, task=entry.task or take.task, outcome=entry.outcome or take.outcome)
            if entry.subtasks is not None:
                changes = (Subtask(timeline.map_receive_times(item.start_ns), item.name) for item in entry.subtasks)
                take = replace(take, subtask_changes=tuple(changes), subtask_warning="")
            result.takes_by_number[take.number], result.entry_indexes[take.number] = take, index
            if start_ns is not None or end_ns is not None:
                result.pinned_numbers.add(take.number)
        return result

    def _build_added_take(self, number: int, start_ns: int, end_ns: int) -> Take:
        """Return a take with the metadata and subtasks of the takes under it, and the post-roll if both end alike."""
        source = _find_most_overlapping(self.original_takes, start_ns, end_ns)
        if source is None:
            return Take(number, start_ns, end_ns, None)
        core_end_ns = source.core_end_ns if source.end_ns == end_ns else None
        subtasks = _collect_subtasks(self.original_takes, start_ns, end_ns)
        return Take(number, start_ns, end_ns, None, meta=source.meta, subtask_changes=subtasks, core_end_ns=core_end_ns)

    def _resolve_overlaps(self, result: _CorrectedTakes) -> None:
        """Shorten or delete, in place, each take of `result` that overlaps a pinned take."""
        self._separate_pinned_takes(result)
        pinned_takes = self._sort_pinned_takes(result)
        for take in [take for take in result.takes_by_number.values() if take.number not in result.pinned_numbers]:
            remainder = _subtract_takes(take, pinned_takes)
            if remainder is not take:
                result.displaced_takes[take.number] = take
            if remainder:
                result.takes_by_number[take.number] = remainder
            else:
                del result.takes_by_number[take.number]
                result.warnings.append(f"Takes made in review replace the one at {self._format_time(take.start_ns)}.")

    def _separate_pinned_takes(self, result: _CorrectedTakes) -> None:
        """Where two pinned takes overlap, move a boundary that segmentation chose. Raises if entries set both."""
        takes = result.takes_by_number
        for first_number, second_number in pairwise(take.number for take in self._sort_pinned_takes(result)):
            first, second = takes[first_number], takes[second_number]
            if first.end_ns <= second.start_ns:
                continue
            first_index, second_index = result.entry_indexes[first_number], result.entry_indexes[second_number]
            is_partial = first.start_ns < second.start_ns and first.end_ns < second.end_ns
            if is_partial and self.corrections.takes[first_index].end_ns is None:
                takes[first_number] = replace(first, end_ns=second.start_ns - 1)
            elif is_partial and self.corrections.takes[second_index].start_ns is None:
                takes[second_number] = replace(second, start_ns=first.end_ns + 1)
            else:
                end_text = self._format_time(min(first.end_ns, second.end_ns))
                raise self._build_conflict_error(
                    first_index,
                    second_index,
                    f"are takes that overlap from {self._format_time(second.start_ns)} to {end_text}",
                    "Change the start_ns or end_ns of one, or remove one.",
                )

    @staticmethod
    def _sort_pinned_takes(result: _CorrectedTakes) -> list[Take]:
        takes = (result.takes_by_number[number] for number in result.pinned_numbers)
        return sorted(takes, key=lambda take: (take.start_ns, take.number))

    def _build_conflict_error(self, first_index: int, second_index: int, conflict: str, advice: str) -> ClapboardError:
        """`conflict` completes a sentence about the two entries at those indexes."""
        subject = f"{self._format_origin()}: takes[{first_index}] and takes[{second_index}]"
        return ClapboardError(f"{subject} {conflict}.", advice)

    def _format_origin(self) -> str:
        recording = self.timeline.recording
        return str(find_corrections_path(recording) or f"The corrections of {recording.name}")

    def _find_matching_take(self, originals_ns: Ints, start_ns: int, end_ns: int) -> Take | None:
        """Return the original take that corresponds to an interval, or None. `originals_ns` is [takes, 2].

        Takes are matched by overlap, since their numbers can change with the segmentation settings.
        """
        overlaps_ns = originals_ns[:, 1].clip(max=end_ns) - originals_ns[:, 0].clip(min=start_ns) + 1
        durations_ns, duration_ns = originals_ns[:, 1] - originals_ns[:, 0] + 1, end_ns - start_ns + 1
        fractions_of_longer = overlaps_ns / np.maximum(durations_ns, duration_ns)
        if fractions_of_longer.max() > 0.5:
            return self.original_takes[int(fractions_of_longer.argmax())]
        # Trimming and rolls can change a duration considerably, so a unique overlap with half of the shorter interval
        # also matches. That does not apply under `whole`, whose one take contains every interval.
        candidates = np.flatnonzero(overlaps_ns > np.minimum(durations_ns, duration_ns) / 2)
        is_match = len(candidates) == 1 and self.corrections.segment != "whole"
        return self.original_takes[candidates[0]] if is_match else None

    def _format_time(self, capture_ns: int) -> str:
        """Format `capture_ns` as seconds from the recording's first message."""
        origin_ns = self.timeline.map_receive_times(self.timeline.recording.start_ns)
        return f"{(capture_ns - origin_ns) / NS_PER_S:.1f} s"


def _set_boundaries(take: Take, start_ns: int | None, end_ns: int | None) -> Take:
    """Return `take` with each boundary that is not None. A boundary that moves is exact, and so has no roll."""
    if start_ns is not None and start_ns != take.start_ns:
        take = replace(take, start_ns=start_ns, core_start_ns=None)
    if end_ns is not None and end_ns != take.end_ns:
        take = replace(take, end_ns=end_ns, core_end_ns=None)
    return take


def _find_most_overlapping(takes: Iterable[Take], start_ns: int, end_ns: int) -> Take | None:
    """Return the one of `takes` that has the longest overlap with an interval, or None if none overlaps it."""
    overlapping = [take for take in takes if take.start_ns < end_ns and take.end_ns > start_ns]
    return max(overlapping, key=lambda take: _compute_overlap_ns(take, start_ns, end_ns), default=None)


def _collect_subtasks(takes: Iterable[Take], start_ns: int, end_ns: int) -> Subtasks:
    """Return the `subtask_changes` for an interval, from those of `takes` that overlap it."""
    overlapping = [take for take in takes if _compute_overlap_ns(take, start_ns, end_ns) > 0]
    if len(overlapping) == 1:
        return overlapping[0].subtask_changes
    overlapping.sort(key=lambda take: take.start_ns)
    return concatenate_subtasks((take.start_ns, take.subtasks) for take in overlapping)


def _subtract_takes(take: Take, other_takes: list[Take]) -> Take | None:
    """Shorten `take` until it overlaps none of `other_takes`. None if an overlap exceeds half of the shorter take."""
    for other in other_takes:
        overlap_ns = _compute_overlap_ns(take, other.start_ns, other.end_ns)
        if overlap_ns > min(take.end_ns - take.start_ns, other.end_ns - other.start_ns) / 2:
            return None
        if overlap_ns > 0 and other.start_ns < take.start_ns:
            take = replace(take, start_ns=other.end_ns + 1)
        elif overlap_ns > 0:
            take = replace(take, end_ns=other.start_ns - 1)
    return take


def _compute_overlap_ns(take: Take, start_ns: int, end_ns: int) -> int:
    """Return the duration that `take` has in common with an interval. It is negative if they are apart."""
    return min(take.end_ns, end_ns) - max(take.start_ns, start_ns)
