"""A blind comparison of two checkpoints on the simulator, over DDS."""

import json

import numpy as np
import pytest

from clapboard.common.arrays import NS_PER_S
from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.quality.inspection.summary import inspect_recording
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.rollout.checkpoint_files import CONFIG_FILE, PROCESSOR_FILES
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.exports import add_take, export_recordings
from tests.support.interpreter.services import write_echo_python
from tests.support.station.rollout import LENIENT_GAPS, LENIENT_POLICY, ArbiterClient

pytestmark = pytest.mark.ros

WRIST_RAD_BY_CHECKPOINT = {"alpha": -0.7, "omega": -0.9}
TAKE_COUNT = 4


def write_rollout_files(directory):
    """Write rig.yaml without cameras, a dataset of that rig, and the checkpoints."""
    rig = parse_yaml(load_rig("sim").text, "sim").data
    rig["features"] = {key: feature for key, feature in rig["features"].items() if "images" not in key}
    rig["devices"]["sim"] |= {"width": 64, "height": 48, "trial_s": 1.2, "rest_s": 0.1}
    rig |= {"gaps": LENIENT_GAPS, "policy": rig["policy"] | LENIENT_POLICY}
    rig["policy"]["limits"]["wrist"] |= {"max_speed": 50}
    (directory / "rig.yaml").write_text(dump_yaml(rig))
    bag = add_take(BagBuilder(), 0.1, 0.9)
    for topic in ("/sim/joint_states", "/sim/joint_command"):
        bag.add_joint_states(topic, make_sample_times(1, 100), ["shoulder", "elbow", "wrist"], lambda _: [1, -1, 0])
    export_recordings([bag.write_recording(directory / "demonstration", dump_yaml(rig))], directory / "dataset")
    for name, wrist_rad in WRIST_RAD_BY_CHECKPOINT.items():
        (directory / name).mkdir()
        (directory / name / "model.safetensors").write_text(str(wrist_rad))
        for file_name in (CONFIG_FILE, *PROCESSOR_FILES):
            (directory / name / file_name).write_text(json.dumps({"input_features": {}, "output_features": {}}))


def test_blind_rollout_records_balanced_checkpoints_that_sent_the_commands(ros, tmp_path):
    from std_msgs.msg import String

    write_rollout_files(tmp_path)
    python = write_echo_python(tmp_path, "tests.support.emulators.constant_policy")
    client, marks = ArbiterClient(ros, "/sim"), ros.collect_messages(String, "/sim/clapboard/marks")
    options = ["--checkpoint", "alpha", "--checkpoint", "omega", "--dataset", "dataset", "--lerobot-python", python]
    process = ros.start_clapboard("rollout", "--rig", "rig.yaml", "--out", "out", *options, cwd=tmp_path)
    ros.spin_until(lambda: "Ready:" in process.output or process.poll() is not None, "the policy")
    assert "Ready: 2 checkpoints, in blind order" in process.output
    client.request_arming()
    ros.spin_until(lambda: len(marks) > 2 * TAKE_COUNT, "the takes")
    process.stop()
    assert not any(name in process.output.partition("Ready:")[2] for name in WRIST_RAD_BY_CHECKPOINT)

    recording = open_recording(next((tmp_path / "out").iterdir()))
    commands = recording.iter_messages("/sim/joint_command")
    receive_ns, wrist_rad = zip(*((time_ns, message.position[2]) for time_ns, message in commands), strict=True)
    names = []
    for take in inspect_recording(recording.path).takes[:TAKE_COUNT]:
        (checkpoint,) = take.trial.checkpoints
        names.append(checkpoint.path.rpartition("/")[2])
        last_index = np.searchsorted(
            receive_ns, recording.start_ns + round((take.start_s + take.duration_s - 0.1) * NS_PER_S)
        )
        assert wrist_rad[last_index] == pytest.approx(WRIST_RAD_BY_CHECKPOINT[names[-1]], abs=0.01)
    assert sorted(names[:2]) == sorted(names[2:]) == ["alpha", "omega"]
