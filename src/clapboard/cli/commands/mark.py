"""The `clapboard mark` command."""

from enum import Enum
from typing import Annotated

import typer

from clapboard.errors import ClapboardError


class EventArgument(str, Enum):
    """The values of EVENT: the events of a mark, and `fail` for a `stop` without success."""

    start = "start"
    stop = "stop"
    fail = "fail"
    discard = "discard"
    task = "task"
    meta = "meta"
    subtask = "subtask"


def run_mark(
    event: Annotated[EventArgument, typer.Argument(help="`fail` stops a take as failed.", show_default=False)],
    text: Annotated[
        str | None,
        typer.Argument(
            help="The task, for `task` or `start`. For `subtask`, its name; the default is the task's next step.",
            show_default=False,
        ),
    ] = None,
    task: Annotated[str | None, typer.Option(help="For `task` or `start`: the same as TEXT.")] = None,
    operator: Annotated[str | None, typer.Option(help="For `meta` or `start`: who is demonstrating.")] = None,
    robot_id: Annotated[str | None, typer.Option(help="For `meta` or `start`: the robot's identifier.")] = None,
    note: Annotated[str | None, typer.Option(help="For `meta` or `start`: a free-text note.")] = None,
    namespace: Annotated[str, typer.Option(help="The station's ROS namespace.")] = "",
    timeout_s: Annotated[
        float, typer.Option("--timeout", min=0, max=3600, help="Seconds to wait for the recorder.")
    ] = 5.0,
    force: Annotated[bool, typer.Option("--force", help="Start a take even if a stream is not sending.")] = False,
) -> None:
    """Start, stop, fail or discard a take, or set the task or subtask, in a running recording."""
    from clapboard.cli.ros import require_ros
    from clapboard.common.terminal_output import print_message
    from clapboard.messages.protocol.marks import Mark, encode_mark_within_limit

    text, subtask = (None, text and text.strip()) if event is EventArgument.subtask else (text, None)
    if text and task:
        raise ClapboardError("The task is given twice, as TEXT and as --task. Give it once, in quotes.")
    task = (text or task or "").strip() or None
    meta_options = {"operator": operator, "robot_id": robot_id, "note": note}
    meta = {key: value for key, value in meta_options.items() if value is not None}
    _validate_arguments(event, task, meta)
    if event is EventArgument.fail:
        mark = Mark("stop", success=False)
    else:
        mark = Mark(event.value, task=task, meta=meta, subtask=subtask)
    # A mark that is too long is rejected before ROS starts.
    encode_mark_within_limit(mark)
    require_ros()
    from clapboard.nodes.clients.marks import send_mark

    send_mark(mark, namespace, timeout_s, force)
    print_message(f"Marked: {event.value}")


def _validate_arguments(event: EventArgument, task: str | None, meta: dict[str, str]) -> None:
    """Raise ClapboardError if `event` lacks the `task` or `meta` that it needs, or has one that it does not use."""
    if event is EventArgument.task and not task:
        raise ClapboardError('`task` needs the text of the task, as in: clapboard mark task "pick the cube"')
    if event is EventArgument.meta and not meta:
        raise ClapboardError("`meta` needs --operator, --robot-id or --note.")
    if task and event not in (EventArgument.start, EventArgument.task):
        raise ClapboardError(f"`{event.value}` takes no task. Give it with `start` or `task`.")
    if meta and event not in (EventArgument.start, EventArgument.meta):
        raise ClapboardError(f"`{event.value}` takes no operator, robot or note. Give them with `start` or `meta`.")
