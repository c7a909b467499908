"""Calibration files, the calibration procedure, `clapboard calibrate arm`, and agreement with LeRobot's units."""

import io
import json
import subprocess
import sys
from contextlib import closing

import pytest

from clapboard.devices.arms.calibration_file import (
    find_calibration_path,
    load_arm_calibration,
    require_matching_calibration,
)
from clapboard.devices.arms.calibration_procedure import (
    RangeSweep,
    prepare_for_calibration,
    write_calibration_to_servos,
)
from clapboard.devices.arms.models import ARM_MODELS
from clapboard.devices.servos.bus import ServoBus
from clapboard.errors import ClapboardError
from clapboard.rig.devices import ArmDevice
from tests.support.command import run_clapboard
from tests.support.emulators.servos import DynamixelArm, FeetechArm
from tests.support.ros import wait_until

RIG_TEXT = """
features: {action: {topic: leader}}
devices: {leader: {type: arm, model: so101, role: leader, port: bus, topic: leader, id: blue}}
"""


def build_leader(model="so101", **settings):
    return ArmDevice(type="arm", model=model, role="leader", port="bus", topic="leader", **settings)


def open_bus(arm, model="so101"):
    return closing(ServoBus(arm.path, ARM_MODELS[model].protocol, 1_000_000))


def set_angles(arm, angles):
    for servo, angle in zip(arm.servos.values(), angles, strict=True):
        servo.angle = angle


def sample_at_angles(sweep, arm, angles):
    set_angles(arm, angles)
    # A busy machine can miss a reply or two.
    for _ in range(10):
        sweep.sample_positions()


@pytest.fixture
def arm(tmp_path):
    with FeetechArm(tmp_path / "bus") as emulated_arm:
        yield emulated_arm


@pytest.fixture
def command_arguments(tmp_path, monkeypatch):
    """The arguments of `clapboard calibrate arm` for the `arm` fixture, whose file is then `calibration_path`."""
    monkeypatch.setenv("HF_LEROBOT_CALIBRATION", str(tmp_path))
    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    return ["calibrate", "arm", "--rig", str(tmp_path / "rig.yaml")]


@pytest.fixture
def calibration_path(tmp_path):
    return tmp_path / "teleoperators/so_leader/blue.json"


@pytest.mark.parametrize(("model", "arm_class"), [("so101", FeetechArm), ("koch", DynamixelArm)])
def test_sweep_across_encoder_wrap_centers_middle_pose(model, arm_class, tmp_path):
    middle_angles, device = [30, 4000, 2047, 4094, 900, 0], build_leader(model)
    with arm_class(tmp_path / "bus") as arm, open_bus(arm, model) as bus:
        arm.calibrate(tmp_path / "old.json")
        set_angles(arm, middle_angles)
        prepare_for_calibration(bus, device)
        sweep = RangeSweep(bus, device)
        for offset_ticks in (-900, 0, 1100, 0):
            sample_at_angles(sweep, arm, [angle + offset_ticks for angle in middle_angles])
        calibration = sweep.build_calibration()
        write_calibration_to_servos(bus, calibration)
        require_matching_calibration(bus, calibration, tmp_path)
    assert [position % 4096 for position in arm.positions] == [2047] * 6
    assert (calibration["shoulder_lift"].range_min, calibration["shoulder_lift"].range_max) == (1147, 3147)
    assert (calibration["wrist_roll"].range_min, calibration["wrist_roll"].range_max) == (0, 4095)
    assert calibration["elbow_flex"].drive_mode == (model == "koch")


def test_sweep_with_unmoved_joint_fails_and_keeps_old_calibration(arm, tmp_path):
    arm.calibrate(tmp_path / "old.json")
    with open_bus(arm) as bus:
        prepare_for_calibration(bus, build_leader())
        sweep = RangeSweep(bus, build_leader())
        sample_at_angles(sweep, arm, [1000] * 5 + [arm.servos[6].angle + 20])
        with pytest.raises(ClapboardError, match=r"^gripper \(20 ticks\) moved less than the minimum of 100 ticks"):
            sweep.build_calibration()
        require_matching_calibration(bus, load_arm_calibration(tmp_path / "old.json", build_leader()), tmp_path)


