"""The checks of `doctor`, on synthetic graphs and emulated devices."""

import os

import pytest

from clapboard.devices.cameras.v4l2.source import HARDWARE_STAMPS_PARAMETER
from clapboard.devices.health import DeviceHealth, HealthLevel
from clapboard.rig.loader import load_rig
from clapboard.station.doctor.cameras import CaptureResult, check_capture
from clapboard.station.doctor.runner import check_rig
from clapboard.station.graph_snapshot import Endpoint, GraphSnapshot
from tests.support.bags import JOINT_NAMES, RIG_TEXT, BagBuilder, build_simple_bag, make_sample_times, to_timestamp_ns
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.emulators.sysfs import EmulatedSysfs
from tests.support.poses import build_teleoperation_bag, format_rig
from tests.support.station.graph import build_snapshot


@pytest.fixture
def find_faults(tmp_path):
    """A function that returns the warnings and errors for a rig, as "severity: message" by (check, subject)."""

    def find_faults(rig_text=RIG_TEXT, snapshot=None, output_directory=tmp_path):
        # Without `rig_text`, this is the file that EmulatedSo101 wrote.
        rig_path = tmp_path / "so101.yaml"
        if rig_text:
            rig_path.write_text(rig_text)
        system_paths = EmulatedSysfs(tmp_path).system_paths
        findings = check_rig(load_rig(rig_path), snapshot or GraphSnapshot(), output_directory, 0.3, system_paths)
        return {
            (finding.check, finding.subject): f"{finding.severity}: {finding.message}"
            for finding in findings
            if finding.severity != "ok"
        }

    return find_faults


@pytest.fixture(scope="module")
def healthy_bag():
    return build_simple_bag()


def test_healthy_graph_has_no_faults(find_faults, healthy_bag):
    assert find_faults(snapshot=build_snapshot(healthy_bag)) == {}


def test_halved_rate_clock_offset_and_unrecorded_topic_give_advice(find_faults):
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(3, 15), stamp_offset_s=2)
    bag.add_images("/cam", make_sample_times(3, 15), raw=True)
    for topic in ("/joint_states", "/command", "/wrist_force"):
        bag.add_joint_states(topic, make_sample_times(3, 100), JOINT_NAMES, lambda _: [0, 0])
    faults = find_faults(snapshot=build_snapshot(bag))
    assert "Automatic exposure halves" in faults["rate", "/cam/compressed"]
    assert "s ahead" in faults["clock", "/cam/compressed"]
    assert "chrony" in faults["clock", "/cam/compressed"]
    assert "recorded: /wrist_force. " in faults["unrecorded", "topics"]
    assert len(faults) == 3


def test_misspelled_topic_and_joint_are_named(find_faults, healthy_bag):
    rig_text = RIG_TEXT.replace("/command", "/comand").replace("[a, b]", "[a, c]", 1)
    faults = find_faults(rig_text, build_snapshot(healthy_bag))
    assert "Did you mean '/command'" in faults["silent", "/comand"]
    assert "'c'" in faults["content", "/joint_states"]


def test_pose_sources_are_checked_as_poses(find_faults):
    bag = build_teleoperation_bag().add_joint_states("/joint_states", make_sample_times(2, 50), ["a"], lambda _: [0])
    state = "[{topic: /current, rotation: rpy, names: [a, b, c, d, e, f]}, {tf: {parent: p, child: c}, urdf: /urdf}]"
    faults = find_faults(format_rig(state, "{topic: /target, delta: base}", fps=20), build_snapshot(bag))
    assert list(faults) == [("silent", "/urdf")]
    faults = find_faults(format_rig("{topic: /joint_states, rotation: rpy}"), build_snapshot(bag))
    assert "has no pose" in faults["content", "/joint_states"]


def test_publisher_without_messages_suggests_qos(find_faults):
    bag = build_simple_bag()
    bag.types["/idle"] = "sensor_msgs/msg/JointState"
    faults = find_faults(RIG_TEXT + "  observation.effort: {topic: /idle}", build_snapshot(bag))
    assert "QoS" in faults["silent", "/idle"]


def test_incompatible_subscriber_is_named(find_faults, healthy_bag):
    subscribers = {"/cam/compressed": [Endpoint("viewer", "", is_reliable=True, is_transient_local=False)]}
    faults = find_faults(snapshot=build_snapshot(healthy_bag, subscribers=subscribers))
    assert "viewer requests reliable" in faults["qos", "/cam/compressed"]


def test_many_lost_messages_are_an_error(find_faults, healthy_bag):
    faults = find_faults(snapshot=build_snapshot(healthy_bag, lost_counts={"/cam/compressed": 50}))
    assert "error: 50 of" in faults["qos", "/cam/compressed"]


