"""Assigns the validation split of a plan. A take of the existing dataset keeps its side unless the user splits anew."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from clapboard.dataset.sidecar.model import Sidecar, SplitSettings
from clapboard.dataset.splits import SplitUnit, list_split_warnings, select_held_out_episodes
from clapboard.errors import ClapboardError
from clapboard.export.plan import ExportPlan, PlannedTake
from clapboard.export.settings import ExportSettings


def split_plan(plan: ExportPlan, settings: ExportSettings, sidecar: Sidecar | None) -> ExportPlan:
    """Return `plan` with its split. `sidecar` is that of the existing dataset, if there is one.

    All takes are split anew if the split options differ from the stored ones. With `--append`, that requires another
    `--val` or `--val-by` and no new take; otherwise only the new takes are assigned. A new take of a recording or an
    operator that the split has already assigned gets the same side.
    """
    takes = [take for take in plan.takes if take.episodes]
    tasks = [episode.info.task for take in takes for episode in take.episodes]
    sides = [take.inherited_held_out for take in takes for _ in take.episodes]
    fraction = settings.validation_fraction
    requested = SplitSettings(fraction=fraction or 0, tasks=sorted(set(settings.hold_out_tasks)))
    stored = _read_split_settings(sidecar, requested) if sidecar else requested
    requested.unit = unit = settings.split_unit or stored.unit
    if fraction is None and settings.split_unit and (not sidecar or unit != stored.unit):
        raise ClapboardError(f"--val-by {unit} needs the fraction to hold out.", "Add --val, such as --val 0.2.")

    if settings.append:
        is_new_split = fraction is not None and (fraction, unit) != (stored.fraction, stored.unit) and None not in sides
    else:
        is_new_split = (fraction is not None or bool(requested.tasks)) and requested != stored
    # Discards can leave only held-out takes.
    if is_new_split or all(side or task in stored.tasks for side, task in zip(sides, tasks, strict=True)):
        sides = [None] * len(sides)
        stored = requested
    held_out_tasks = sorted({*requested.tasks, *stored.tasks})
    present_tasks = [task for task in held_out_tasks if task in requested.tasks or task in tasks]
    if unit != stored.unit and any(sides):
        raise ClapboardError(
            f"The dataset is split by {stored.unit}, and --append does not split it anew while it adds takes.",
            f"Append without --val-by, and then run the export again with --val-by {unit}.",
        )
    group_ids = _list_group_ids(takes, unit, held_out_tasks)
    # An edit can put both sides in one group. Rows that were trained on never become validation data.
    training_groups = {group_id for group_id, side in zip(group_ids, sides, strict=True) if side is False}
    sides = [False if group_id in training_groups else side for group_id, side in zip(group_ids, sides, strict=True)]
    flags = select_held_out_episodes(tasks, group_ids, requested.fraction, present_tasks, sides, unit)
    return replace(
        plan.assign_split(flags),
        split=SplitSettings(
            fraction=stored.fraction if fraction is None else fraction, tasks=held_out_tasks, unit=unit
        ),
        warnings=(*plan.warnings, *list_split_warnings(tasks, flags, requested.fraction, unit)),
    )


def _list_group_ids(takes: Sequence[PlannedTake], unit: SplitUnit, held_out_tasks: Sequence[str]) -> list[Hashable]:
    """Return an ID for each episode of `takes`, which is equal for those of one `unit`.

    A take of one of `held_out_tasks` is a group of its own. Raises ClapboardError if a required operator is unknown.
    """
    group_ids: list[Hashable] = []
    for index, take in enumerate(takes):
        info, recording = take.episodes[0].info, take.recording.info
        group_id: Hashable = index
        if unit != "take" and info.task not in held_out_tasks:
            group_id = recording.content_id if unit == "recording" else info.meta.get("operator")
            if not group_id:
                raise ClapboardError(
                    f"The split is by operator, and take {info.take_number} of {recording.name} has none.",
                    "Give it one in the `operator` column of an annotation file, or split with --val-by recording.",
                )
        group_ids += [group_id] * len(take.episodes)
    return group_ids


def _read_split_settings(sidecar: Sidecar, requested: SplitSettings) -> SplitSettings:
    """Return the stored split options. Release 0.1.0 stored none, so they are inferred from its result."""
    if sidecar.split:
        return sidecar.split
    tasks = [episode.task for episode in sidecar.episodes]
    flags = [episode.held_out for episode in sidecar.episodes]
    held_out_tasks = sorted(set(tasks) - {task for task, flag in zip(tasks, flags, strict=True) if not flag})
    take_ids = [(episode.recording_index, episode.take_number) for episode in sidecar.episodes]
    if select_held_out_episodes(tasks, take_ids, requested.fraction, held_out_tasks) == flags:
        return SplitSettings(fraction=requested.fraction, tasks=held_out_tasks)
    return SplitSettings(fraction=sum(flags) / len(flags), tasks=held_out_tasks)
