"""The result of reading a source. It is apart from the readers of poses so that it needs no SciPy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from clapboard.common.arrays import Ints
from clapboard.messages.streams import NumericData
from clapboard.rig.features import Source

if TYPE_CHECKING:
    from clapboard.timeline.poses.models import PoseModel, TwistModel


class SourceInputs(NamedTuple):
    """The columns that a source reads from messages and, for a pose source, how to combine them."""

    # For a pose source, this has its timing keys and none of its conversions.
    source: Source
    data: NumericData
    # Its argument maps receive times to timeline times. None if the columns are the source's own.
    build_model: "Callable[[Callable[[Ints], Ints]], PoseModel | TwistModel] | None" = None
