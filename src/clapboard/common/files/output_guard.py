"""The guard that every command calls before it writes a path of the user's choice, so that no other data is lost.

An output may be new or empty, or may replace an earlier output of its own kind. It never replaces one of the command's
inputs, a recording, a corrections file or a rig.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from clapboard.common.names import BAG_FILE_PATTERN
from clapboard.errors import ClapboardError

NEW_DIRECTORY_ADVICE = "Choose a new or empty directory."
NEW_FILE_ADVICE = "Choose another name, or delete the file."
# A file's kind is recognized from this much of each of its ends.
_SIGNATURE_SEARCH_BYTES = 64 * 1024


class FileKind(NamedTuple):
    """A kind of file, recognized by its content."""

    # A regular expression that matches near the start or the end of such a file.
    signature: bytes
    # For the error message, such as "a report".
    description: str

    def matches_file(self, path: Path) -> bool:
        """Return whether the regular file at `path` is of this kind."""
        with path.open("rb") as file:
            content = file.read(_SIGNATURE_SEARCH_BYTES)
            file.seek(max(len(content), path.stat().st_size - _SIGNATURE_SEARCH_BYTES))
            return re.search(self.signature, content + file.read(), re.MULTILINE) is not None


_RIG_FILE = FileKind(rb"^(?:\xef\xbb\xbf)?[\"']?features[\"']?\s*:", "a rig")


class ReplaceableContent(NamedTuple):
    """The one kind of non-empty directory that a command may replace."""

    # A relative path that only such a directory contains.
    marker_file: str
    # For the error message, such as "a LeRobot dataset".
    description: str
    # The top-level names that belong to that content, besides hidden ones. None means that every name does.
    entry_names: Collection[str] | None = None


def validate_output_file(path: Path, replaceable: FileKind | None = None) -> None:
    """Raise ClapboardError unless a file can be written at `path`, which is absent, empty or of kind `replaceable`."""
    if path.is_dir():
        raise ClapboardError(f"{path} is a directory.", "Give the name of a file.")
    if path.exists() and not (path.is_file() and not path.stat().st_size):
        if replaceable is None:
            raise ClapboardError(f"{path} exists, and is never overwritten.", NEW_FILE_ADVICE)
        if not path.is_file() or not replaceable.matches_file(path):
            raise ClapboardError(f"{path} exists, and is not {replaceable.description}.", NEW_FILE_ADVICE)
    _require_writable_directory(_find_existing_parent(path), path)


def validate_output_directory(
    directory: Path,
    inputs: Collection[Path] = (),
    input_noun: str = "input",
    *,
    replaceable: ReplaceableContent | None = None,
    ignored_names: Collection[str] = (),
) -> None:
    """Raise ClapboardError unless a new directory can be renamed to `directory` without destroying anything.

    `directory` must neither contain nor lie inside any of `inputs`, which error messages call `input_noun`. It must be
    absent, empty except for files in `ignored_names`, or hold the `replaceable` content and no recording. A caller
    that does not carry the user's files over to the new directory must also call `require_deletable`.
    """
    require_replaceable(directory)
    require_outside(directory, inputs, input_noun)
    paths = directory.iterdir() if directory.is_dir() else ()
    names = sorted(path.name for path in paths if path.name not in ignored_names)
    if not names:
        return
    if replaceable is None:
        raise ClapboardError(f"{directory} exists and is not empty.", NEW_DIRECTORY_ADVICE)
    if not (directory / replaceable.marker_file).is_file():
        raise ClapboardError(f"{directory} is not empty, and is not {replaceable.description}.", NEW_DIRECTORY_ADVICE)
    _require_no_input(directory, inputs, input_noun)
    if directory.resolve() in get_working_directory().parents:
        raise ClapboardError(f"The working directory is inside {directory}.", "Run the command from outside it.")
    for parent, name in _iter_file_names(directory):
        if BAG_FILE_PATTERN.fullmatch(name):
            raise _build_deletion_error(directory, "recording", Path(parent, name))
    for name in names:
        if replaceable.entry_names is not None and name not in replaceable.entry_names and not name.startswith("."):
            raise _build_deletion_error(directory, "unrelated entry", directory / name)


def require_deletable(directory: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise ClapboardError if deleting `directory` would delete one of `inputs`, a rig or a corrections file."""
    _require_no_input(directory, inputs, "input")
    for parent, name in _iter_file_names(directory):
        if name.endswith(".corrections.json"):
            raise _build_deletion_error(directory, "corrections file", Path(parent, name))
        is_yaml = name.lower().endswith((".yaml", ".yml"))
        if is_yaml and (path := Path(parent, name)).is_file() and _RIG_FILE.matches_file(path):
            raise _build_deletion_error(directory, "rig", path)


def require_outside(path: Path, inputs: Iterable[Path], input_noun: str) -> None:
    """Raise ClapboardError if `path` is or lies inside any of `inputs`, which the message calls `input_noun`."""
    resolved_path = path.resolve()
    for input_path in inputs:
        if resolved_path.is_relative_to(input_path.resolve()):
            raise ClapboardError(f"{path} is inside the {input_noun} {input_path}.", "Choose a path outside it.")


def require_replaceable(directory: Path) -> None:
    """Raise ClapboardError if the file system would not allow a sibling directory to be renamed to `directory`."""
    if directory.exists() and not directory.is_dir():
        raise ClapboardError(f"{directory} is a file.", NEW_DIRECTORY_ADVICE)
    # Path.resolve raises on a symbolic link loop before Python 3.13.
    resolved_directory = Path(os.path.realpath(directory))
    if os.path.ismount(resolved_directory):
        raise ClapboardError(f"{directory} is a mount point, so it cannot be replaced.", "Choose a subdirectory of it.")
    if resolved_directory.is_symlink():
        raise ClapboardError(f"{directory} is a symbolic link loop.", NEW_DIRECTORY_ADVICE)
    _require_writable_directory(_find_existing_parent(directory), directory)
    if resolved_directory.exists():
        _require_writable_directory(resolved_directory, directory)


def get_working_directory() -> Path:
    """Return the absolute working directory, or an empty relative path if it has been deleted."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path()


def _find_existing_parent(path: Path) -> Path:
    return next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())


def _require_writable_directory(directory: Path, output_path: Path) -> None:
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise ClapboardError(
            f"Cannot create {output_path}: {directory} is not a writable directory.", "Choose another location."
        )


def _require_no_input(directory: Path, inputs: Iterable[Path], input_noun: str) -> None:
    resolved_directory = directory.resolve()
    for input_path in inputs:
        if input_path.resolve().is_relative_to(resolved_directory):
            raise _build_deletion_error(directory, input_noun, input_path)


def _iter_file_names(directory: Path) -> Iterator[tuple[str, str]]:
    """Yield (parent directory, name) of each file below `directory`. Links to directories are not followed."""
    return ((parent, name) for parent, _, names in os.walk(directory) for name in names)


def _build_deletion_error(directory: Path, noun: str, path: Path) -> ClapboardError:
    return ClapboardError(
        f"{directory} contains the {noun} {path}, which would be deleted.",
        "Move it elsewhere, or choose another directory.",
    )
