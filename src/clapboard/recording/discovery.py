"""Finds the recordings under a path, and the files that make up each.

metadata.yaml is often missing or wrong, so a directory's content decides. No path in that file is ever followed.
Whether numbered files are the splits of one recording is decided by metadata or by the user, and is never guessed.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from clapboard.common.names import BAG_FILE_PATTERN
from clapboard.common.text import format_truncated_list
from clapboard.errors import ClapboardError, format_choices
from clapboard.recording.storage.split_metadata import (
    MAX_METADATA_BYTES,
    SplitMetadata,
    parse_listed_file_names,
    read_split_metadata,
)

METADATA_FILE_NAME = "metadata.yaml"
# The user creates one of these empty files beside numbered files that have no metadata, to state what they are.
ONE_RECORDING_FILE_NAME = "ONE_RECORDING"
SEPARATE_RECORDINGS_FILE_NAME = "SEPARATE_RECORDINGS"
# Numbers from this one up, of which no two are consecutive, are dates or times of day and not split numbers.
_MIN_TIMESTAMP_NUMBER = 10_000
_MAX_LISTED_NAMES = 20
# In the ABC data set, the second file only labels the subtasks of the first, and is not a recording.
_ABC_EPISODE_FILE_NAME, _ABC_ANNOTATION_FILE_NAME = "episode.mcap", "annotation.mcap"


class BagFiles(NamedTuple):
    """The files of one recording, in order."""

    paths: list[Path]
    # Messages for the user about files that are missing.
    warnings: list[str]


class _FileSeries(NamedTuple):
    """The bag files in one directory whose names differ only in their split number, in numeric order."""

    prefix: str
    paths: list[Path]


class _DirectoryListing(NamedTuple):
    directory: Path
    series: list[_FileSeries]
    # The file names in rosbag2's metadata.yaml; None if the directory has no such file.
    listed_names: tuple[str, ...] | None

    @property
    def is_named_after_files(self) -> bool:
        """Whether the directory's name is the prefix of its first series, as rosbag2 and Clapboard name them."""
        return self.series[0].prefix == self.directory.resolve().name


def find_recordings(paths: Iterable[Path | str]) -> list[Path]:
    """Return the path of each recording in `paths`: bag directories, bag files, or directories that contain them.

    A recording that is named twice is returned once. Raises ClapboardError if a path contains no recording.
    """
    by_real_path: dict[Path, Path] = {}
    for path in map(Path, paths):
        path = require_bag_path(path)
        recordings = _search_directory(path, set()) if path.is_dir() else [path]
        if not recordings:
            raise _build_no_recording_error(path)
        for recording in recordings:
            by_real_path.setdefault(recording.resolve(), recording)
    return [
        path
        for real_path, path in by_real_path.items()
        if not (real_path.parent in by_real_path and _is_split_of_parent(real_path))
    ]


def require_bag_path(path: Path) -> Path:
    """Return `path`, or its directory if it is a metadata.yaml. Raises unless it is an existing file or directory."""
    if not path.exists():
        sibling_names = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
        advice = format_choices(path.name, sibling_names, f"names in {path.parent}") if sibling_names else ""
        raise ClapboardError(f"{path} does not exist.", advice)
    if not path.is_dir() and not path.is_file():
        raise ClapboardError(f"{path} is neither a file nor a directory.")
    return path.parent if path.name == METADATA_FILE_NAME else path


def find_bag_files(path: Path) -> BagFiles:
    """Return the files of the recording at `path`. Raises ClapboardError if it holds no recording, or several."""
    if not path.is_dir():
        return BagFiles([path], [])
    listing = _list_directory(path)
    if not listing.series:
        nested_recordings = [recording for recording in _search_directory(path, set()) if recording != path]
        if not nested_recordings:
            raise _build_no_recording_error(path)
        if len(nested_recordings) > 1:
            raise _build_multiple_recordings_error(path, nested_recordings)
        return find_bag_files(nested_recordings[0])
    splits = _find_splits(listing)
    if splits is None:
        raise _build_multiple_recordings_error(path, _search_directory(path, set()))
    for split_path in splits:
        _require_no_external_link(split_path)
    warnings = []
    if missing_names := _find_missing_splits(splits, listing.listed_names or ()):
        warnings.append(f"{path} lacks {', '.join(missing_names)}, so part of the recording is missing.")
    return BagFiles(splits, warnings)


