"""Camera tracks and numeric series: a stream's samples in capture order, with corrected times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Bools, Floats, Ints
from clapboard.common.names import ACTION, STATE
from clapboard.messages.streams import ImageStream, MessageTimes, NumericData, NumericStream
from clapboard.rig.features import Camera, ResamplingMethod, Source, TopicTimingConfig, get_default_method
from clapboard.rig.sections import GapLimits
from clapboard.timeline.clocks.model import ClockModel, StreamTimestamps, is_arrival_relative
from clapboard.timeline.clocks.statistics import estimate_period_ns
from clapboard.timeline.rows import Provenance
from clapboard.timeline.values.publishers import PublisherConflict
from clapboard.timeline.values.splines import Spline

# Camera latency is relative to the state, whose own stamps can be late by this much.
MAX_STATE_LATENCY_NS = 20 * NS_PER_MS
LATENCY_RAMP_RATIO = 1.1
# A single interval could be a dropout, so a period needs at least two.
MIN_PERIOD_SAMPLE_COUNT = 3
EMPTY_MESSAGE_TIMES = MessageTimes(*np.empty((3, 0), np.int64))
# The methods that give only published values.
STEPWISE_METHODS = ("nearest", "previous")


@dataclass(frozen=True)
class CameraTrack:
    """One camera's valid frames, in capture order."""

    feature: str
    camera: Camera
    stream: ImageStream
    clock: ClockModel
    # The next three arrays have one entry per valid frame. This is the frame's index in `stream`.
    frame_indexes: Ints
    # Corrected by `clock`. Latency is not subtracted.
    fitted_ns: Ints
    arrival_ns: Ints
    # The longest interval between frames that is not a gap.
    dropout_timeout_ns: int
    # The sorted fitted times of the frames that arrived but cannot be used.
    corrupt_frame_ns: Ints
    latency_ns: int = 0
    # The fitted time from which each later latency applies, and that latency, in order.
    latency_changes_ns: tuple[tuple[int, int], ...] = ()

    @property
    def topic(self) -> str:
        return self.camera.topic

    @property
    def config(self) -> TopicTimingConfig:
        return self.camera

    @property
    def corrects_driver_restarts(self) -> bool:
        """Whether a change in delay across a dropout is corrected as a new stamp offset.

        That requires a measured or calibrated latency that is not zero, as it does between recordings.
        """
        is_configured = self.camera.latency_ms is not None
        has_sessions = bool(self.clock.driver_sessions)
        return has_sessions and not is_configured and is_arrival_relative(self.latency_ns / NS_PER_MS)

    @cached_property
    def capture_ns(self) -> Ints:
        """The exposure time of each valid frame."""
        return self.compute_capture_ns(self.fitted_ns)

    def compute_capture_ns(self, fitted_ns: Ints) -> Ints:
        """Return the exposure times for `fitted_ns`, by subtracting the latency of each frame's driver session."""
        shifts_ns = self.clock.compute_session_shifts_ns(fitted_ns) if self.corrects_driver_restarts else 0
        capture_ns, previous_ns = fitted_ns + (shifts_ns - self.latency_ns), self.latency_ns
        for start_ns, latency_ns in self.latency_changes_ns:
            # An increase is spread over the time before it, so that exposures stay in order.
            ramp_ns = max(LATENCY_RAMP_RATIO * (latency_ns - previous_ns), 1)
            fractions = np.clip((fitted_ns - start_ns) / ramp_ns + 1, 0, 1)
            capture_ns = capture_ns - np.round(fractions * (latency_ns - previous_ns)).astype(np.int64)
            previous_ns = latency_ns
        return capture_ns

    def exclude_frames(self, is_corrupt: Bools) -> "CameraTrack":
        """Return a copy without the frames selected by `is_corrupt`, a mask over `frame_indexes`."""
        return replace(
            self,
            frame_indexes=self.frame_indexes[~is_corrupt],
            fitted_ns=self.fitted_ns[~is_corrupt],
            arrival_ns=self.arrival_ns[~is_corrupt],
            corrupt_frame_ns=np.sort(np.r_[self.corrupt_frame_ns, self.fitted_ns[is_corrupt]]),
        )


