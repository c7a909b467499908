"""Export of a recorded rollout: which takes become episodes, and which rows the operator controlled."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from clapboard import open_dataset
from clapboard.common.names import STATE
from clapboard.dataset.sidecar.model import ROWS_FILE, read_sidecar
from clapboard.episodes.settings import AcceptanceRules
from clapboard.errors import ClapboardError, NothingToExportError
from clapboard.export.pipeline import export_dataset, preview_export
from clapboard.messages.protocol.topics import CONTROL_TOPIC
from tests.support.bags import build_simple_bag, to_timestamp_ns
from tests.support.exports import add_take, build_settings, read_frame_numbers
from tests.support.rollouts import NAMESPACE, add_control_states

# The control source from each time on. The times are between rows, and the take lasts from 0.5 s to 3.5 s.
SOURCE_BY_START_S = {
    0.0: "nobody",
    0.21: "operator",
    0.71: "policy",
    1.51: "operator",
    2.21: "policy",
    2.71: "operator",
}
OPERATOR_ROW_RANGES = [(0, 7), (31, 52), (67, 91)]


@pytest.fixture(scope="module")
def rollout(tmp_path_factory):
    bag = add_control_states(add_take(build_simple_bag(4), 0.5, 3.5), SOURCE_BY_START_S)
    bag.add_scalar(f"{NAMESPACE}/{CONTROL_TOPIC}", 1.0, "{nonsense")
    return bag.write_recording(tmp_path_factory.mktemp("rollout") / "rollout")


def export_rollout(recordings, output_directory, policy_takes=None, **options):
    settings = build_settings(output_directory, acceptance=AcceptanceRules(policy_takes=policy_takes), **options)
    return export_dataset(recordings, settings)


def test_export_by_default_excludes_policy_take_and_names_option(rollout, output_directory):
    with pytest.raises(NothingToExportError, match=r"a policy had control.*--policy-takes"):
        export_rollout([rollout], output_directory)


def test_export_by_default_accepts_take_of_operator_alone(tmp_path):
    bag = add_take(add_take(build_simple_bag(), 0.3, 1.2), 1.5, 2.5, success=False)
    recording = add_control_states(bag, {0: "operator", 1.3: "policy"}).write_recording(tmp_path / "recording")
    sidecar = preview_export([recording], build_settings(None), None).sidecar
    assert [episode.take_number for episode in sidecar.episodes] == [0]
    assert [entry.code for entry in sidecar.excluded_takes] == ["policy"]
    assert "intervention" not in sidecar.spec["columns"]


def test_export_include_marks_rows_that_operator_controlled(rollout, output_directory):
    sidecar = export_rollout([rollout], output_directory, "include").sidecar
    assert sidecar.episodes[0].interventions == OPERATOR_ROW_RANGES
    column = open_dataset(output_directory).values(0)["intervention"].ravel()
    for row in pq.read_table(output_directory / ROWS_FILE).to_pylist():
        epoch_start_s = max(start_s for start_s in SOURCE_BY_START_S if to_timestamp_ns(start_s) <= row["row_ns"])
        assert row["intervention"] == column[row["frame_index"]] == (SOURCE_BY_START_S[epoch_start_s] == "operator")
    features = json.loads((output_directory / "meta/info.json").read_text())["features"]
    assert features["intervention"] == {"dtype": "bool", "shape": [1], "names": None}
    assert any("nonsense" in warning for warning in sidecar.recordings[0].warnings)


def test_export_corrections_gives_each_its_own_episode(rollout, output_directory):
    sidecar = export_rollout([rollout], output_directory, "corrections").sidecar
    assert [entry.code for entry in sidecar.excluded_takes] == ["too_short"]
    frame_numbers = [read_frame_numbers(output_directory, index) for index in range(len(sidecar.episodes))]
    assert frame_numbers == [list(range(46, 67)), list(range(82, 106))]
    assert "intervention" not in sidecar.spec["columns"]


@pytest.mark.slow
def test_append_rollout_adds_column_to_demonstrations_and_keeps_it(daily_recordings, rollout, output_directory):
    export_rollout(daily_recordings[:1], output_directory)
    state = open_dataset(output_directory).values(0)[STATE]
    export_rollout([rollout], output_directory, "include", append=True)
    export_rollout(daily_recordings[1:2], output_directory, append=True)
    dataset = open_dataset(output_directory)
    assert [int(dataset.values(index)["intervention"].sum()) for index in range(len(dataset))] == [0, 0, 52, 0, 0]
    assert np.array_equal(dataset.values(0)[STATE], state)


@pytest.mark.slow
def test_reexport_keeps_policy_episodes_unless_option_is_reapplied(rollout, output_directory):
    version = export_rollout([rollout], output_directory, "include").sidecar.content_version
    assert export_rollout([rollout], output_directory).sidecar.content_version == version
    for policy_takes in ("exclude", "corrections"):
        with pytest.raises(ClapboardError, match="--reapply"):
            export_rollout([rollout], output_directory, policy_takes)
    export_rollout([rollout], output_directory, "corrections", reapply=True)
    assert [episode.length for episode in read_sidecar(output_directory).episodes] == [21, 24]
