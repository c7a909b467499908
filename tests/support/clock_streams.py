"""Synthetic timestamp streams with known capture times, for the tests of clock fitting."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clapboard.rig.features import TopicTimingConfig
from clapboard.timeline.clocks.model import ClockModel, StreamTimestamps
from clapboard.timeline.clocks.timebase import Timebase, fit_streams
from tests.support.bags import START_NS


def to_timestamps_ns(times_s):
    """Convert an array of seconds since START_NS to absolute nanoseconds."""
    return START_NS + np.rint(np.asarray(times_s) * 1e9).astype(np.int64)


class SyntheticStream:
    """The topic /at_<rate_hz>_hz, which counts as a camera at 30 Hz or less.

    `clock` and `wall` map true seconds to the readings of the stream's and the recorder's clock. If `clock` is None,
    the stream has no stamps. `delay_s` is a number, or a function of the true time.
    """

    def __init__(
        self,
        rate_hz,
        clock=lambda t: t,
        delay_s=0.001,
        jitter_s=0.0003,
        wall=lambda t: t,
        drop_fraction=0.0,
        duration_s=30,
        seed=0,
    ):
        rng = np.random.default_rng([seed, rate_hz])
        true_s = np.arange(int(duration_s * rate_hz)) / rate_hz + rng.uniform(0, 0.01)
        true_s = true_s[rng.random(len(true_s)) >= drop_fraction]
        delays_s = delay_s(true_s) if callable(delay_s) else delay_s
        arrival_s = np.maximum.accumulate(true_s + delays_s + rng.exponential(jitter_s, len(true_s)))
        stamp_ns = to_timestamps_ns(clock(true_s)) if clock else np.zeros(len(true_s), np.int64)
        config = TopicTimingConfig(topic=f"/at_{rate_hz}_hz")
        self.true_ns = to_timestamps_ns(true_s)
        self.timestamps = StreamTimestamps(config, stamp_ns, to_timestamps_ns(wall(arrival_s)), is_camera=rate_hz <= 30)

    def configure(self, **rig_keys):
        """Set the stream's timing keys, such as `clock`, as a rig file would. Returns the stream."""
        config = TopicTimingConfig(topic=self.timestamps.config.topic, **rig_keys)
        self.timestamps = replace(self.timestamps, config=config)
        return self


class FitResult(NamedTuple):
    """The timebase, and each stream's model and errors (fitted time minus true time)."""

    timebase: Timebase
    clocks: list[ClockModel]
    errors_ms: list[np.ndarray]


def fit_synthetic_streams(*streams, **options):
    """Fit the clocks of `streams`. `options` are passed to `fit_streams`."""
    timebase, fits = fit_streams([stream.timestamps for stream in streams], **options)
    errors_ms = [(fit.fitted_ns - stream.true_ns) / 1e6 for fit, stream in zip(fits, streams, strict=True)]
    return FitResult(timebase, [fit.clock for fit in fits], errors_ms)


def compute_max_error(*error_arrays, expected=0):
    """Return the largest absolute difference between `expected` and any value of `error_arrays`."""
    return np.abs(np.concatenate(error_arrays) - expected).max()
