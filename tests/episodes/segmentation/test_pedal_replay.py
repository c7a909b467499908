"""Takes from the recorded presses of a Joy pedal."""

import numpy as np
import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.episodes.segmentation.pedal_replay import replay_presses
from clapboard.rig.devices import PedalDevice
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.command import run_clapboard


@pytest.mark.parametrize(
    ("buttons", "levels", "expected_marks"),
    [
        # The first message is a baseline, and the last press is a hold.
        ({"0": "start_stop"}, ["101001011111"], [("start", 2, True), ("stop", 5, True), ("discard", 7, True)]),
        ({"0": "start", "2": "fail"}, ["01010", "00001"], [("start", 1, True), ("stop", 4, False)]),
    ],
)
def test_replay_presses_gives_the_pedal_nodes_marks(buttons, levels, expected_marks):
    period_ns = 300_000_000
    is_pressed = np.array([[level == "1" for level in row] for row in levels]).T
    pedal = PedalDevice(type="pedal", kind="joy", buttons=buttons)
    marks = replay_presses(pedal, np.arange(len(is_pressed)) * period_ns, is_pressed)
    assert [(mark.event, mark.stamp_ns // period_ns, mark.success) for mark in marks] == expected_marks


def test_init_and_export_with_pedal_taps_give_one_episode_per_pair(tmp_path):
    bag = BagBuilder().add_joint_states("/joint_states", make_sample_times(6, 10), "ab", lambda time_s: [time_s, 0])
    for index, time_s in enumerate(make_sample_times(6, 100)):
        is_tap = index in (100, 200, 300, 500)
        bag.add_stamped_message("/pedal", "sensor_msgs/msg/Joy", time_s, {"buttons": [0, int(is_tap), 0]}, delay_s=0)
    bag_path = bag.write_external_mcap(tmp_path / "bag.mcap")
    assert "gives 2 in this bag" in run_clapboard("init", bag_path, cwd=tmp_path).stderr
    options = ["--rig", "rig.yaml", "--out", "dataset", "--task", "move", "--workers", 1]
    run_clapboard("export", bag_path, *options, cwd=tmp_path)
    dataset = open_dataset(tmp_path / "dataset")
    times_s = [dataset.values(index)["observation.state"][[0, -1], 0] for index in range(len(dataset))]
    np.testing.assert_allclose(times_s, [[1, 2], [3, 5]], atol=0.11)
