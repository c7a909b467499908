"""Finds the columns whose spread, which normalization divides by, is zero or almost zero."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import Bools
from clapboard.dataset.column_names import iter_pose_columns
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.statistics import FeatureStats
from clapboard.rig.naming import is_gripper_name

# Below this fraction of its mean, a column's standard deviation is mostly float32 rounding.
MIN_STD_FRACTION_OF_MEAN = 1e-5
# A column is also nearly constant if its standard deviation is small beside the largest one in its feature. The
# feature may mix units, so it must be small in itself too: beside its own magnitude, or below a milliradian or
# millimeter.
MIN_STD_FRACTION_OF_MAX_STD = 1e-3
MIN_STD_FRACTION_OF_MAGNITUDE = 1e-2
MIN_ABSOLUTE_STD = 1e-3


class Constancy(Enum):
    """The ways in which a column lacks spread. Each value describes the consequence."""

    EXACT = "constant in the training episodes, so normalization magnifies any other value enormously"
    NEAR = "nearly constant in the training episodes, so normalization magnifies noise"
    QUANTILES = "constant in 98% of the training rows, so quantile normalization (pi05) magnifies the rest"


class ConstantColumns(NamedTuple):
    """The columns `names` of `feature` that lack spread in the same way."""

    feature: str
    names: tuple[str, ...]
    constancy: Constancy

    def format_message(self) -> str:
        """Return a warning that names the columns and the consequence."""
        verb = "is" if len(self.names) == 1 else "are"
        return f"{self.feature}: {', '.join(self.names)} {verb} {self.constancy.value}."


def iter_constant_columns(spec: DatasetSpec, stats: Mapping[str, FeatureStats]) -> Iterator[ConstantColumns]:
    """Yield the named columns of `spec` that lack spread according to `stats`."""
    for key, column in spec.columns.items():
        if not column.names:
            continue
        for constancy, mask in _classify_columns(column.names, stats[key]).items():
            if names := tuple(name for name, is_affected in zip(column.names, mask, strict=True) if is_affected):
                yield ConstantColumns(key, names, constancy)


def _classify_columns(names: Sequence[str], stats: FeatureStats) -> dict[Constancy, Bools]:
    """Return disjoint masks over the columns `names` of one feature."""
    std, magnitude = stats["std"], np.maximum(abs(stats["min"]), abs(stats["max"]))
    # A gripper's range is a convention, such as -1 to 1 beside deltas in meters, and says nothing about other columns.
    max_std = std.max(initial=0, where=[not is_gripper_name(name) for name in names])
    is_small = std < np.minimum(
        MIN_STD_FRACTION_OF_MAX_STD * max_std, np.maximum(MIN_STD_FRACTION_OF_MAGNITUDE * magnitude, MIN_ABSOLUTE_STD)
    )
    lacks_spread = is_small | (std < MIN_STD_FRACTION_OF_MEAN * abs(stats["mean"])) | (stats["max"] == stats["min"])
    is_reported = np.ones(len(names), bool)
    # Turning about one axis leaves some components of a rotation constant, and they cannot be removed from it.
    for pose in iter_pose_columns(names):
        is_reported[pose.rotation_columns] = lacks_spread[pose.rotation_columns].all()
    is_exact = stats["max"] == stats["min"]
    return {
        Constancy.EXACT: is_reported & is_exact,
        Constancy.NEAR: is_reported & lacks_spread & ~is_exact,
        Constancy.QUANTILES: is_reported & ~lacks_spread & (stats["q01"] == stats["q99"]),
    }
