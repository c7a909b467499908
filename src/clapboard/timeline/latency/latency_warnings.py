"""Warnings about a camera's measured latency."""

from collections.abc import Iterator

from clapboard.rig.calibration import Latency


def format_latency_warnings(feature: str, latency: Latency) -> Iterator[str]:
    """Yield a warning if `latency` of the camera `feature` may be the leader arm's, and one if it changes.

    The texts have no numbers, so that an export prints each once for all of its recordings.
    """
    if latency.latency_ms and latency.leader_offset_ms:
        yield (
            f"The latency of {feature} assumes that the arm in view is the follower. If the camera sees only the "
            "leader, the latency is too small: `clapboard inspect` shows by how much. Set latency_ms in the rig in "
            "that case."
        )
    if latency.changes:
        yield (
            f"The latency of {feature} changes during the recording, and each part is corrected separately. "
            "`clapboard inspect` shows the values. A fixed exposure time usually keeps the latency constant."
        )
