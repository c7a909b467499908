"""The decision between the hypotheses about clocks, from the command-to-state and the image-to-state lags.

Every combination of hypotheses predicts a value for each measured lag. `RULES` rejects combinations in order of
certainty. Whatever the remaining ones disagree about is undecided.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product
from math import hypot
from typing import NamedTuple

from clapboard.common.arrays import NS_PER_MS
from clapboard.timeline.clocks.hypotheses import ClockAmbiguity, Hypothesis, TimeShift
from clapboard.timeline.clocks.model import ClockModel

# A lag violates a limit if it is beyond it by this much plus LAG_SIGMAS standard errors. The constant part covers the
# transport delay that a fit to arrivals includes.
LAG_TOLERANCE_MS = 7.0
LAG_SIGMAS = 2
# A lag is constant if it changes by at most this many standard errors, which include at least the second value.
MAX_CHANGE_SIGMAS = 2.5
MIN_CHANGE_ERROR_MS = 1.5
# A less precise image lag could match the expected latency by chance.
MAX_MATCHING_ERROR_MS = 4.0
# Many cameras have a latency of up to this much, which a slow link can equal by chance.
MAX_TYPICAL_LATENCY_MS = 80
# Joints rarely follow their commands, and cameras rarely stamp their exposures, later than this.
MAX_COMMAND_LAG_MS = 500
MAX_IMAGE_LAG_MS = 400
# A camera whose latency is unknown is typically this far from its stamps, under every hypothesis.
UNKNOWN_LATENCY_NS = 50 * NS_PER_MS
# Bounds the cost for a rig with many distinct delays.
MAX_COMBINATION_COUNT = 4096

# One hypothesis for each ambiguity.
Combination = tuple[Hypothesis, ...]


class LagMeasurement(NamedTuple):
    """How much later `later_topic` shows a motion than `earlier_topic`, under the default fits."""

    # A command and the state, or the state and a camera.
    earlier_topic: str
    later_topic: str
    lag_ms: float
    standard_error_ms: float
    # The middle of the measured motion.
    time_ns: int
    is_image: bool = False
    # The smallest possible lag. A joint cannot precede its command, and an exposure cannot follow its arrival.
    min_lag_ms: float = 0.0
    # For an image: the camera's `latency_ms` in the rig.
    rig_latency_ms: float | None = None

    @property
    def tolerance_ms(self) -> float:
        """The largest difference from a limit that is attributed to measurement error."""
        return LAG_TOLERANCE_MS + LAG_SIGMAS * self.standard_error_ms

    def predict_lag_ms(self, combination: Combination) -> float:
        """Return this lag with the times of `combination`."""
        later_ms, earlier_ms = (self.get_shift_ms(combination, name) for name in (self.later_topic, self.earlier_topic))
        return self.lag_ms + later_ms - earlier_ms

    def get_shift_ms(self, combination: Combination, topic: str) -> float:
        """Return how much later `combination` times `topic` at `time_ns` than the default fit does."""
        return _get_shift(combination, topic).interpolate_ns(self.time_ns) / NS_PER_MS


def _count_impossible_lags(combination: Combination, lags: Sequence[LagMeasurement]) -> int:
    """Count the joints that precede their commands, and the exposures that follow their arrival."""
    return sum(
        # A frame's arrival does not move with its camera's hypothesis.
        lag.predict_lag_ms(combination) - lag.is_image * lag.get_shift_ms(combination, lag.later_topic)
        < lag.min_lag_ms - lag.tolerance_ms
        for lag in lags
    )


def _iter_change_scores(combination: Combination, lags: Sequence[LagMeasurement]) -> Iterator[float]:
    """Yield the change of each lag between the start and the end of the recording, in standard errors."""
    for early, late in combinations(lags, 2):
        if (early.earlier_topic, early.later_topic) == (late.earlier_topic, late.later_topic):
            change_ms = late.predict_lag_ms(combination) - early.predict_lag_ms(combination)
            yield abs(change_ms) / hypot(early.standard_error_ms, late.standard_error_ms, MIN_CHANGE_ERROR_MS)


def _count_changing_lags(combination: Combination, lags: Sequence[LagMeasurement]) -> int:
    """Count the lags that differ between the start and the end of the recording."""
    return sum(score > MAX_CHANGE_SIGMAS for score in _iter_change_scores(combination, lags))


def _list_unexpected_latencies(combination: Combination, lags: Sequence[LagMeasurement]) -> list[LagMeasurement]:
    """Return the precise image lags that are not the rig's `latency_ms`, or not 0 if the rig has none."""
    return [
        lag
        for lag in lags
        if lag.is_image and lag.standard_error_ms <= MAX_MATCHING_ERROR_MS
        if abs(lag.predict_lag_ms(combination) - (lag.rig_latency_ms or 0)) > lag.tolerance_ms
    ]


