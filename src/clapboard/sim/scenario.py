"""The parameters of a synthetic recording, and its ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from clapboard.common.arrays import Floats, Ints
from clapboard.sim.render import View
from clapboard.sim.runner import Outcome, PlannedTake
from clapboard.sim.world import TICK_NS


@dataclass(frozen=True)
class Timing:
    """How one stream is stamped and delivered. For a sample captured at time t:

    stamp   = t + latency + stamp jitter + clock offset + drift * (t - the recording's start)
    arrival = t + max(latency + stamp jitter, 0) + delay + jitter
    """

    # The default is 30 for a camera and 100 for other streams.
    rate_hz: float | None = None
    latency_ms: float = 0.0
    delay_ms: float = 2.0
    # The mean and standard deviation of an exponentially distributed queueing delay.
    jitter_ms: float = 0.3
    # The standard deviation of a normally distributed error.
    stamp_jitter_ms: float = 0.0
    clock_offset_s: float = 0.0
    drift_ms_per_s: float = 0.0
    # If False, every stamp is zero.
    stamped: bool = True
    # The probability that a message is lost.
    drop_fraction: float = 0.0
    # Dropouts, as (start, end) in seconds after the recording's start. Samples captured within one are lost.
    silences_s: Sequence[tuple[float, float]] = ()


@dataclass(frozen=True)
class Scenario:
    """The takes, streams and faults of a synthetic recording."""

    takes: Sequence[Outcome | PlannedTake] = ("success", "success", "success")
    # The pause before the first take, between takes, and after the last.
    rest_s: float = 1.0
    seed: int = 0
    # The first is the lead camera.
    cameras: Sequence[View] = ("world", "wrist")
    # The (width, height) of the images, in pixels.
    size: tuple[int, int] = (320, 240)
    world: Timing = Timing()
    wrist: Timing = Timing()
    state: Timing = Timing()
    command: Timing = Timing()
    # The standard deviation of the image noise, in gray levels.
    picture_noise: float = 2.0
    # The standard deviation of the encoder noise in the state and the command.
    joint_noise_rad: float = 0.0
    # If False, the recording has no marks, as when the pedal is disconnected.
    marks: bool = True
    # Whether to add the positions of the cube and the target, as observation.environment_state.
    environment_state: bool = False
    # The rig to embed. The default has a feature for each stream above.
    rig_text: str | None = None
    calibration_text: str | None = None
    start_ns: int = 1_750_000_000_000_000_000


class TrueTake(NamedTuple):
    """The actual bounds, task and outcome of one take."""

    start_ns: int
    end_ns: int
    task: str
    outcome: Outcome


@dataclass(frozen=True)
class Truth:
    """The ground truth of the recording in `directory`. Times are on the recorder's clock."""

    directory: Path
    rig_text: str
    start_ns: int
    end_ns: int
    takes: tuple[TrueTake, ...]
    # The exposure time of each recorded frame, keyed by camera feature.
    exposure_ns: dict[str, Ints]
    # Both are [tick, joint], without encoder noise.
    joints: Floats
    commands: Floats

    @property
    def folder(self) -> Path:
        """The public spelling of `directory` in release 0.1.0."""
        return self.directory

    def state_at(self, times_ns: ArrayLike) -> Floats:
        """Return the [time, joint] angles at `times_ns`, interpolated between ticks."""
        ticks = (np.asarray(times_ns) - self.start_ns) / TICK_NS
        return np.stack([np.interp(ticks, np.arange(len(angles)), angles) for angles in self.joints.T], axis=-1)

    def command_at(self, times_ns: ArrayLike) -> Floats:
        """Return the [time, joint] commands in effect at `times_ns`."""
        ticks = (np.asarray(times_ns, np.int64) - self.start_ns) // TICK_NS
        return self.commands[np.clip(ticks, 0, len(self.commands) - 1)]
