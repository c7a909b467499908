"""Settings of the garbage collector, the C allocator and the scheduler, for processes that Clapboard starts."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TRIM_THRESHOLD_BYTES = 256 << 20
MMAP_THRESHOLD_BYTES = 32 << 20


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the collector inside the block, and exempt all objects that exist at its end from later collections.

    Use it around imports: modules are never freed, and scanning them takes a quarter of the import time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def skip_last_collection() -> None:
    """Skip the garbage collection at interpreter exit, which can take 0.25 s."""
    atexit.register(gc.freeze)


def reuse_freed_memory() -> None:
    """Make glibc retain freed image-sized buffers, which avoids page faults for each frame. No effect without glibc."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


@contextmanager
def preserve_scheduling_policy() -> Iterator[None]:
    """Give the caller's scheduling policy back to each thread that becomes real-time inside the block."""
    if sys.platform != "linux":
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            for thread_id in (int(path.name) for path in Path("/proc/self/task").iterdir()):
                with suppress(ProcessLookupError):
                    if os.sched_getscheduler(thread_id) == os.SCHED_FIFO:
                        os.sched_setscheduler(thread_id, policy, parameters)
