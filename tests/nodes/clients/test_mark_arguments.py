"""The argument validation of `clapboard mark`, which runs before ROS starts."""

import pytest

from tests.support.command import run_clapboard


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task"], "needs the text of the task"),
        (["stop", "wave"], "takes no task"),
        (["meta"], "needs --operator"),
        (["stop", "--note", "late"], "takes no operator, robot or note"),
        (["start", "wave", "--task", "wave"], "given twice"),
        (["task", "x" * 70_000], "too long"),
    ],
)
def test_mark_command_with_invalid_arguments_fails(arguments, message):
    assert message in run_clapboard("mark", *arguments, status=2).stderr
