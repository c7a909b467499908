"""Converts batches of serialized messages to the numeric streams of one source of the rig."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.common.cache.spill_buffer import SpillBuffer
from clapboard.common.limits import MAX_COLUMNS, require_within_limit
from clapboard.common.text import format_truncated_list
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError, format_choices
from clapboard.messages import column_selection
from clapboard.messages.codec import Codec, SameLayoutBatch
from clapboard.messages.deserializer import FRAMED_TYPE_SUFFIXES, FieldOffset
from clapboard.messages.field_path import NumericField
from clapboard.messages.payload_batch import ByteArray, PayloadBatch, view_column
from clapboard.messages.streams import MessageTimes, NumericData, NumericStream

if TYPE_CHECKING:
    from clapboard.rig.features import Source

# The seconds and nanoseconds of a time are each clipped to this, so that their sum fits an int64.
_MAX_TIME_COMPONENT = 2.0**32

# The sorted indexes of the columns that a sample holds.
_ColumnSet = tuple[int, ...]


class _SampleTable(NamedTuple):
    message_indexes: Ints
    values: Floats
    # Empty unless the samples are trajectory points.
    time_from_start_ns: Ints
    # Empty unless the samples have timestamps of their own.
    stamp_ns: Ints
    # Empty unless the samples are the positions of trajectory points.
    derivatives: Floats


@dataclass
class _SampleBuffer:
    """Accumulates the samples of one column set. The buffers grow in place, so a long topic is never held twice."""

    message_indexes: bytearray = field(default_factory=bytearray)
    values: SpillBuffer = field(default_factory=SpillBuffer)
    time_from_start_ns: bytearray = field(default_factory=bytearray)
    stamp_ns: bytearray = field(default_factory=bytearray)
    derivatives: bytearray = field(default_factory=bytearray)

    def get_table(self, stored_columns: _ColumnSet, requested_columns: list[int]) -> _SampleTable:
        """Return the samples as arrays, restricted to `requested_columns`, a subset of `stored_columns`."""
        values = np.frombuffer(self.values.get_view(), np.float64).reshape(-1, len(stored_columns))
        derivatives = np.frombuffer(self.derivatives, np.float64).reshape(-1, 2, len(stored_columns))
        if len(requested_columns) < len(stored_columns):
            derivatives = derivatives.take(np.searchsorted(stored_columns, requested_columns), axis=2)
            values = values.take(np.searchsorted(stored_columns, requested_columns), axis=1)
        offsets_ns, stamp_ns = (np.frombuffer(buffer, np.int64) for buffer in (self.time_from_start_ns, self.stamp_ns))
        return _SampleTable(np.frombuffer(self.message_indexes, np.int64), values, offsets_ns, stamp_ns, derivatives)


class NumericSourceReader:
    """Reads one `source` from messages of `codec`. Each column keeps its index from one call to the next."""

    def __init__(self, codec: Codec, source: "Source") -> None:
        self._codec = codec
        self._source = source
        # By joint name or field path.
        self._column_indexes = {name: index for index, name in enumerate(source.joints or ())}
        self._selects_by_joint_name = bool(source.joints)
        # For error messages. The dict is an ordered set.
        self._observed_joint_names: dict[str, None] = {}
        self._observed_field_names: list[str] = []
        self._observed_frames: dict[str, None] = {}
        # Those of the messages in the latest `read_batches`.
        self._header_frames: dict[str, None] = {}

    def read_batches(
        self, batches: Iterable[tuple[Ints, PayloadBatch]], times: MessageTimes, is_complete: bool
    ) -> NumericData:
        """Decode `batches`, each a pair of indexes into `times` and the messages at those indexes.

        Malformed messages and non-finite samples are excluded, with a warning. If `is_complete`, the batches are the
        whole topic, and a column without any sample is an error.
        """
        buffers: dict[_ColumnSet, _SampleBuffer] = defaultdict(_SampleBuffer)
        malformed_count, first_error = 0, ""
        self._header_frames = {}
        for message_indexes, payloads in batches:
            errors: dict[int, str] = {}
            # Sorted so that columns are numbered in the order of their first appearance.
            for group in sorted(self._codec.group_by_layout(payloads, errors), key=lambda group: int(group.indexes[0])):
                try:
                    self._append_samples(group, message_indexes[group.indexes], buffers)
                except ClapboardError as error:
                    raise self._add_error_location(error, times, int(message_indexes[group.indexes[0]])) from error
            malformed_count += len(errors)
            first_error = first_error or next(iter(errors.values()), "")

        topic = self._source.topic
        if is_complete:
            if malformed_count == len(times) > 0:
                raise ClapboardError(f"No message of {topic} can be read as {self._codec.type_name}: {first_error}.")
            self._require_every_column({column for column_set in buffers for column in column_set})
        warnings = []
        if malformed_count:
            warnings.append(f"{topic}: excluded {malformed_count} malformed messages ({first_error}).")
        names = self._get_column_names()
        streams = []
        for stream in _iter_streams(buffers, times):
            self._convert_units(stream, len(names))
            stream = self._exclude_non_finite_samples(stream, names, warnings, is_complete)
            if len(stream.times):
                streams.append(stream)
        paths = [] if self._selects_by_joint_name else list(self._column_indexes)
        quaternion_columns, frames = column_selection.find_quaternion_columns(paths), tuple(self._header_frames)
        if len(frames) > 1:
            frame_list = format_truncated_list(frames, MAX_LISTED_CHOICES)
            warnings.append(f"{topic} changes its frame_id ({frame_list}), so its columns mix those frames.")
        return NumericData(topic, names, tuple(streams), quaternion_columns, tuple(warnings), frames)

    def _append_samples(
        self, group: SameLayoutBatch, message_indexes: Ints, buffers: dict[_ColumnSet, _SampleBuffer]
    ) -> None:
        """Read the source's values from every message of `group`, and append them to `buffers`."""
        self._observed_field_names = list(group.tree)
        self._observed_joint_names.update(dict.fromkeys(column_selection.find_joint_names(group.tree) or ()))
        self._observed_frames.update(dict.fromkeys(column_selection.find_child_frames(group.tree)))
        if by_joint_name := column_selection.selects_by_joint_name(group.tree, self._source):
            self._selects_by_joint_name = True
            samples = column_selection.select_joint_samples(group.tree, self._source)
        else:
            samples = column_selection.select_field_samples(group.tree, self._source)
            frame = column_selection.find_header_frame(group.tree)
            if samples and frame and self._codec.type_name.endswith(FRAMED_TYPE_SUFFIXES):
                self._header_frames[frame] = None
        for sample in samples:
            if not by_joint_name:
                self._require_consistent_fields(sample)
            fields_by_column = {
                self._column_indexes.setdefault(name, len(self._column_indexes)): numeric_field
                for name, numeric_field in sample.fields.items()
            }
            require_within_limit(len(self._column_indexes), MAX_COLUMNS, "The number of joints")
            column_set = tuple(sorted(fields_by_column))
            buffer = buffers[column_set]
            buffer.message_indexes += message_indexes.astype(np.int64).tobytes()
            buffer.values.append(read_fields(group.rows, [fields_by_column[column] for column in column_set]).tobytes())
            if sample.time_from_start:
                buffer.time_from_start_ns += read_times_ns(group.rows, sample.time_from_start).tobytes()
            if sample.derivatives:
                names = sorted(sample.fields, key=self._column_indexes.__getitem__)
                derivative_fields = [fields.get(name, np.nan) for fields in sample.derivatives for name in names]
                buffer.derivatives += read_fields(group.rows, derivative_fields).tobytes()
            if sample.stamp:
                buffer.stamp_ns += read_times_ns(group.rows, sample.stamp).tobytes()

    def _require_consistent_fields(self, sample: column_selection.SampleLayout) -> None:
        """Raise unless `sample` has one value per configured name, and the same fields as previous messages."""
        names, value_count = self._source.names, len(sample.fields)
        if names and value_count != len(names):
            raise ClapboardError(
                f"it has {value_count} values, and the rig gives {len(names)} names. Give one name per value."
            )
        if self._column_indexes and sample.fields.keys() != self._column_indexes.keys():
            raise ClapboardError(
                f"it has other values ({value_count}) than previous messages ({len(self._column_indexes)}). "
                "Use 'fields' to select those that every message has."
            )

    def _add_error_location(self, error: ClapboardError, times: MessageTimes, index: int) -> ClapboardError:
        """Return a copy of `error` that names the topic, and the index and time of the message at `times[index]`."""
        elapsed_s = (times.receive_ns[index] - times.receive_ns[0]) / NS_PER_S
        location = f"message {times.message_index[index]} at {elapsed_s:.3f} s"
        return type(error)(f"{self._source.topic} ({self._codec.type_name}), {location}: {error}")

    def _require_every_column(self, populated_columns: set[int]) -> None:
        """Raise unless every column of the source is in `populated_columns`, the columns that have a sample."""
        source = self._source
        missing_names = [name for name, column in self._column_indexes.items() if column not in populated_columns]
        if unknown_names := [name for name in missing_names if name not in self._observed_joint_names]:
            quoted_names = ", ".join(f"'{name}'" for name in unknown_names)
            suggestion = format_choices(unknown_names[0], self._observed_joint_names, "joints")
            raise ClapboardError(f"{source.topic} has no joint {quoted_names}. {suggestion}")
        if self._selects_by_joint_name and (missing_names or not populated_columns):
            quantity = source.fields[0] if source.fields else source.field
            joint_names = ", ".join(missing_names or self._observed_joint_names) or "any joint"
            raise ClapboardError(
                f"No message of {source.topic} has the {quantity} of {joint_names}. "
                "Choose another 'field' (position, velocity or effort), or another topic."
            )
        if not populated_columns:
            location = f" at {', '.join(source.fields)}" if source.fields else ""
            advice = f"The fields are: {', '.join(self._observed_field_names)}."
            if self._observed_frames:
                advice = (
                    f"{format_choices('', self._observed_frames, 'child frames')} To read a pose through a chain of "
                    "transforms, replace 'fields' with 'tf: {parent: FRAME, child: FRAME}'."
                )
            raise ClapboardError(
                f"No message of {source.topic} ({self._codec.type_name}) has numbers{location}.", advice
            )
        if source.names and len(source.names) != len(self._column_indexes):
            raise ClapboardError(
                f"{source.topic} has {len(self._column_indexes)} joints, and the rig gives {len(source.names)} names. "
                f"Use 'joints' to select from: {', '.join(self._column_indexes)}."
            )

    def _get_column_names(self) -> tuple[str, ...]:
        keys = tuple(self._column_indexes)
        if self._source.names and len(self._source.names) >= len(keys):
            return self._source.names
        return keys if self._selects_by_joint_name else column_selection.make_default_names(keys, self._source)

    def _convert_units(self, stream: NumericStream, column_count: int) -> None:
        """Apply the source's `convert`, `scale` and `offset` to `stream.values`, in place."""
        factors, offsets = (
            np.array(coefficients)[list(stream.columns)] for coefficients in self._source.get_conversion(column_count)
        )
        if (factors != 1).any() or offsets.any():
            values = stream.values
            with np.errstate(over="ignore", invalid="ignore"):
                values *= factors
                values += offsets
                if stream.derivatives is not None:
                    stream.derivatives[:] *= factors

    def _exclude_non_finite_samples(
        self, stream: NumericStream, names: Sequence[str], warnings: list[str], is_complete: bool
    ) -> NumericStream:
        """Return `stream` without the samples that hold NaN or infinity, and add one warning per affected column."""
        topic, values = self._source.topic, stream.values
        with np.errstate(over="ignore", invalid="ignore"):
            if np.isfinite(values.sum()):  # Avoids allocating a mask in the common case.
                return stream
        is_finite = np.isfinite(values)
        for column, excluded_count in zip(stream.columns, (~is_finite).sum(axis=0).tolist(), strict=True):
            if is_complete and excluded_count == len(values):
                raise ClapboardError(
                    f"'{names[column]}' of {topic} is never a finite number. "
                    "Remove it from the rig, or choose another field."
                )
            if excluded_count:
                warnings.append(f"{topic}: excluded {excluded_count} samples where '{names[column]}' is not finite.")
        is_retained = is_finite.all(axis=1)
        if is_complete and not is_retained.any():
            raise ClapboardError(f"No sample of {topic} is finite in all its columns. {' '.join(warnings)}")
        return replace(
            stream,
            times=stream.times.select_samples(is_retained),
            values=values[is_retained],
            time_from_start_ns=None if stream.time_from_start_ns is None else stream.time_from_start_ns[is_retained],
            derivatives=None if stream.derivatives is None else stream.derivatives[is_retained],
        )


