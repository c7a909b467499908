"""Who controlled the robot during a recorded rollout, and with which checkpoint."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Bools, Ints
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.checkpoint import Checkpoint, CheckpointState, parse_checkpoint_state
from clapboard.messages.protocol.control import ControlSource, ControlState, parse_control_state
from clapboard.messages.protocol.topics import CHECKPOINT_TOPIC, CONTROL_TOPIC
from clapboard.recording.reader import Recording
from clapboard.timeline.clocks.timebase import Timebase

# If the first message of an epoch arrives later than this after its `since_ns`, that time is on another clock or
# precedes the recording. The receive time is then used as the start of the epoch.
MAX_DELIVERY_DELAY_NS = 2 * NS_PER_S
# Checkpoints are switched when a mark arrives, so a take that follows at once can have the previous one for this long.
MAX_SWITCH_DELAY_NS = 250 * NS_PER_MS

_State = TypeVar("_State", ControlState, CheckpointState)


@dataclass(frozen=True)
class Epochs(Generic[_State]):
    """The states that one topic announced. Each lasts until the next one starts."""

    # The start of each state on the timeline, in non-decreasing order.
    start_ns: Ints
    states: tuple[_State, ...]
    # The error of the last invalid message, if there is one.
    warnings: tuple[str, ...]

    def iter_intervals(self, start_ns: int, end_ns: int) -> Iterator[tuple[int, int, _State]]:
        """Yield the first and last nanosecond, and the state, of each epoch's part within [start_ns, end_ns]."""
        first_index, stop_index = np.searchsorted(self.start_ns, [start_ns, end_ns], side="right").tolist()
        for index in range(max(first_index - 1, 0), stop_index):
            first_ns = max(int(self.start_ns[index]), start_ns)
            last_ns = int(self.start_ns[index + 1]) - 1 if index + 1 < stop_index else end_ns
            if first_ns <= last_ns:
                yield first_ns, last_ns, self.states[index]


@dataclass(frozen=True)
class ControlHistory:
    """The control and checkpoint epochs of a recording. A recording that is not a rollout has none."""

    control: Epochs[ControlState]
    checkpoints: Epochs[CheckpointState]

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.control.warnings + self.checkpoints.warnings

    @property
    def is_replay(self) -> bool:
        """Whether the actions of the control source `policy` came from `clapboard replay`."""
        return {state.checkpoint for state in self.checkpoints.states} == {None}

    def find_intervals(self, source: ControlSource, start_ns: int, end_ns: int) -> list[tuple[int, int]]:
        """Return the first and last nanosecond of each interval of [start_ns, end_ns] in which `source` had control."""
        intervals: list[tuple[int, int]] = []
        for first_ns, last_ns, state in self.control.iter_intervals(start_ns, end_ns):
            if state.control_source == source:
                is_continued = bool(intervals) and intervals[-1][1] + 1 == first_ns
                intervals.append((intervals.pop()[0] if is_continued else first_ns, last_ns))
        return intervals

    def find_intervention_rows(self, row_ns: Ints) -> list[tuple[int, int]]:
        """Return the half-open ranges of indexes into the row times `row_ns` in which the operator had control."""
        intervals = self.find_intervals("operator", int(row_ns[0]), int(row_ns[-1]))
        ranges = (np.searchsorted(row_ns, [first_ns, last_ns + 1]).tolist() for first_ns, last_ns in intervals)
        return [(start, stop) for start, stop in ranges if start < stop]

    def list_checkpoints(self, start_ns: int, end_ns: int) -> list[Checkpoint]:
        """Return the checkpoints that controlled the robot within [start_ns, end_ns], the longest first."""
        durations_ns: Counter[Checkpoint] = Counter()
        for interval_ns in self.find_intervals("policy", start_ns, end_ns):
            for first_ns, last_ns, state in self.checkpoints.iter_intervals(*interval_ns):
                if state.checkpoint:
                    durations_ns[state.checkpoint] += last_ns - first_ns
        return [
            checkpoint
            for rank, (checkpoint, duration_ns) in enumerate(durations_ns.most_common())
            if rank == 0 or duration_ns > MAX_SWITCH_DELAY_NS
        ]


def mask_row_ranges(row_ranges: list[tuple[int, int]], row_count: int) -> Bools:
    """Return a mask of length `row_count` that is true within the half-open `row_ranges`."""
    mask = np.zeros(row_count, np.bool_)
    for start, stop in row_ranges:
        mask[start:stop] = True
    return mask


def read_control_history(recording: Recording, timebase: Timebase) -> ControlHistory:
    """Read CONTROL_TOPIC and CHECKPOINT_TOPIC from `recording`, with times on the timeline of `timebase`."""
    return ControlHistory(
        _read_epochs(recording, timebase, CONTROL_TOPIC, parse_control_state),
        _read_epochs(recording, timebase, CHECKPOINT_TOPIC, parse_checkpoint_state),
    )


def _read_epochs(
    recording: Recording, timebase: Timebase, topic_name: str, parse_state: Callable[[str], _State]
) -> Epochs[_State]:
    """Return an epoch for each change of `since_ns` in the messages of `topic_name`."""
    topic = recording.find_topic(topic_name)
    states: list[_State] = []
    start_times_ns: list[int] = []
    warnings: tuple[str, ...] = ()
    previous_text = None
    for receive_ns, text in recording.read_texts(topic.name) if topic else ():
        if text == previous_text:
            continue
        previous_text = text
        try:
            state = parse_state(text)
        except ClapboardError as error:
            warnings = (str(error),)
            continue
        if not states or state.since_ns != states[-1].since_ns:
            is_plausible = 0 <= receive_ns - state.since_ns < MAX_DELIVERY_DELAY_NS
            states.append(state)
            start_times_ns.append(state.since_ns if is_plausible else receive_ns)
    start_ns = np.array(start_times_ns, np.int64)
    if states:
        start_ns = np.maximum.accumulate(timebase.map_receive_times(start_ns))
    return Epochs(start_ns, tuple(states), warnings)