class Threshold(NamedTuple):
    """A source's `threshold`, with the `scale` and `offset` that follow it. Each has one entry per column."""

    levels: Floats
    factors: Floats
    offsets: Floats

    def convert_values(self, values: Floats) -> Floats:
        """Return the dataset's values for the resampled `values`, whose last axis is the columns."""
        converted: Floats = (values > self.levels) * self.factors + self.offsets
        return converted


class Derivation(Protocol):
    """Computes the columns of a series, such as a pose, from other series."""

    @property
    def inputs(self) -> tuple["Series", ...]:
        """The series that are read from messages."""

    def resample(self, times_ns: Ints) -> tuple[Floats, Provenance]:
        """Return the [time, column] values at `times_ns`, and the messages that they come from."""


@dataclass(frozen=True)
class Series:
    """The columns of a feature that arrive in the same messages, at their full rate."""

    feature: str
    source: Source
    names: tuple[str, ...]
    # The index of each of `names` among the feature's columns.
    columns: tuple[int, ...]
    # Strictly increasing.
    capture_ns: Ints
    # [sample, len(names)]
    values: Floats
    # The index on the topic of each sample's message.
    message_index: Ints
    clock: ClockModel
    # The longest interval between samples that is not a dropout.
    dropout_timeout_ns: int
    # The indexes into `names` of each quaternion's (x, y, z, w).
    quaternions: tuple[tuple[int, ...], ...] = ()
    # The source's settings of the same names, with one entry for each of `names`. `wrap` may have been detected, and
    # `initial` may come from the state.
    wrap: Floats | None = None
    initial: Floats | None = None
    threshold: Threshold | None = None
    # The source's columns among the feature's: the index of the first, and their number.
    first_column: int = 0
    source_column_count: int = 0
    # For a trajectory: whether the value moves from each sample to the next, however long that takes.
    is_ramp: Bools | None = None
    # None if it does so linearly.
    spline: Spline | None = None
    # The indexes into `names` of the columns that are averaged by default, if they are faster than the rows.
    averaged_columns: tuple[int, ...] = ()
    conflicts: tuple[PublisherConflict, ...] = ()
    # If it is set, resampling uses it, and not `values`.
    derivation: Derivation | None = None

    @property
    def inputs(self) -> tuple["Series", ...]:
        """The series whose clocks and dropouts apply to this one: those it is derived from, or else itself."""
        return self.derivation.inputs if self.derivation else (self,)

    @property
    def topic(self) -> str:
        return self.source.topic

    @property
    def config(self) -> TopicTimingConfig:
        return self.source

    @property
    def method(self) -> ResamplingMethod:
        """The source's resampling method, or else the feature's default."""
        return self.source.method or get_default_method(self.feature)

    @property
    def instant_method(self) -> ResamplingMethod:
        """The method that gives the value at one instant, which `mean` and `peak` then reduce over a period."""
        return get_instant_method(self.feature, self.source)

    @cached_property
    def period_ns(self) -> float:
        """The typical interval between samples, or 0 if it is unknown."""
        return estimate_period_ns(self.capture_ns)

    @property
    def has_initial_value(self) -> bool:
        """Whether the rig defines the value before the first message."""
        return self.initial is not None or self.source.on_silence == "zero"


def compute_dropout_timeout_ns(config: TopicTimingConfig, limits: GapLimits, capture_ns: Ints) -> int:
    """Return the longest interval that is not a dropout, for the stream `config` with samples at `capture_ns`."""
    needs_period = not config.max_gap_s and len(capture_ns) >= MIN_PERIOD_SAMPLE_COUNT
    return limits.compute_timeout_ns(config, estimate_period_ns(capture_ns) if needs_period else 0.0)


def get_configured_latency_ns(config: TopicTimingConfig) -> int:
    """Return the rig's `latency_ms` for a camera or source in nanoseconds, or 0 if it is unset."""
    return round((config.latency_ms or 0) * NS_PER_MS)


def clamp_camera_latency_ns(camera: Camera, clock: ClockModel) -> int:
    """Return the rig's latency for `camera`. One that is impossibly negative is raised to expose frames on arrival."""
    latency_ns = get_configured_latency_ns(camera)
    return -clock.delay_ns if latency_ns < 0 and is_exposure_after_arrival(latency_ns, clock) else latency_ns


