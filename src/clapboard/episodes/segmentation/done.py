"""Build takes from an environment's `done`, `truncated` and `reset` flags.

Each flag is first converted to pulses. The pulses of all flags are then replayed in time order: every pulse ends the
open take, and starts the next if it is a reset or if the recording has no resets.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from clapboard.common.arrays import NS_PER_MS
from clapboard.episodes.segmentation.motion import find_runs
from clapboard.episodes.segmentation.signals import read_scalar_signal
from clapboard.episodes.take import Outcome, Take
from clapboard.errors import ClapboardError
from clapboard.rig.episodes import SegmentationConfig
from clapboard.rig.features import Source
from clapboard.timeline.timeline import Timeline
from clapboard.timeline.tracks import find_control_series

# All messages about one environment step arrive within this time. A take must be longer than this.
SAME_STEP_TOLERANCE_NS = 100 * NS_PER_MS
# A flag arrives within this fraction of a step after that step's samples. Older samples belong to the previous step.
MAX_FLAG_DELAY_FRACTION = 0.75

FlagName = Literal["done", "truncated", "reset"]


@dataclass(frozen=True)
class _Pulse:
    """One period in which a flag is true."""

    flag: FlagName
    # Where it ends the open take.
    end_ns: int
    # The earliest start of the next take.
    next_start_ns: int

    @property
    def sort_key_ns(self) -> int:
        """The replay order. A reset may arrive just before the `done` of the same step, but must follow it."""
        return self.end_ns + SAME_STEP_TOLERANCE_NS if self.flag == "reset" else self.end_ns


def build_done_takes(timeline: Timeline, config: SegmentationConfig) -> list[Take]:
    """Return the takes that the flag topics of `config` delimit. Raises ClapboardError if it names none."""
    _require_flag_topic(timeline, config)
    sources: dict[FlagName, Source | None] = {"done": config.done, "truncated": config.truncated, "reset": config.reset}
    pulses = [pulse for flag, source in sources.items() if source for pulse in _find_pulses(timeline, source, flag)]
    has_resets = any(pulse.flag == "reset" for pulse in pulses)
    # A reset interrupts a take, unless it is the only way for one to end.
    reset_outcome: Outcome = "unfinished" if config.done or config.truncated else "success"
    outcomes: dict[FlagName, Outcome] = {"done": "success", "truncated": "failed", "reset": reset_outcome}

    takes: list[Take] = []
    # None between the end of a take and the next reset.
    open_start_ns: int | None = timeline.start_ns
    # Before the first reset, the recording may have begun in the middle of an episode.
    is_start_recorded = not has_resets
    for pulse in sorted(pulses, key=lambda pulse: pulse.sort_key_ns):
        if open_start_ns is not None and pulse.end_ns - open_start_ns > SAME_STEP_TOLERANCE_NS:
            outcome = outcomes[pulse.flag] if is_start_recorded else "unfinished"
            takes.append(Take(len(takes), open_start_ns, pulse.end_ns, None, outcome))
        elif pulse.flag == "truncated" and takes and pulse.end_ns - takes[-1].end_ns <= SAME_STEP_TOLERANCE_NS:
            # Some environments set `done` at every ending, and also `truncated` at a timeout.
            takes[-1] = replace(takes[-1], outcome="failed")
        if pulse.flag == "reset" or not has_resets:
            earliest_start_ns = max(pulse.next_start_ns, takes[-1].end_ns + 1) if takes else pulse.next_start_ns
            open_start_ns, is_start_recorded = max(earliest_start_ns, open_start_ns or 0), True
        else:
            open_start_ns = None
    if open_start_ns is not None and timeline.end_ns - open_start_ns > SAME_STEP_TOLERANCE_NS:
        takes.append(Take(len(takes), open_start_ns, timeline.end_ns, None, "unfinished"))
    return takes


def compute_step_tolerance_ns(period_ns: int) -> int:
    """Return how far outside a take a message may arrive and still belong to it, on a topic with `period_ns`."""
    return min(period_ns // 2, SAME_STEP_TOLERANCE_NS)


def _require_flag_topic(timeline: Timeline, config: SegmentationConfig) -> None:
    """Raise, listing the recording's candidates, unless `config` has a done, truncated or reset topic."""
    if config.done or config.truncated or config.reset:
        return
    recording = timeline.recording
    candidates = [name for name, topic in recording.topics.items() if topic.type_name.endswith(("/Bool", "/Empty"))]
    raise ClapboardError(
        "Segmentation by `done` needs a `done`, `truncated` or `reset` topic.",
        "Add one to the rig, as in `episodes: {done: /done}`. "
        f"{recording.name} has these Bool and Empty topics: {', '.join(candidates) or 'none'}.",
    )


