"""Two publishers of the same joints are found, and one noisy publisher is not mistaken for two."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard.common.names import STATE
from clapboard.errors import ClapboardError
from clapboard.rig.loader import parse_rig
from clapboard.timeline.live import LiveAligner
from clapboard.timeline.rows import GapKind
from clapboard.timeline.values.publishers import find_publisher_conflicts
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.live_rows import replay_bag
from tests.support.timelines import compute_wave

RNG = np.random.default_rng(0)
TIMES_S = np.arange(6000) / 100


def find_conflicts(times_s, values):
    values = np.asarray(values, float).reshape(len(times_s), -1)
    column_count, times_ns = values.shape[1], np.rint(times_s * 1e9).astype(np.int64)
    names = [f"joint{column}" for column in range(column_count)]
    return find_publisher_conflicts(times_ns, values, names, np.ptp(values, axis=0), np.ones(column_count))


def make_arm(phase, amplitude=0.5, offset=0.0):
    return lambda times_s: offset + amplitude * np.sin(np.outer(times_s, [1, 1.7, 2.3]) + phase)


def interleave_publishers(publishers, duration_s):
    """Return the sorted times and values of `publishers`, each a pair of a rate and a function of the times."""
    all_times_s = [np.arange(0, duration_s, 1 / rate_hz) for rate_hz, _ in publishers]
    all_times_s = [times_s + RNG.uniform(0, 0.004, len(times_s)) for times_s in all_times_s]
    values = np.concatenate([compute(times_s) for (_, compute), times_s in zip(publishers, all_times_s, strict=True)])
    order = np.argsort(np.concatenate(all_times_s))
    return np.concatenate(all_times_s)[order], values[order]


ZEROS = make_arm(0, amplitude=0)


@pytest.mark.parametrize(
    ("publishers", "duration_s"),
    [
        ([(100, make_arm(0)), (100, make_arm(2))], 2),
        ([(30, make_arm(0)), (30, make_arm(1))], 2),
        ([(500, make_arm(0)), (125, make_arm(0, offset=0.03))], 2),
        ([(1000, make_arm(0)), (10, ZEROS)], 2),
        ([(10, make_arm(0)), (100, ZEROS)], 3),
        ([(100, make_arm(0, offset=1)), (1, ZEROS)], 12),
        ([(100, make_arm(0, amplitude=60)), (10, ZEROS)], 2),
        ([(100, make_arm(0, amplitude=0.01, offset=0.02)), (10, ZEROS)], 2),
        ([(50, make_arm(0, amplitude=0, offset=0.7)), (10, ZEROS)], 2),
        ([(50, lambda times_s: np.full(len(times_s), 0.7)), (10, np.zeros_like)], 2),
        ([(100, make_arm(0)), (100, make_arm(2)), (10, ZEROS)], 3),
        ([(50, make_arm(0)), (50, make_arm(2)), (50, make_arm(4))], 3),
    ],
)
def test_find_conflicts_with_several_publishers_covers_recording(publishers, duration_s):
    (conflict,) = find_conflicts(*interleave_publishers(publishers, duration_s))
    assert conflict.start_ns <= 0
    assert conflict.end_ns >= duration_s * 1e9


SINGLE_PUBLISHERS = {
    "smooth": make_arm(0)(TIMES_S),
    "white noise": RNG.normal(0, 0.1, (6000, 6)),
    "noise after rest": RNG.normal(0, 0.1, 6000) * (TIMES_S > 40),
    "heavy-tailed noise": RNG.standard_cauchy((6000, 6)) * 0.01,
    "encoder at rest": 1 + 0.0015 * (np.arange(6000) % 2),
    "encoder at rest in degrees": 0.088 * RNG.integers(0, 2, (6000, 6)),
    "encoder at rest in counts": 2048 + RNG.integers(-2, 3, (6000, 6)),
    "encoder flicker in counts": 2048 + RNG.integers(0, 2, (6000, 6)),
    "contact switch bounces": RNG.random((6000, 2)) < [0.5, 0.3],
    "small counts flicker": np.c_[3 + (RNG.random(6000) < 0.3), np.sin(TIMES_S)],
    "coarse encoder at rest in degrees": 0.29 * RNG.integers(0, 2, (6000, 6)),
    "gripper toggles": np.sin(12 * TIMES_S) > 0,
    "slow feedback": np.sin(3 * np.floor(TIMES_S * 10) / 10),
    "vibration": 0.1 * np.sin(2 * np.pi * np.outer(TIMES_S, [7, 12.5, 20, 25, 31, 39])),
    "occasional glitches": (1 + np.sin(TIMES_S)) * (np.arange(6000) % 300 != 7),
}


@pytest.mark.parametrize("name", SINGLE_PUBLISHERS)
def test_find_conflicts_with_one_publisher_finds_none(name):
    assert find_conflicts(TIMES_S, SINGLE_PUBLISHERS[name]) == ()


def test_find_conflicts_in_real_datasets_finds_none(samples):
    for path in sorted((samples / "real").glob("*/data/*/*.parquet")):
        table = pq.read_table(path)
        for key in {STATE, "action"}.intersection(table.column_names):
            assert find_conflicts(np.arange(len(table)) / 30, table[key].to_pylist()) == (), path


def build_bag(duration_s, conflict_s):
    """Return a 50 Hz arm, with a 10 Hz publisher of zeros in the interval `conflict_s`."""
    bag = BagBuilder().add_joint_states("/j", make_sample_times(duration_s, 50), JOINT_NAMES, compute_wave)
    times_s = make_sample_times(conflict_s[1], 10, conflict_s[0] + 0.005)
    return bag.add_joint_states("/j", times_s, JOINT_NAMES, lambda _: [0, 0])


def test_build_timeline_with_conflict_throughout_names_both_series(build_timeline):
    with pytest.raises(ClapboardError, match="/j has two publishers") as error:
        build_timeline(build_bag(3, (0, 3)), f"{STATE}: {{topic: /j}}")
    assert "10 Hz with a = 0, b = 0 and one at 50 Hz with a = " in str(error.value)


def test_brief_conflict_is_gap_and_leaves_other_takes_usable(build_timeline):
    timeline = build_timeline(build_bag(8, (1, 3)), f"{STATE}: {{topic: /j}}")
    (gap,) = timeline.find_gaps(to_timestamp_ns(0), to_timestamp_ns(4))
    assert gap.kind == GapKind.PUBLISHER_CONFLICT
    assert timeline.find_gaps(to_timestamp_ns(4.5), to_timestamp_ns(8)) == []


def test_live_rows_during_conflict_are_stale():
    aligner = LiveAligner(parse_rig(f"features: {{{STATE}: {{topic: /j}}}}", "rig"))
    polled_rows = replay_bag(build_bag(6, (0, 3)), aligner, make_sample_times(6, 10))
    conflict_rows = [row for poll_ns, row in polled_rows if to_timestamp_ns(1) < poll_ns < to_timestamp_ns(3)]
    assert {tuple(row.stale) for row in conflict_rows} == {("/j has two publishers of the same joints",)}
    assert not polled_rows[-1][1].stale
