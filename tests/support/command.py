"""Run the `clapboard` command, in the test's process or in a new one."""

import io
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout

import pytest

from clapboard.cli.app import run_command


def run_clapboard(*arguments, status=0, cwd="."):
    """Run the command in this process, which saves its start-up time. Asserts `status`, and returns the output."""
    words = [str(argument) for argument in arguments]
    stdout, stderr = io.StringIO(), io.StringIO()
    with chdir(cwd), redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        run_command(words)
    result = subprocess.CompletedProcess(words, exit_info.value.code or 0, stdout.getvalue(), stderr.getvalue())
    assert result.returncode == status, result.stdout + result.stderr
    return result


def run_clapboard_process(*arguments, status=0, timeout_s=200, python=sys.executable, **options):
    """Run the command in a new process. Asserts `status` and that no traceback is printed, and returns the output."""
    result = subprocess.run(
        [python, "-m", "clapboard", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout_s,
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result
