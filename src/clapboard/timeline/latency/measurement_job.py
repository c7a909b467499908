"""The input for measuring one camera of one recording, and the cache of its result."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from operator import attrgetter
from pathlib import Path

import numpy as np
import xxhash

from clapboard.common.arrays import Floats, Ints
from clapboard.common.cache import disk_cache
from clapboard.errors import ClapboardError
from clapboard.messages.streams import ImageStream
from clapboard.timeline.latency.joint_trajectory import JointSamples
from clapboard.timeline.latency.result import LagChange, LagEstimate, MotionSample, SearchScore

ESTIMATE_CACHE_NAMESPACE = "latency"


@dataclass(frozen=True)
class MeasurementJob:
    """The picklable input for measuring one camera of one recording. All times share one arbitrary origin."""

    stream: ImageStream
    # Every frame during which the joints move.
    frame_indexes: Ints
    frame_times_s: Floats
    # Also those of the frames at rest. They locate a change of lag.
    all_frame_times_s: Floats
    measured: list[JointSamples]
    commanded: list[JointSamples]
    min_lag_s: float
    # One lag is fitted to at most this duration of frames.
    budget_s: float
    # This camera's estimate from a previous recording, transferred to these timestamps.
    expected: LagEstimate | None = None
    # Use the entire budget, with no early stop.
    is_exhaustive: bool = False
    # Another camera, whose image motion replaces `measured`. Its `frame_times_s` are corrected for its own lag.
    reference: "MeasurementJob | None" = None

    def select_frames(self, selection: slice | Ints) -> "MeasurementJob":
        """Return the job for a part of the frames."""
        return replace(self, frame_indexes=self.frame_indexes[selection], frame_times_s=self.frame_times_s[selection])

    def compute_frame_digest(self) -> str:
        """Hash the images, and the source code that measures them."""
        digests = self.stream.digests[self.frame_indexes]
        return xxhash.xxh3_128_hexdigest(compute_source_digest(Path(__file__).parent) + digests.tobytes())

    def compute_digest(self) -> str:
        """Hash everything that the job's result depends on."""
        expected = self.expected and attrgetter("status", "lag_ms", "standard_error_ms", "score")(self.expected)
        reference = self.reference and self.reference.compute_digest()
        settings = [self.min_lag_s, self.budget_s, self.is_exhaustive, len(self.measured), expected, reference]
        digest = xxhash.xxh3_128(json.dumps([self.compute_frame_digest(), *settings]).encode())
        for array in chain((self.frame_times_s, self.all_frame_times_s), *self.measured, *self.commanded):
            digest.update(np.ascontiguousarray(array).tobytes())
        return digest.hexdigest()


def load_cached_estimate(job: MeasurementJob) -> LagEstimate | None:
    """Return the estimate of `job` without decoding, or None if it is not cached."""
    if (entry := disk_cache.load_entry(ESTIMATE_CACHE_NAMESPACE, job.compute_digest())) is None:
        return None
    fields, _ = entry
    return replace(
        LagEstimate(**fields),
        search_curve=tuple(map(SearchScore._make, fields["search_curve"])),
        motion_trace=tuple(map(MotionSample._make, fields["motion_trace"])),
        changes=tuple(map(LagChange._make, fields["changes"])),
    )


def run_measurement_job(job: MeasurementJob) -> LagEstimate:
    """Decode the frames of `job` that its estimate needs, cache the estimate, and return it."""
    # Imported here so that an export that finds every estimate in the cache loads neither OpenCV nor PyAV.
    from clapboard.timeline.latency.estimator.stages import measure_camera

    try:
        estimate = measure_camera(job)
    except ClapboardError:
        # The code that needs these images, such as the video encoder, reports the error.
        return LagEstimate("unreadable")
    disk_cache.save_entry((ESTIMATE_CACHE_NAMESPACE, job.compute_digest()), asdict(estimate), [])
    return estimate


@cache
def compute_source_digest(package_directory: Path) -> bytes:
    """Hash the Python files in and below `package_directory`, so that editing the estimator invalidates its cache."""
    return xxhash.xxh3_64_digest(b"".join(path.read_bytes() for path in sorted(package_directory.rglob("*.py"))))
