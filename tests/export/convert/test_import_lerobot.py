import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clapboard import open_dataset
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.model import Column, DatasetSpec, Episode
from clapboard.export.convert.feature_keys import apply_key_mapping, map_dataset_keys
from clapboard.export.convert.importer import ImportSettings, import_dataset
from tests.support.datasets import NUMERIC_SPEC, SHAPE, edit_json, make_episodes, write_dataset

LENGTHS = (3, 2, 4)
TOOL_CALL = {"type": "function", "function": {"name": "say", "arguments": {"text": "done"}}}
TOOLS = [{"type": "function", "function": {"name": "say"}}]
DATA_FILE = "data/chunk-000/file-000.parquet"


def write_source(directory):
    write_dataset(directory, make_episodes(LENGTHS, NUMERIC_SPEC), NUMERIC_SPEC)
    return directory


def write_annotated_source(directory):
    """Write three episodes with language columns as `lerobot-annotate` does, and a score. The second has a NaN."""
    table = pq.read_table(write_source(directory) / DATA_FILE)
    columns = table.to_pydict()
    columns[ACTION][LENGTHS[0]][0] = float("nan")
    columns["language_persistent"] = [
        [{"role": "assistant", "content": f"step {index}", "style": "subtask", "timestamp": 0.0, "tool_calls": None}]
        for index in columns["episode_index"]
    ]
    event = {"role": "assistant", "tool_calls": [TOOL_CALL]}
    columns["language_events"] = [[event] if index == 1 else [] for index in columns["frame_index"]]
    columns["operator"] = [f"operator {index}" for index in columns["episode_index"]]
    pq.write_table(pa.table(columns), directory / DATA_FILE)

    def declare_text_features(info):
        info["tools"] = TOOLS
        for key, dtype in (
            ("language_persistent", "language"),
            ("language_events", "language"),
            ("operator", "string"),
        ):
            info["features"][key] = {"dtype": dtype, "shape": [1], "names": None}

    edit_json(directory / "meta/info.json", declare_text_features)
    identity = {"repo_id": "lab/source", "revision": "v3.0", "total_episodes": 3, "total_frames": sum(LENGTHS)}
    signal = {"description": "Progress", "greater_is_better": True}
    metadata = {
        "lerobot.scores.format": "lerobot.scores",
        "lerobot.scores.schema_version": "1",
        "lerobot.scores.dataset": json.dumps(identity),
        "lerobot.scores.info": json.dumps({"provenance": {}, "signals": {"sarm.progress": signal}}),
    }
    scores = {key: columns[key] for key in ("index", "episode_index", "frame_index")}
    (directory / "scores").mkdir()
    scores["sarm.progress"] = [index / 8 for index in columns["index"]]
    pq.write_table(pa.table(scores, metadata=metadata), directory / "scores/sarm.parquet")
    return directory


@pytest.fixture
def imported_directory(tmp_path):
    """The import of a dataset without annotations, followed by an annotated one."""
    sources = [write_source(tmp_path / "plain"), write_annotated_source(tmp_path / "annotated")]
    import_dataset(sources, ImportSettings(tmp_path / "out", worker_count=1))
    return tmp_path / "out"


def test_import_keeps_text_columns_on_their_rows(imported_directory):
    columns, info = pq.read_table(imported_directory / DATA_FILE).to_pydict(), open_dataset(imported_directory).info
    subtasks = [[entry["content"] for entry in row] for row in columns["language_persistent"]]
    assert subtasks == [[]] * 9 + [["step 0"]] * 3 + [["step 2"]] * 4
    assert [index for index, row in enumerate(columns["language_events"]) if row] == [10, 13]
    assert json.loads(columns["language_events"][10][0]["tool_calls"][0]) == TOOL_CALL
    assert columns["operator"][-1] == "operator 2"
    assert (info["features"]["language_events"]["dtype"], info["tools"]) == ("language", TOOLS)


def test_import_renumbers_scores_after_excluded_episode(imported_directory):
    assert pq.read_table(imported_directory / "scores/sarm.parquet").to_pydict() == {
        "index": list(range(9, 16)),
        "episode_index": [3] * 3 + [4] * 4,
        "frame_index": [0, 1, 2, 0, 1, 2, 3],
        "sarm.progress": [index / 8 for index in (0, 1, 2, 5, 6, 7, 8)],
    }


def test_import_excludes_corrupt_score_with_warning(tmp_path):
    source = write_annotated_source(tmp_path / "source")
    (source / "scores/broken.parquet").write_bytes(b"PAR1")
    report = import_dataset([source], ImportSettings(tmp_path / "out", worker_count=1))
    assert "Excluded: scores/broken.parquet" in report.warnings[-1]
    assert [path.name for path in (tmp_path / "out/scores").iterdir()] == ["sarm.parquet"]


@pytest.mark.lerobot
def test_stock_lerobot_loads_imported_language_and_scores(imported_directory):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.datasets.scores import load_episode_scores

    dataset = LeRobotDataset("local/out", root=imported_directory)
    assert dataset[13]["language_persistent"][0]["content"] == "step 2"
    assert dataset[13]["language_events"][0]["tool_calls"] == [TOOL_CALL]
    assert load_episode_scores(dataset, "sarm", 4, download=False)["sarm.progress"].tolist() == [5 / 8, 6 / 8, 7 / 8, 1]


def test_import_maps_openpi_keys(tmp_path):
    spec = replace(NUMERIC_SPEC, columns={"state": Column(("a", "b")), "actions": Column(("actions_0", "actions_1"))})
    values = {"state": np.ones((2, 2)), "actions": np.zeros((2, 2))}
    write_dataset(tmp_path / "source", [Episode("lift", 2, values, {})], spec, "v2.1")
    import_dataset([tmp_path / "source"], ImportSettings(tmp_path / "out", worker_count=1))
    dataset = open_dataset(tmp_path / "out")
    assert dataset.spec.columns == {STATE: Column(("a", "b")), ACTION: Column(("action_0", "action_1"))}
    assert dataset.frame(0, 0)[STATE].tolist() == [1, 1]


def test_map_droid_keys_joins_state_renames_cameras_and_retains_standard_keys():
    columns = {"joint_position": Column(("a", "b")), "gripper_position": Column(None), ACTION: Column(("a",))}
    spec = DatasetSpec(15, None, columns | {"actions": Column(None)}, {"wrist_image_left": SHAPE})
    values = {key: np.full((1, column.width), index) for index, (key, column) in enumerate(spec.columns.items())}
    spec, episode = apply_key_mapping(spec, Episode("", 1, values, {"wrist_image_left": []}), map_dataset_keys(spec))
    assert spec.columns[STATE].names == ("a", "b", "gripper_position")
    assert (episode.values[STATE].tolist(), episode.values[ACTION].tolist()) == ([[0, 0, 1]], [[2]])
    assert list(spec.cameras) == list(episode.clips) == ["observation.images.wrist_image_left"]


def test_map_keys_without_action_concatenates_its_parts():
    spec = DatasetSpec(15, None, dict.fromkeys((STATE, "action.left", "action.right"), Column(("a",))), {})
    assert map_dataset_keys(spec) == {ACTION: ("action.left", "action.right")}
