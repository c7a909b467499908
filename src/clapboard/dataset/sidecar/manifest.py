"""The manifest: a digest of each file that an export wrote, from which later edits of the dataset are detected."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from clapboard.common.files.identity import FileIdentity
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.sidecar.model import LOCAL_FILE, Sidecar, read_sidecar

MANIFEST_FILE = "meta/clapboard/manifest.json"
# File browsers and the Hub client create these, so they are not user data.
IGNORED_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}
HUB_CLIENT_DIRECTORY = ".cache/huggingface/"
# A video's entry is "<digest of both ends>:<size>:<digest of all>", or from release 0.1.0 only the first part. Reading
# all video would make every append slow, so the last part is verified only if the file's identity has changed.
VIDEO_END_BYTES = 1 << 16
READ_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class DatasetEdits:
    """The files of a dataset that differ from its manifest, as relative paths. It is true if there are any."""

    # Modified or deleted.
    changed_files: list[str]
    added_files: list[str]
    # The changed videos that still have their size. No video tool does that, so they are corrupt.
    overwritten_videos: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.changed_files or self.added_files)


def write_manifest(dataset_directory: Path, previous_directory: Path | None = None) -> None:
    """Write the manifest of the files that are now in `dataset_directory`.

    A video that is linked from the dataset in `previous_directory` keeps its entry, and is not read.
    """
    known_entries = {}
    if previous_directory:
        previous_entries = _read_json_object(previous_directory / MANIFEST_FILE)
        for name, identity in _read_video_identities(previous_directory).items():
            known_entries[identity] = previous_entries.get(name)
    entries, identities = {}, {}
    for name in _list_manifest_files(dataset_directory):
        path = dataset_directory / name
        if path.suffix == ".mp4":
            identities[name] = identity = _read_identity(path)
            entries[name] = known_entries.get(identity) or _compute_video_entry(path)
        else:
            entries[name] = _compute_digest(path)
    (dataset_directory / MANIFEST_FILE).write_text(json.dumps(entries, indent=1), encoding="utf-8")
    local_content = _read_json_object(dataset_directory / LOCAL_FILE) | {"videos": identities}
    (dataset_directory / LOCAL_FILE).write_text(json.dumps(local_content), encoding="utf-8")


def find_edits(dataset_directory: Path) -> DatasetEdits:
    """Compare `dataset_directory` with its manifest. A missing or corrupt manifest is itself the one changed file."""
    entries = _read_json_object(dataset_directory / MANIFEST_FILE)
    if not entries:
        return DatasetEdits([MANIFEST_FILE], [])
    present_files, identities = set(_list_manifest_files(dataset_directory)), _read_video_identities(dataset_directory)
    changed_files, overwritten_videos = [], []
    for name, entry in entries.items():
        path = dataset_directory / name
        digest, *video_fields = str(entry).split(":")
        if name not in present_files:
            changed_files.append(name)
        elif _compute_digest(path, ends_only=path.suffix == ".mp4") != digest or (
            video_fields and _read_identity(path) != identities.get(name) and _compute_video_entry(path) != entry
        ):
            changed_files.append(name)
            if video_fields[:1] == [str(path.stat().st_size)]:
                overwritten_videos.append(name)
    return DatasetEdits(changed_files, sorted(present_files - entries.keys()), overwritten_videos)


def read_sidecar_if_unedited(dataset: Dataset) -> Sidecar | None:
    """Return the sidecar of `dataset`, or None if it has none or its files have changed since the export.

    A downloaded dataset has no manifest, so only its episode count is compared.
    """
    sidecar = read_sidecar(dataset.directory)
    if sidecar is None or len(sidecar.episodes) != len(dataset):
        return None
    is_edited = (dataset.directory / MANIFEST_FILE).exists() and find_edits(dataset.directory).changed_files
    return None if is_edited else sidecar


def list_unignored_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files and symbolic links in `directory`, except the ignored ones."""
    names = []
    for parent, subdirectories, files in os.walk(directory):
        links = [name for name in subdirectories if Path(parent, name).is_symlink()]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        names += [prefix + name for name in (*files, *links) if name not in IGNORED_FILES]
    return sorted(name for name in names if not name.startswith(HUB_CLIENT_DIRECTORY))


def _list_manifest_files(directory: Path) -> list[str]:
    return [name for name in list_unignored_files(directory) if name not in (MANIFEST_FILE, LOCAL_FILE)]


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, which is empty if the file is missing or corrupt."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _read_video_identities(dataset_directory: Path) -> dict[str, FileIdentity]:
    """Return the identity that each video had when its manifest entry was written, by relative path."""
    with suppress(TypeError, AttributeError):
        videos = _read_json_object(dataset_directory / LOCAL_FILE).get("videos", {})
        return {name: FileIdentity(*fields) for name, fields in videos.items()}
    return {}


def _read_identity(path: Path) -> FileIdentity:
    return FileIdentity.from_path(path).clear_ctime()


def _compute_video_entry(path: Path) -> str:
    return f"{_compute_digest(path, ends_only=True)}:{path.stat().st_size}:{_compute_digest(path)}"


def _compute_digest(path: Path, *, ends_only: bool = False) -> str:
    """Hash the size and the content of the file at `path`, or with `ends_only` VIDEO_END_BYTES of each end."""
    size_bytes = path.stat().st_size
    digest = xxhash.xxh3_64(str(size_bytes).encode())
    with path.open("rb") as file:
        if ends_only:
            digest.update(file.read(VIDEO_END_BYTES))
            file.seek(max(0, size_bytes - VIDEO_END_BYTES))
        while block := file.read(READ_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
