"""The `devices` section of a rig file, and the shipped rigs."""

import pytest

from clapboard.errors import ClapboardError
from clapboard.rig.devices import ArmDevice, CameraDevice
from clapboard.rig.loader import load_rig, parse_rig

ARM_FIELDS = "type: arm, model: so101, port: /dev/ttyACM0, topic: state"


@pytest.mark.parametrize(
    ("rig_name", "state_size", "action_size", "camera_count"),
    [("so101", 6, 6, 2), ("so101_bimanual", 12, 12, 3), ("ros2_control", 7, 6, 2), ("humanoid", 64, 32, 3)],
)
def test_shipped_rig_has_expected_feature_sizes(rig_name, state_size, action_size, camera_count):
    rig = load_rig(rig_name).rig
    names = [{name for source in sources for name in source.names or source.joints} for sources in rig.sources.values()]
    assert [len(feature_names) for feature_names in names] == [state_size, action_size]
    assert len(rig.cameras) == camera_count


@pytest.mark.parametrize("rig_name", ["so101", "so101_bimanual"])
def test_so101_rig_devices_publish_exactly_the_feature_topics(rig_name):
    rig = load_rig(rig_name).rig
    topics = [device.topic for device in rig.devices.values() if isinstance(device, ArmDevice | CameraDevice)]
    assert sorted(topics) == sorted(rig.feature_topics)


@pytest.mark.parametrize("rig_name", ["so101", "so101_bimanual"])
def test_so101_rig_followers_take_commands_from_their_leaders(rig_name):
    devices = load_rig(rig_name).rig.devices
    follower_names = [name for name in devices if "follower" in name]
    assert follower_names
    for name in follower_names:
        assert devices[name].commands == devices[name.replace("follower", "leader")].topic


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("type: camra, path: x, topic: t", "Did you mean 'camera'"),
        ("path: x, topic: t", "'type' is missing"),
        ("type: camera, path: x, topic: t, exposure: 5", "Did you mean 'exposure_ms'"),
        ("type: camera, path: 0, topic: t", "/dev/video0"),
        ("type: camera, path: x, topic: front-cam/image", "letters, digits"),
        (f"{ARM_FIELDS}, role: follower", "needs 'commands'"),
        (f"{ARM_FIELDS}, role: follower, commands: /state", "own 'topic'"),
        (f"{ARM_FIELDS}, role: leader, inverted: [elbow]", "Did you mean 'elbow_flex'"),
        (f"{ARM_FIELDS}, role: leader, offsets_deg: {{gripper: 5}}", "not measured as an angle"),
        ("type: pedal, buttons: {spce: fail}", "Did you mean 'space'"),
        ("type: pedal, buttons: {a: fail, 30: start}", "the same key"),
        ("type: pedal, buttons: {a: toggle}", "start_stop"),
        ("type: pedal, kind: bytes, buttons: {a: fail}", "needs 'path'"),
        ("type: pedal, kind: joy, buttons: {a: fail}", "not an index"),
    ],
)
def test_parse_rig_with_invalid_device_names_line_and_cause(device, message):
    with pytest.raises(ClapboardError, match=f"line 3: devices > thing.*{message}"):
        parse_rig(f"features: {{action: {{topic: t}}}}\ndevices:\n  thing: {{{device}}}\n", "rig")


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("left-pedal: {type: pedal}", "letters, digits and _"),
        (f"a: {{{ARM_FIELDS}, role: leader}}, b: {{{ARM_FIELDS}2, role: leader}}", "'a' already uses /dev/ttyACM0"),
        (f"a: {{{ARM_FIELDS}, role: leader}}, b: {{type: camera, path: x, topic: /state}}", "'a' already uses /state"),
    ],
)
def test_parse_rig_with_invalid_name_or_shared_resource_raises(devices, message):
    with pytest.raises(ClapboardError, match=message):
        parse_rig(f"features: {{action: {{topic: t}}}}\ndevices: {{{devices}}}\n", "rig")


def parse_lerobot_devices(**settings_by_name):
    entries = [
        f"{name}: {{type: lerobot, config: {{type: any, port: /dev/{name[0]}}}, {settings}}}"
        for name, settings in settings_by_name.items()
    ]
    return parse_rig(f"features: {{action: {{topic: action}}}}\ndevices: {{{', '.join(entries)}}}", "rig").devices


def test_lerobot_devices_without_topics_get_defaults():
    devices = parse_lerobot_devices(arm="role: follower", hand="role: leader", top="role: camera")
    assert [device.topic for device in devices.values()] == [
        "arm/joint_states",
        "hand/joint_states",
        "top/image_raw/compressed",
    ]
    assert devices["arm"].commands == "hand/joint_states"
    assert parse_lerobot_devices(arm="role: follower")["arm"].commands == "arm/commands"


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ({"arm": "role: follower", "left": "role: leader", "right": "role: leader"}, "unclear which leader"),
        ({"left": "role: follower", "right": "role: follower", "hand": "role: leader"}, "unclear which leader"),
        ({"arm": "role: follower, commands: /arm/joint_states"}, "own 'topic'"),
        ({"hand": "role: leader, max_speed: 3"}, "'max_speed' is for a follower"),
        ({"arm": "role: follower", "another": "role: leader"}, "'arm' already uses /dev/a"),
    ],
)
def test_lerobot_devices_with_invalid_settings_raise(devices, message):
    with pytest.raises(ClapboardError, match=message):
        parse_lerobot_devices(**devices)