def _iter_streams(buffers: dict[_ColumnSet, _SampleBuffer], times: MessageTimes) -> Iterator[NumericStream]:
    """Yield one stream per group of columns that occur in the same column sets. Each column is in exactly one."""
    column_sets_by_column: dict[int, list[_ColumnSet]] = defaultdict(list)
    for column_set in buffers:
        for column in column_set:
            column_sets_by_column[column].append(column_set)
    columns_by_column_sets = defaultdict(list)
    for column in sorted(column_sets_by_column):
        columns_by_column_sets[tuple(column_sets_by_column[column])].append(column)
    for column_sets, columns in columns_by_column_sets.items():
        table = _merge_tables([buffers[column_set].get_table(column_set, columns) for column_set in column_sets])
        indexes = table.message_indexes
        has_one_sample_per_message = len(indexes) == len(times) and (indexes[1:] > indexes[:-1]).all()
        sample_times = times if has_one_sample_per_message else times.select_samples(indexes)
        yield NumericStream(
            replace(sample_times, stamp_ns=table.stamp_ns) if len(table.stamp_ns) else sample_times,
            tuple(columns),
            table.values,
            table.time_from_start_ns if len(table.time_from_start_ns) else None,
            table.derivatives if np.isfinite(table.derivatives).any() else None,
        )


