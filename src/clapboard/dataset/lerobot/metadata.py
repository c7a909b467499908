"""Parses the meta/ directory of a LeRobot dataset. No data file or video is opened, so nothing is verified."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from string import Formatter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.common.text import format_truncated_list
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.lerobot import layout
from clapboard.dataset.model import MAX_CHANNEL_COUNT, CameraShape, Column, DatasetSpec
from clapboard.dataset.video.pixel_levels import is_depth_video
from clapboard.errors import ClapboardError, require_known_version

READABLE_VERSIONS = ("v3.0", "v2.1", "v2.0")
CAMERA_DTYPES = ("video", "image")
NUMERIC_DTYPE_PREFIXES = ("float", "int", "uint", "bool")
# These two bound the memory that corrupt metadata can make the reader allocate.
MAX_VALUES_PER_ROW = 1 << 22
MAX_FORMAT_SPEC_LENGTH = len("010d")
MAX_LISTED_DATASETS = 10


@dataclass(frozen=True)
class VideoSpan:
    """The interval of the video file at `path` that holds one camera of one episode."""

    path: Path
    from_s: float
    to_s: float


@dataclass(frozen=True)
class EpisodeEntry:
    """What the metadata states about one episode."""

    # The stored `episode_index`. In a valid dataset it equals the entry's index in `Dataset.entries`.
    index: int
    length: int
    tasks: tuple[str, ...]
    data_path: Path
    # The half-open range of the episode's values in the `index` column.
    from_index: int
    to_index: int
    # By feature key.
    videos: dict[str, VideoSpan]


def read_info(dataset_directory: Path) -> dict[str, Any]:
    """Return the content of meta/info.json. Raises ClapboardError unless it has a readable version and a valid fps."""
    path = dataset_directory / layout.INFO_FILE
    if not dataset_directory.is_dir():
        raise ClapboardError(
            f"{dataset_directory} is not a directory.", advice="Give the directory of a dataset on this machine."
        )
    if not path.exists():
        advice = "Give the directory that holds meta/ and data/."
        if nested := sorted(str(match.parents[1]) for match in dataset_directory.glob(f"*/{layout.INFO_FILE}")):
            advice = f"It contains these datasets: {format_truncated_list(nested, MAX_LISTED_DATASETS)}."
        raise ClapboardError(f"{dataset_directory} is not a LeRobot dataset: it has no {layout.INFO_FILE}.", advice)
    with translate_read_errors(path):
        info: dict[str, Any] = json.loads(path.read_bytes())
        if info["codebase_version"] not in READABLE_VERSIONS:
            raise ClapboardError(
                f"{dataset_directory} is a LeRobot {info['codebase_version']} dataset, and this Clapboard reads "
                f"{', '.join(READABLE_VERSIONS)}.",
                advice="Convert it with LeRobot, or upgrade Clapboard.",
            )
        if not isinstance(info["fps"], int | float) or not 0 < info["fps"] < math.inf:
            raise ValueError(f"fps is {info['fps']!r}, not a positive number")
    return info


def parse_spec(dataset_directory: Path, info: dict[str, Any]) -> DatasetSpec:
    """Return the spec that `info` describes. `dataset_directory` is used only in error messages.

    Matrices are flattened, values without names are numbered, and text features are omitted.
    """
    columns, cameras, codecs = {}, {}, set()
    with translate_read_errors(dataset_directory / layout.INFO_FILE):
        for key, entry in info["features"].items():
            if entry["dtype"] in CAMERA_DTYPES:
                cameras[key] = _parse_camera_shape(entry)
                codecs.add(get_video_info(entry).get("video.codec"))
            elif entry["dtype"].startswith(NUMERIC_DTYPE_PREFIXES) and key not in layout.INDEX_COLUMNS:
                width = math.prod(map(int, entry["shape"]))
                if not 0 < width <= MAX_VALUES_PER_ROW:
                    raise ValueError(f"{key} has the shape {entry['shape']}")
                default_names = generate_value_names(key, width) if width > 1 else None
                columns[key] = Column(parse_value_names(entry) or default_names, entry["dtype"])
    return DatasetSpec(info["fps"], info.get("robot_type"), columns, cameras, "av1" if "av1" in codecs else "h264")


def generate_value_names(key: str, width: int) -> tuple[str, ...]:
    """Return `width` numbered names: state_0, state_1 and so on for the feature "observation.state"."""
    return tuple(f"{key.rpartition('.')[2]}_{index}" for index in range(width))


def parse_value_names(entry: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the names in a feature `entry` of info.json, or None unless there is exactly one per value.

    Datasets store them as a list, a list of lists, a dict of lists, or a dict from name to index.
    """
    names = entry.get("names")
    if isinstance(names, dict):
        names = list(names.values()) if all(isinstance(group, list) for group in names.values()) else list(names)
    if not isinstance(names, list):
        return None
    flat_names = [name for group in names for name in (group if isinstance(group, list) else [group])]
    return tuple(map(str, flat_names)) if len(flat_names) == math.prod(entry["shape"]) else None


