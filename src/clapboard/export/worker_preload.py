"""Starts the worker processes of an export before they are needed. Importing this module must stay fast."""

from clapboard.common.process_pool import preload_workers

# What the workers need to measure camera latency and to encode video.
WORKER_MODULES = (
    "clapboard.dataset.video.encoder",
    "clapboard.export.encoding.jobs",
    "clapboard.images.decoding.decoder",
    "clapboard.images.recorded_clip",
    "clapboard.timeline.latency.estimator.stages",
)


def preload_export_workers(worker_count: int | None = None) -> None:
    """Start `worker_count` workers, by default one per core, which import WORKER_MODULES in the background."""
    preload_workers(WORKER_MODULES, worker_count)
