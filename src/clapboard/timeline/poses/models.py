"""Pose models: functions from a source's resampled input columns to poses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from clapboard.common.arrays import Floats, Ints
from clapboard.timeline.poses.frame_tree import ChainStep, Edge
from clapboard.timeline.poses.transforms import IDENTITY_POSE, POSE_WIDTH, Poses


class Factor(Protocol):
    """One transform of a chain."""

    def compute_poses(self, inputs: Floats, times_ns: Ints) -> Poses:
        """Return the poses at `times_ns`, where the input columns have the [time, column] values `inputs`."""


@dataclass(frozen=True)
class ColumnFactor:
    """A pose that is read from input columns: a position and a quaternion, or only a quaternion."""

    columns: tuple[int, ...]

    def compute_poses(self, inputs: Floats, times_ns: Ints) -> Poses:
        return Poses.from_array(np.pad(inputs[:, self.columns], [(0, 0), (POSE_WIDTH - len(self.columns), 0)]))


@dataclass(frozen=True)
class StaticFactor:
    """A constant pose, or one that was replaced a few times, as after a tool change."""

    # [1 + len(change_ns), POSE_WIDTH]
    values: Floats
    # The timeline times from which the second and later values apply.
    change_ns: Sequence[int] = ()

    def compute_poses(self, inputs: Floats, times_ns: Ints) -> Poses:
        indexes = np.searchsorted(self.change_ns, times_ns, side="right") if len(self.change_ns) else slice(1)
        return Poses.from_array(self.values[indexes])


class ChainLink(NamedTuple):
    factor: Factor
    is_inverted: bool = False


@dataclass(frozen=True)
class PoseModel:
    """A pose as the product of `links`."""

    links: tuple[ChainLink, ...]
    # The frame that the pose is expressed in, or "" if it is unknown.
    frame: str = ""
    has_position: bool = True

    def compute_poses(self, inputs: Floats, times_ns: Ints) -> Poses:
        """Return one pose for each of `times_ns`, from the [time, column] `inputs` at those times."""
        product = Poses.from_array(IDENTITY_POSE)
        for factor, is_inverted in self.links:
            poses = factor.compute_poses(inputs, times_ns)
            product = product @ (poses.invert() if is_inverted else poses)
        return product if len(product) == len(times_ns) else product[np.zeros(len(times_ns), np.int64)]


@dataclass(frozen=True)
class TwistModel:
    """A velocity that is integrated to steps."""

    # The input columns of the linear x, y and z, and of the angular x, y and z.
    columns: tuple[int, ...]


def build_tf_model(
    chain: Sequence[ChainStep], moving_edges: Sequence[Edge], static_factors: Mapping[Edge, StaticFactor], frame: str
) -> PoseModel:
    """Return the model of `chain`, whose inputs are POSE_WIDTH columns for each of `moving_edges`."""
    factors: dict[Edge, Factor] = dict(static_factors)
    for index, edge in enumerate(moving_edges):
        factors[edge] = ColumnFactor(tuple(range(index * POSE_WIDTH, (index + 1) * POSE_WIDTH)))
    return PoseModel(tuple(ChainLink(factors[edge], is_inverted) for edge, is_inverted in chain), frame)
