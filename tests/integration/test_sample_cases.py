"""Every bag in the samples' `cases` directory, through `init`, `export` and `check`."""

import json
from typing import NamedTuple

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.reader import Dataset, open_dataset
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Source
from tests.support.command import run_clapboard

pytestmark = pytest.mark.slow

EXPORT_OPTIONS = ("--rig", "rig.yaml", "--out", "dataset", "--task", "move", "--workers", 1)
TF_RIG = """\
features:
  observation.images.camera: {topic: /camera/color/image_raw/compressed}
  observation.state: {tf: {parent: base_link, child: tool0}}
  observation.controller_pose: {tf: {parent: base, child: tool0_controller}}
  action: {from: next_state}
"""


class ExportResult(NamedTuple):
    """A case's dataset, the values and column names of its one episode, and the findings of `check`."""

    dataset: Dataset
    values: dict
    features: dict
    findings: list


class SampleCase:
    """Runs the commands on one case's bag, in `directory`."""

    def __init__(self, case_directory, directory):
        self.bag_path, self.directory = case_directory / "input.mcap", directory

    def write_rig(self, rig_text=None):
        """Write `rig_text`, or the rig that `init` generates."""
        if rig_text is None:
            run_clapboard("init", self.bag_path, cwd=self.directory)
        else:
            (self.directory / "rig.yaml").write_text(rig_text)

    def export(self, rig_text=None):
        """Export the bag, and assert that `check` finds no error."""
        self.write_rig(rig_text)
        run_clapboard("export", self.bag_path, *EXPORT_OPTIONS, cwd=self.directory)
        report = json.loads(run_clapboard("check", "dataset", "--json", "--workers", 1, cwd=self.directory).stdout)
        dataset = open_dataset(self.directory / "dataset")
        assert len(dataset) == 1
        info = json.loads((self.directory / "dataset" / "meta" / "info.json").read_text())
        return ExportResult(dataset, dataset.values(0), info["features"], report["findings"])

    def read_export_error(self, rig_text=None):
        """Return the message of an export that must fail and leave no dataset."""
        self.write_rig(rig_text)
        message = run_clapboard("export", self.bag_path, *EXPORT_OPTIONS, cwd=self.directory, status=2).stderr
        assert not (self.directory / "dataset").exists()
        return message

    def read_shipped_rig(self):
        return self.bag_path.with_name("rig.yaml").read_text()

    def assert_rows_are_messages(self, rows, topic, **source_keys):
        """Assert that each of `rows` equals one message of `topic`."""
        (stream,) = open_recording(self.bag_path).read_numeric_source(Source(topic=topic, **source_keys)).streams
        assert np.abs(rows[:, None] - stream.values).max(axis=2).min(axis=1).max() < 1e-5


@pytest.fixture
def open_case(samples, tmp_path):
    return lambda name: SampleCase(samples / "cases" / name, tmp_path)


def test_wrap_at_pi_stays_at_the_seam(open_case):
    case = open_case("wrap_at_pi")
    values = case.export().values
    assert "wrap:" not in (case.directory / "rig.yaml").read_text()
    for key in (STATE, ACTION):
        np.testing.assert_allclose(np.abs(values[key][:, 2]), np.pi, atol=0.0201)


def test_quaternion_sign_is_shared_by_all_rows_of_state_and_action(open_case):
    values = open_case("quaternion_sign").export().values
    state, action = values[STATE][:, 3:], values[ACTION][:, 3:]
    assert (state[1:] * state[:-1]).sum(axis=1).min() > 0.99
    assert (state * action).sum(axis=1).min() > 0.99


def test_same_names_two_arms_is_an_error_that_names_both_series(open_case):
    case = open_case("same_names_two_arms")
    assert "two publishers" in run_clapboard("init", case.bag_path, "--out", "-").stderr
    message = case.read_export_error()
    assert "two publishers" in message
    assert message.count(" Hz with ") == 2


def test_gripper_action_goal_is_a_held_column(open_case):
    result = open_case("gripper_action_goal").export()
    assert result.features[ACTION]["names"] == result.features[STATE]["names"]
    gripper = result.values[ACTION][:, -1]
    change_rows = np.flatnonzero(np.diff(gripper)) + 1
    np.testing.assert_allclose(change_rows, [30, 90], atol=2)
    np.testing.assert_allclose(gripper[[0, *change_rows]], [0.04, 0.008, 0.04], atol=1e-6)


def test_tf_stamps_equal_those_of_the_pose_topic(open_case):
    case = open_case("tf_stamps")
    from_tf, from_pose = case.export(case.read_shipped_rig()).values[STATE].T
    np.testing.assert_allclose(from_tf, from_pose, atol=1e-6)


def test_tf_tool_pose_equals_the_controllers_pose(open_case):
    case = open_case("tf_tool_pose")
    assert "{tf: {parent: base_link, child: tool0}}" in run_clapboard("init", case.bag_path, "--out", "-").stdout
    assert "wrist_3_link -> tool0" in case.read_export_error(TF_RIG.replace("tool0}", "tool1}"))
    values = case.export(TF_RIG).values
    # The chain is published at 20 Hz, so its interpolation differs slightly.
    np.testing.assert_allclose(values[STATE], values["observation.controller_pose"], atol=0.02)


def test_aloha_four_arms_action_is_the_commands(open_case):
    case = open_case("aloha_four_arms")
    result = case.export()
    assert result.features[ACTION]["names"] == result.features[STATE]["names"]
    for side, action in zip(("left", "right"), np.split(result.values[ACTION], 2, axis=1), strict=True):
        prefix = f"/follower_{side}/commands"
        case.assert_rows_are_messages(action[:, :6], f"{prefix}/joint_group", fields=["cmd"], names=list("abcdef"))
        case.assert_rows_are_messages(action[:, 6:], f"{prefix}/joint_single", fields=["cmd"])


def test_nameless_jointstate_is_the_action_in_the_states_order(open_case):
    case = open_case("nameless_jointstate")
    result = case.export()
    names = result.features[STATE]["names"]
    assert result.features[ACTION]["names"] == names
    case.assert_rows_are_messages(result.values[ACTION], "/hand/joint_commands", fields=["position"], names=names)


@pytest.mark.parametrize("uses_init", [True, False])
def test_unitree_lowstate_gives_the_moving_motors(open_case, uses_init):
    case = open_case("unitree_lowstate")
    values = case.export(None if uses_init else case.read_shipped_rig()).values
    assert values[STATE].shape[1] == 14
    assert np.ptp(values[STATE], axis=0).min() > 0.1
    case.assert_rows_are_messages(values[ACTION], "/lowcmd", fields=["motor_cmd[15:29].q"])


def test_protobuf_camera_shows_a_red_square(open_case):
    result = open_case("protobuf_camera").export()
    assert result.values[STATE].shape[1] == 6
    rgb = next(iter(result.dataset.get_clip(0, "observation.images.camera").rgb_frames())).astype(int)
    assert (rgb[..., 0] - rgb[..., 1:].max(axis=2) > 100).sum() > 20


def test_zed_topics_give_one_camera_per_view(open_case):
    features = open_case("zed_topics").export().features
    cameras = [key.removeprefix("observation.images.") for key in features if "images" in key]
    assert cameras == ["zed_left", "zed_right"]


def test_gripper_called_dead_has_no_finding(open_case):
    findings = open_case("gripper_called_dead").export().findings
    assert "gripper_width" not in json.dumps(findings)
