"""Validates a follower's JointState commands, and passes them to its motion guard."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from clapboard.devices.motion_guard import MotionGuard
from clapboard.errors import ClapboardError


class JointCommand(NamedTuple):
    """The content of one JointState command, not yet validated."""

    names: Sequence[str]
    positions: Sequence[float]


# Returns the commands received since its last call. Raises ClapboardError if they cannot be trusted.
CommandReader = Callable[[], Sequence[JointCommand]]


class CommandFeed(NamedTuple):
    """Connects the commands on `topic` to `guard`, by the names of its joints."""

    topic: str | None
    take_commands: CommandReader
    guard: MotionGuard
    # Converts a pose from the commands' units to the guard's.
    convert_pose: Callable[[list[float]], Sequence[float]] = tuple

    def submit_commands(self) -> None:
        """Give the guard each new command, or the reason why the command is invalid."""
        try:
            commands = self.take_commands()
        except ClapboardError as error:
            self.guard.reject_command(str(error))
            return
        joints = self.guard.limits.joint_names
        for names, positions in commands:
            positions_by_name = dict(zip(names, positions, strict=False))
            if not len(names) == len(positions) == len(positions_by_name):
                self.guard.reject_command(
                    "a command does not have one position for each name "
                    f"({len(positions)} positions, {len(names)} names, {len(set(names))} of them distinct)"
                )
            elif missing_joints := [joint for joint in joints if joint not in positions_by_name]:
                self.guard.reject_command(f"a command lacks {', '.join(missing_joints)}")
            else:
                self.guard.submit_command(self.convert_pose([positions_by_name[joint] for joint in joints]))

    def require_recent_command(self) -> None:
        """Submit new commands, and raise ClapboardError unless the guard can then be armed."""
        self.submit_commands()
        if reason := self.guard.get_arming_blocking_reason():
            raise ClapboardError(f"No usable command on {self.topic}: {reason}. Check the leader.")
