"""New episodes match those that release 0.1.0 resampled, or are refused."""

import pytest

from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.manifest import write_manifest
from clapboard.dataset.sidecar.model import SIDECAR_FILE
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.datasets import edit_json
from tests.support.growing_datasets import run_export

RIG_TEXT = "fps: 10\nfeatures:\n  observation.state: {topic: /j}\n  %s: {%s}\n"


def write_bag(path, start_s):
    """Write joints, a wrench, trajectories, and a pose whose quaternion has the sign that is not the canonical one."""
    times_s = make_sample_times(start_s + 0.6, 30, start_s)
    bag = BagBuilder().add_joint_states("/j", times_s, ["a"], lambda time_s: [time_s])
    for time_s in times_s:
        pose = {"pose": {"orientation": {"x": -0.6, "w": -0.8}}}
        bag.add_stamped_message("/pose", "geometry_msgs/msg/PoseStamped", time_s, pose)
        bag.add_stamped_message("/f", "geometry_msgs/msg/WrenchStamped", time_s, {"wrench": {"force": {"x": time_s}}})
        trajectory = {"joint_names": ["a"], "points": [{"positions": [time_s], "time_from_start": 10**7}]}
        bag.add_message("/t", "trajectory_msgs/msg/JointTrajectory", time_s, trajectory)
    return bag.write_external_mcap(path)


@pytest.fixture
def export_bags(tmp_path):
    """A function that exports bags by start time to tmp_path/dataset, with one feature besides the state."""

    def export_bags(start_times_s, feature, keys, *options, status=0):
        (rig_path := tmp_path / "rig.yaml").write_text(RIG_TEXT % (feature, keys))
        paths = [tmp_path / f"at{start_s}s.mcap" for start_s in start_times_s]
        for path, start_s in zip(paths, start_times_s, strict=True):
            if not path.exists():
                write_bag(path, start_s)
        return run_export(tmp_path / "dataset", *paths, "--rig", rig_path, "--task", "wave", *options, status=status)

    return export_bags


def downgrade_sidecar(directory):
    """Remove from the sidecar what release 0.1.0 did not store about its values."""

    def remove_keys(sidecar):
        for episode in sidecar["episodes"]:
            del episode["resampling_version"]
        for recording in sidecar["recordings"]:
            del recording["rotation_references"]

    edit_json(directory / SIDECAR_FILE, remove_keys)
    write_manifest(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "topic", "method"), [("observation.wrench", "/f", "linear"), ("action", "/t", "previous")]
)
def test_append_with_other_resampling_is_refused_until_matched_or_reapplied(
    export_bags, tmp_path, feature, topic, method
):
    matching_keys = f"topic: {topic}, method: {method}"
    export_bags([0], feature, matching_keys)
    downgrade_sidecar(tmp_path / "dataset")
    export_bags([5], feature, matching_keys, "--append")
    assert f"method: {method}" in export_bags([10], feature, f"topic: {topic}", "--append", status=2).stderr
    export_bags([0, 5, 10], feature, f"topic: {topic}", "--reapply")


def test_append_continues_quaternion_sign_of_stored_rows(export_bags, tmp_path):
    keys = "topic: /pose, rotation: quaternion"
    export_bags([0], "observation.pose", keys + ", rotation_reference: [0, 0, 0, -1]")
    downgrade_sidecar(tmp_path / "dataset")
    export_bags([5], "observation.pose", keys, "--append", "--equivalent", "observation.pose")
    dataset = open_dataset(tmp_path / "dataset")
    assert [dataset.values(index)["observation.pose"][0, -1] for index in range(2)] == pytest.approx([-0.8, -0.8])
