import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.loss_counter import LossCounter, PeriodicLossEstimator

PERIOD_NS = 10_000_000


def build_messages(numbers, ticks=None):
    """Return messages with the sequence `numbers`, published at the multiples `ticks` of PERIOD_NS."""
    return [
        ReceivedMessage(b"", 0, tick * PERIOD_NS, number)
        for number, tick in zip(numbers, ticks or numbers, strict=True)
    ]


def estimate_losses(ticks):
    estimator = PeriodicLossEstimator()
    for index, tick in enumerate(ticks):
        estimator.add_publish_time(None, round(tick * PERIOD_NS))
        if index % 7 == 0:
            estimator.count_lost_messages()
    return estimator.count_lost_messages()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.lists(st.integers(1, 4), min_size=1))))
def test_each_skipped_number_of_known_publisher_is_one_loss(batches):
    counter, numbers_by_publisher = LossCounter(lambda: 3), {publisher: [] for publisher in "abc"}
    for publisher, increments in batches:
        numbers = numbers_by_publisher[publisher]
        for increment in increments:
            numbers.append(increment + (numbers[-1] if numbers else 100))
        counter.add_messages(publisher, build_messages(numbers[-len(increments) :]))
    sequences = [numbers for numbers in numbers_by_publisher.values() if numbers]
    assert counter.lost_count == sum(numbers[-1] - numbers[0] + 1 - len(numbers) for numbers in sequences)


@pytest.mark.parametrize(
    ("publisher_count", "numbers", "expected_count"),
    [
        (1, [5, 6, 9, 10], 2),
        (2, [1, 500, 2, 501, 3, 502], 0),
        (2, [1, 500, 2, 503, 3], 2),
        (2, [1, 1, 2, 2, 3, 3], 0),
        (1, [700, 701, 1, 2, 3], 0),
    ],
    ids=["gap", "two publishers", "two publishers and a gap", "equal numbers", "restart"],
)
def test_losses_of_unknown_publishers_are_counted(publisher_count, numbers, expected_count):
    counter = LossCounter(lambda: publisher_count)
    counter.add_messages(None, build_messages(numbers))
    assert counter.lost_count == expected_count


@pytest.mark.parametrize(
    ("numbers", "ticks", "expected_count"),
    [
        ([1, 2, 3, 1803, 1804, 4, 5], range(7), 0),
        ([1801, 1802, 1, 2, 5, 1803], [0, 1, 2, 3, 6, 7], 2),
        ([1, 2, 3, 1803], [0, 1, 2, 1802], 1799),
    ],
    ids=["to a higher counter and back", "loss on a lower counter", "outage"],
)
def test_counter_with_two_counters_per_publisher_counts_only_losses(numbers, ticks, expected_count):
    counter = LossCounter(lambda: 1, has_two_counters=True)
    for message in build_messages(numbers, ticks):
        counter.add_messages("camera", [message])
    assert counter.lost_count == expected_count


@pytest.mark.parametrize("mean_delay", [0.02, 0.1])
@pytest.mark.parametrize("loss_fraction", [0, 0.02, 0.3])
def test_estimator_with_jittered_periodic_stream_counts_each_loss(loss_fraction, mean_delay):
    generator = np.random.default_rng(0)
    is_delivered = generator.random(3000) >= loss_fraction
    is_delivered[:6] = is_delivered[-24:] = True
    ticks = np.arange(3000) + generator.exponential(mean_delay, 3000)
    assert estimate_losses(ticks[is_delivered]) == pytest.approx(
        (~is_delivered).sum(), rel=0 if mean_delay < 0.1 else 0.02
    )


@pytest.mark.parametrize(
    "ticks",
    [
        [*range(50), *[55] * 6, *range(56, 100)],
        [*range(300), *(390 + np.arange(91) / 500), *range(391, 500)],
        np.arange(2000) // 10 * 10 + np.arange(2000) % 10 / 500,
        [*range(97), *range(98, 900, 2)],
        [*range(50), *range(500, 550)],
        np.random.default_rng(0).exponential(size=2000).cumsum(),
    ],
    ids=["catches up", "long stall", "sends bursts", "halves its rate", "pauses", "not periodic"],
)
def test_estimator_with_irregular_publisher_counts_no_loss(ticks):
    assert estimate_losses(ticks) == 0
