"""Find the gaps that corrupt data leaves, however short. A dropout timeout would miss some, and all of a held topic."""

from collections.abc import Iterator

import numpy as np

from clapboard.common.arrays import NS_PER_S, Ints
from clapboard.recording.reader import Recording
from clapboard.timeline.clocks.timebase import Timebase
from clapboard.timeline.rows import Gap, GapKind
from clapboard.timeline.tracks import CameraTrack, Series


def find_corruption_gaps(
    track: CameraTrack | Series, recording: Recording, timebase: Timebase, start_ns: int, end_ns: int
) -> Iterator[Gap]:
    """Yield a gap, clipped to [start_ns, end_ns], for each corrupt range of the topic of `track` in `recording`.

    It lasts from the last intact sample before the range to the first one after it. A held value stays valid until
    the range starts.
    """
    capture_ns = track.capture_ns
    for sample_ns, first_ns, last_ns in _iter_corrupt_ranges(track, recording, timebase):
        is_held = isinstance(track, Series) and track.source.on_silence != "gap"
        gap_start_ns = (
            max(first_ns, start_ns) if is_held else int(capture_ns[sample_ns < first_ns].max(initial=start_ns))
        )
        gap_end_ns = int(capture_ns[sample_ns > last_ns].min(initial=end_ns))
        if gap_start_ns < gap_end_ns:
            reason = f"{track.topic} has corrupt data for {(gap_end_ns - gap_start_ns) / NS_PER_S:.2f} s"
            yield Gap(track.feature, track.topic, gap_start_ns, gap_end_ns, reason, GapKind.CORRUPT)


def compute_extent_ns(track: CameraTrack | Series, recording: Recording, timebase: Timebase) -> tuple[int, int]:
    """Return the capture times of the first and the last sample of `track`, including those that are corrupt.

    `track` must have an intact sample. Takes are clipped to this extent, which must not hide a gap at either end.
    """
    start_ns, end_ns = first_capture_ns, last_capture_ns = int(track.capture_ns[0]), int(track.capture_ns[-1])
    for sample_ns, first_ns, last_ns in _iter_corrupt_ranges(track, recording, timebase):
        start_ns = min(start_ns, first_capture_ns + first_ns - int(sample_ns[0]))
        end_ns = max(end_ns, last_capture_ns + last_ns - int(sample_ns[-1]))
    return start_ns, end_ns


def _iter_corrupt_ranges(
    track: CameraTrack | Series, recording: Recording, timebase: Timebase
) -> Iterator[tuple[Ints, int, int]]:
    """Yield, for each corrupt range, the time of every sample of `track` and the range's two ends, all on one clock."""
    topic = recording.find_topic(track.topic)
    for range_ns in sorted(topic.corrupt_ranges_ns) if topic is not None else ():
        if isinstance(track, CameraTrack):
            # A camera's latency can exceed the range's duration, so frames are compared by receive time.
            yield track.stream.times.receive_ns[track.frame_indexes], *range_ns
        else:
            first_ns, last_ns = timebase.map_receive_times(np.array(range_ns)).tolist()
            yield track.capture_ns, first_ns, last_ns
