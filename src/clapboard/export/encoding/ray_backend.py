"""Run jobs on a Ray cluster. Its nodes need Clapboard, and the recordings at the same paths."""

import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from clapboard import __version__
from clapboard.common.process_pool import JOBS_AHEAD_PER_WORKER, Job, Result
from clapboard.errors import ClapboardError

# A job is retried after a lost node, a crashed worker or a storage error.
MAX_RETRY_COUNT = 5
CONNECT_TIMEOUT_S = 10


def map_on_ray(function: Callable[[Job], Result], jobs: Iterable[Job], address: str) -> Generator[Result, None, None]:
    """Yield `function(job)` for each of `jobs`, in order, computed on the cluster at `address`.

    `address` is HOST:PORT, ray://HOST:PORT or "auto". Closing the generator cancels the jobs that are still pending.
    """
    with _connect_to_cluster(address) as ray:
        task = ray.remote(num_cpus=1, max_retries=MAX_RETRY_COUNT, retry_exceptions=[OSError])(_run_job_on_node)
        pending: deque[Any] = deque()
        try:
            for job in jobs:
                pending.append(task.remote(function, job, __version__))
                # Read for each job, because an autoscaling cluster grows under load.
                if len(pending) >= JOBS_AHEAD_PER_WORKER * max(1, ray.cluster_resources().get("CPU", 0)):
                    yield ray.get(pending.popleft())
            while pending:
                yield ray.get(pending.popleft())
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            reason = (str(cause).strip() or type(cause).__name__).splitlines()[-1]
            raise ClapboardError(
                f"A job failed on the Ray cluster at {address}: {reason} "
                "(Every node needs this version of Clapboard, and the recordings at the same paths.)"
            ) from None
        finally:
            for object_ref in pending:
                ray.cancel(object_ref)


def _run_job_on_node(function: Callable[[Job], Result], job: Job, expected_version: str) -> Result:
    """Return `function(job)`, after checking that this node has `expected_version` of Clapboard."""
    if expected_version != __version__:
        raise ClapboardError(f"{socket.gethostname()} has Clapboard {__version__}, not {expected_version}.")
    return function(job)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. An existing connection is reused and left open."""
    if address != "auto":
        _require_reachable_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise ClapboardError("--ray needs Ray. Install Clapboard with its extra: pip install '.[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ClapboardError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _require_reachable_address(address: str) -> None:
    """Raise `ClapboardError` unless `address` accepts a TCP connection. Ray would retry for many minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not url.hostname or not url.port:
            raise ValueError
        socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise ClapboardError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.") from None
    except OSError as error:
        raise ClapboardError(
            f"No Ray cluster answers at {address} ({error.strerror or error}). Start one with `ray start --head`."
        ) from None
