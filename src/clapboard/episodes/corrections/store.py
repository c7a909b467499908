"""Find, load and save the corrections of a recording, whatever it is now called.

A bag directory contains its corrections file, and a single bag file has one beside it. The file stores the recording's
fingerprint, so a recording without a file of its own can use that of a neighbor: an earlier name, or a copy.
"""

import glob
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from clapboard.common.files.identity import FileIdentity
from clapboard.common.files.lock import lock_path
from clapboard.episodes.corrections.file import (
    Corrections,
    CorrectionsFile,
    build_save_error,
    read_corrections_file,
    write_corrections_file,
)
from clapboard.errors import ClapboardError
from clapboard.recording.discovery import METADATA_FILE_NAME, find_bag_files
from clapboard.recording.identity import Fingerprint, compute_fingerprint, is_same_recording
from clapboard.recording.reader import Recording, open_recording

CORRECTIONS_SUFFIX = ".corrections.json"
# The name of the file inside a bag directory.
INNER_FILE_NAME = f"clapboard{CORRECTIONS_SUFFIX}"
# A directory's scan is reused for this many times its duration. Scanning per recording would take quadratic time.
_SCAN_LIFETIME_RATIO = 20
_MAX_CACHED_FINGERPRINTS = 4096


class _StoredFile(NamedTuple):
    """A valid corrections file, and the receive times that it refers to."""

    path: Path
    identity: FileIdentity
    start_ns: int
    end_ns: int

    def overlaps_recording(self, recording: Recording) -> bool:
        return self.start_ns <= recording.end_ns and self.end_ns >= recording.start_ns


class _DirectoryScan(NamedTuple):
    expiry_monotonic_s: float
    files: dict[Path, _StoredFile]


_scans: dict[Path, _DirectoryScan] = {}


def get_corrections_path(recording_path: Path) -> Path:
    """Return the default path of a recording's corrections file. A file in a bag directory has the directory's."""
    path = _resolve_bag_path(recording_path)
    # Users protect recordings by making their directories read-only.
    is_inside = path.is_dir() and (os.access(path, os.W_OK) or (path / INNER_FILE_NAME).exists())
    return path / INNER_FILE_NAME if is_inside else _get_sibling_path(path)


def find_corrections_path(recording: Recording) -> Path | None:
    """Return the corrections file that applies to `recording`: its own, or else a neighbor's. None if there is none.

    Raises ClapboardError if two files with different content apply, or if it is unclear whether one does.
    """
    bag_path = _resolve_bag_path(recording.path)
    primary_paths = [path for path in _list_primary_paths(bag_path) if path.exists()]
    matches = [path for path in primary_paths if _accepts_recording(read_corrections_file(path), recording)]
    if not matches:
        neighbors = [file.path for file in _scan_directory(bag_path.parent) if file.overlaps_recording(recording)]
        matches = [path for path in neighbors if path not in primary_paths and _is_file_of(path, recording)]
    if primary_paths and not matches:
        raise ClapboardError(
            f"{primary_paths[0]} was saved for another recording than {recording.path}.",
            "Move it to that recording. To apply it to this one, remove its `recording` key.",
        )
    return _select_path(matches, recording)


def load_corrections(recording: Recording) -> Corrections:
    """Return the corrections of `recording`, which equal `Corrections()` if it has no file."""
    return select_corrections([recording])


def select_corrections(copies: Sequence[Recording]) -> Corrections:
    """Return the corrections of several `copies` of one recording. Raises ClapboardError if their files differ."""
    path = _select_path([path for path in map(find_corrections_path, copies) if path], copies[0])
    return read_corrections_file(path).to_corrections() if path else Corrections()


