"""The arms' robot types, joint names and units, compared with stock LeRobot's."""

import pytest

from clapboard.devices.arms.calibration_file import load_arm_calibration
from clapboard.devices.arms.units import JointUnitConverter
from clapboard.rig.devices import ArmDevice
from clapboard.rig.loader import load_rig
from tests.support.emulators.servos import FeetechArm

pytestmark = pytest.mark.lerobot
SAMPLED_TICKS = range(0, 4096, 13)


@pytest.fixture(params=[0, 1], ids=["drive_mode_0", "drive_mode_1"])
def calibration_path(request, tmp_path):
    pytest.importorskip("lerobot")
    path = tmp_path / "arm.json"
    FeetechArm(tmp_path / "bus").calibrate(path)
    path.write_text(path.read_text().replace('"drive_mode": 0', f'"drive_mode": {request.param}'))
    return path


def normalize_with_lerobot(lerobot_bus, ticks):
    """Return LeRobot's value of each of six joints at the position `ticks`."""
    return list(lerobot_bus._normalize(dict.fromkeys(range(1, 7), ticks)).values())


def test_shipped_rigs_have_lerobot_robot_type_and_names(tmp_path):
    pytest.importorskip("lerobot")
    from lerobot.robots.bi_so_follower import BiSOFollower, BiSOFollowerConfig
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig, SOFollowerConfig

    arm_configs = {"left_arm_config": SOFollowerConfig(port="none"), "right_arm_config": SOFollowerConfig(port="none")}
    robots = {
        "so101": SO101Follower(SO101FollowerConfig(port="none", id="arm", calibration_dir=tmp_path)),
        "so101_bimanual": BiSOFollower(BiSOFollowerConfig(id="pair", calibration_dir=tmp_path, **arm_configs)),
    }
    for rig_name, robot in robots.items():
        rig = load_rig(rig_name).rig
        assert rig.robot_type == robot.name
        for sources in rig.sources.values():
            assert [name for source in sources for name in source.names] == list(robot.action_features)


def test_so101_rig_values_equal_lerobot_values(calibration_path):
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

    rig = load_rig("so101").rig
    config = SO101FollowerConfig(port="none", id=calibration_path.stem, calibration_dir=calibration_path.parent)
    lerobot_bus = SO101Follower(config).bus
    for feature, device_name in (("observation.state", "follower"), ("action", "leader")):
        device = rig.devices[device_name]
        converter = JointUnitConverter(device, load_arm_calibration(calibration_path, device))
        scales = [scale for source in rig.sources[feature] for scale in source.get_conversion(len(source.joints))[0]]
        for ticks in SAMPLED_TICKS:
            pose = converter.convert_from_ticks([ticks] * 6)
            actual = [position * scale for position, scale in zip(pose, scales, strict=True)]
            assert actual == pytest.approx(normalize_with_lerobot(lerobot_bus, ticks))


def test_koch_values_are_one_hundredth_of_lerobot_values(calibration_path):
    from lerobot.teleoperators.koch_leader import KochLeader, KochLeaderConfig

    config = KochLeaderConfig(port="none", id=calibration_path.stem, calibration_dir=calibration_path.parent)
    lerobot_bus = KochLeader(config).bus
    device = ArmDevice(type="arm", model="koch", role="leader", port="bus", topic="leader")
    converter = JointUnitConverter(device, load_arm_calibration(calibration_path, device))
    for ticks in SAMPLED_TICKS:
        actual = [100 * position for position in converter.convert_from_ticks([ticks] * 6)]
        assert actual == pytest.approx(normalize_with_lerobot(lerobot_bus, ticks))
