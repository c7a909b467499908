"""`clapboard replay` on the simulator, over real DDS."""

import json

import numpy as np
import pytest

from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from clapboard.sim.scenario import Scenario
from clapboard.sim.synthesize import synthesize
from tests.support.station.rollout import LENIENT_GAPS, LENIENT_POLICY, ArbiterClient

pytestmark = pytest.mark.ros

SEED = 3
ENVIRONMENT_TOPIC = "/sim/environment_state"


def test_replay_of_simulated_take_reproduces_its_outcome(ros, tmp_path):
    from sensor_msgs.msg import JointState

    scenario = Scenario(takes=["success"], seed=SEED, size=(32, 24), rest_s=0.4, environment_state=True)
    synthesize(tmp_path / "recording", scenario)
    recorded = [
        message.position for _, message in open_recording(tmp_path / "recording").iter_messages(ENVIRONMENT_TOPIC)
    ]
    rig = parse_yaml(load_rig("sim").text, "sim").data
    rig["devices"]["sim"] |= {"seed": SEED, "trial_s": 600}
    (tmp_path / "rig.yaml").write_text(
        dump_yaml(rig | {"gaps": LENIENT_GAPS, "policy": rig["policy"] | LENIENT_POLICY})
    )

    client, scenes = ArbiterClient(ros, "/sim"), ros.collect_messages(JointState, ENVIRONMENT_TOPIC)
    commands = ros.collect_messages(JointState, "/sim/joint_command")
    process = ros.start_clapboard("replay", "recording", "--take", 0, "--rig", "rig.yaml", "--json", cwd=tmp_path)
    ros.spin_until(lambda: "Ready:" in process.output or process.poll() is not None, "the replay")
    assert "clapboard arm policy --namespace /sim" in process.output
    assert not commands
    client.request_arming()
    ros.spin_until(lambda: process.poll() is not None, "the end of the replay")
    process.finish()

    cube, target = np.reshape(scenes[-1].position, (2, 2))
    assert scenes[0].position == pytest.approx(recorded[0])
    assert np.linalg.norm(recorded[0][:2] - target) > 0.05
    assert cube == pytest.approx(recorded[-1][:2], abs=0.01)
    report = json.JSONDecoder().raw_decode(process.output, process.output.index("{"))[0]
    assert [error["name"] for error in report["errors"]] == ["shoulder", "elbow", "wrist"]
    assert all(error["rms"] < 0.2 * error["recorded_range"] for error in report["errors"])
