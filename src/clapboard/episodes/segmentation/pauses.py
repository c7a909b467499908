"""Find the long pauses of a take, which evaluation cuts out of it."""

from collections.abc import Iterator

from clapboard.common.arrays import NS_PER_S
from clapboard.episodes.segmentation.idle import compute_activity
from clapboard.episodes.take import Intervals
from clapboard.rig.episodes import IdleConfig
from clapboard.timeline.timeline import Timeline

# This much of a pause stays with the adjacent motion, so that the follower comes to rest and a slow start is complete.
MAX_PAUSE_MARGIN_NS = NS_PER_S // 4


def find_rests(timeline: Timeline, config: IdleConfig, max_pause_s: float) -> Intervals:
    """Return the intervals of `timeline` without motion that last over `max_pause_s`, in time order."""
    motion_ns = compute_activity(timeline, config).motion_intervals_ns
    rests_ns = zip(
        [timeline.start_ns, *motion_ns[:, 1].tolist()], [*motion_ns[:, 0].tolist(), timeline.end_ns], strict=True
    )
    return tuple((start_ns, end_ns) for start_ns, end_ns in rests_ns if end_ns - start_ns > max_pause_s * NS_PER_S)


def iter_pause_cuts(rests_ns: Intervals, start_ns: int, end_ns: int, max_pause_s: float) -> Iterator[tuple[int, int]]:
    """Yield the interval to remove for each of `rests_ns` that has over `max_pause_s` from `start_ns` to `end_ns`."""
    max_pause_ns = round(max_pause_s * NS_PER_S)
    margin_ns = min(MAX_PAUSE_MARGIN_NS, max_pause_ns // 4)
    for rest_start_ns, rest_end_ns in rests_ns:
        if min(rest_end_ns, end_ns) - max(rest_start_ns, start_ns) > max_pause_ns:
            yield (
                rest_start_ns + margin_ns if rest_start_ns > start_ns else start_ns,
                rest_end_ns - margin_ns if rest_end_ns < end_ns else end_ns,
            )
