"""A held command that was never sent takes its `initial`, and never stops the export of other recordings."""

import numpy as np
import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.errors import ClapboardError
from clapboard.export.pipeline import export_dataset
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import parse_rig
from clapboard.timeline.builder import build_timeline
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, make_sample_times
from tests.support.exports import add_take, build_settings
from tests.support.station import live_recording

# The type, the fields and the column names of a command.
COMMANDS = {
    "scalar": ("std_msgs/msg/Float64", {"data": 1.0}, ("gripper",)),
    "vector": ("geometry_msgs/msg/Vector3", {"x": 1.0, "y": 1.0, "z": 1.0}, ("x", "y", "z")),
    "joints": ("sensor_msgs/msg/JointState", {"name": ["left", "right"], "position": [1.0, 1.0]}, ("left", "right")),
}


def build_rig_text(gripper_keys):
    return f"""\
fps: 10
features:
  observation.state: {{topic: /joint_states}}
  action: [{{topic: /gripper, on_silence: hold, {gripper_keys}}}, {{topic: /joint_states}}]
"""


def write_recording(directory, command, state, gripper_keys="initial: 0.5"):
    """Write one take, in which /gripper is "sent", "declared" without a message, or "absent", according to `state`."""
    start_s = 10 * len(list(directory.parent.iterdir()))
    times_s, (type_name, fields, _) = make_sample_times(start_s + 1, 20, start_s), command
    bag = BagBuilder().add_joint_states("/joint_states", times_s, JOINT_NAMES, lambda time_s: [time_s, 0])
    if state == "sent":
        bag.add_message("/gripper", type_name, start_s, fields)
    elif state == "declared":
        bag.types["/gripper"] = type_name
    return add_take(bag, start_s + 0.1, start_s + 0.9).write_recording(directory, build_rig_text(gripper_keys))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_export_with_unsent_command_uses_initial_and_names_of_other_recordings(tmp_path, command):
    paths = [write_recording(tmp_path / state, command, state) for state in ("absent", "declared", "sent")]
    export_dataset(paths, build_settings(tmp_path / "dataset"))
    appended_path = write_recording(tmp_path / "appended", command, "absent")
    export_dataset([appended_path], build_settings(tmp_path / "dataset", append=True))
    dataset = open_dataset(tmp_path / "dataset")
    assert dataset.spec.columns["action"].names == (*command[2], *JOINT_NAMES)
    gripper_values = [np.unique(episode.values["action"][:, :-2]).tolist() for episode in dataset]
    assert gripper_values == [[0.5], [0.5], [1], [0.5]]


@pytest.mark.parametrize(
    ("command", "gripper_keys"),
    [(COMMANDS["joints"], ""), (("geometry_msgs/msg/Pose", {"orientation": {"w": 1.0}}, ()), "rotation: rpy")],
)
def test_export_with_unsent_command_without_initial_excludes_only_that_recording(tmp_path, command, gripper_keys):
    paths = [write_recording(tmp_path / state, command, state, gripper_keys) for state in ("absent", "sent")]
    report = export_dataset(paths, build_settings(tmp_path / "dataset"))
    assert len(open_dataset(tmp_path / "dataset")) == 1
    assert "/gripper has no usable message" in report.sidecar.model_dump_json()


def test_unsent_command_with_declared_type_has_its_columns(tmp_path):
    recording = open_recording(write_recording(tmp_path / "take", COMMANDS["vector"], "declared"))
    timeline = build_timeline(recording, parse_rig(recording.rig_text, "rig"))
    assert timeline.get_column_names("action") == ("x", "y", "z", *JOINT_NAMES)


def test_misspelled_held_topic_raises_with_suggestion(tmp_path):
    recording = open_recording(write_recording(tmp_path / "take", COMMANDS["scalar"], "sent"))
    with pytest.raises(ClapboardError, match="Did you mean '/gripper'"):
        build_timeline(recording, parse_rig(recording.rig_text.replace("/gripper", "/griper"), "rig"))


@pytest.mark.parametrize(("gripper_keys", "is_accepted"), [("initial: 0", True), ("", False)])
def test_console_with_unsent_command_agrees_with_export(tmp_path, gripper_keys, is_accepted):
    rig_text = f"{RIG_TEXT}  action.gripper: {{topic: /gripper, on_silence: hold, {gripper_keys}}}\n"
    bag = live_recording.add_take(live_recording.build_session(5), 0.5, 1.5)
    updates = live_recording.monitor_recording(bag, tmp_path / "take", rig_text, flush_period_s=1)
    [reason] = live_recording.get_final_reasons(updates)
    assert reason is None if is_accepted else "give it 'initial'" in reason
    assert [reason] == live_recording.compute_export_reasons(tmp_path / "take", rig_text)