def test_inferred_losses_are_an_error_only_for_a_camera(find_faults, healthy_bag):
    middleware = {
        "name": "rmw_cyclonedds_cpp",
        "distribution": "kilted",
        "receive_times": "arrival",
        "loss_counts": "publish_times",
    }
    lost_counts = {"/cam/compressed": 50, "/joint_states": 500}
    faults = find_faults(snapshot=build_snapshot(healthy_bag, lost_counts=lost_counts, middleware=middleware))
    assert "error: 50 of" in faults["qos", "/cam/compressed"]
    assert "net.core.rmem_max=67108864" in faults["qos", "/cam/compressed"]
    assert "warning: 500 of" in faults["qos", "/joint_states"]


def test_stopped_topic_is_an_error(find_faults, healthy_bag):
    assert "then stopped" in find_faults(snapshot=build_snapshot(healthy_bag, end_s=5))["silent", "/joint_states"]


def test_full_disk_is_an_error(find_faults):
    assert "nearly full" in find_faults(RIG_TEXT + "recorder: {min_free_gb: 999999}")["disk", "disk"]


def test_unwritable_directory_is_an_error(find_faults, tmp_path):
    assert "not a writable" in find_faults(output_directory=tmp_path / "so101.yaml" / "below")["disk", "disk"]


@pytest.mark.slow
def test_so101_faults_are_found_without_writing_to_servos(find_faults, tmp_path):
    with EmulatedSo101(tmp_path) as so101:
        servos = [*so101.leader.servos.values(), *so101.follower.servos.values()]
        write_counts = [len(servo.writes) for servo in servos]
        # Load on the test machine may cause warnings.
        assert not [text for text in find_faults(None).values() if text.startswith("error")]
        so101.follower.servos[8] = so101.follower.servos.pop(3)
        so101.pedal.unplug()
        so101.videos["front"].unlink()
        so101.leader.calibrate(tmp_path / "other.json", seed=9)
        faults = find_faults(None)
        assert [len(servo.writes) for servo in servos] == write_counts
    assert "elbow_flex (id 3)" in faults["servos", "follower"]
    assert "1, 2, 4, 5, 6, 8" in faults["servos", "follower"]
    assert "swapped ports" in faults["calibration", "leader"]
    assert "does not exist" in faults["port", "front"]


def test_usb_bandwidth_timestamps_paths_and_permissions_are_checked(find_faults, tmp_path, monkeypatch):
    sysfs = EmulatedSysfs(tmp_path)
    paths = {
        name: sysfs.add_device("video4linux", f"video{index}", f"1-{index}", "046d:0825", "Cam", serial=str(index))
        for name, index in (("a", 0), ("b", 2))
    }
    rig_text = "features: {observation.images.a: {topic: a}}\ndevices:\n" + "".join(
        f"  {name}: {{type: camera, path: {path}, topic: {name}, format: uncompressed, width: 800, height: 600}}\n"
        for name, path in paths.items()
    )
    # Emulates a user outside the group video, since root can open anything.
    monkeypatch.setattr(os, "access", lambda path, mode: path != paths["b"])
    faults = find_faults(rig_text)
    assert "461 Mbit/s, and it has 384" in faults["bandwidth", "USB bus 1"]
    assert "echo 1 | sudo tee" in faults["timestamps", "uvcvideo"]
    assert "by-id" in faults["port", "a"]
    assert "usermod -aG video" in faults["permissions", "b"]

    parameter_path = sysfs.system_paths.sys / HARDWARE_STAMPS_PARAMETER
    parameter_path.parent.mkdir(parents=True)
    parameter_path.write_text("1\n")
    snapshot = GraphSnapshot(device_health=dict.fromkeys(paths, DeviceHealth(HealthLevel.OK, "Streaming.")))
    assert set(find_faults(rig_text, snapshot)) == {("port", "a"), ("permissions", "b")}


def test_camera_at_half_rate_gets_exposure_advice():
    stamps_ns = [to_timestamp_ns(time_s) for time_s in make_sample_times(2, 15)]
    result = CaptureResult(DeviceHealth(HealthLevel.OK, ""), stamps_ns)
    assert "exposure_ms: 16.7" in check_capture("front", load_rig("so101").rig.devices["front"], result).message


def test_two_publishers_of_same_joints_are_an_error(find_faults):
    bag = build_simple_bag().add_joint_states("/joint_states", make_sample_times(3, 10), JOINT_NAMES, lambda _: [5, 5])
    bag.messages = bag.get_sorted_messages()
    faults = find_faults(snapshot=build_snapshot(bag))
    assert faults["publishers", "/joint_states"].startswith("error: It has two publishers of the same joints")
    assert "10 Hz with a = 5, b = 5" in faults["publishers", "/joint_states"]