def _merge_tables(tables: list[_SampleTable]) -> _SampleTable:
    """Concatenate `tables` and sort the samples by message index. A single sorted table is not copied."""
    indexes, values, *optional = tables[0] if len(tables) == 1 else map(np.concatenate, zip(*tables, strict=True))
    # Only a JSON topic can mix samples that have these arrays with samples that do not.
    optional = [array if len(array) == len(indexes) else array[:0] for array in optional]
    arrays: list[Any] = [indexes, values, *optional]
    if (indexes[1:] < indexes[:-1]).any():
        order = np.argsort(indexes, kind="stable")
        arrays = [array[order] if len(array) else array for array in arrays]
    return _SampleTable(*arrays)


def read_times_ns(rows: ByteArray, fields: tuple[NumericField, NumericField]) -> Ints:
    """Return, for each row, the time or duration whose seconds and nanoseconds are at `fields`."""
    components = np.nan_to_num(read_fields(rows, fields)).clip(-_MAX_TIME_COMPONENT, _MAX_TIME_COMPONENT)
    durations_ns: Ints = components.astype(np.int64) @ np.array([NS_PER_S, 1])
    return durations_ns


def read_fields(rows: ByteArray, fields: Sequence[NumericField]) -> Floats:
    """Return the [len(rows), len(fields)] values of `fields` in `rows`, which are messages of one layout."""
    field_offsets = [numeric_field for numeric_field in fields if isinstance(numeric_field, FieldOffset)]
    with np.errstate(invalid="ignore"):
        # Fast path: fields of one type at whole multiples of its size are columns of a single strided view.
        if len(field_offsets) == len(fields) and len({dtype for dtype, _ in field_offsets}) == 1:
            dtype, offsets = np.dtype(field_offsets[0].dtype), np.array([offset for _, offset in field_offsets])
            first_offset = int(offsets.min())
            element_indexes, remainders = np.divmod(offsets - first_offset, dtype.itemsize)
            if not remainders.any():
                shape, strides = (len(rows), int(element_indexes.max()) + 1), (rows.shape[1], dtype.itemsize)
                view = np.ndarray(shape, dtype, rows, first_offset, strides)
                return np.asarray(view.take(element_indexes, axis=1), np.float64)
        values = np.empty((len(rows), len(fields)))
        for column, numeric_field in enumerate(fields):
            if isinstance(numeric_field, FieldOffset):
                values[:, column] = view_column(rows, numeric_field.offset, numeric_field.dtype)
            else:
                values[:, column] = numeric_field
    return values