def save_corrections(recording: Recording, corrections: Corrections) -> Path:
    """Write `corrections` with the fingerprint of `recording`, and return the path.

    This replaces the file that applied before, even one under an earlier name, unless another copy owns that.
    """
    bag_path, previous_path = _resolve_bag_path(recording.path), find_corrections_path(recording)
    path = get_corrections_path(bag_path)
    primary_paths = [primary_path for primary_path in _list_primary_paths(bag_path) if primary_path.exists()]
    replaced_paths = {
        primary_path
        for primary_path in primary_paths
        if _accepts_recording(read_corrections_file(primary_path), recording)
    }
    if previous_path and not _get_owner_path(previous_path).exists():
        replaced_paths.add(previous_path)
    # After two recordings have exchanged names, the default path holds the other one's corrections.
    if previous_path and path.exists() and path not in replaced_paths:
        path = previous_path
    write_corrections_file(path, corrections, compute_fingerprint(recording))
    for replaced_path in replaced_paths - {path}:
        replaced_path.unlink(missing_ok=True)
    _scans.clear()
    return path


def save_shared_corrections(copies: Sequence[Recording], corrections: Corrections) -> None:
    """Save `corrections` for the first of several `copies` of one recording, and for each other that has a file."""
    save_corrections(copies[0], corrections)
    for copy in copies[1:]:
        if any(path.exists() for path in _list_primary_paths(_resolve_bag_path(copy.path))):
            save_corrections(copy, corrections)


@contextmanager
def lock_corrections(recording_path: Path) -> Iterator[None]:
    """Exclude other processes that edit the recording's corrections, for the duration of the block."""
    path = get_corrections_path(recording_path)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_path(path))
        except OSError as error:
            raise build_save_error(path, error) from None
        yield


def check_corrections_files(argument_paths: Iterable[Path | str], recording_paths: Sequence[Path]) -> list[str]:
    """Return a warning for each corrections file that has lost its recording, and that no other recording uses.

    The search covers the directories in `argument_paths`, and the parent of each path in both arguments.
    Raises ClapboardError if such a file belongs to one of `recording_paths` but is too far away to be applied.
    """
    bag_paths = set(map(_resolve_bag_path, recording_paths))
    directories = {path.parent for path in bag_paths}
    for argument_path in (Path(path).resolve() for path in argument_paths):
        directories.update([argument_path.parent], (Path(directory) for directory, _, _ in os.walk(argument_path)))
    paths = sorted(path for directory in directories for path in directory.glob(f"*{CORRECTIONS_SUFFIX}"))
    orphan_paths = [path for path in paths if _is_orphan(path)]
    if not orphan_paths:
        return []
    unused_files = {path: _read_stored_file(path) for path in orphan_paths}
    for recording_path in recording_paths:
        try:
            recording = open_recording(recording_path)
        except ClapboardError:
            continue  # The caller reports this when it opens the recording.
        for path, file in list(unused_files.items()):
            if file and file.overlaps_recording(recording) and _is_file_of(path, recording):
                applied_path = find_corrections_path(recording)
                if applied_path is None:
                    raise ClapboardError(
                        f"{path} has the corrections of {recording.path}, which has been moved away from it.",
                        f"Move the file to {get_corrections_path(recording.path)}, or delete it.",
                    )
                _select_path([applied_path, path], recording)
                del unused_files[path]
    return [
        f"{path} matches none of these recordings, and was not applied. If its recording was moved, move it too."
        for path in unused_files
    ]


def _resolve_bag_path(recording_path: Path) -> Path:
    path = recording_path.resolve()
    return path.parent if path.is_file() and (path.parent / METADATA_FILE_NAME).is_file() else path


def _get_sibling_path(bag_path: Path) -> Path:
    return bag_path.with_name(bag_path.name + CORRECTIONS_SUFFIX)


def _list_primary_paths(bag_path: Path) -> list[Path]:
    """Return the corrections paths that belong to `bag_path` by name. 0.1.0 also stored a directory's beside it."""
    return list(dict.fromkeys([get_corrections_path(bag_path), _get_sibling_path(bag_path)]))


def _get_owner_path(path: Path) -> Path:
    """Return the path of the recording that the corrections file `path` is named after, or is inside."""
    return path.parent if path.name == INNER_FILE_NAME else path.parent / path.name.removesuffix(CORRECTIONS_SUFFIX)


def _is_orphan(path: Path) -> bool:
    """Return whether the recording that `path` was saved for is gone. The "._" files of macOS never had one."""
    if path.name == INNER_FILE_NAME:
        with suppress(ClapboardError):
            return not find_bag_files(path.parent).paths
        return True
    return not path.name.startswith("._") and not _get_owner_path(path).exists()