def _find_pulses(timeline: Timeline, source: Source, flag: FlagName) -> list[_Pulse]:
    """Convert a flag's messages to pulses, according to how the flag is published."""
    signal = read_scalar_signal(timeline, source)
    times_ns: list[int] = signal.times_ns.tolist()
    is_set = signal.values != 0
    if is_set.all():
        # Published only as an event: each message is a pulse.
        return [_Pulse(flag, time_ns, time_ns) for time_ns in times_ns]
    is_published_every_step = bool((~is_set[1:] & ~is_set[:-1]).any())
    step_ns = int(np.median(np.diff(signal.times_ns))) if is_published_every_step else 0
    pulses = []
    for first_set, last_set in find_runs(is_set).tolist():
        # The messages of the ending take's last step, and of the next take's first step.
        end_index, start_index = first_set, last_set + 1
        if is_published_every_step and flag == "reset" and first_set == last_set:
            # A reset that is true for one step is on the new episode's first step.
            end_index, start_index = max(first_set - 1, 0), first_set
        has_next_step = start_index < len(times_ns)
        end_ns, next_start_ns = times_ns[end_index], times_ns[start_index] if has_next_step else timeline.end_ns
        # A flag that is published only on change has no steps to align with.
        if is_published_every_step:
            end_ns = _find_step_end_ns(timeline, end_ns, step_ns)
            if has_next_step:
                next_start_ns = _find_step_start_ns(timeline, next_start_ns, step_ns)
        pulses.append(_Pulse(flag, end_ns, next_start_ns))
    return pulses


def _find_step_start_ns(timeline: Timeline, flag_ns: int, step_ns: int) -> int:
    """Return the earliest capture time of the image and the state of the step whose flag arrived at `flag_ns`."""
    earliest_ns = flag_ns - min(round(MAX_FLAG_DELAY_FRACTION * step_ns), SAME_STEP_TOLERANCE_NS)
    start_ns = flag_ns
    for track in (timeline.lead_camera, find_control_series(timeline.numeric)):
        if track and (sample_count := int(np.searchsorted(track.capture_ns, flag_ns, "right"))):
            capture_ns = int(track.capture_ns[sample_count - 1])
            # After a pause for the reset, a stream that has not yet resumed would still show the previous scene.
            if earliest_ns < capture_ns < start_ns and not timeline.find_gaps(capture_ns, flag_ns):
                start_ns = capture_ns
    return start_ns


def _find_step_end_ns(timeline: Timeline, flag_ns: int, step_ns: int) -> int:
    """Return `flag_ns`, or the start of a gap just before it: a pause for the reset is not a gap in the take."""
    # With an earlier end, the step's reward and success messages would fall outside the take's tolerance.
    earliest_ns = flag_ns - compute_step_tolerance_ns(step_ns) // 2
    gap_starts_ns = [gap.start_ns for gap in timeline.find_gaps(earliest_ns, flag_ns) if gap.start_ns > earliest_ns]
    return min(gap_starts_ns, default=flag_ns)
