"""Ctrl-C during start-up. The command sends the signal to itself, so that no test depends on timing."""

import signal
import subprocess
import sys

import pytest

SCRIPT = """
import runpy, signal, sys

class InterruptingFinder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder())
runpy.run_module("clapboard", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["clapboard.errors", "typer", "numpy"])
def test_interrupt_during_import_exits_without_traceback(tmp_path, module):
    command = [sys.executable, "-c", SCRIPT.format(module=module), "inspect", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in result.stderr
    assert result.returncode == 128 + signal.SIGINT
