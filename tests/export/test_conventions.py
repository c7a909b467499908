"""One meaning per column: rigs that convert a feature differently, and reference datasets in other units."""

import math
import shutil

import numpy as np
import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.model import CameraShape, Column, DatasetSpec
from clapboard.errors import ClapboardError
from clapboard.export.conventions import list_convention_differences, list_range_differences
from clapboard.export.incremental import require_appendable_dataset
from clapboard.rig.loader import parse_rig
from tests.support.bags import RIG_TEXT
from tests.support.command import run_clapboard
from tests.support.exports import WORLD
from tests.support.growing_datasets import build_session_bag, run_export, summarize_episodes, write_snapshot

COLUMN = Column(("a", "gripper"))
SPEC = DatasetSpec(30, None, {STATE: COLUMN, ACTION: COLUMN}, {WORLD: CameraShape(64, 48)})
JOINTS = {"topic": "/command", "joints": ["a", "gripper"]}
INVERTED_RIG_TEXT = RIG_TEXT.replace("/command,", "/command, scale: [1, -1],")
DEGREES_RIG_TEXT = RIG_TEXT.replace("joints:", "convert: rad_to_deg, joints:")


def compare_features(key, entry, reference_entry):
    state = {STATE: [JOINTS | {"convert": "rad_to_deg"}]}
    rig, reference = {"features": state | {key: entry}}, {"features": state | {key: reference_entry}}
    return list_convention_differences(rig, reference, SPEC).get(key)


def write_session(directory, session, rig_text=RIG_TEXT):
    return write_snapshot(build_session_bag(session, 1, "wave"), directory / f"day{session}", 1, rig_text)


@pytest.mark.parametrize(
    ("key", "entry", "expected_difference"),
    [
        (ACTION, [JOINTS | {"convert": "rad_to_deg"}], "action [a]: convert rad_to_deg here, no convert there"),
        (ACTION, [JOINTS | {"scale": [1, -1]}], "action [gripper]: scale -1 here, no scale there"),
        (ACTION, [JOINTS | {"offset": 0.5}], "action [a]: offset 0.5 here, no offset there"),
        (ACTION, [JOINTS | {"fields": ["feedback.velocities"]}], "action [a]: field velocity here, no field there"),
        (ACTION, [JOINTS | {"future_key": 3}], "action [a]: future_key 3 here, no future_key there"),
        (ACTION, [{"topic": "/array", "scale": [1, 2]}], "action [gripper]: scale 2 here, no scale there"),
        (ACTION, [{"topic": "/array", "scale": 2}], "action: scale 2 here, no scale there"),
        (ACTION, {"from": "next_state"}, "action [a]: convert rad_to_deg here, no convert there"),
        (WORLD, {"topic": "/cam", "rotate": 180}, f"{WORLD}: rotate 180 here, no rotate there"),
    ],
)
def test_convention_with_other_meaning_is_described(key, entry, expected_difference):
    assert compare_features(key, entry, [JOINTS] if key == ACTION else {"topic": "/cam"}) == expected_difference


@pytest.mark.parametrize(
    "entry",
    [
        [JOINTS | {"scale": 180 / math.pi, "topic": "/other", "latency_ms": 5, "on_silence": "hold"}],
        [{"topic": f"/{name}", "joints": [name], "convert": "rad_to_deg"} for name in ("gripper", "a")],
        [{"topic": "/array", "scale": [57.3, 57.3]}],
        [{"topic": "/array", "convert": "rad_to_deg"}],
        {"from": "next_state"},
    ],
)
def test_convention_with_same_meaning_is_accepted(entry):
    assert compare_features(ACTION, entry, [JOINTS | {"convert": "rad_to_deg"}]) is None


@pytest.mark.parametrize(
    ("magnitudes", "reference", "is_refused"),
    [
        ([1.5, 50], [90, 100], True),
        ([1.5, 1], [2, 100], True),
        ([20, 30], [170, 100], False),
        ([0, 0], [90, 90], False),
    ],
)
def test_range_comparison_detects_only_other_units(magnitudes, reference, is_refused):
    differences = list_range_differences({ACTION: np.array(magnitudes)}, {ACTION: np.array(reference)}, SPEC)
    assert bool(differences) == is_refused


@pytest.mark.parametrize("is_appended", [False, True])
def test_export_of_opposite_conventions_requires_equivalent(is_appended, tmp_path, output_directory):
    first, second = write_session(tmp_path, 1), write_session(tmp_path, 2, INVERTED_RIG_TEXT)
    if is_appended:
        run_export(output_directory, first)
    arguments = (second, "--append") if is_appended else (first, second)
    error = run_export(output_directory, *arguments, status=2).stderr
    assert "action [b]: scale -1.0 here, no scale there" in error
    assert "--equivalent action" in error

    run_export(output_directory, *arguments, "--equivalent", "action")
    run_export(output_directory, write_session(tmp_path, 3, INVERTED_RIG_TEXT), "--append")
    assert [episode.session for episode in summarize_episodes(output_directory)] == [1, 2, 3]


def test_record_export_with_opposite_convention_is_refused_before_recording(tmp_path, output_directory):
    run_export(output_directory, write_session(tmp_path, 1))
    with pytest.raises(ClapboardError, match="different meanings: action"):
        require_appendable_dataset(output_directory, tmp_path / "new", parse_rig(INVERTED_RIG_TEXT, "the rig"))


@pytest.mark.parametrize(
    ("has_sidecar", "expected_text"), [(True, "convert rad_to_deg there"), (False, "values up to")]
)
def test_like_dataset_in_degrees_refuses_radians(has_sidecar, expected_text, tmp_path, output_directory):
    reference = tmp_path / "reference"
    run_export(reference, write_session(tmp_path, 1, DEGREES_RIG_TEXT))
    if not has_sidecar:
        (reference / "meta/clapboard.json").unlink()
        shutil.rmtree(reference / "meta/clapboard")
    assert (
        expected_text in run_export(output_directory, write_session(tmp_path, 2), "--like", reference, status=2).stderr
    )
    run_export(output_directory, write_session(tmp_path, 3, DEGREES_RIG_TEXT), "--like", reference)


@pytest.mark.slow
def test_import_of_exports_with_opposite_conventions_requires_equivalent(tmp_path, output_directory):
    first, second = tmp_path / "first", tmp_path / "second"
    run_export(first, write_session(tmp_path, 1))
    run_export(second, write_session(tmp_path, 2, INVERTED_RIG_TEXT), "--format", "npz")
    arguments = ("import", first, second, "--out", output_directory, "--workers", 1)
    assert "action [b]: scale -1.0 here, no scale there" in run_clapboard(*arguments, status=2).stderr
    run_clapboard(*arguments, "--equivalent", "action")
    assert [episode.session for episode in summarize_episodes(output_directory)] == [1, 2]
