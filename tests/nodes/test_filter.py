"""AlignedTimeSynchronizer, the replacement for message_filters.ApproximateTimeSynchronizer."""

from types import SimpleNamespace

import pytest

from clapboard.errors import ClapboardError
from clapboard.nodes.filter import AlignedTimeSynchronizer
from tests.support.bags import make_sample_times, to_timestamp_ns

FRAME_TIMES_S = make_sample_times(3, 30, 0.002)
QUEUE_SIZE, SLOP_S = 10, 0.02


class FakeFilter:
    """The part of message_filters.SimpleFilter that an input needs."""

    def registerCallback(self, callback, *arguments):
        self.signalMessage = lambda message: callback(message, *arguments)


def build_message(time_s, stamp_offset_s=0.0):
    seconds, nanoseconds = divmod(to_timestamp_ns(time_s + stamp_offset_s), 10**9)
    stamp = SimpleNamespace(sec=seconds, nanosec=nanoseconds)
    return SimpleNamespace(time_s=time_s, header=SimpleNamespace(stamp=stamp))


def run_filter(filter_class=FakeFilter, camera_delay_s=0.001, camera_offset_s=0.0, joints_end_s=3.1, **options):
    """Feed 100 Hz joints (input 0) and a 30 Hz camera (input 1) through a synchronizer.

    Returns the synchronizer, and the true (joints_s, frame_s) times of each matched set.
    """
    joints, camera = filter_class(), filter_class()
    matches, clock = [], SimpleNamespace(now_ns=0)
    synchronizer = AlignedTimeSynchronizer([joints, camera], QUEUE_SIZE, SLOP_S, now_ns=lambda: clock.now_ns, **options)
    synchronizer.registerCallback(lambda state, frame, output: output.append((state.time_s, frame.time_s)), matches)
    events = [(time_s + 0.001, joints, build_message(time_s)) for time_s in make_sample_times(joints_end_s, 100)]
    events += [(time_s + camera_delay_s, camera, build_message(time_s, camera_offset_s)) for time_s in FRAME_TIMES_S]
    for arrival_s, input_filter, message in sorted(events, key=lambda event: event[0]):
        clock.now_ns = to_timestamp_ns(arrival_s)
        input_filter.signalMessage(message)
    return synchronizer, matches


def compute_max_skew_s(matches):
    return max(abs(joints_s - frame_s) for joints_s, frame_s in matches)


@pytest.mark.parametrize("camera_delay_s", [0.001, 0.04, 0.13])
def test_filter_with_late_frames_matches_nearest_joints(camera_delay_s):
    _, matches = run_filter(camera_delay_s=camera_delay_s)
    assert [frame_s for _, frame_s in matches] == FRAME_TIMES_S.tolist()
    assert compute_max_skew_s(matches) <= 0.005


def test_filter_corrects_foreign_clock_and_latency():
    _, matches = run_filter(camera_delay_s=0.05, camera_offset_s=2.0, latencies_ms=[0, 50])
    assert len(matches) >= 85
    assert compute_max_skew_s(matches) <= 0.005


def test_filter_with_fast_lead_matches_every_lead_message():
    _, matches = run_filter(lead=0)
    assert [joints_s for joints_s, _ in matches][:295] == make_sample_times(2.94, 100).tolist()


def test_filter_counts_unmatched_frames():
    synchronizer, matches = run_filter(joints_end_s=1)
    assert len(matches) == 31
    assert synchronizer.unmatched == len(FRAME_TIMES_S) - len(matches) - QUEUE_SIZE


def test_filter_continues_after_callback_raises():
    first, second, results = FakeFilter(), FakeFilter(), []
    synchronizer = AlignedTimeSynchronizer([first, second], QUEUE_SIZE, SLOP_S)
    synchronizer.registerCallback(lambda message, _: results.append(1 / message.time_s))
    first.signalMessage(build_message(0))
    with pytest.raises(ZeroDivisionError):
        second.signalMessage(build_message(0))
    first.signalMessage(build_message(1))
    second.signalMessage(build_message(1))
    assert results == [1]


def test_filter_with_headerless_message_raises():
    input_filter = FakeFilter()
    AlignedTimeSynchronizer([input_filter, FakeFilter()], QUEUE_SIZE, SLOP_S)
    with pytest.raises(ClapboardError, match="allow_headerless"):
        input_filter.signalMessage(object())


def test_filter_accepts_message_filters_inputs():
    message_filters = pytest.importorskip("message_filters")
    _, matches = run_filter(message_filters.SimpleFilter)
    assert len(matches) == len(FRAME_TIMES_S)
