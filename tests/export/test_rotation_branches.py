"""One orientation has one value throughout a dataset, whichever recording it comes from."""

import numpy as np
import pytest

import clapboard
from clapboard.common.names import ACTION, STATE
from tests.support.command import run_clapboard
from tests.support.poses import build_teleoperation_bag, compute_downward_pose, format_rig

RIG_TEXT = format_rig("{topic: /current, rotation: rotation_vector}", "{topic: /target, rotation: rotation_vector}")


def write_recording(directory, yaw_deg):
    bag = build_teleoperation_bag(lambda time_s: compute_downward_pose(time_s, np.radians(yaw_deg)), duration_s=1)
    return bag.add_mark(0.2, "start", task="press").add_mark(0.9, "stop").write_recording(directory, RIG_TEXT)


@pytest.mark.parametrize("is_appended", [False, True])
def test_export_of_recordings_across_canonical_sign_change_has_one_branch(tmp_path, is_appended):
    first, second = write_recording(tmp_path / "a", -90), write_recording(tmp_path / "b", -130)
    for arguments in [[first], [second, "--append"]] if is_appended else [[first, second]]:
        run_clapboard("export", *arguments, "--out", tmp_path / "dataset", "--workers", 1)
    dataset = clapboard.open_dataset(tmp_path / "dataset")
    rotations = np.vstack([dataset.values(index)[key][:, 3:] for index in (0, 1) for key in (STATE, ACTION)])
    assert np.ptp(rotations, axis=0).max() < 1.5
