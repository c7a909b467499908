"""Choose the timeline's clock, and put every stream on it. This is the entry point of clock fitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Ints
from clapboard.timeline.clocks.envelope import ClockMap
from clapboard.timeline.clocks.fit import fit_clocks
from clapboard.timeline.clocks.header_time import HeaderTimeReference, find_header_time_reference, fit_on_header_time
from clapboard.timeline.clocks.hypotheses import ClockAmbiguity, find_clock_ambiguities
from clapboard.timeline.clocks.model import ClockModel, StreamTimestamps, format_duration
from clapboard.timeline.clocks.stamp_validation import remove_outlier_stamps
from clapboard.timeline.clocks.wall_steps import WallStep, find_wall_steps, infer_wall_steps, undo_wall_step

# The assumed upper bound on the transport delay of a state whose times are derived from its arrivals.
MAX_STATE_DELAY_NS = 100 * NS_PER_MS
EMPTY_TIME_PAIRS: Ints = np.empty((0, 2), np.int64)


@dataclass(frozen=True)
class Timebase:
    """The map from the recorder's clock to the timeline. By default it is the identity."""

    wall_steps: tuple[WallStep, ...] = ()
    # Set in a simulation or a replay, where the timeline is on header time.
    header_time_map: ClockMap | None = None
    # Sentences that tell the user what the map corrects.
    warnings: tuple[str, ...] = ()
    # The streams whose default fit is not the only possible one. `decision.py` chooses.
    ambiguities: tuple[ClockAmbiguity, ...] = ()

    def map_receive_times(self, receive_ns: Ints) -> Ints:
        """Return readings of the recorder's clock as timeline times.

        `receive_ns` must be in the order of reading, because a clock that steps backward repeats some values.
        """
        for step in self.wall_steps:
            receive_ns = step.undo(receive_ns)
        return self.header_time_map(receive_ns) if self.header_time_map else receive_ns


@dataclass(frozen=True)
class StreamFit:
    """A stream's clock model, and the times of its messages on the timeline."""

    clock: ClockModel
    # The corrected stamps. Latency is not yet subtracted.
    fitted_ns: Ints
    arrival_ns: Ints


def fit_streams(
    streams: Sequence[StreamTimestamps],
    clock_pairs: Ints | None = None,
    sim_clock: Ints = EMPTY_TIME_PAIRS,
    overrides: Mapping[int, ClockModel] | None = None,
) -> tuple[Timebase, list[StreamFit]]:
    """Return the timebase of a recording, and a fit for each of its `streams`, in order.

    `clock_pairs` holds the recorder's (monotonic_ns, wall_ns) readings. If it is empty, steps of the recorder's clock
    are inferred from `streams`, and if it is None, as for live messages, they are not looked for. `sim_clock` holds the
    (receive_ns, clock_ns) of each /clock message. `overrides` replace the default models, by stream index.
    """
    timebase = Timebase()
    if clock_pairs is not None:
        timebase, streams = _undo_steps(timebase, streams, find_wall_steps(clock_pairs, streams))
    streams = [remove_outlier_stamps(stream) for stream in streams]

    sim_reference = HeaderTimeReference("/clock", sim_clock[:, 1], timebase.map_receive_times(sim_clock[:, 0]))
    if reference := find_header_time_reference(streams, sim_reference):
        header_fit = fit_on_header_time(streams, reference)
        timebase = Timebase(timebase.wall_steps, header_fit.clock_map, (*timebase.warnings, header_fit.warning))
        clocks, streams = header_fit.clocks, header_fit.streams
    else:
        if clock_pairs is not None and len(clock_pairs) < 2:
            timebase, streams = _undo_steps(timebase, streams, infer_wall_steps(streams))
        clocks = fit_clocks(streams)
        timebase = replace(timebase, ambiguities=tuple(find_clock_ambiguities(streams, clocks)))
        clocks = [(overrides or {}).get(index, clock) for index, clock in enumerate(clocks)]
    fits = [
        StreamFit(clock, clock.correct_stamps(stream.stamp_ns, stream.arrival_ns), stream.arrival_ns)
        for clock, stream in zip(_set_state_delays(clocks, streams), streams, strict=True)
    ]
    return timebase, fits


def _undo_steps(
    timebase: Timebase, streams: Sequence[StreamTimestamps], steps: Sequence[WallStep]
) -> tuple[Timebase, Sequence[StreamTimestamps]]:
    """Return `timebase` with `steps` appended, and `streams` with them undone."""
    for step in steps:
        streams = [undo_wall_step(stream, step) for stream in streams]
    warnings = (
        f"The recorder's clock stepped by {format_duration(step.size_ns)}; the step was undone." for step in steps
    )
    return Timebase((*timebase.wall_steps, *steps), warnings=(*timebase.warnings, *warnings)), streams


def _set_state_delays(clocks: Sequence[ClockModel], streams: Sequence[StreamTimestamps]) -> list[ClockModel]:
    """Return `clocks` with `state_delay_ns` set for each camera, if a state on another clock is timed by its arrivals.

    Such a state's times are late by its transport delay, so a fast camera's frame can arrive before the state it shows.
    """
    arrival_timed_topics = {
        clock.topic
        for clock, stream in zip(clocks, streams, strict=True)
        if stream.is_sampled and not stream.is_camera and clock.kind in ("foreign", "receive")
    }
    return [
        replace(clock, state_delay_ns=MAX_STATE_DELAY_NS)
        if stream.is_camera and arrival_timed_topics - set(clock.shared_with)
        else clock
        for clock, stream in zip(clocks, streams, strict=True)
    ]
