"""Build a `Series` from decoded messages, inferring from the data what the rig leaves unset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.common.names import STATE
from clapboard.errors import ClapboardError
from clapboard.messages.streams import NumericData, NumericStream
from clapboard.rig.features import InitialCommand, Source
from clapboard.rig.sections import GapLimits
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.clocks.timebase import StreamFit
from clapboard.timeline.tracks import (
    STEPWISE_METHODS,
    Series,
    Threshold,
    compute_capture_order,
    compute_dropout_timeout_ns,
    fix_repeated_stamps,
    get_configured_latency_ns,
    is_action_key,
    mask_first_samples,
)
from clapboard.timeline.values.angles import (
    detect_named_quaternions,
    detect_wrap_periods,
    exclude_traveled_turns,
    unwrap_columns,
)
from clapboard.timeline.values.publishers import find_publisher_conflicts
from clapboard.timeline.values.quantities import find_wideband_columns, is_velocity_source
from clapboard.timeline.values.start_values import read_measured_positions, select_initial_command, starts_from_state
from clapboard.timeline.values.trajectory import compute_commanded_path, fit_scheduled_starts, select_waypoints

# NumPy reduces over the samples of a narrow array slowly, so this many samples are viewed as one row.
RANGE_BLOCK_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class SeriesContext:
    """What a series depends on besides its own messages."""

    # The topic's message type.
    type_name: str = ""
    # The series of `observation.state`, from which a command starts.
    state: Sequence[Series] = ()
    # In a live buffer, the same series as last built. It has the start values of messages that are since evicted.
    previous: Series | None = None


def build_series(
    feature: str,
    source: Source,
    data: NumericData,
    stream: NumericStream,
    fit: StreamFit,
    timeout: GapLimits | int,
    first_column: int = 0,
    context: SeriesContext = SeriesContext(),
) -> Series:
    """Return the series for `stream`, which holds some of the columns that `data` names.

    `fit` has one entry per message. `timeout` is the dropout timeout in nanoseconds, or the limits to compute it
    from. `first_column` is the index of the source's first column within `feature`.
    """
    columns, latency_ns = list(stream.columns), get_configured_latency_ns(source)
    names = tuple(data.names[column] for column in columns)

    def select_setting(key: str) -> Floats | None:
        settings = source.get_column_values(key, len(data.names))
        return None if settings is None else np.array(settings, np.float64)[columns]

    # For a trajectory, these are first its published points, and become the controller's path below.
    values, message_index, is_ramp = stream.values, stream.times.message_index, None
    if stream.time_from_start_ns is None:
        capture_ns = fix_repeated_stamps(fit.fitted_ns, fit.arrival_ns, values)
    else:
        is_first = mask_first_samples(stream.times)
        if context.state and source.clock is None and source.stamp != "receive":
            fit = fit_scheduled_starts(fit, stream.times.stamp_ns[is_first], context.state[0].clock)
        start_ns = fit.fitted_ns[np.cumsum(is_first) - 1]
        waypoints = select_waypoints(start_ns + stream.time_from_start_ns, values, message_index)
        capture_ns, values, message_index, is_ramp, _ = waypoints
    order = compute_capture_order(capture_ns)
    capture_ns, values, message_index = capture_ns[order] - latency_ns, values[order], message_index[order]
    timeout_ns = timeout if isinstance(timeout, int) else compute_dropout_timeout_ns(source, timeout, capture_ns)

    quaternions = tuple(
        tuple(map(columns.index, quaternion)) for quaternion in data.quaternion_columns if {*quaternion} <= {*columns}
    ) or detect_named_quaternions(names, values)
    wideband_columns = find_wideband_columns(feature, source, context.type_name, data.names)
    is_wideband = np.array([column in wideband_columns for column in columns], np.bool_)
    # Only a position can wrap, or is smooth enough to tell two publishers from one.
    is_position = ~is_wideband & (not is_velocity_source(source, context.type_name))
    is_position[[index for quaternion in quaternions for index in quaternion]] = False
    value_ranges = np.full(len(columns), np.inf)
    if len(values) and is_position.any():
        value_ranges[is_position] = _compute_ranges(values)[is_position]
    unit_factors = np.abs(source.get_conversion(len(data.names))[0])[columns]
    detected_wrap = detect_wrap_periods(values, value_ranges, unit_factors)
    if stream.time_from_start_ns is not None:
        detected_wrap = exclude_traveled_turns(detected_wrap, capture_ns, values)
    # An angle that rests on its seam alternates like two publishers, even if the rig has `wrap: 0`.
    wrap = select_setting("wrap")
    unwrapped_values = unwrap_columns(unwrap_columns(values, detected_wrap), wrap)
    conflicts = find_publisher_conflicts(capture_ns, unwrapped_values, names, value_ranges, unit_factors)
    wrap = detected_wrap if wrap is None else wrap

    threshold = None
    if source.threshold is not None:
        threshold = Threshold(*(np.asarray(select_setting(key)) for key in ("threshold", "scale", "offset")))
    initial, previous = select_setting("initial"), context.previous
    if starts_from_state(source, context.type_name):
        positions = read_measured_positions(source, data.names, context.state, 0)[columns]
        if previous is not None and previous.initial is not None:
            initial = previous.initial
        elif not np.isnan(positions).any():
            initial = positions if threshold is None else threshold.convert_values(positions)
    elif isinstance(source.initial, InitialCommand):
        if len(data.names) != 1:
            raise ClapboardError(
                f"'initial' of {source.topic} selects one command, and the source has {len(data.names)} columns.",
                "List a source for each column, or give 'initial' numbers.",
            )
        initial = None if previous is None else previous.initial
        if initial is None:
            initial = select_initial_command(source.initial, context.state)

    def find_start_values(time_ns: int, first_message_index: int) -> Floats:
        if previous is not None and len(indexes := np.flatnonzero(previous.message_index == first_message_index)):
            position = previous.values[indexes[:1]]
            return np.vstack([position, previous.spline.derivatives[indexes[0]]]) if previous.spline else position
        if initial is not None and threshold is None:
            return initial
        return read_measured_positions(source, data.names, context.state, time_ns)[columns]

    spline = None
    if stream.time_from_start_ns is not None and len(values) and source.method not in STEPWISE_METHODS:
        path = compute_commanded_path(
            start_ns - latency_ns,
            stream.time_from_start_ns,
            stream.values,
            stream.times.message_index,
            wrap,
            find_start_values,
            stream.derivatives,
        )
        capture_ns, values, message_index, is_ramp, spline = path

    is_averaged = source.method is None and source.on_silence == "gap" and not is_action_key(feature)
    return Series(
        feature,
        source,
        names=names,
        columns=tuple(first_column + column for column in columns),
        capture_ns=capture_ns,
        values=values,
        message_index=message_index,
        clock=fit.clock,
        dropout_timeout_ns=timeout_ns,
        quaternions=quaternions,
        wrap=wrap,
        initial=initial,
        threshold=threshold,
        first_column=first_column,
        source_column_count=len(data.names),
        is_ramp=is_ramp,
        spline=spline,
        averaged_columns=tuple(np.flatnonzero(is_wideband & is_averaged).tolist()),
        conflicts=conflicts,
    )


def _compute_ranges(values: Floats) -> Floats:
    """Return the maximum minus the minimum of each column of the non-empty [sample, column] `values`."""
    column_count, remainder_count = values.shape[1], len(values) % RANGE_BLOCK_SAMPLE_COUNT
    if len(values) > RANGE_BLOCK_SAMPLE_COUNT**2:
        blocks = values[remainder_count:].reshape(-1, RANGE_BLOCK_SAMPLE_COUNT * column_count)
        extremes = np.r_[blocks.min(axis=0), blocks.max(axis=0)].reshape(-1, column_count)
        values = np.vstack([values[:remainder_count], extremes])
    return np.asarray(np.ptp(values, axis=0))


def describe_publisher_conflict(source: Source, data: NumericData, type_name: str) -> str | None:
    """Return a phrase that describes two publishers of the same joints in `data`, or None if it has one publisher.

    `data` holds consecutive messages of type `type_name`. Only their receive times are used, so no clock is fitted.
    """
    for stream in data.streams:
        receive_ns = stream.times.receive_ns[mask_first_samples(stream.times)]
        # Some middleware gives a whole batch one receive time, and samples at equal times would replace each other.
        receive_ns = receive_ns + np.arange(len(receive_ns))
        fit = StreamFit(ClockModel(source.topic), receive_ns, receive_ns)
        series = build_series(STATE, source, data, stream, fit, timeout=0, context=SeriesContext(type_name))
        if series.conflicts:
            return series.conflicts[0].description
    return None
