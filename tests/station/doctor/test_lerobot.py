import pytest

from clapboard.rig.loader import load_rig
from clapboard.station.doctor.runner import check_rig
from clapboard.station.graph_snapshot import GraphSnapshot
from tests.support.interpreter.services import write_echo_python

RIG = """
robot_type: cart
lerobot_python: python
features:
  observation.images.top: {topic: cart/top_1/image_raw/compressed}
  observation.state: {topic: cart/joint_states, joints: [lift.pos]}
  action: {topic: leader/joint_states}
devices:
  cart:
    type: lerobot
    role: follower
    config: {type: cart, directory: .}
    max_speed: 1
    limits: {x.vel: {min: -1, max: 1, max_acceleration: 1}}
  leader: {type: lerobot, role: leader, config: {type: cart, directory: ., state_names: [x.vel, lift.pos]}}
"""


@pytest.fixture
def find_faults(tmp_path, monkeypatch):
    def find_faults(rig_text):
        monkeypatch.chdir(tmp_path)
        write_echo_python(tmp_path)
        (tmp_path / "rig.yaml").write_text(rig_text)
        findings = check_rig(load_rig(tmp_path / "rig.yaml"), GraphSnapshot(), tmp_path, 0)
        return [finding.message for finding in findings if finding.severity != "ok" and finding.check != "disk"]

    return find_faults


def test_check_rig_with_valid_devices_connects_only_leader(find_faults, tmp_path):
    assert find_faults(RIG) == []
    assert (tmp_path / "calls.jsonl").read_text().count("connect") == 1


def test_check_rig_with_mismatched_names_gives_each_fix(find_faults):
    rig_text = RIG.replace("robot_type: cart", "").replace("top_1", "top").replace("[lift.pos]", "[lift]")
    faults = find_faults(rig_text.replace("[x.vel, lift.pos]", "[lift.pos]"))
    expected_texts = ["Did you mean 'lift.pos'", "cart/top_1/image_raw/compressed", "robot_type: cart", "has no x.vel"]
    assert all(text in fault for text, fault in zip(expected_texts, faults, strict=True))


def test_check_rig_without_interpreter_reports_it(find_faults):
    [fault] = find_faults(RIG.replace("lerobot_python: python", "lerobot_python: absent"))
    assert "absent is neither a Python interpreter" in fault
