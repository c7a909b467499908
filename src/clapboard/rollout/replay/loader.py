"""Reads the motion of a recording's take or a dataset's episode."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from clapboard.common.names import ACTION, STATE
from clapboard.common.text import format_truncated_list
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.sidecar.model import read_sidecar
from clapboard.episodes.evaluation import evaluate_takes
from clapboard.episodes.feature_selection import select_exported_features
from clapboard.errors import MAX_LISTED_CHOICES, ClapboardError
from clapboard.recording.discovery import find_recordings
from clapboard.recording.reader import open_recording
from clapboard.rig.model import Rig
from clapboard.rollout.observations import parse_export_rigs, require_same_preprocessing
from clapboard.rollout.replay.motion import RecordedMotion
from clapboard.timeline.builder import build_timeline


def load_episode_motion(dataset_directory: Path, episode_index: int, rig: Rig) -> RecordedMotion:
    """Return an episode of a LeRobot dataset. Raises if it was exported with other units than those of `rig`."""
    dataset = open_dataset(dataset_directory)
    if not 0 <= episode_index < len(dataset):
        raise ClapboardError(
            f"{dataset_directory} has no episode {episode_index}.", f"It has {len(dataset)}, numbered from 0."
        )
    names = {key: column.names for key, column in dataset.spec.columns.items() if column.names}
    _require_features(names, f"{dataset_directory} has no named columns for")
    export_rigs = parse_export_rigs(read_sidecar(dataset_directory), dataset_directory)
    require_same_preprocessing(export_rigs, rig.select_features(STATE, ACTION), dataset_directory)
    values = dataset.values(episode_index)
    actions, states = (np.asarray(values[key], np.float64).reshape(-1, len(names[key])) for key in (ACTION, STATE))
    description = f"episode {episode_index} of {dataset_directory}"
    return _validate_motion(RecordedMotion(description, dataset.spec.fps, names[ACTION], actions, names[STATE], states))


def load_take_motion(path: Path, take_number: int, rig: Rig, warn: Callable[[str], None]) -> RecordedMotion:
    """Return the rows that exporting a take with `rig` would give. `warn` is told if export would exclude the take."""
    paths = find_recordings([path])
    if len(paths) > 1:
        raise ClapboardError(f"{path} has {len(paths)} recordings.", f"Name one, such as {paths[-1]}.")
    _require_features(rig.features, "The rig has no")
    recording = open_recording(paths[0])
    features = select_exported_features(recording, rig, include_depth=False)
    timeline = build_timeline(recording, features.timeline_rig)
    results = {result.take.number: result for result in evaluate_takes(timeline, features).takes}
    if take_number not in results:
        numbers = format_truncated_list(list(map(str, results)), MAX_LISTED_CHOICES) or "none"
        raise ClapboardError(f"{paths[0]} has no take {take_number}.", f"Its takes are: {numbers}.")
    take, exclusion = results[take_number].take, results[take_number].exclusion
    if exclusion:
        warn(f"Export would exclude take {take_number}: {exclusion.message}")
    rows = timeline.build_rows(take.start_ns, take.end_ns, rig.fps)
    actions, states = (np.asarray(rows.values[key], np.float64) for key in (ACTION, STATE))
    action_names, state_names = map(timeline.get_column_names, (ACTION, STATE))
    description = f"take {take_number} of {paths[0]}"
    return _validate_motion(RecordedMotion(description, rig.fps, action_names, actions, state_names, states))


def _require_features(keys: Collection[str], subject: str) -> None:
    for key in (ACTION, STATE):
        if key not in keys:
            raise ClapboardError(f"{subject} {key}.", f"A replay sends {ACTION}, and compares {STATE}.")


def _validate_motion(motion: RecordedMotion) -> RecordedMotion:
    if len(motion.actions) < 2:
        raise ClapboardError(f"There are fewer than two rows in {motion.description}.", "Replay another one.")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(motion.actions).all(axis=1))):
        raise ClapboardError(
            f"The action of {motion.description} is not finite in row {invalid_rows[0]}.", "Replay another one."
        )
    return motion
