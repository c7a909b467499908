"""Selects the measurements of a generated rig: the state, and the poses, joints and wrenches that accompany it."""

from collections.abc import Sequence
from dataclasses import replace

from clapboard.station.rig_generator.names import are_sibling_topics, has_any_word
from clapboard.station.rig_generator.numeric.candidates import (
    Candidate,
    Choice,
    Column,
    Kind,
    are_sides_compatible,
    get_rate_rank,
)
from clapboard.station.rig_generator.numeric.evidence import is_contradicted

_OPENING_WORDS = {"position", "pos", "width", "opening", "distance"}


def select_joints(measurements: Sequence[Candidate], is_live: bool, exclusion_reasons: dict[str, str]) -> list[Choice]:
    """Return each measured joint and gripper once, from its best source. Adds to `exclusion_reasons`.

    A joint's sources are ranked by whether it is a constant copy in them, by quantity, by rate and by kind.
    """
    candidates = [candidate for candidate in measurements if candidate.kind <= Kind.ARRAY]
    choices = []
    for candidate in candidates:
        copies = [other for other in candidates if other is candidate or _is_same_robot(candidate, other)]
        columns, reason = [], "the only source of these joints"
        for column in _select_populated_columns(candidate, is_live):
            sources = [(other, copy) for other in copies for copy in other.columns if copy.name == column.name]
            (best_candidate, _), advantage = _rank_sources(sources)
            if best_candidate is candidate:
                columns.append(column)
                reason = f"chosen since {advantage}" if advantage else reason
            else:
                exclusion_reasons[candidate.topic.name] = f"{best_candidate.topic.name} has its joints, and {advantage}"
        if columns:
            if candidate.kind == Kind.ARRAY and len(columns) < len(candidate.columns):
                reason = f"the {len(columns)} of {len(candidate.columns)} motors that {'report' if is_live else 'move'}"
            choices.append(Choice(candidate, columns, reason))
    choices = [choice for choice in choices if not _is_redundant_array(choice, choices, exclusion_reasons)]
    _add_grippers(choices, [candidate for candidate in measurements if candidate.kind == Kind.GRIPPER])
    return sort_choices(choices)


def sort_choices(choices: Sequence[Choice]) -> list[Choice]:
    """Return `choices` with the left arm before the right, and each arm before its gripper."""
    return sorted(
        choices,
        key=lambda choice: (
            choice.candidate.side or _find_common_side(choice.columns) or "",
            all(column.is_gripper for column in choice.columns),
        ),
    )


def select_one_per_side(candidates: Sequence[Candidate], reason: str) -> list[Choice]:
    """Return the first of `candidates` for each arm. One that is not constant, and then a faster one, goes first."""
    choices: list[Choice] = []
    for candidate in sorted(candidates, key=lambda item: (item.is_constant, get_rate_rank(item, candidates))):
        if not any(is_same_arm(candidate, choice.candidate) for choice in choices):
            choices.append(Choice(candidate, candidate.columns, reason))
    return sort_choices(choices)


def is_same_arm(first: Candidate, second: Candidate) -> bool:
    """Return whether the topics' names allow that both candidates belong to one arm."""
    return are_sides_compatible(first.side, second.side) and not are_sibling_topics(first.topic.name, second.topic.name)


def filter_columns(choices: Sequence[Choice], columns: Sequence[Column]) -> list[Choice]:
    """Return `choices` restricted to `columns`, without those that have no column left."""
    filtered = [replace(choice, columns=[item for item in choice.columns if item in columns]) for choice in choices]
    return [choice for choice in filtered if choice.columns]


def _find_common_side(columns: Sequence[Column]) -> str | None:
    sides = {column.side for column in columns}
    return sides.pop() if len(sides) == 1 else None