def make_natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares runs of digits as numbers, so that `take_2` precedes `take_10`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]{1,30})|([^0-9]+)", name)]


def _search_directory(directory: Path, visited: set[Path]) -> list[Path]:
    """Return the recordings at or below `directory`, in natural order. `visited` guards against link cycles."""
    if (real_path := directory.resolve()) in visited:
        return []
    visited.add(real_path)
    listing = _list_directory(directory)
    splits = _find_splits(listing)
    has_metadata = listing.listed_names is not None
    if splits and has_metadata:
        return [directory]
    child_names = [entry.name for entry in os.scandir(directory) if entry.is_dir() and not entry.name.startswith(".")]
    recordings = []
    for name in sorted(child_names, key=make_natural_sort_key):
        recordings += _search_directory(directory / name, visited)
    if has_metadata and not listing.series and not recordings:
        return [directory]  # A bag whose files are missing. Opening it reports that.
    file_paths = [path for series in listing.series for path in series.paths]
    if splits and (len(file_paths) > 1 or listing.is_named_after_files):
        recordings.append(directory)
    else:
        recordings += map(_require_no_external_link, file_paths)
    return sorted(recordings, key=lambda path: list(map(make_natural_sort_key, path.relative_to(directory).parts)))


def _list_directory(directory: Path) -> _DirectoryListing:
    """Return the bag files in `directory`, grouped by prefix and extension, and the names in its metadata file."""
    names = {
        entry.name for entry in os.scandir(directory) if BAG_FILE_PATTERN.fullmatch(entry.name) and entry.is_file()
    }
    # Hidden files count only if there are no others: a recording made in a hidden directory has hidden file names.
    # The "._" files that macOS adds are never bags.
    names = {name for name in names if not name.startswith(".")} or {
        name for name in names if not name.startswith("._")
    }
    if _ABC_EPISODE_FILE_NAME in names:
        names.discard(_ABC_ANNOTATION_FILE_NAME)
    paths_by_prefix_and_extension = defaultdict(list)
    for name in sorted(names, key=make_natural_sort_key):
        # Playing a compressed bag leaves a decompressed, possibly incomplete, file beside each compressed one.
        if (match := BAG_FILE_PATTERN.fullmatch(name)) and f"{name}.zstd" not in names:
            paths_by_prefix_and_extension[match[1], match[3].lower()].append(directory / name)
    series = [_FileSeries(prefix, paths) for (prefix, _), paths in paths_by_prefix_and_extension.items()]
    return _DirectoryListing(directory, series, _read_listed_names(directory / METADATA_FILE_NAME))


def _read_listed_names(metadata_path: Path) -> tuple[str, ...] | None:
    if metadata_path.is_symlink() or not metadata_path.is_file():
        return None
    with metadata_path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_METADATA_BYTES)
    return parse_listed_file_names(text) if "rosbag2_bagfile_information" in text else None


def _find_splits(listing: _DirectoryListing) -> list[Path] | None:
    """Return the directory's bag files if they form one recording, or None if they form several or there are none.

    Raises ClapboardError if neither metadata nor the user says what a series of numbered files is.
    """
    listed_names = set(listing.listed_names or ())
    listed_series = [series for series in listing.series if not listed_names.isdisjoint(_list_file_names(series))]
    if listed_series and all(
        listed_names.issuperset(_list_file_names(series)) or _is_one_recording(series) for series in listed_series
    ):
        return [path for series in listed_series for path in series.paths]
    if len(listing.series) == 1:
        return listing.series[0].paths if _is_one_recording(listing.series[0]) else None
    for series in listing.series:
        if len(series.paths) > 1 and _is_one_recording(series):
            raise ClapboardError(
                f"{_format_series(series)} are the splits of one recording, but that directory holds other bags too.",
                "Move them to a directory of their own.",
            )
    return None


