"""Loads the dataset in an export's output directory, and refuses a directory that no export may replace."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

from clapboard.common.files.operations import carry_over_file
from clapboard.common.files.output_guard import ReplaceableContent, validate_output_directory
from clapboard.common.text import format_truncated_list
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.metadata import get_video_info
from clapboard.dataset.lerobot.reader import Dataset, open_dataset
from clapboard.dataset.lerobot.sarm import PROPORTIONS_FILES
from clapboard.dataset.lerobot.text_columns import PERSISTENT_COLUMN
from clapboard.dataset.model import CameraShape, Column, DatasetFormat, DatasetSpec
from clapboard.dataset.sidecar.manifest import IGNORED_FILES, MANIFEST_FILE, DatasetEdits, find_edits
from clapboard.dataset.sidecar.model import SIDECAR_FILE, Sidecar, read_sidecar
from clapboard.errors import AppendRequiredError, ClapboardError, ExistingDatasetError
from clapboard.export.existing.subtasks import has_foreign_labels
from clapboard.export.existing.videos import find_corrupt_videos, map_episodes_to_videos

# The formats that `--append` supports, and the LeRobot version of each.
APPENDABLE_VERSIONS = {"lerobot": "v3.0", "lerobot-v2.1": "v2.1"}
# Every export computes these files anew, so `--append` cannot preserve edits to them.
RECOMPUTED_FILES = (layout.STATS_FILE, layout.INFO_FILE, *PROPORTIONS_FILES.values())
MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class ExistingDataset:
    """A previous export that is in the output directory."""

    directory: Path
    sidecar: Sidecar
    # The user's edits since the last export, and those that earlier appends carried over.
    edits: DatasetEdits
    # For each episode whose video is missing, truncated or corrupt, that file. Those files are not among `edits`.
    corrupt_videos_by_episode: dict[int, Path]

    @property
    def preserved_edits(self) -> list[str]:
        """The changed files whose changes `--append` carries over to the new dataset."""
        return [name for name in self.edits.changed_files if name not in RECOMPUTED_FILES]

    @cached_property
    def spec(self) -> DatasetSpec:
        """The current spec. It differs from the sidecar's if another tool re-encoded the video or added a column."""
        if layout.INFO_FILE in self.edits.changed_files:
            return open_dataset(self.directory).spec
        spec_json = self.sidecar.spec
        columns = {
            key: Column(column["names"] and tuple(column["names"]), column["dtype"])
            for key, column in spec_json["columns"].items()
        }
        cameras = {key: CameraShape(**shape) for key, shape in spec_json["cameras"].items()}
        return DatasetSpec(**{**spec_json, "columns": columns, "cameras": cameras})

    def get_format_option(self) -> DatasetFormat | None:
        """Return the value of `--format` that writes this dataset's format, or None if there is none."""
        formats: tuple[DatasetFormat, ...] = get_args(DatasetFormat)
        return next((name for name in formats if name == self.sidecar.format), None)

    def list_warnings(self) -> list[str]:
        """Return a warning if an export discards edits to the files that it always computes."""
        names = [name for name in RECOMPUTED_FILES if name in self.edits.changed_files]
        return [f"These files were recomputed, which discards their edits: {', '.join(names)}."] if names else []

    def require_unedited(self) -> None:
        """Raise ClapboardError if the user has changed or added files, which only `--append` preserves."""
        if self.edits:
            names = format_truncated_list(self.edits.changed_files + self.edits.added_files, MAX_LISTED_NAMES)
            raise AppendRequiredError(
                f"{self.directory} has been edited since it was exported ({names}).",
                "Keep the edits with --append, delete them with --replace, or give --out a new directory.",
            )

    def open_for_append(self) -> Dataset:
        """Open the dataset, or raise ClapboardError if rewriting it with more episodes would lose any of its data."""
        if self.sidecar.format not in APPENDABLE_VERSIONS:
            raise ExistingDatasetError(
                f"{self.directory} is {self.sidecar.format}, which can only be rebuilt from all of its recordings.",
                "Give a new directory, or export them with --replace.",
            )
        dataset = open_dataset(self.directory)
        if reason := self._find_append_blocker(dataset):
            raise ClapboardError(
                f"Cannot append to {self.directory}: {reason}.",
                "Export to a new directory, and merge the two with LeRobot.",
            )
        return dataset

    def copy_user_files(self, staging_directory: Path) -> None:
        """Copy what the user added to this dataset into `staging_directory`, which already has its manifest.

        The copies are not in that manifest, so the next export recognizes them as the user's too.
        """
        if not self.edits:
            return
        # GR00T's users edit this file to name the parts of their state and action.
        modality_path = self.directory / layout.MODALITY_FILE
        if layout.MODALITY_FILE in self.edits.changed_files and modality_path.is_file():
            carry_over_file(modality_path, staging_directory / layout.MODALITY_FILE)
        for name in self.edits.added_files:
            source, destination = self.directory / name, staging_directory / name
            if destination.exists():
                raise ClapboardError(f"{source} was not written by Clapboard, and would be overwritten.", "Move it.")
            destination.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                destination.symlink_to(source.readlink())
            else:
                carry_over_file(source, destination)
        # A git repository is invalid without its empty directories.
        for directory, subdirectories, files in os.walk(self.directory):
            if not subdirectories and not files:
                (staging_directory / Path(directory).relative_to(self.directory)).mkdir(parents=True, exist_ok=True)

    def _find_append_blocker(self, dataset: Dataset) -> str | None:
        """Return how `dataset` has changed in a way that `--append` cannot preserve, or None."""
        spec = dataset.spec
        if not (self.directory / MANIFEST_FILE).is_file():
            return f"it lacks {MANIFEST_FILE}, as a downloaded dataset does"
        if dataset.version != APPENDABLE_VERSIONS[self.sidecar.format]:
            return f"it has been converted to {dataset.version}"
        if [entry.length for entry in dataset.entries] != [record.length for record in self.sidecar.episodes]:
            return "its episodes are no longer those that were exported"
        exported_keys = {*spec.columns, *spec.cameras, *layout.INDEX_COLUMNS, *self.sidecar.spec.get("entries", ())}
        if any(record.subtasks for record in self.sidecar.episodes):
            exported_keys.add(PERSISTENT_COLUMN)
        if unsupported_keys := dataset.features.keys() - exported_keys:
            names = format_truncated_list(sorted(unsupported_keys), MAX_LISTED_NAMES)
            return f"another tool has added the feature {names}"
        if has_foreign_labels(dataset, self.sidecar.episodes):
            return "another tool has changed its language annotations or SARM's subtask labels"
        for key, shape in spec.cameras.items():
            if not shape.depth and get_video_info(dataset.features[key]).get("video.codec") != spec.codec:
                return "its video has been re-encoded with another codec"
        return None


