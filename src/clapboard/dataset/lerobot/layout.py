"""The file paths, limits and feature entries of a LeRobot dataset, shared by the writer and the reader."""

from collections.abc import Mapping
from typing import Any, Literal

from clapboard.dataset.model import CameraShape, Column, DatasetSpec

LeRobotVersion = Literal["v3.0", "v2.1"]

INFO_FILE = "meta/info.json"
STATS_FILE = "meta/stats.json"
# The `splits` key of info.json holds one range per split, but the held-out episodes of several tasks are scattered.
SPLITS_FILE = "meta/splits.json"
SPLITS_FORMAT_VERSION = 1

TASKS_FILE = "meta/tasks.parquet"
EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"
DATA_PATH_TEMPLATE = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH_TEMPLATE = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

V21_TASKS_FILE = "meta/tasks.jsonl"
V21_EPISODES_FILE = "meta/episodes.jsonl"
V21_EPISODE_STATS_FILE = "meta/episodes_stats.jsonl"
V21_DATA_PATH_TEMPLATE = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
V21_VIDEO_PATH_TEMPLATE = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
MODALITY_FILE = "meta/modality.json"

# LeRobot's defaults.
FILES_PER_CHUNK = 1000
MAX_DATA_FILE_MB = 100
MAX_VIDEO_FILE_MB = 200
BYTES_PER_MB = 1 << 20
# The largest difference that LeRobot accepts between a row's timestamp and its frame's.
TIMESTAMP_TOLERANCE_S = 1e-4

# The columns that LeRobot adds to every dataset's features.
INDEX_COLUMNS = {
    "timestamp": Column(None, "float32"),
    "frame_index": Column(None, "int64"),
    "episode_index": Column(None, "int64"),
    "index": Column(None, "int64"),
    "task_index": Column(None, "int64"),
}
# Keys of a camera's `info` block that LeRobot ignores when it merges, and uses to configure an encoder when it edits.
ENCODER_KEYS = frozenset(
    f"video.{key}" for key in ("g", "crf", "preset", "fast_decode", "video_backend", "extra_options")
)


def get_camera_name(key: str) -> str:
    """Return the feature `key` without its prefix: "wrist" for "observation.images.wrist"."""
    return key.removeprefix("observation.images.").removeprefix("observation.")


def normalize_fps(fps: float) -> float:
    """Return `fps` as an int if it has no fractional part, because parts of LeRobot require an integer rate."""
    return int(fps) if fps == int(fps) else fps


def build_feature_entries(spec: DatasetSpec, video_infos: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the `features` of info.json. `video_infos` has the `info` block of each camera.

    An entry in `spec.entries` replaces the generated one, except for its `ENCODER_KEYS`.
    """
    entries = {key: _build_column_entry(column) for key, column in spec.columns.items()}
    entries |= {key: _build_camera_entry(shape, video_infos[key]) for key, shape in spec.cameras.items()}
    entries |= {key: _build_column_entry(column) for key, column in INDEX_COLUMNS.items()}
    for key in entries.keys() & spec.entries.keys():
        entries[key] = dict(spec.entries[key])
        if key in spec.cameras:
            entries[key]["info"] = _merge_video_info(entries[key].get("info", {}), video_infos[key])
    return entries


def _merge_video_info(reference_info: dict[str, Any], actual_info: dict[str, Any]) -> dict[str, Any]:
    """Return `reference_info` with the encoder keys of `actual_info`, or `actual_info` if it has no other keys."""
    merged_info = {name: value for name, value in reference_info.items() if name not in ENCODER_KEYS}
    if not merged_info:
        return dict(actual_info)
    return merged_info | {name: value for name, value in actual_info.items() if name in ENCODER_KEYS}


def _build_column_entry(column: Column) -> dict[str, Any]:
    return {"dtype": column.dtype, "shape": [column.width], "names": list(column.names) if column.names else None}


def _build_camera_entry(shape: CameraShape, info: dict[str, Any]) -> dict[str, Any]:
    return {
        "dtype": "video",
        "shape": [shape.height, shape.width, 1 if shape.depth else 3],
        "names": ["height", "width", "channels"],
        "info": info,
    }