def _is_one_recording(series: _FileSeries) -> bool:
    """Return whether `series` is one recording. Raises ClapboardError if neither metadata nor the user says."""
    numbers = [number for number in map(_parse_split_number, series.paths) if number >= 0]
    if len(numbers) < 2:
        return len(series.paths) == 1
    if (is_split := _evaluate_split_metadata(series)) is not None:
        return is_split
    directory = series.paths[0].parent
    joining_path, separating_path = directory / ONE_RECORDING_FILE_NAME, directory / SEPARATE_RECORDINGS_FILE_NAME
    if joining_path.exists() != separating_path.exists():
        return joining_path.exists()
    if joining_path.exists():
        raise ClapboardError(f"{joining_path} contradicts {separating_path}.", "Delete one of them.")
    if numbers[0] >= _MIN_TIMESTAMP_NUMBER and all(second - first > 1 for first, second in pairwise(numbers)):
        return False
    raise ClapboardError(
        f"No metadata says whether {_format_series(series)} are separate recordings or the splits of one.",
        "If they are separate, name the files instead of their directory, or run "
        f"`touch {shlex.quote(str(separating_path))}`. If they are one recording, run "
        f"`touch {shlex.quote(str(joining_path))}`.",
    )


def _evaluate_split_metadata(series: _FileSeries) -> bool | None:
    """Return whether the files' own metadata makes `series` one recording, or None if it does not say."""
    names, metadata = _list_file_names(series), [_read_split_metadata_or_empty(path) for path in series.paths]
    clapboard_records = {split.clapboard_record for split in metadata if split.clapboard_record}
    has_second_start = any(split.is_first_split(name) for name, split in zip(names, metadata[1:], strict=False))
    if has_second_start or len(clapboard_records) > 1:
        return False
    # A power failure can leave the last split without its metadata, but not without the recorder's name for it.
    if all(split.clapboard_record for split in metadata) or any(
        split.recorded_name == series.prefix for split in metadata
    ):
        return True
    last_listed_names = set(metadata[-1].listed_file_names)
    if len(last_listed_names) > 1 and last_listed_names.issuperset(names[:-1]):
        return True
    return all(split.is_continuation_of(previous) for previous, split in pairwise(metadata)) or None


def _list_file_names(series: _FileSeries) -> list[str]:
    """Return the names of the files of `series`, as rosbag2's metadata lists them."""
    return [_strip_zstd_suffix(path.name) for path in series.paths]


def _format_series(series: _FileSeries) -> str:
    return f"{series.paths[0].name} to {series.paths[-1].name} in {series.paths[0].parent}"


def _read_split_metadata_or_empty(path: Path) -> SplitMetadata:
    """Errors are ignored here, because opening the file reports them."""
    try:
        return read_split_metadata(_require_no_external_link(path))
    except ClapboardError:
        return SplitMetadata()


def _find_missing_splits(paths: list[Path], listed_names: tuple[str, ...]) -> list[str]:
    """Return the names that metadata.yaml lists and `paths` lacks, or else the gaps in the numbering of `paths`."""
    present_names = {_strip_zstd_suffix(path.name) for path in paths}
    # If no listed name is present, the files were renamed and the list does not apply.
    if not present_names.isdisjoint(listed_names) and not present_names.issuperset(listed_names):
        return [name for name in listed_names if name not in present_names]
    numbers = map(_parse_split_number, paths)
    return [f"split {number + 1}" for number, next_number in pairwise(numbers) if next_number > number + 1]


def _is_split_of_parent(path: Path) -> bool:
    splits = _find_splits(_list_directory(path.parent))
    return splits is not None and path in splits


def _require_no_external_link(path: Path) -> Path:
    """Return `path`, or raise if it is a symbolic link to a file outside its directory."""
    if path.is_symlink() and not path.resolve().is_relative_to(path.parent.resolve()):
        raise ClapboardError(
            f"{path} is a link to a file outside its directory, and is not followed.",
            "To read it, name the file itself.",
        )
    return path


def _parse_split_number(path: Path) -> int:
    """Return the N of `name_N.mcap`, or -1 if the name has no number."""
    match = BAG_FILE_PATTERN.fullmatch(path.name)
    return int(match[2]) if match and match[2] else -1


def _strip_zstd_suffix(name: str) -> str:
    return re.sub(r"\.zstd?$", "", name)


def _build_no_recording_error(directory: Path) -> ClapboardError:
    names = sorted(entry.name for entry in directory.iterdir())
    content = f"It contains: {format_truncated_list(names, _MAX_LISTED_NAMES)}." if names else "It is empty."
    return ClapboardError(f"There is no recording (.mcap, .db3 or .bag) in {directory}.", content)


def _build_multiple_recordings_error(directory: Path, recordings: list[Path]) -> ClapboardError:
    names = format_truncated_list((path.relative_to(directory) for path in recordings), _MAX_LISTED_NAMES)
    return ClapboardError(f"{directory} contains {len(recordings)} recordings.", f"Name one of them: {names}.")