def validate_export_directory(directory: Path, recording_paths: Sequence[Path]) -> None:
    """Raise ClapboardError if `directory` holds anything that not even `--replace` may delete."""
    validate_output_directory(
        directory,
        recording_paths,
        "recording",
        replaceable=ReplaceableContent(SIDECAR_FILE, "a dataset that Clapboard exported"),
        ignored_names=IGNORED_FILES,
    )


def load_existing_dataset(
    directory: Path, recording_paths: Sequence[Path], *, replace: bool = False
) -> ExistingDataset | None:
    """Validate the output `directory` and return its dataset, or None if it has none or `replace` discards it."""
    validate_export_directory(directory, recording_paths)
    sidecar = None if replace else read_sidecar(directory)
    if sidecar is None:
        return None
    edits = find_edits(directory)
    changed_files = list(dict.fromkeys(sidecar.carried_edits + edits.changed_files))
    corrupt_videos, corrupt_videos_by_episode = set(edits.overwritten_videos), {}
    # Release 0.1.0 carried a corrupt video over as if it were an edit.
    suspects = changed_files if sidecar.format_version == 1 else edits.changed_files
    if video_names := {name for name in suspects if name.endswith(".mp4")}:
        dataset = open_dataset(directory) if sidecar.format in APPENDABLE_VERSIONS else None
        if dataset is None or len(dataset) == len(sidecar.episodes):
            corrupt_videos.update(find_corrupt_videos(directory, video_names - corrupt_videos, dataset))
        if dataset:
            corrupt_videos_by_episode = map_episodes_to_videos(directory, corrupt_videos, dataset)
    edits = DatasetEdits([name for name in changed_files if name not in corrupt_videos], edits.added_files)
    return ExistingDataset(directory, sidecar, edits, corrupt_videos_by_episode)
