"""Selection of columns by --joints, and by the reference dataset of --like."""

from dataclasses import replace

import numpy as np
import pytest

from clapboard import ClapboardError
from clapboard.dataset.model import Column
from clapboard.dataset.policies import list_policy_incompatibilities
from clapboard.export.column_selection import select_joints
from clapboard.export.reference_dataset import read_reference_dataset
from clapboard.export.rig_adaptation import adapt_rig
from clapboard.rig.loader import load_rig
from tests.support.datasets import (
    ACTION,
    HUMANOID_SPEC,
    JOINTS,
    SHAPE,
    SPEC,
    STATE,
    WORLD,
    WRIST,
    edit_json,
    make_episodes,
    write_dataset,
)

REFERENCE_SPEC = replace(SPEC, fps=15)
SUPERSET_SPEC = replace(
    REFERENCE_SPEC, columns=SPEC.columns | {STATE: Column(("base", *JOINTS)), "next.done": Column(None)}
)


@pytest.fixture
def reference_directory(tmp_path):
    write_dataset(tmp_path / "reference", make_episodes([4]), REFERENCE_SPEC)
    return tmp_path / "reference"


def test_select_joints_by_name_and_pattern_keeps_requested_order():
    selection = select_joints(HUMANOID_SPEC, ["right_3", "left_*"])
    (episode,) = make_episodes([4], HUMANOID_SPEC)
    assert list_policy_incompatibilities("pi05", selection.spec) == []
    assert selection.spec.columns[STATE].names[:2] == ("right_3.pos", "left_0.pos")
    expected_actions = episode.values[ACTION][:, [23, *range(20)]]
    np.testing.assert_array_equal(selection.select_episode(episode).values[ACTION], expected_actions)


def test_select_joints_with_unknown_name_suggests_closest():
    with pytest.raises(ClapboardError, match="Did you mean 'elbow'"):
        select_joints(SPEC, ["elbo"])


def test_adapted_rig_takes_reference_fps_robot_type_and_image_size(reference_directory):
    rig = adapt_rig(load_rig("sim").rig, read_reference_dataset(reference_directory).spec)
    assert rig.fps == 15
    assert rig.robot_type == "test_arm"
    assert rig.cameras[WRIST].resize.width == 64


def test_select_columns_drops_what_reference_lacks_with_warnings(reference_directory):
    selection = read_reference_dataset(reference_directory).select_columns(SUPERSET_SPEC)
    assert selection.column_indices[STATE] == [1, 2, 3]
    assert "next.done is excluded" in selection.warnings[0]
    assert "excludes base" in selection.warnings[1]


def test_select_columns_with_missing_camera_shows_difference(reference_directory):
    spec = replace(SUPERSET_SPEC, cameras={WORLD: SHAPE, "observation.images.hand": SHAPE})
    with pytest.raises(ClapboardError, match=r"(?s)wrist: absent here, 64x48 there.*Only here: .*images.hand"):
        read_reference_dataset(reference_directory).select_columns(spec)


def test_reference_with_unsupported_codec_raises(reference_directory):
    edit_json(
        reference_directory / "meta/info.json",
        lambda info: info["features"][WORLD]["info"].update({"video.codec": "hevc"}),
    )
    with pytest.raises(ClapboardError, match="world is hevc in yuv420p"):
        read_reference_dataset(reference_directory)
