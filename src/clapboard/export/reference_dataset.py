"""The dataset that `--like` names. An export matches its features exactly, so that LeRobot can merge the two."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.layout import INDEX_COLUMNS, STATS_FILE
from clapboard.dataset.lerobot.metadata import get_video_info, parse_spec, parse_value_names, read_info
from clapboard.dataset.lerobot.text_columns import LANGUAGE_DTYPE
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.dataset.spec_diff import list_spec_differences
from clapboard.dataset.video.pixel_levels import DEFAULT_DEPTH_INFO
from clapboard.errors import ClapboardError
from clapboard.export.column_selection import ColumnSelection, find_column_indices
from clapboard.rig.model import Rig
from clapboard.rig.timing import Timing


@dataclass(frozen=True)
class ReferenceDataset:
    """A LeRobot v3.0 dataset whose features an export can reproduce."""

    directory: Path
    # Its `entries` are the feature entries of the dataset's meta/info.json.
    spec: DatasetSpec
    # The rigs of its episodes, if it has a sidecar.
    rigs: tuple[dict[str, Any], ...] = ()
    # By feature, the largest absolute value of each column, if it has statistics.
    magnitudes: dict[str, Floats] = field(default_factory=dict)
    # None if it does not record one, as when LeRobot recorded it.
    timing: Timing | None = None

    def find_unused_features(self, rig: Rig) -> list[str]:
        """Return the keys of the features of `rig` that no feature of this dataset is computed from."""
        required_keys = rig.features.keys() & self.spec.entries.keys()
        if not required_keys:
            # Excluding everything would leave no timeline. `select_columns` reports the mismatch more clearly.
            return []
        if any(map(rig.uses_next_state, required_keys)):
            required_keys.add(STATE)
        return [key for key in rig.features if key not in required_keys]

    def select_columns(self, spec: DatasetSpec, unused_features: Iterable[str] = ()) -> ColumnSelection:
        """Select this dataset's features and columns from `spec`, with this dataset's names and order.

        `unused_features` have already been removed from `spec`, and are only reported. Raises ClapboardError if the
        result would still differ from this dataset.
        """
        all_keys = dict.fromkeys([*spec.columns, *spec.cameras, *unused_features])
        extra_keys = [key for key in all_keys if key not in self.spec.entries]
        warnings = [f"{key} is excluded, because {self.directory} lacks it." for key in extra_keys]
        # A column that cannot be matched stays as it is, so that the comparison below reports it.
        columns = {key: column for key, column in spec.columns.items() if key in self.spec.columns}
        column_indices = {}
        for key, column in columns.items():
            reference = self.spec.columns[key]
            if parse_value_names(self.spec.entries[key]) is None:
                if column.width == reference.width:
                    columns[key] = reference
                    if reference.width > 1:
                        warnings.append(f"{self.directory} does not name the values of {key}, so check their order.")
            elif (indices := find_column_indices(column, reference)) is not None:
                columns[key], column_indices[key] = reference, indices
                if extra_names := [name for index, name in enumerate(column.names or ()) if index not in indices]:
                    warnings.append(f"{key} excludes {', '.join(extra_names)}, because {self.directory} does.")
        cameras = {key: shape for key, shape in spec.cameras.items() if key in self.spec.cameras}
        selected_spec = replace(spec, columns=columns, cameras=cameras, robot_type=self.spec.robot_type)
        if differences := list_spec_differences(selected_spec, self.spec):
            if extra_keys:
                differences.append(f"Only here: {', '.join(extra_keys)}")
            raise ClapboardError(
                "\n  ".join([f"This export (here) would not merge with {self.directory} (there):", *differences])
                + "\nRename the rig's features and joints to match that dataset."
            )
        if not self.rigs:
            warnings.append(f"A dataset does not record its units, so check that they are those of {self.directory}.")
        return ColumnSelection(self.spec, column_indices, tuple(warnings))


def read_reference_dataset(directory: Path) -> ReferenceDataset:
    """Read the dataset in `directory`, or raise ClapboardError if an export cannot reproduce its features.

    Only files in meta/ are read, so the tables and videos need not be on this machine.
    """
    info = read_info(directory)
    spec, features = parse_spec(directory, info), info["features"]
    reasons = [f"{key} {reason}" for key in features if (reason := _find_incompatibility(spec, key, features[key]))]
    reasons += [f"it lacks {key}" for key in INDEX_COLUMNS if key not in features]
    if info["codebase_version"] != "v3.0":
        reasons.append(f"it is {info['codebase_version']}, and LeRobot merges only v3.0")
    if reasons:
        raise ClapboardError(
            f"An export cannot match {directory}: {'; '.join(reasons)}.", "Convert it first with `clapboard import`."
        )
    rigs = sidecar.rigs if (sidecar := read_sidecar(directory)) else []
    timing = image_timing.timing if (image_timing := read_image_timing(directory)) else None
    return ReferenceDataset(
        directory, replace(spec, entries=features), tuple(rigs), _read_magnitudes(directory, spec), timing
    )


def _read_magnitudes(directory: Path, spec: DatasetSpec) -> dict[str, Floats]:
    """Return the largest absolute value of each column, for those features of `spec` that have readable statistics."""
    magnitudes = {}
    with suppress(OSError, ValueError):
        stats = json.loads((directory / STATS_FILE).read_bytes())
        for key in spec.columns:
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                # Statistics of relative actions count each row once per chunk, and do not show the action's range.
                if key == ACTION and stats[key].get("count") != stats.get(STATE, stats[key]).get("count"):
                    continue
                magnitudes[key] = np.abs(np.array([stats[key]["min"], stats[key]["max"]], np.float64)).max(axis=0)
    return magnitudes


def _find_incompatibility(spec: DatasetSpec, key: str, entry: dict[str, Any]) -> str | None:
    """Return why an export cannot write the feature `entry`, as a phrase that follows `key`, or None if it can."""
    if key in spec.cameras:
        return _find_camera_incompatibility(spec, key, entry)
    if entry["dtype"] == LANGUAGE_DTYPE:
        return None
    if key in INDEX_COLUMNS:
        return None if entry["dtype"] == INDEX_COLUMNS[key].dtype else f"is {entry['dtype']}"
    return None if key in spec.columns and len(entry["shape"]) == 1 else f"is {entry['dtype']} {entry['shape']}"


def _find_camera_incompatibility(spec: DatasetSpec, key: str, entry: dict[str, Any]) -> str | None:
    """Return a phrase for how the video `key`, with info.json `entry`, differs from what export writes, or None."""
    if entry["dtype"] != "video":
        return "is stored as separate images, not video"
    shape, info = spec.cameras[key], get_video_info(entry)
    expected_codec, expected_format = ("hevc", "gray12le") if shape.depth else (spec.codec, "yuv420p")
    codec, pixel_format = info.get("video.codec"), info.get("video.pix_fmt")
    if (codec, pixel_format) != (expected_codec, expected_format):
        return f"is {codec} in {pixel_format}, not {expected_codec} in {expected_format}"
    if info.get("has_audio"):
        return "has audio"
    if shape.depth and any(info.get(name, default) != default for name, default in DEFAULT_DEPTH_INFO.items()):
        return "has a non-default depth range or unit"
    return "has an odd width or height" if shape.width % 2 or shape.height % 2 else None