def get_video_info(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the `info` block of a camera's feature `entry`. Older datasets call it `video_info`."""
    return dict(entry.get("info") or entry.get("video_info") or {})


def _parse_camera_shape(entry: dict[str, Any]) -> CameraShape:
    height, width, channels = [*map(int, entry["shape"]), 1][:3]
    is_channels_first = height <= MAX_CHANNEL_COUNT < channels
    if is_channels_first:
        height, width = width, channels
    return CameraShape(width, height, is_depth_video(get_video_info(entry)))


def read_tasks(dataset_directory: Path, info: dict[str, Any]) -> dict[int, str]:
    """Return the text of each task by its `task_index`."""
    if info["codebase_version"] != "v3.0":
        path = dataset_directory / layout.V21_TASKS_FILE
        with translate_read_errors(path):
            return {int(line["task_index"]): str(line["task"] or "") for line in iter_json_lines(path)}
    path = dataset_directory / layout.TASKS_FILE
    with translate_read_errors(path):
        table = read_parquet(path)
        # LeRobot 0.4 leaves the pandas index unnamed.
        texts = table["task" if "task" in table.column_names else "__index_level_0__"].to_pylist()
        return {int(index): text or "" for index, text in zip(table["task_index"].to_pylist(), texts, strict=True)}


def read_episode_entries(dataset_directory: Path, info: dict[str, Any]) -> list[EpisodeEntry]:
    """Return the metadata of every episode. A path that leads outside the dataset is an error."""
    with translate_read_errors(dataset_directory / layout.INFO_FILE):
        video_keys = [key for key, entry in info["features"].items() if entry["dtype"] == "video"]
        _validate_path_template(info["data_path"])
        if video_keys:
            _validate_path_template(info["video_path"])
    if info["codebase_version"] != "v3.0":
        with translate_read_errors(dataset_directory / layout.V21_EPISODES_FILE):
            return list(_iter_v21_entries(dataset_directory, info, video_keys))
    entries = []
    for path in find_episode_files(dataset_directory):
        with translate_read_errors(path):
            rows = read_parquet(path, include_stats=False).to_pylist()
            entries += [_parse_v3_entry(dataset_directory, info, video_keys, row) for row in rows]
    return entries


def find_episode_files(dataset_directory: Path) -> list[Path]:
    """Return the v3.0 episode metadata files in order. If there are none, return the path that the first would have."""
    paths = sorted(
        path for path in dataset_directory.glob("meta/episodes/*/*.parquet") if not path.name.startswith(".")
    )
    return paths or [dataset_directory / layout.EPISODES_FILE]


def _parse_v3_entry(
    dataset_directory: Path, info: dict[str, Any], video_keys: list[str], row: dict[str, Any]
) -> EpisodeEntry:
    """Parse one `row` of the episode metadata table."""

    def format_path(template: str, column_prefix: str, video_key: str = "") -> Path:
        chunk_index, file_index = int(row[f"{column_prefix}/chunk_index"]), int(row[f"{column_prefix}/file_index"])
        relative_path = template.format(video_key=video_key, chunk_index=chunk_index, file_index=file_index)
        return _join_dataset_path(dataset_directory, relative_path)

    videos = {
        key: VideoSpan(
            format_path(info["video_path"], f"videos/{key}", key),
            float(row[f"videos/{key}/from_timestamp"]),
            float(row[f"videos/{key}/to_timestamp"]),
        )
        for key in video_keys
    }
    return EpisodeEntry(
        index=int(row["episode_index"]),
        length=int(row["length"]),
        tasks=_parse_episode_tasks(row),
        data_path=format_path(info["data_path"], "data"),
        from_index=int(row["dataset_from_index"]),
        to_index=int(row["dataset_to_index"]),
        videos=videos,
    )


def _iter_v21_entries(dataset_directory: Path, info: dict[str, Any], video_keys: list[str]) -> Iterator[EpisodeEntry]:
    """Yield the entries of meta/episodes.jsonl in order of `episode_index`."""
    from_index = 0
    rows = iter_json_lines(dataset_directory / layout.V21_EPISODES_FILE)
    for row in sorted(rows, key=lambda row: int(row["episode_index"])):
        index, length = int(row["episode_index"]), int(row["length"])
        fields = {"episode_index": index, "episode_chunk": index // info.get("chunks_size", layout.FILES_PER_CHUNK)}
        videos = {}
        for key in video_keys:
            video_path = _join_dataset_path(dataset_directory, info["video_path"].format(video_key=key, **fields))
            videos[key] = VideoSpan(video_path, 0.0, length / info["fps"])
        data_path = _join_dataset_path(dataset_directory, info["data_path"].format(**fields))
        yield EpisodeEntry(index, length, _parse_episode_tasks(row), data_path, from_index, from_index + length, videos)
        from_index += length


def _parse_episode_tasks(row: dict[str, Any]) -> tuple[str, ...]:
    tasks = row.get("tasks") or ()
    return (tasks,) if isinstance(tasks, str) else tuple(str(task or "") for task in tasks)


def _validate_path_template(template: str) -> None:
    """Raise ValueError if formatting `template` could access attributes or pad a field to an arbitrary width."""
    for _, field_name, format_spec, _ in Formatter().parse(template):
        if field_name is not None and (
            not field_name.isidentifier() or len(format_spec or "") > MAX_FORMAT_SPEC_LENGTH
        ):
            raise ValueError(f"'{template}' is not a path template")


# Many episodes share a file, and constructing a Path is slow.
@lru_cache(maxsize=64)
def _join_dataset_path(dataset_directory: Path, relative_path: str) -> Path:
    """Return `dataset_directory / relative_path`. Raises ValueError if that would be outside the directory."""
    path = PurePosixPath(relative_path)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"it points to {relative_path}, outside the dataset")
    return dataset_directory / relative_path


def read_held_out_indices(dataset_directory: Path, info: dict[str, Any], episode_count: int) -> frozenset[int]:
    """Return the held-out episodes in meta/splits.json or, without that file, in each split of `info` but "train"."""
    path = dataset_directory / layout.SPLITS_FILE
    if path.exists():
        with translate_read_errors(path):
            splits = json.loads(path.read_bytes())
            require_known_version(splits["format_version"], layout.SPLITS_FORMAT_VERSION, str(path))
            return frozenset(index for index in map(int, splits["val"]) if index < episode_count)
    split_ranges = info.get("splits")
    if not isinstance(split_ranges, dict) or "train" not in split_ranges:
        return frozenset()
    indices: set[int] = set()
    for name, split_range in split_ranges.items():
        start, _, stop = str(split_range).partition(":")
        if name != "train" and start.isdecimal() and stop.isdecimal():
            indices.update(range(int(start), min(int(stop), episode_count)))
    return frozenset(indices)


def iter_json_lines(path: Path) -> Iterator[Any]:
    """Yield the JSON value on each non-blank line of the file. Raises ValueError with the number of an invalid line."""
    with path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {line_number} is not one JSON object ({error.msg})") from None


def read_parquet(path: Path, *, include_stats: bool = True) -> pa.Table:
    """Read a Parquet file on the calling thread. Without `include_stats`, columns under "stats/" are skipped."""
    with path.open("rb") as file:
        parquet_file = pq.ParquetFile(file)
        columns = [name for name in parquet_file.schema_arrow.names if include_stats or not name.startswith("stats/")]
        return parquet_file.read(columns, use_threads=False)