@pytest.mark.slow
def test_command_saves_measured_ranges_in_lerobot_directory(arm, command_arguments, calibration_path):
    command = [sys.executable, "-m", "clapboard", *command_arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, bufsize=1) as process:
        for prompt in ("will be disabled", "middle of its range"):
            assert prompt in process.stderr.readline()
            process.stdin.write("\n")
        assert "from end to end" in process.stderr.readline()
        for step_ticks in (-500, 1200):
            set_angles(arm, [servo.angle + step_ticks for servo in arm.servos.values()])
            wait_until(lambda min_count=arm.request_count + 5: arm.request_count > min_count)
        process.communicate("\n")
    assert process.returncode == 0
    expected = {"id": 6, "drive_mode": 0, "homing_offset": 13, "range_min": 1547, "range_max": 2747}
    assert json.loads(calibration_path.read_text())["gripper"] == expected
    assert arm.servos[6].get_register("homing_offset") == 13


def test_command_without_input_fails(arm, command_arguments, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert "Run it in a terminal" in run_clapboard(*command_arguments, status=2).stderr


def test_command_with_existing_file_keeps_it(arm, command_arguments, calibration_path):
    arm.calibrate(calibration_path)
    original_text = calibration_path.read_text()
    assert "--replace" in run_clapboard(*command_arguments).stderr
    assert calibration_path.read_text() == original_text


def test_command_with_restore_writes_file_to_servos(arm, command_arguments, calibration_path, monkeypatch):
    expected_offset = arm.calibrate(calibration_path)["gripper"]["homing_offset"]
    original_text = calibration_path.read_text()
    arm.servos[6].set_register("homing_offset", 0)
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    run_clapboard(*command_arguments, "--restore")
    assert arm.servos[6].get_register("homing_offset") == expected_offset
    assert calibration_path.read_text() == original_text


@pytest.fixture
def teleoperator_directory(tmp_path, monkeypatch):
    """LeRobot's directory of leader calibrations, with one file in the old layout and one in the current layout."""
    monkeypatch.delenv("HF_LEROBOT_CALIBRATION", raising=False)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    directory = tmp_path / "calibration/teleoperators"
    for name in ("so101_leader/old.json", "so_leader/mine.json"):
        FeetechArm(tmp_path / "bus").calibrate(directory / name)
    return directory


def test_find_calibration_path_finds_old_lerobot_layout(teleoperator_directory, tmp_path):
    path = find_calibration_path("leader", build_leader(id="old"), tmp_path)
    assert path == teleoperator_directory / "so101_leader/old.json"


def test_load_calibration_without_file_lists_existing_ids(teleoperator_directory, tmp_path):
    with pytest.raises(ClapboardError, match=r"clapboard calibrate arm.*one of: mine"):
        load_arm_calibration(find_calibration_path("leader", build_leader(), tmp_path), build_leader())


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ('"range_max": 3002', '"range_max": 1000', "line 9: shoulder_lift: range_min is not below"),
        ('"id": 2', '"id": 1', "two joints the same id"),
        ('"gripper"', '"claw"', "calibrates .* claw, but"),
        ('"drive_mode": 0,', "", "'drive_mode' is missing"),
    ],
)
def test_load_calibration_with_invalid_file_names_the_cause(tmp_path, original, replacement, message):
    path = tmp_path / "arm.json"
    FeetechArm(tmp_path / "bus").calibrate(path)
    path.write_text(path.read_text().replace(original, replacement))
    with pytest.raises(ClapboardError, match=message):
        load_arm_calibration(path, build_leader())