def _accepts_recording(file: CorrectionsFile, recording: Recording) -> bool:
    """Return whether `file` has the fingerprint of `recording`, or none."""
    return file.recording is None or is_same_recording(file.recording, compute_fingerprint(recording))


def _is_file_of(path: Path, recording: Recording) -> bool:
    """Return whether the file at `path`, whose times overlap `recording` but whose name differs, belongs to it.

    Raises ClapboardError if the file has no fingerprint and nothing else decides.
    """
    if not path.exists():
        return False
    file, owner_path = read_corrections_file(path), _get_owner_path(path)
    if file.recording:
        return _accepts_recording(file, recording)
    if owner_path.exists():
        fingerprint = _read_fingerprint(owner_path, FileIdentity.from_path(owner_path))
        return fingerprint is not None and is_same_recording(fingerprint, compute_fingerprint(recording))
    # The files of a renamed bag directory keep its original name.
    if recording.path.is_dir() and re.match(rf"{re.escape(owner_path.name)}_\d+\.", recording.files[0].name):
        return True
    if any(owner_path.parent.glob(f"*/{glob.escape(owner_path.name)}_0.*")):
        return False
    raise ClapboardError(
        f"{path} has no recording named {owner_path.name}, and its times lie within {recording.path}.",
        f"If that is its recording, move it to {get_corrections_path(recording.path)}. Otherwise move it to its "
        "own recording, or delete it.",
    )


def _select_path(paths: Sequence[Path], recording: Recording) -> Path | None:
    """Return the first of `paths`, which all apply to `recording`. Raises ClapboardError if their content differs."""
    for path in paths[1:]:
        if read_corrections_file(path).to_corrections() != read_corrections_file(paths[0]).to_corrections():
            raise ClapboardError(
                f"{paths[0]} and {path} have different corrections for one recording, {recording.path}.",
                "Delete the outdated file, or merge their entries into one.",
            )
    return paths[0] if paths else None


def _scan_directory(directory: Path) -> Iterable[_StoredFile]:
    """Return the valid corrections files of the recordings in `directory`."""
    start_s, previous = time.monotonic(), _scans.get(directory, _DirectoryScan(0, {}))
    if start_s < previous.expiry_monotonic_s:
        return previous.files.values()
    identities = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_dir() or entry.name.endswith(CORRECTIONS_SUFFIX):
                    path = Path(entry.path, INNER_FILE_NAME) if entry.is_dir() else Path(entry.path)
                    identities[path] = FileIdentity.from_path(path)
    expiry_s = start_s + (time.monotonic() - start_s) * _SCAN_LIFETIME_RATIO
    files = {}
    for path, identity in sorted(identities.items()):
        cached = previous.files.get(path)
        if file := cached if cached and cached.identity == identity else _read_stored_file(path):
            files[path] = file
    _scans[directory] = _DirectoryScan(expiry_s, files)
    return files.values()


def _read_stored_file(path: Path) -> _StoredFile | None:
    """Return the identity and time span of the corrections file `path`, or None if it is invalid or has no time.

    An invalid file is reported only when its own recording is opened.
    """
    try:
        identity, file = FileIdentity.from_path(path), read_corrections_file(path)
    except (ClapboardError, OSError):
        return None
    if file.recording:
        return _StoredFile(path, identity, file.recording.start_ns, file.recording.end_ns)
    times_ns = [
        time_ns for entry in file.takes for time_ns in entry.was_ns or (entry.start_ns, entry.end_ns) if time_ns
    ]
    return _StoredFile(path, identity, min(times_ns), max(times_ns)) if times_ns else None


@lru_cache(maxsize=_MAX_CACHED_FINGERPRINTS)
def _read_fingerprint(recording_path: Path, _file_identity: FileIdentity) -> Fingerprint | None:
    """Return the recording's fingerprint, or None if it is unreadable. `_file_identity` only keys the cache."""
    try:
        return compute_fingerprint(open_recording(recording_path))
    except ClapboardError:
        return None
