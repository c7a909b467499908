"""Reports on changes of a clock that cannot be corrected with certainty: a driver's restart, and a backward step."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from clapboard.timeline.clocks.model import format_duration
from clapboard.timeline.clocks.timebase import Timebase
from clapboard.timeline.rows import Gap, GapKind
from clapboard.timeline.tracks import CameraTrack, Series


def find_step_gaps(track: CameraTrack | Series, timebase: Timebase, start_ns: int, end_ns: int) -> Iterator[Gap]:
    """Yield the parts of [start_ns, end_ns] in which the bag mixes messages from both sides of a backward step."""
    for index, step in enumerate(timebase.wall_steps):
        # The range is on the clock that the steps up to this one give.
        later_steps = replace(timebase, wall_steps=timebase.wall_steps[index + 1 :])
        first_ns, last_ns = later_steps.map_receive_times(np.array(step.interleaved_range_ns)).tolist()
        if step.is_interleaved and first_ns < end_ns and start_ns < last_ns:
            reason = f"the recorder's clock stepped by {format_duration(step.size_ns)}, which mixed up {track.topic}"
            yield Gap(
                track.feature, track.topic, max(first_ns, start_ns), min(last_ns, end_ns), reason, GapKind.CLOCK_STEP
            )


def format_restart_warning(track: CameraTrack) -> str:
    """Describe the largest change in delay between two of the camera's driver sessions, or return "" if none."""
    sessions = track.clock.driver_sessions
    if not sessions:
        return ""
    change_ns = max((after.shift_ns - before.shift_ns for before, after in pairwise(sessions)), key=abs)
    observation = (
        f"{track.topic} resumed after a dropout with its stamps {format_duration(abs(change_ns))} "
        f"{'further from' if change_ns > 0 else 'nearer to'} their arrival"
    )
    if track.corrects_driver_restarts:
        return f"{observation}; this was corrected as a restarted driver. If it was not, give 'clock: shared'."
    return (
        f"{observation}; they were left alone. "
        "If its driver was restarted, give the camera 'clock: foreign' in the rig."
    )
