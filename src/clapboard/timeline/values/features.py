"""Assemble the columns of a dataset's feature from the series of its sources, and from the next row's state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints
from clapboard.common.names import STATE
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.features import NextState
from clapboard.rig.model import Rig
from clapboard.rig.naming import strip_position_suffix
from clapboard.rig.poses import format_delta_name
from clapboard.timeline.poses.rows import compute_state_steps
from clapboard.timeline.rows import Provenance
from clapboard.timeline.tracks import Series
from clapboard.timeline.values.resample import resample_series

# The series of each feature that has sources.
SeriesByFeature = Mapping[str, Sequence[Series]]


def list_feature_names(rig: Rig, numeric: SeriesByFeature, feature: str) -> list[tuple[str, ...]]:
    """Return the names of the dataset columns of each of `rig.get_parts(feature)`."""
    return [
        _select_state_columns(part, numeric[STATE])[0] if isinstance(part, NextState) else list_source_names(part)
        for part in _iter_parts(rig, numeric, feature)
    ]


def sample_feature_rows(
    rig: Rig, numeric: SeriesByFeature, feature: str, times_ns: Ints, fps: float
) -> tuple[Floats, list[Provenance]]:
    """Return the [row, column] values of `feature` in consecutive rows at `times_ns`, and each series' provenance."""
    period_ns = NS_PER_S / fps
    blocks, provenances = [], []
    for part in _iter_parts(rig, numeric, feature):
        if isinstance(part, NextState):
            next_times_ns = np.r_[times_ns[1:], times_ns[-1] + round(period_ns)]
            state, part_provenances = sample_feature_rows(rig, numeric, STATE, next_times_ns, fps)
            if part.delta:
                names = [name for names in list_feature_names(rig, numeric, STATE) for name in names]
                for name, steps in compute_state_steps(numeric[STATE], times_ns, next_times_ns, part.delta).items():
                    state[:, names.index(name)] = steps
            values = _convert_next_state(part, state[:, _select_state_columns(part, numeric[STATE])[1]])
        else:
            values, part_provenances = sample_source(part, times_ns, period_ns)
        blocks.append(values)
        provenances += [replace(provenance, feature=feature) for provenance in part_provenances]
    return np.hstack(blocks), provenances


def _iter_parts(rig: Rig, numeric: SeriesByFeature, feature: str) -> Iterator[NextState | list[Series]]:
    """Yield each part of `feature`: a `next_state` entry as it is, and a source as its series."""
    groups = iter(group_by_source(numeric.get(feature, ())))
    for part in rig.get_parts(feature):
        yield part if isinstance(part, NextState) else next(groups)


def group_by_source(feature_series: Sequence[Series]) -> list[list[Series]]:
    """Split the series of one feature into one list per source, in the rig's order."""
    return [list(group) for _, group in groupby(feature_series, lambda series: series.first_column)]


def list_source_names(source_series: Sequence[Series]) -> tuple[str, ...]:
    """Return the names of the dataset columns that `sample_source` gives for all series of one source."""
    names = {
        column: name for series in source_series for column, name in zip(series.columns, series.names, strict=True)
    }
    return expand_sample_names([names[column] for column in sorted(names)], source_series[0].source.samples_per_row)


def expand_sample_names(names: Sequence[str], samples_per_row: int) -> tuple[str, ...]:
    """Return `names` once per sample of a row, with the sample's index if there are several."""
    if samples_per_row == 1:
        return tuple(names)
    return tuple(f"{name}[{index}]" for index in range(samples_per_row) for name in names)


def sample_source(source_series: Sequence[Series], times_ns: Ints, period_ns: float) -> tuple[Floats, list[Provenance]]:
    """Return the [row, column] dataset values of all series of one source, and each series' provenance.

    The rows are at `times_ns`, and `period_ns` is the dataset's row period.
    """
    sample_count, first_column = source_series[0].source.samples_per_row, source_series[0].first_column
    sample_period_ns = period_ns / sample_count
    sample_ns = (times_ns[:, None] - np.rint(np.arange(sample_count)[::-1] * sample_period_ns).astype(np.int64)).ravel()
    values = np.empty((len(sample_ns), sum(len(series.columns) for series in source_series)))
    provenances = []
    for series in source_series:
        columns = [column - first_column for column in series.columns]
        values[:, columns], provenance = resample_series(series, sample_ns, sample_period_ns)
        provenances.append(provenance.merge_samples(sample_count))
    return values.reshape(len(times_ns), sample_count * values.shape[1]), provenances


def _select_state_columns(part: NextState, state_series: Sequence[Series]) -> tuple[tuple[str, ...], list[int]]:
    """Return the names of the columns of `part`, and their indexes among the state's dataset columns."""
    state_names: list[str] = []
    index_by_joint: dict[str, int] = {}
    for source_series in group_by_source(state_series):
        source, names = source_series[0].source, list_source_names(source_series)
        if source.joints and source.field == "position" and len(source.joints) == len(names):
            index_by_joint |= {joint: len(state_names) + index for index, joint in enumerate(source.joints)}
        state_names += names
    for normalize in (strip_position_suffix, str):
        index_by_joint |= {normalize(name): index for index, name in enumerate(state_names)}
    for joint in part.joints or ():
        if joint not in index_by_joint:
            raise ClapboardError(
                f"next_state: {STATE} has no column '{joint}'.", format_choices(joint, state_names, "columns")
            )
    indexes = [index_by_joint[joint] for joint in part.joints] if part.joints else list(range(len(state_names)))
    if part.names and len(part.names) != len(indexes):
        raise ClapboardError(
            f"next_state has {len(part.names)} names for {len(indexes)} columns.", "Give one name per column."
        )
    if part.delta:
        pose_names = {name for series in state_series if series.derivation for name in series.names}
        state_names = [format_delta_name(name) if name in pose_names else name for name in state_names]
    return part.names or tuple(state_names[index] for index in indexes), indexes


def _convert_next_state(part: NextState, values: Floats) -> Floats:
    """Apply `threshold`, `scale` and `offset` of `part` to the [row, column] `values` that it selects."""
    levels, factors, offsets = (
        part.get_column_values(key, values.shape[1]) for key in ("threshold", "scale", "offset")
    )
    converted: Floats = (values if levels is None else values > np.array(levels)) * np.array(factors)
    return converted + np.array(offsets) if np.any(offsets) else converted
