"""One value of the robot's command, with its limits."""

from dataclasses import dataclass

from clapboard.rig.naming import strip_position_suffix


@dataclass(frozen=True)
class Axis:
    """One column of the command, with its limits. It is a velocity if `rest_value` is set, and else a position."""

    name: str
    min_value: float
    max_value: float
    # The largest change per second: a speed for a position, an acceleration for a velocity.
    max_rate: float
    # The same limit, from a change of control until the axis has reached its command.
    ramp_rate: float
    # The value of a velocity at standstill.
    rest_value: float | None = None
    # The column of observation.state that measures a position. None for the column with the axis's own name.
    state_column: str | None = None
    # The assumed start value of a position that is never measured.
    initial_value: float | None = None
    # Whether the operator's device publishes it continuously, so that a timeout is a fault.
    is_streamed: bool = True

    @property
    def key(self) -> str:
        """The name without LeRobot's `.pos` suffix, by which received values are matched to the axis."""
        return strip_position_suffix(self.name)
