"""Builds the sidecar's records from the final plan, and writes its JSON and calibration files."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from clapboard import __version__
from clapboard.dataset.sidecar.model import (
    CALIBRATION_FILE,
    LOCAL_FILE,
    SIDECAR_FILE,
    EpisodeRecord,
    EpisodeSettings,
    ExcludedTake,
    Sidecar,
    SourceRecording,
)
from clapboard.export.existing.dataset import ExistingDataset
from clapboard.export.plan import ExportPlan, PlannedRecording
from clapboard.rig.calibration import Calibration
from clapboard.rig.loader import dump_calibration

_Item = TypeVar("_Item")


def build_sidecar(plan: ExportPlan, output_format: str, existing: ExistingDataset | None) -> Sidecar:
    """Return the sidecar of `plan`. This is the only place that assigns rig, settings and recording indices.

    `existing` is the dataset that `plan` updates.
    """
    rigs: list[dict[str, Any]] = []
    settings: list[EpisodeSettings] = []
    recordings: list[SourceRecording] = []
    recording_indices: dict[PlannedRecording, int] = {}
    # Entries that differ only in their warnings are merged.
    indices_by_content: dict[str, int] = {}
    for entry in _list_entries(plan):
        indices = {
            "rig_index": _append_distinct(rigs, entry.rig_json),
            "settings_index": _append_distinct(settings, entry.settings) if entry.settings else None,
        }
        record = SourceRecording.model_validate(dict(entry.info) | indices)
        index = indices_by_content.setdefault(record.model_dump_json(exclude={"warnings"}), len(recordings))
        recordings[index : index + 1] = [record]
        recording_indices[entry] = index
    episodes, excluded_takes = [], []
    for take in plan.takes:
        index_field = {"recording_index": recording_indices[take.recording]}
        episodes += [EpisodeRecord.model_validate(dict(episode.info) | index_field) for episode in take.episodes]
        excluded_takes += [ExcludedTake.model_validate(dict(exclusion) | index_field) for exclusion in take.exclusions]
    # The round trip converts tuples to lists, so that the result equals a sidecar that is read back.
    spec_json = json.loads(json.dumps(asdict(plan.selection.spec))) | {"fps": float(plan.selection.spec.fps)}
    if existing and existing.sidecar.spec.get("fps") == spec_json["fps"]:
        # Release 0.1.0 stored 30 or 30.0, depending on the rig, and the content version digests that text.
        spec_json["fps"] = existing.sidecar.spec["fps"]
    return Sidecar(
        clapboard_version=__version__,
        content_version=_compute_content_version(output_format, spec_json, episodes, plan.has_subtasks),
        format=output_format,
        spec=spec_json,
        timing=plan.timing,
        rigs=rigs,
        settings=settings,
        split=plan.split,
        recordings=recordings,
        episodes=episodes,
        excluded_takes=excluded_takes,
        carried_edits=existing.preserved_edits if existing else [],
    )


def _list_entries(plan: ExportPlan) -> list[PlannedRecording]:
    return [*dict.fromkeys(take.recording for take in plan.takes), *plan.empty_recordings]


def _append_distinct(items: list[_Item], item: _Item) -> int:
    """Return the index of `item` in `items`, appending it if it is missing."""
    if item not in items:
        items.append(item)
    return items.index(item)


def _compute_content_version(
    output_format: str, spec_json: dict[str, Any], episodes: Sequence[EpisodeRecord], has_subtasks: bool
) -> str:
    episode_contents = [
        (episode.digest, episode.task, episode.success, episode.total_reward, episode.held_out) for episode in episodes
    ]
    subtasks = [episode.subtasks for episode in episodes] if has_subtasks else []
    return xxhash.xxh3_64_hexdigest(json.dumps([output_format, spec_json, episode_contents, *subtasks]).encode())


def write_sidecar(dataset_directory: Path, sidecar: Sidecar, plan: ExportPlan) -> None:
    """Write `sidecar`, its median latencies as a calibration file, and the local paths of the recordings of `plan`."""
    paths = {entry.info.content_id: str(entry.path.resolve()) for entry in _list_entries(plan) if entry.path}
    contents = {
        SIDECAR_FILE: sidecar.model_dump_json(indent=1),
        LOCAL_FILE: json.dumps({"recordings": paths}, indent=1),
        CALIBRATION_FILE: dump_calibration(Calibration(latency=sidecar.compute_median_latencies())),
    }
    for name, text in contents.items():
        (dataset_directory / name).write_text(text, encoding="utf-8")
