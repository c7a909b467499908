"""Checks that stock LeRobot can build a policy from a dataset's features, and feed it a batch.

LeRobot finds its inputs by exact key, and takes each layer's size from the shape in meta/info.json.
"""

from collections.abc import Iterator
from typing import Any

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import MAX_CHANNEL_COUNT
from clapboard.dataset.policies import ENVIRONMENT_STATE
from clapboard.quality.checks.findings import Finding, format_list

# LeRobot passes only the features whose key starts with this to a policy.
OBSERVATION_PREFIX = "observation."
# LeRobot reads an image's shape as (height, width, channels) only if its third axis has one of these names.
CHANNEL_AXIS_NAMES = ("channel", "channels")
RENAME_ADVICE = "Run `clapboard import`, which writes a copy with LeRobot's keys."


def check_trainability(dataset: Dataset) -> Iterator[Finding]:
    """Yield an error for each property of the features that stops `lerobot-train`, and the need for a conversion."""
    for key in (ACTION, STATE):
        if key not in dataset.spec.columns:
            yield _build_missing_feature_finding(dataset, key)
    for key in (ACTION, STATE, ENVIRONMENT_STATE):
        if key in dataset.spec.columns:
            yield from _check_vector_entry(key, dataset.features[key])
    if all(shape.depth for shape in dataset.spec.cameras.values()) and ENVIRONMENT_STATE not in dataset.spec.columns:
        message = f"There is no color camera and no {ENVIRONMENT_STATE}, and LeRobot's policies need one of them."
        yield Finding("untrainable", "error", message, cause_advice=f"Add a camera or {ENVIRONMENT_STATE}.")
    for key, shape in dataset.spec.cameras.items():
        if not key.startswith(OBSERVATION_PREFIX):
            message = f"LeRobot passes no camera to a policy unless its key starts with '{OBSERVATION_PREFIX}': {key}."
            yield Finding("untrainable", "error", message, key, cause_advice=RENAME_ADVICE)
        yield from _check_camera_entry(key, dataset.features[key])
        if shape.depth:
            message = f"{key} is a depth camera, on which ACT, Diffusion Policy and the pi models stop."
            advice = "Export without --depth, or omit it from the policy with --policy.input_features."
            yield Finding("untrainable", "warning", message, key, cause_advice=advice)
    yield from _check_version(dataset)


def _build_missing_feature_finding(dataset: Dataset, key: str) -> Finding:
    """Return the error for the missing feature `key`, naming the features that seem to hold it under another key."""
    message = f"There is no numeric feature '{key}', which LeRobot's policies need."
    if similar_keys := [other for other in dataset.spec.columns if key.rpartition(".")[2] in other.lower()]:
        message += f" The dataset has {format_list(similar_keys)}."
        return Finding("untrainable", "error", message, cause_advice=RENAME_ADVICE)
    return Finding("untrainable", "error", message, cause_advice=f"Add {key} in the rig or the converter.")


def _check_vector_entry(key: str, entry: dict[str, Any]) -> Iterator[Finding]:
    """Report a feature whose shape in the info.json `entry` is not a vector of at least two values."""
    if len(entry["shape"]) != 1:
        message = f"{key} has the shape {entry['shape']}, and LeRobot's policies take a vector."
        advice = "Run `clapboard import`, which flattens it."
        yield Finding("untrainable", "error", message, key, cause_advice=advice)
    elif int(entry["shape"][0]) == 1:
        message = f"{key} has one value, which LeRobot loads as a scalar, and its policies take a vector."
        yield Finding("untrainable", "error", message, key, cause_advice=f"Give {key} at least two columns.")


def _check_camera_entry(key: str, entry: dict[str, Any]) -> Iterator[Finding]:
    """Report a camera whose shape or axis names in the info.json `entry` LeRobot would reject or misread."""
    shape, names = entry["shape"], entry.get("names")
    if len(shape) != 3:
        message = f"{key} has the shape {shape}, and LeRobot needs three axes."
    elif not isinstance(names, list) or len(names) < 3:
        message = f"{key} has the axis names {names}, and LeRobot needs a list of three."
    elif int(shape[0]) > MAX_CHANNEL_COUNT and names[2] not in CHANNEL_AXIS_NAMES:
        message = f"The last axis of {key} is named '{names[2]}', so LeRobot reads {shape} as channels, height, width."
        # The image backbones of ACT and the pi models do not read the shape.
        yield Finding("untrainable", "warning", message, key)
        return
    else:
        return
    yield Finding("untrainable", "error", message, key)


def _check_version(dataset: Dataset) -> Iterator[Finding]:
    """Yield a finding for a version before v3.0. Such a dataset is valid, since openpi and GR00T read nothing newer."""
    if dataset.version == "v3.0":
        return
    message = f"LeRobot loads only v3.0, and this dataset is {dataset.version}."
    if (dataset.directory / layout.V21_EPISODE_STATS_FILE).exists():
        yield Finding("old_version", "info", message)
        return
    message += f" LeRobot's converter needs {layout.V21_EPISODE_STATS_FILE}, which is missing."
    # GR00T never writes or reads that file, and v2.0 did not have it.
    is_expected = dataset.version == "v2.0" or (dataset.directory / layout.MODALITY_FILE).exists()
    yield Finding("old_version", "info" if is_expected else "error", message)