def _is_same_robot(first: Candidate, second: Candidate) -> bool:
    """Return whether columns with equal names in `first` and `second` are the same joints."""
    if not is_same_arm(first, second) or first.has_joint_names != second.has_joint_names:
        return False
    if not first.has_joint_names and len(first.columns) != len(second.columns):
        return False
    # Sorted so that the result is symmetric.
    first, second = sorted((first, second), key=lambda candidate: candidate.topic.name)
    pairs = [
        (column, other)
        for column in first.columns
        for other in second.columns
        if column.name == other.name and column.is_moving
    ]
    return first.is_velocity or second.is_velocity or not is_contradicted(pairs)


def _rank_sources(sources: Sequence[tuple[Candidate, Column]]) -> tuple[tuple[Candidate, Column], str]:
    """Return the best of the `sources` of one joint, and its advantage over the next. That is empty if it is alone."""
    candidates = [candidate for candidate, _ in sources]
    is_any_varying = any(not column.is_constant and not candidate.is_velocity for candidate, column in sources)

    def get_criteria(source: tuple[Candidate, Column]) -> list[tuple[float, str]]:
        """Return (rank, the advantage of a source that ranks before this one) for each criterion."""
        candidate, column = source
        name, rate_hz = candidate.topic.name, round(candidate.topic.nominal_rate_hz, 1)
        return [
            (column.is_constant and is_any_varying, f"they are constant on {name}"),
            (candidate.is_velocity, f"{name} has no positions"),
            (get_rate_rank(candidate, candidates), f"{name} is slower, at {rate_hz:g} Hz"),
            (candidate.kind, f"{name} is a controller's copy"),
            (-len(candidate.columns), f"{name} has fewer joints"),
            (candidates.index(candidate), f"{name} is an equal copy"),
        ]

    best, *others = sorted(sources, key=lambda source: [rank for rank, _ in get_criteria(source)])
    if not others:
        return best, ""
    criteria = zip(get_criteria(best), get_criteria(others[0]), strict=True)
    return best, next(advantage for (best_rank, _), (rank, advantage) in criteria if best_rank != rank)


def _select_populated_columns(candidate: Candidate, is_live: bool) -> list[Column]:
    """Return the columns of `candidate`, without the unused elements of a fixed-size array of motors."""
    if candidate.kind != Kind.ARRAY or candidate.array_path:
        return candidate.columns
    moving_indexes = [index for index, column in enumerate(candidate.columns) if column.is_moving]
    # A few seconds of a live robot do not show which joints a task will move.
    is_motion_known = moving_indexes and not is_live
    columns = candidate.columns[moving_indexes[0] : moving_indexes[-1] + 1] if is_motion_known else candidate.columns
    return [column for column in columns if column.values.any()] or columns


def _is_redundant_array(choice: Choice, choices: Sequence[Choice], exclusion_reasons: dict[str, str]) -> bool:
    """Return whether `choice` has no joint names, and another of `choices` has the same part of the arm with names."""
    if choice.candidate.has_joint_names:
        return False
    for other in choices:
        is_same_part = any(column.is_gripper == choice.columns[0].is_gripper for column in other.columns)
        is_stale = other.candidate.is_constant and choice.candidate.is_moving
        is_named_copy = other.candidate.has_joint_names and is_same_arm(choice.candidate, other.candidate)
        if is_named_copy and is_same_part and not is_stale:
            exclusion_reasons[choice.candidate.topic.name] = f"{other.candidate.topic.name} names its joints"
            return True
    return False


def _add_grippers(choices: list[Choice], grippers: Sequence[Candidate]) -> None:
    """Append to `choices` one of `grippers` for each arm whose joints have no gripper, or only a constant one."""
    grippers = sorted(grippers, key=lambda gripper: not has_any_word(gripper.topic.name, _OPENING_WORDS))
    for gripper in select_one_per_side(grippers, "the gripper's opening"):
        existing_columns = [
            column
            for choice in choices
            if is_same_arm(gripper.candidate, choice.candidate)
            for column in choice.columns
            if column.is_gripper and are_sides_compatible(column.side, gripper.candidate.side)
        ]
        if not existing_columns or (gripper.candidate.is_moving and all(item.is_constant for item in existing_columns)):
            retained = [column for choice in choices for column in choice.columns if column not in existing_columns]
            choices[:] = [*filter_columns(choices, retained), gripper]
