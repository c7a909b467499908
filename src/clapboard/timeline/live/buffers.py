"""Buffers of the recent timestamps and values of live streams."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.messages.deserializer import Buffer
from clapboard.messages.live_decoder import LiveDecoder
from clapboard.messages.streams import MessageTimes, NumericData, NumericStream
from clapboard.rig.features import Source, TopicTimingConfig
from clapboard.timeline.clocks.decision import restore_decision
from clapboard.timeline.clocks.envelope import is_delivery_delay
from clapboard.timeline.clocks.model import ClockModel, StreamTimestamps
from clapboard.timeline.clocks.statistics import estimate_period_ns
from clapboard.timeline.clocks.timebase import StreamFit, Timebase, fit_streams
from clapboard.timeline.tracks import (
    EMPTY_MESSAGE_TIMES,
    Series,
    build_empty_data,
    is_sampled,
    mask_first_samples,
)
from clapboard.timeline.values.features import expand_sample_names
from clapboard.timeline.values.series_builder import SeriesContext, build_series

# Samples are retained for this long, which is how far a row can lag the newest message when a camera is slow.
RETENTION_NS = 2 * NS_PER_S
# Timestamps are retained for this long to fit clocks.
CLOCK_HISTORY_NS = 20 * NS_PER_S
# A sample within this fraction of a period before a row is nearer than the next sample will be, even with jitter.
NEAREST_PERIOD_FRACTION = 0.4


def is_sample_final(capture_ns: Ints, time_ns: int, nearest_period_ns: float = 0) -> bool:
    """Return whether samples later than those at `capture_ns` can no longer change the value at `time_ns`.

    For a stream that uses its nearest sample, pass its period as `nearest_period_ns`. Leave it 0 for interpolation.
    """
    return bool(len(capture_ns)) and time_ns - int(capture_ns[-1]) <= NEAREST_PERIOD_FRACTION * nearest_period_ns


class TimestampBuffer:
    """The timestamps of one stream's recent samples, and its current clock model."""

    def __init__(self, config: TopicTimingConfig, *, is_camera: bool = False, is_sampled: bool = True) -> None:
        self.config = config
        # The samples of the last RETENTION_NS, in arrival order.
        self.times = EMPTY_MESSAGE_TIMES
        # `refit_clocks` sets the next four.
        self.clock = ClockModel(config.topic)
        self.timebase = Timebase()
        self.period_ns = 0.0
        self.is_fitted = False
        self._is_camera, self._is_sampled = is_camera, is_sampled
        self._history: deque[MessageTimes] = deque()

    def append_times(self, times: MessageTimes) -> int:
        """Append the non-empty `times`, and return how many expired samples were evicted from `self.times`.

        The newest expired message is retained, since its value may still be held, or its trajectory be running.
        """
        self._history.append(times)
        newest_ns = int(times.receive_ns[-1])
        while len(self._history) > 1 and self._history[0].receive_ns[-1] < newest_ns - CLOCK_HISTORY_NS:
            self._history.popleft()
        expiry_ns = int(times.receive_ns[0]) - RETENTION_NS
        evicted_count = max(int(np.searchsorted(self.times.receive_ns, expiry_ns)) - 1, 0)
        if evicted_count:
            evicted_count = int(np.searchsorted(self.times.message_index, self.times.message_index[evicted_count]))
        self.times = _concatenate_times([self.times.select_samples(slice(evicted_count, None)), times])
        return evicted_count

    def collect_history(self) -> StreamTimestamps:
        """Return the timestamps of the messages of the last CLOCK_HISTORY_NS, as input to clock fitting."""
        # Merge the batches of each second, so that the next call has few arrays to concatenate.
        batches_by_second: dict[int, list[MessageTimes]] = {}
        for batch in self._history:
            batches_by_second.setdefault(int(batch.receive_ns[0]) // NS_PER_S, []).append(batch)
        self._history = deque(map(_concatenate_times, batches_by_second.values()))
        times = _concatenate_times(self._history)
        messages = times.select_samples(mask_first_samples(times))
        return StreamTimestamps(self.config, messages.stamp_ns, messages.receive_ns, self._is_camera, self._is_sampled)

    def apply_clock(self) -> StreamFit:
        """Return the fitted time and arrival time of each retained message, under the current clock model."""
        is_first = mask_first_samples(self.times)
        arrival_ns = self.timebase.map_receive_times(self.times.receive_ns[is_first])
        return StreamFit(self.clock, self.clock.correct_stamps(self.times.stamp_ns[is_first], arrival_ns), arrival_ns)


def refit_clocks(buffers: Sequence[TimestampBuffer], shared_clock_topics: Collection[str] = ()) -> Timebase:
    """Fit the clocks of the non-empty `buffers` to their histories, update them in place, and return the timebase.

    A topic in `shared_clock_topics` stays on the shared clock for as long as transport can explain its delay. If there
    are any, they are a dataset's, and another topic with an ambiguous delay is corrected as it was for that dataset.
    """
    buffers = [buffer for buffer in buffers if len(buffer.times)]
    timebase, fits = fit_streams([buffer.collect_history() for buffer in buffers])
    restored_clocks = {}
    if shared_clock_topics and timebase.ambiguities:
        defaults = {fit.clock.topic: fit.clock for fit in fits}
        restored_clocks = restore_decision(timebase.ambiguities, defaults, shared_clock_topics).clocks
    for index, (buffer, fit) in enumerate(zip(buffers, fits, strict=True)):
        topic = buffer.config.topic
        clock = restored_clocks.get(index, fit.clock) if fit.clock.kind == "shared" else fit.clock
        if topic in shared_clock_topics and clock.kind == "foreign" and buffer.config.clock is None:
            # Over a few seconds, rising CPU load cannot be distinguished from clock drift.
            delay_ns = int((timebase.map_receive_times(buffer.times.receive_ns) - buffer.times.stamp_ns).min())
            if is_delivery_delay(delay_ns):
                clock = ClockModel(topic, delay_ns=delay_ns)
        buffer.clock, buffer.timebase = clock, timebase
        buffer.period_ns, buffer.is_fitted = estimate_period_ns(fit.fitted_ns), True
    return timebase


def _concatenate_times(batches: Sequence[MessageTimes]) -> MessageTimes:
    if len(batches) == 1:
        return batches[0]
    return MessageTimes(
        np.concatenate([batch.stamp_ns for batch in batches]),
        np.concatenate([batch.receive_ns for batch in batches]),
        np.concatenate([batch.message_index for batch in batches]),
    )


class ColumnBuffer(TimestampBuffer):
    """The recent values of those columns of a source that arrive in the same messages."""

    def __init__(self, feature: str, source: Source, columns: tuple[int, ...]) -> None:
        super().__init__(source, is_sampled=is_sampled(feature, source))
        self.feature, self.source, self.columns = feature, source, columns
        self.dropout_timeout_ns = 0
        self._values: Floats = np.empty((0, len(columns)))
        self._time_from_start_ns: Ints | None = None
        self._derivatives: Floats | None = None
        self._last_series: Series | None = None

    def append_samples(self, stream: NumericStream) -> None:
        """Append this buffer's columns from `stream`, which must contain them all."""
        evicted_count, values = self.append_times(stream.times), stream.values
        if stream.columns != self.columns:
            values = values[:, np.searchsorted(stream.columns, self.columns)]
        old_offsets_ns, new_offsets_ns = self._time_from_start_ns, stream.time_from_start_ns
        if old_offsets_ns is not None or new_offsets_ns is not None:
            old_offsets_ns = np.zeros(len(self._values), np.int64) if old_offsets_ns is None else old_offsets_ns
            new_offsets_ns = np.zeros(len(values), np.int64) if new_offsets_ns is None else new_offsets_ns
            self._time_from_start_ns = np.concatenate([old_offsets_ns[evicted_count:], new_offsets_ns])
        if self._derivatives is not None or stream.derivatives is not None:
            old_count = len(self._values)
            derivatives = np.full((old_count + len(values), 2, len(self.columns)), np.nan)
            if self._derivatives is not None:
                derivatives[:old_count] = self._derivatives
            if stream.derivatives is not None:
                derivatives[old_count:] = stream.derivatives[:, :, np.searchsorted(stream.columns, self.columns)]
            self._derivatives = derivatives[evicted_count:]
        self._values = np.concatenate([self._values[evicted_count:], values])

    def select_columns(self, columns: tuple[int, ...]) -> "ColumnBuffer":
        """Return a new, unfitted buffer with the retained samples of `columns`, a subset of this buffer's."""
        buffer = ColumnBuffer(self.feature, self.source, columns)
        buffer.append_samples(self._to_stream())
        return buffer

    def to_series(self, data: NumericData, context: SeriesContext) -> Series:
        """Return the retained samples as a series. `data` supplies the source's column names and quaternions."""
        stream, context = self._to_stream(), replace(context, previous=self._last_series)
        self._last_series = build_series(
            self.feature, self.source, data, stream, self.apply_clock(), self.dropout_timeout_ns, context=context
        )
        return self._last_series

    def _to_stream(self) -> NumericStream:
        return NumericStream(self.times, self.columns, self._values, self._time_from_start_ns, self._derivatives)


class SourceBuffer:
    """The recent values of one numeric source, with one ColumnBuffer for each publisher's set of joints."""

    def __init__(self, feature: str, source: Source, state_buffers: Sequence["SourceBuffer"] = ()) -> None:
        """`state_buffers` are those of `observation.state`, from which a command can start."""
        self.feature, self.source = feature, source
        self._state_buffers = state_buffers
        self._type_name = ""
        # Why `get_series` is empty, while it is.
        self.missing_reason = f"{source.topic} has not given every value"
        self.column_buffers: list[ColumnBuffer] = []
        # Used only for its column names and quaternions. None until those are known.
        self._layout = build_empty_data(source)
        self._cached_series: list[Series] | None = None
        # For the columns that have no message yet. It is retained because its initial value must not change.
        self._empty_buffer: ColumnBuffer | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The column names. If the rig does not list them, they are empty until the first message."""
        return expand_sample_names(self._layout.names, self.source.samples_per_row) if self._layout else ()

    def add_messages(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        """Decode the serialized `payloads`, which were received at `times`, and append their samples."""
        self._type_name = decoder.codec.type_name
        self.add_data(decoder.read_numeric_source(self.source, payloads, times))

    def add_description(self, decoder: LiveDecoder, payloads: Sequence[Buffer], times: MessageTimes) -> None:
        """Decode messages of the source's `description_topic`, which only a pose source has."""

    def add_data(self, data: NumericData) -> None:
        """Append the decoded samples `data`."""
        for stream in data.streams:
            self._partition_columns(set(stream.columns))
            for buffer in self.column_buffers:
                if buffer.columns[0] in stream.columns:
                    buffer.append_samples(stream)
        if data.streams:
            self._layout = replace(data, streams=())
            self.invalidate_series()

    def invalidate_series(self) -> None:
        """Discard the cached result of `get_series`. Call it when a clock model changes."""
        self._cached_series = None

    def get_series(self) -> list[Series]:
        """Return series that cover every column, or an empty list while any column has no value."""
        if self._cached_series is None:
            self._cached_series = self._build_all_series(self._layout) if self._layout else []
        return self._cached_series

    def _build_all_series(self, layout: NumericData) -> list[Series]:
        """Return series for all columns of `layout`, or none while a column has no sample and no initial value."""
        state = [series for buffer in self._state_buffers for series in buffer.get_series()]
        context = SeriesContext(self._type_name, state)
        all_series = [buffer.to_series(layout, context) for buffer in self.column_buffers if buffer.is_fitted]
        received_columns = {column for series in all_series for column in series.columns}
        if missing_columns := tuple(column for column in range(len(layout.names)) if column not in received_columns):
            if self._empty_buffer is None or self._empty_buffer.columns != missing_columns:
                self._empty_buffer = ColumnBuffer(self.feature, self.source, missing_columns)
            empty_series = self._empty_buffer.to_series(layout, context)
            if not empty_series.has_initial_value:
                return []
            all_series.append(empty_series)
        return all_series

    def _partition_columns(self, columns: set[int]) -> None:
        """Split and add buffers until `columns`, which arrived in one message, is exactly a union of buffers."""
        for buffer in list(self.column_buffers):
            inside, outside = columns.intersection(buffer.columns), set(buffer.columns) - columns
            if inside and outside:
                self.column_buffers.remove(buffer)
                self.column_buffers += [buffer.select_columns(tuple(sorted(part))) for part in (inside, outside)]
        if new_columns := columns.difference(*(buffer.columns for buffer in self.column_buffers)):
            self.column_buffers.append(ColumnBuffer(self.feature, self.source, tuple(sorted(new_columns))))