def _count_unexpected_latencies(combination: Combination, lags: Sequence[LagMeasurement]) -> int:
    return len(_list_unexpected_latencies(combination, lags))


def _has_typical_latencies(combination: Combination, lags: Sequence[LagMeasurement]) -> bool:
    """Return whether every unexpected image lag could be an ordinary latency that the rig does not state."""
    return all(
        lag.rig_latency_ms is None and 0 < lag.predict_lag_ms(combination) <= MAX_TYPICAL_LATENCY_MS
        for lag in _list_unexpected_latencies(combination, lags)
    )


def _count_excessive_lags(combination: Combination, lags: Sequence[LagMeasurement]) -> int:
    """Count the lags that are longer than real robots and cameras have."""
    return sum(
        lag.predict_lag_ms(combination) > (MAX_IMAGE_LAG_MS if lag.is_image else MAX_COMMAND_LAG_MS) for lag in lags
    )


def _count_unlikely_hypotheses(combination: Combination, lags: Sequence[LagMeasurement]) -> int:
    return sum(hypothesis.is_unlikely for hypothesis in combination)


class _Rule(NamedTuple):
    """Retains the combinations with the fewest violations, so a lag that fits none of them rejects none."""

    count_violations: Callable[[Combination, Sequence[LagMeasurement]], int]
    # Retains a combination that has more violations.
    is_exempt: Callable[[Combination, Sequence[LagMeasurement]], bool] = lambda combination, lags: False


RULES = (
    _Rule(_count_impossible_lags),
    _Rule(_count_changing_lags),
    _Rule(_count_unexpected_latencies, _has_typical_latencies),
    _Rule(_count_excessive_lags),
    _Rule(_count_unlikely_hypotheses),
)


@dataclass(frozen=True)
class ClockDecision:
    """The combinations of hypotheses that the evidence leaves. The first is applied."""

    ambiguities: tuple[ClockAmbiguity, ...] = ()
    candidates: tuple[Combination, ...] = ((),)
    lags: tuple[LagMeasurement, ...] = ()

    @property
    def clocks(self) -> dict[int, ClockModel]:
        """The models that replace the default fits, by stream index."""
        return {index: clock for hypothesis in self.candidates[0] for index, clock in hypothesis.clocks.items()}

    def iter_rig_keys(self) -> Iterator[tuple[str, str]]:
        """Yield (topic, rig setting) for each ambiguous topic whose setting all candidates agree on."""
        for index, ambiguity in enumerate(self.ambiguities):
            if len(keys := {candidate[index].rig_key for candidate in self.candidates}) == 1:
                yield from product(ambiguity.topics, keys)

    def confirms_latency(self, topic: str, latency_ms: float, tolerance_ms: float) -> bool:
        """Return whether the camera `topic` has a measured lag within `tolerance_ms` of `latency_ms`."""
        return any(
            abs(lag.predict_lag_ms(self.candidates[0]) - latency_ms) <= max(tolerance_ms, lag.tolerance_ms)
            for lag in self.lags
            if lag.later_topic == topic
        )

    def find_undecided(
        self, tolerance_ns: float, topics: Collection[str], camera_latency_sources: Mapping[str, str]
    ) -> list[ClockAmbiguity]:
        """Return the ambiguities whose candidates move two of `topics` apart by more than `tolerance_ns`.

        `camera_latency_sources` has the `Latency.source` of each camera, by topic. It must be "measured" exactly if the
        camera's latency agrees with this recording's own images.
        """
        undecided: dict[ClockAmbiguity, None] = {}
        applied = self.candidates[0]
        for candidate in self.candidates[1:]:
            changed = [item for index, item in enumerate(self.ambiguities) if candidate[index] is not applied[index]]
            # A combination that includes a smaller one would blame ambiguities that make no difference.
            if undecided.keys().isdisjoint(changed) and any(
                _compute_separation_ns(applied, candidate, pair, camera_latency_sources) > tolerance_ns
                for pair in combinations(topics, 2)
            ):
                undecided |= dict.fromkeys(changed)
        return list(undecided)


