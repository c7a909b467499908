"""Finds, validates and identifies a LeRobot checkpoint without importing LeRobot."""

import json
from pathlib import Path
from typing import Any

import xxhash

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import metadata
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.sidecar.timing import read_image_timing
from clapboard.errors import ClapboardError
from clapboard.messages.protocol.checkpoint import Checkpoint
from clapboard.rig.naming import strip_position_suffix
from clapboard.rig.timing import Timing

# Where the files are, if the given path is a checkpoint, one step of a training run, or the whole run.
CHECKPOINT_SUBDIRECTORIES = (".", "pretrained_model", "checkpoints/last/pretrained_model")
CONFIG_FILE = "config.json"
PROCESSOR_FILES = ("policy_preprocessor.json", "policy_postprocessor.json")
TRAINING_CONFIG_FILE = "train_config.json"
HASH_BLOCK_BYTES = 1 << 20


def resolve_checkpoint_directory(path: Path) -> Path:
    """Return the absolute directory of the checkpoint at or below `path`. Raises if it is missing or incomplete."""
    candidates = (path.expanduser() / subdirectory for subdirectory in CHECKPOINT_SUBDIRECTORIES)
    directory = next((candidate for candidate in candidates if (candidate / CONFIG_FILE).is_file()), None)
    if directory is None:
        raise ClapboardError(
            f"{path} is not a LeRobot checkpoint.",
            f"Give the --output_dir of lerobot-train, or a directory that contains {CONFIG_FILE}. Nothing is "
            "downloaded: fetch a policy from the Hub first, with `hf download`.",
        )
    if missing_files := [name for name in PROCESSOR_FILES if not (directory / name).is_file()]:
        raise ClapboardError(
            f"{directory} lacks {missing_files[0]}, so its normalization is unknown.",
            "Copy the whole directory, or convert an old checkpoint with "
            "lerobot.processor.migrate_policy_normalization.",
        )
    return directory.resolve()


def require_matching_features(checkpoint_directory: Path, spec: DatasetSpec) -> None:
    """Raise unless the dataset `spec` has every input and output feature of the checkpoint, in the same shape."""
    config_path = checkpoint_directory / CONFIG_FILE
    try:
        config: dict[str, Any] = json.loads(config_path.read_bytes())
        features = config["input_features"] | config["output_features"]
        expected_shapes = {key: list(feature["shape"]) for key, feature in features.items()}
    except (ValueError, KeyError, TypeError):
        raise ClapboardError(f"{config_path} is not the configuration of a LeRobot policy.", "Copy it again.") from None
    # A fine-tuned policy keeps the features of its base model, and its processors rename, pad and resize to those.
    if config.get("pretrained_path"):
        return
    dataset_shapes = {key: [column.width] for key, column in spec.columns.items()}
    dataset_shapes |= {key: [1 if shape.depth else 3, shape.height, shape.width] for key, shape in spec.cameras.items()}
    for key, expected_shape in expected_shapes.items():
        if dataset_shapes.get(key) != expected_shape:
            raise ClapboardError(
                f"{key} is {expected_shape} in the checkpoint, and {dataset_shapes.get(key, 'absent')} in the dataset.",
                "Give --dataset the one that the policy was trained on.",
            )


def require_matching_training_dataset(checkpoint_directory: Path, spec: DatasetSpec, timing: Timing) -> None:
    """Raise if the checkpoint's training dataset is still at the path that it names, and contradicts the rollout's.

    The rollout's has `spec` and `timing`. A checkpoint itself records neither a rate, a timing nor column names.
    """
    try:
        training_config = json.loads((checkpoint_directory / TRAINING_CONFIG_FILE).read_bytes())
        dataset_directory = Path(training_config["dataset"]["root"])
        training_spec = metadata.parse_spec(dataset_directory, metadata.read_info(dataset_directory))
        image_timing = read_image_timing(dataset_directory)
    except (OSError, ValueError, KeyError, TypeError, ClapboardError):
        return
    # Each pair describes one property in training and in the rollout.
    descriptions = [(f"{training_spec.fps:g} fps", f"{spec.fps:g} fps")]
    if image_timing and spec.cameras:
        descriptions.append((f"{image_timing.timing} timing", f"{timing} timing"))
    descriptions += [
        (_describe_column_names(training_spec, key), _describe_column_names(spec, key))
        for key in (ACTION, STATE)
        if key in training_spec.columns and key in spec.columns
    ]
    for trained, requested in descriptions:
        if trained != requested:
            raise ClapboardError(
                f"{checkpoint_directory} was trained on {dataset_directory}, which has {trained}, and would run with "
                f"{requested}.",
                "Give --dataset the one that it was trained on. Checkpoints that differ in this need separate "
                "rollouts.",
            )


def _describe_column_names(spec: DatasetSpec, key: str) -> str:
    return f"{key} [{', '.join(map(strip_position_suffix, spec.columns[key].names or ()))}]"


def identify_checkpoint(checkpoint_directory: Path) -> Checkpoint:
    """Return the checkpoint's path, and a digest of its configuration, its processors and all of its weights."""
    paths = [checkpoint_directory / name for name in (CONFIG_FILE, *PROCESSOR_FILES)]
    digest = xxhash.xxh3_64()
    for path in [*paths, *sorted(checkpoint_directory.glob("*.safetensors"))]:
        with path.open("rb") as file:
            while block := file.read(HASH_BLOCK_BYTES):
                digest.update(block)
    return Checkpoint(path=str(checkpoint_directory), digest=digest.hexdigest())
