"""A command in another unit than its joint starts from the value that suits each recording."""

import pytest

from clapboard.common.names import ACTION, STATE
from tests.support.bags import BagBuilder, make_sample_times, to_timestamp_ns
from tests.support.live_rows import build_verified_rows

FEATURES = (
    f"{STATE}: {{topic: /j}}",
    f"{ACTION}: {{topic: /g, on_silence: hold, "
    "initial: {joint: finger, commands: [0, 255], positions: [0.04, 0], tolerance: 0.01}}",
)


def build_bag(position):
    bag = BagBuilder().add_joint_states("/j", make_sample_times(1, 20), ["arm", "finger"], lambda _: [0, position])
    return bag.add_scalar("/g", 0.5, 100.0)


@pytest.mark.parametrize(("position", "expected"), [(0.039, 0), (0.002, 255)])
def test_initial_command_follows_first_position(build_timeline, position, expected):
    timeline = build_timeline(bag := build_bag(position), *FEATURES)
    assert timeline.sample_feature(ACTION, [to_timestamp_ns(0.1), to_timestamp_ns(0.9)])[:, 0].tolist() == [
        expected,
        100,
    ]
    build_verified_rows(bag, timeline, 0.55, 0.9)


def test_initial_command_at_unknown_position_has_no_value(build_timeline):
    timeline = build_timeline(build_bag(0.02), *FEATURES)
    assert timeline.start_ns >= to_timestamp_ns(0.49)
    assert any("has no value before its first message" in warning for warning in timeline.warnings)