def decide_clocks(ambiguities: Sequence[ClockAmbiguity], lags: Sequence[LagMeasurement]) -> ClockDecision:
    """Return the combinations of the hypotheses of `ambiguities` that no rule rejects.

    They are sorted by their unexpected latencies, then by the change of `lags`, then by distance from the default fits.
    """
    candidates = list(islice(product(*(item.hypotheses for item in ambiguities)), MAX_COMBINATION_COUNT))
    for count_violations, is_exempt in RULES:
        counts = [count_violations(candidate, lags) for candidate in candidates]
        min_count = min(counts)
        candidates = [
            candidate
            for candidate, count in zip(candidates, counts, strict=True)
            if count == min_count or is_exempt(candidate, lags)
        ]
    candidates.sort(
        key=lambda candidate: (
            _count_unexpected_latencies(candidate, lags),
            int(sum(score**2 for score in _iter_change_scores(candidate, lags))),
            sum(bool(hypothesis.clocks) for hypothesis in candidate),
        )
    )
    return ClockDecision(tuple(ambiguities), tuple(candidates), tuple(lags))


def restore_decision(
    ambiguities: Sequence[ClockAmbiguity], clocks: Mapping[str, ClockModel], shared_topics: Collection[str]
) -> ClockDecision:
    """Return a previous decision, which left the stamps of exactly `shared_topics` unchanged.

    `clocks` has the default fits by topic. A group that is on a foreign clock under every hypothesis gets the default.
    """

    def count_mismatches(hypothesis: Hypothesis) -> int:
        models = {**clocks, **{model.topic: model for model in hypothesis.clocks.values()}}
        return sum((model.kind == "shared") != (topic in shared_topics) for topic, model in models.items())

    return ClockDecision(
        tuple(ambiguities), (tuple(min(item.hypotheses, key=count_mismatches) for item in ambiguities),)
    )


def _get_shift(combination: Combination, topic: str) -> TimeShift:
    return next((item.shifts[topic] for item in reversed(combination) if topic in item.shifts), TimeShift())


def _compute_separation_ns(
    applied: Combination, other: Combination, topics: tuple[str, str], camera_latency_sources: Mapping[str, str]
) -> int:
    """Return how far `other` moves the two `topics` against each other, less what a camera's latency accounts for."""
    sources = [camera_latency_sources.get(topic) for topic in topics]
    changes_ns: list[tuple[int, int]] = []
    for topic, source in zip(topics, sources, strict=True):
        before, after = _get_shift(applied, topic), _get_shift(other, topic)
        first_ns, last_ns = after.first_ns - before.first_ns, after.last_ns - before.last_ns
        # A latency from other recordings is relative to the arrivals, so the offset of the stamps does not matter.
        changes_ns.append((0, last_ns - first_ns) if source in ("calibration", "pooled") else (first_ns, last_ns))
    first_ns, last_ns = (one - two for one, two in zip(changes_ns[0], changes_ns[1], strict=True))
    if "measured" in sources:
        # The measured latency absorbs any constant offset.
        return abs(last_ns - first_ns)
    is_unknown = any(source == "none" and not any(ends) for source, ends in zip(sources, changes_ns, strict=True))
    return max(abs(first_ns), abs(last_ns)) - is_unknown * UNKNOWN_LATENCY_NS
