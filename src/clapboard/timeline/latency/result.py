"""The result of measuring one camera's lag."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:  # Worker processes import this module, and do not need pydantic.
    from clapboard.timeline.clocks.model import ClockModel

LagStatus = Literal[
    "found",
    "weak",
    "configured",
    "no_joints",
    "no_joint_motion",
    "unreadable",
    "static_image",
    "unrelated",
    "periodic",
    "ambiguous",
    "leader",
    "backlash",
    "after_arrival",
]
LagReference = Literal["joints", "commands", "camera"]

# The search score from which a lag is found. Video with another episode's joints scores 1.8 ± 0.5.
MIN_FOUND_SCORE = 3.6
# From this score a lag is fitted, so that other recordings or cameras can confirm it.
MIN_WEAK_SCORE = 2.5

# A lag with at most this standard error takes precedence over a calibration.
MAX_PRECISE_ERROR_MS = 2.5
# A lag with at most this standard error is used.
MAX_POOLABLE_ERROR_MS = 15.0

# Why a measurement with each status gives no precise lag.
STATUS_MESSAGES: dict[LagStatus, str] = {
    "found": "the image follows the joints, but not closely enough, or for long enough, to determine the lag",
    "weak": "the motion in the image does not follow the joints clearly enough to rule out chance",
    "configured": "the rig sets latency_ms",
    "no_joints": "the rig has no measured joint positions to compare the images with",
    "no_joint_motion": "the joints move for too short a time while the camera runs",
    "unreadable": "the images cannot be decoded",
    "static_image": "nothing in the image moves with the joints",
    "unrelated": "the motion in the image does not follow the joints",
    "periodic": "the joint motion is periodic, so more than one lag fits",
    "ambiguous": "the image motion fits more than one lag",
    "leader": "the camera may see the leader arm, which moves with the commands and ahead of the joints",
    "backlash": "the image motion trails the joints because of backlash, which hides the lag",
    "after_arrival": "the measured lag would put exposures after their arrival, so the joints' timestamps may be late",
}


class SearchScore(NamedTuple):
    """One searched lag, and its score in standard deviations above that of unrelated joints."""

    lag_ms: float
    score: float


class MotionSample(NamedTuple):
    """The motion of the best track along its principal axis, and its linear prediction from the joints, at unit RMS."""

    # From the first measured frame.
    time_s: float
    image: float
    # With the joints read the fitted lag before the frame's timestamp.
    joints_after: float


class LagChange(NamedTuple):
    """A new lag, which applies from the frame at `time_s` after the first measured one."""

    time_s: float
    lag_ms: float
    standard_error_ms: float


@dataclass(frozen=True)
class LagEstimate:
    """The estimator's output for one sequence of frames, or for several that were pooled."""

    # Only "found", "weak", "leader" and "after_arrival" have a `lag_ms`. A "weak" one needs other evidence.
    status: LagStatus
    # How much later the images show a motion than the joints report it. With `changes`, it applies before the first.
    lag_ms: float = 0.0
    standard_error_ms: float = 0.0
    frame_count: int = 0
    is_camera_moving: bool = False
    # The lag that backlash contributed. It is not part of `lag_ms`, and a third of it is in `standard_error_ms`.
    backlash_ms: float = 0.0
    # How much larger the lag is if the camera sees the leader arm; 0 if that is ruled out or allowed for.
    leader_offset_ms: float = 0.0
    # What the images were compared with: the joints, a leader arm's commands, or the images of another camera.
    reference: LagReference = "joints"
    # The evidence, which adds up over recordings, and the number of windows that it comes from.
    search_curve: tuple[SearchScore, ...] = ()
    window_count: int = 0
    motion_trace: tuple[MotionSample, ...] = ()
    changes: tuple[LagChange, ...] = ()

    @property
    def score(self) -> float:
        """The highest score of `search_curve`."""
        return max((point.score for point in self.search_curve), default=0.0)

    @property
    def is_joint_motion_absent(self) -> bool:
        """Whether the images show no motion that relates to the joints."""
        return self.status in ("static_image", "unrelated")

    @property
    def is_poolable(self) -> bool:
        """Whether a lag was found with a standard error of at most MAX_POOLABLE_ERROR_MS."""
        return self.status == "found" and self.standard_error_ms <= MAX_POOLABLE_ERROR_MS

    @property
    def is_precise(self) -> bool:
        """Whether a lag was found with a standard error of at most MAX_PRECISE_ERROR_MS."""
        return self.status == "found" and self.standard_error_ms <= MAX_PRECISE_ERROR_MS


@dataclass(frozen=True)
class CameraMeasurement:
    """The lag estimate of one camera in one recording."""

    estimate: LagEstimate
    # Describes the timestamps that the lag is relative to.
    clock: "ClockModel"
    # The fitted time of the first measured frame, which the times in `estimate` count from.
    origin_ns: int = 0

    def describe_failure(self) -> str:
        """Return a clause that explains why `estimate` is not precise."""
        has_large_backlash = self.estimate.status == "found" and self.estimate.backlash_ms > MAX_PRECISE_ERROR_MS
        return STATUS_MESSAGES["backlash" if has_large_backlash else self.estimate.status]