def is_exposure_after_arrival(latency_ns: float, clock: ClockModel) -> bool:
    """Return whether `latency_ns` would put exposures after their arrival, by more than the state can be late."""
    return clock.has_valid_arrivals and latency_ns < -clock.delay_ns - clock.state_delay_ns - MAX_STATE_LATENCY_NS


def build_camera_timestamps(camera: Camera, times: MessageTimes) -> StreamTimestamps:
    """Return the input to clock fitting for the frames of `camera` at `times`."""
    return StreamTimestamps(camera, times.stamp_ns, times.receive_ns, is_camera=True)


def build_source_timestamps(feature: str, source: Source, times: MessageTimes) -> StreamTimestamps:
    """Return the input to clock fitting for the samples of `source` at `times`, with one entry per message."""
    is_first = mask_first_samples(times)
    messages = times if is_first.all() else times.select_samples(is_first)
    return StreamTimestamps(source, messages.stamp_ns, messages.receive_ns, is_sampled=is_sampled(feature, source))


def mask_first_samples(times: MessageTimes) -> Bools:
    """Return a mask of the first sample of each message. A trajectory message has one sample per point."""
    is_first = np.ones(len(times), dtype=np.bool_)
    is_first[1:] = times.message_index[1:] != times.message_index[:-1]
    return is_first


def is_sampled(feature: str, source: Source) -> bool:
    """Return whether `source` periodically samples a continuous signal, unlike a command or an on-change topic."""
    return get_instant_method(feature, source) != "previous" and source.on_silence == "gap"


def get_instant_method(feature: str, source: Source) -> ResamplingMethod:
    """Return `linear`, `nearest` or `previous`: the source's method if it is one of those, or else the default."""
    return get_default_method(feature) if source.method in (None, "mean", "peak") else source.method


def is_action_key(feature: str) -> bool:
    """Return whether `feature` is an action, such as `action` or `action.gripper`, and not an observation."""
    return feature.startswith(ACTION)


def build_empty_data(source: Source) -> NumericData | None:
    """Return the data of `source` with no samples, or None if the rig does not name its columns."""
    if not (names := source.names or source.joints):
        return None
    stream = NumericStream(EMPTY_MESSAGE_TIMES, tuple(range(len(names))), np.empty((0, len(names))))
    return NumericData(source.topic, names, (stream,))


def compute_capture_order(capture_ns: Ints) -> Ints | slice:
    """Return an index that makes `capture_ns` strictly increasing. Of equal times, it keeps the last to arrive."""
    if (capture_ns[1:] > capture_ns[:-1]).all():
        return slice(None)
    order = np.argsort(capture_ns, kind="stable")
    sorted_ns = capture_ns[order]
    return order[np.r_[sorted_ns[1:] != sorted_ns[:-1], True]]


def fix_repeated_stamps(fitted_ns: Ints, arrival_ns: Ints, values: Floats) -> Ints:
    """Return `fitted_ns`, corrected for messages that repeat the previous message's timestamp.

    If `values` changed, add the time between the first arrival with that timestamp and this one.
    If `values` is unchanged, the message is a retransmission and gets the previous message's time.
    """
    repeats = np.flatnonzero(fitted_ns[1:] == fitted_ns[:-1]) + 1
    if not len(repeats):
        return fitted_ns
    # For each message, find the latest message that had a new stamp, and the latest that had a new stamp or value.
    new_stamp_indexes, new_value_indexes = np.arange(len(fitted_ns)), np.arange(len(fitted_ns))
    new_stamp_indexes[repeats] = 0
    new_value_indexes[repeats[(values[repeats] == values[repeats - 1]).all(axis=1)]] = 0
    stamp_arrival_ns = arrival_ns[np.maximum.accumulate(new_stamp_indexes)]
    value_arrival_ns = arrival_ns[np.maximum.accumulate(new_value_indexes)]
    return fitted_ns + value_arrival_ns - stamp_arrival_ns


def find_control_series(numeric: Mapping[str, Sequence[Series]]) -> Series | None:
    """Return the periodic series whose samples define the control rate, or None if `numeric` has none.

    The state is preferred, so that a live observation never has to wait for an action.
    """
    candidates = [
        *numeric.get(STATE, ()),
        *(series for feature_series in numeric.values() for series in feature_series),
    ]
    return next((series for series in candidates if series.source.on_silence == "gap"), None)
