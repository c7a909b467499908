"""What benchmarks share: the samples, cached workloads, the measurement of a command, and table output."""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from clapboard.common.files.operations import create_atomically, get_cache_directory

REPOSITORY = Path(__file__).parents[1]
SAMPLES = Path(os.environ.get("CLAPBOARD_SAMPLES", REPOSITORY.parent / "shared" / "samples"))
CLAPBOARD = (sys.executable, "-m", "clapboard")
LEROBOT_PYTHON = REPOSITORY / ".venv-lerobot/bin/python"
MEMORY_SAMPLE_PERIOD_S = 0.2


@dataclass(frozen=True)
class Measurement:
    """The wall time, CPU time, memory and standard output of one command."""

    seconds: float
    # Of the command and every process that it waited for.
    cpu_seconds: float
    # The largest sum of resident memory over the command and its descendants.
    peak_mb: float
    output: str


def skip_benchmark(reason):
    """Print `reason` and exit with status 0."""
    print(f"Skipped: {reason}")
    raise SystemExit(0)


def require_samples():
    """Return the samples directory, or skip the benchmark if it is absent."""
    if not SAMPLES.is_dir():
        skip_benchmark("the samples are absent; point CLAPBOARD_SAMPLES at them.")
    return SAMPLES


def prepare_workload(name, build):
    """Return the directory that `build(directory)` creates, cached as `name`. Change `name` with the content."""
    directory = get_cache_directory("benchmarks") / name
    if not directory.exists():
        print(f"Building {directory}", file=sys.stderr)
        with create_atomically(directory) as temporary_path:
            build(temporary_path)
    return directory


def measure_command(*command, cache=None, **environment):
    """Time a command from start to exit. It gets `cache` as its XDG_CACHE_HOME, or else an empty one."""
    arguments = [str(word) for word in command]
    peak_bytes = 0
    ended = threading.Event()

    def sample_memory(root):
        nonlocal peak_bytes
        while not ended.wait(MEMORY_SAMPLE_PERIOD_S):
            with suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))

    with tempfile.TemporaryDirectory() as empty_cache:
        before, started = os.times(), time.perf_counter()
        process = psutil.Popen(
            arguments,
            cwd=REPOSITORY,
            env={**os.environ, "XDG_CACHE_HOME": str(cache or empty_cache), **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=sample_memory, args=(process,), daemon=True).start()
        output, errors = process.communicate()
        seconds, after = time.perf_counter() - started, os.times()
        ended.set()
    if process.returncode:
        raise SystemExit(f"{shlex.join(arguments)} failed:\n{output}{errors}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Measurement(seconds, cpu_seconds, peak_bytes / 1e6, output)


def print_table(headings, rows):
    """Print a Markdown table."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
