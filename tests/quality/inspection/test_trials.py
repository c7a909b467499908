"""The success rates that `inspect` gives the checkpoints of rollouts."""

import json
import shutil

import pytest

from tests.support.bags import build_simple_bag
from tests.support.command import run_clapboard
from tests.support.exports import add_take
from tests.support.rollouts import add_checkpoint_states, add_control_states

pytestmark = pytest.mark.slow


def build_trials_bag(outcomes, offset_s=0.0):
    """Return a bag with a take in each second, which has the corresponding one of `outcomes`."""
    bag = build_simple_bag(len(outcomes) + 0.5)
    for index, outcome in enumerate(outcomes):
        add_take(bag, index + 0.2 + offset_s, index + 0.9, success=outcome == "success")
        if outcome == "discarded":
            bag.add_mark(index + 0.95, "discard")
    return bag


def test_inspect_counts_unassisted_successes_by_checkpoint_across_recordings(tmp_path):
    first = build_trials_bag(["success", "failed", "success", "discarded", "success", "success"])
    add_control_states(first, {0: "operator", 0.4: "policy", 2.5: "operator", 2.7: "policy", 5: "operator"})
    # The switch to b is late for its take, and take 4 is shared.
    add_checkpoint_states(first, {0: "a", 1.25: "b", 3: "a", 4.55: "b"}).write_recording(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    second = add_control_states(build_trials_bag(["success", "success"], 0.05), {0: "policy"})
    add_checkpoint_states(second, {0: "a", 1: "b"}, "/moved").write_recording(tmp_path / "second")

    report = json.loads(run_clapboard("inspect", tmp_path, "--json").stdout)
    keys = ("digest", "trial_count", "success_count", "assisted_count", "uncounted_count")
    assert [[summary[key] for key in keys] for summary in report["checkpoints"]] == [
        ["a", 2, 2, 0, 2],
        ["b", 3, 1, 1, 1],
    ]
    assert report["checkpoints"][1]["confidence_interval"] == pytest.approx([0.0615, 0.7923])


def test_inspect_rollout_without_checkpoint_topic_prints_one_unnamed_group(tmp_path):
    bag = add_control_states(build_trials_bag(["success", "failed"]), {0: "policy"})
    stdout = run_clapboard("inspect", bag.write_recording(tmp_path / "recording")).stdout
    assert " ".join(stdout.split()).endswith("not recorded - 1 of 2 50% 9% to 91% 0 0")


def test_inspect_recorded_replay_has_no_trials(tmp_path):
    bag = add_checkpoint_states(add_control_states(build_trials_bag(["success"]), {0: "policy"}), {0: None})
    report = json.loads(run_clapboard("inspect", bag.write_recording(tmp_path / "recording"), "--json").stdout)
    assert report["checkpoints"] == []
