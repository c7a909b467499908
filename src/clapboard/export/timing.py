"""Selects the timing of an export. A dataset has only one, because a policy can run with only one."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from clapboard.errors import ClapboardError
from clapboard.export.existing.dataset import ExistingDataset
from clapboard.export.reference_dataset import ReferenceDataset
from clapboard.export.settings import ExportSettings
from clapboard.rig.timing import Timing


class TimingSelection(NamedTuple):
    """The timing of an export, with warnings about what asked for the other one."""

    timing: Timing
    warnings: list[str]
    # Set if the rigs disagree and nothing else decides. The recordings can then be viewed, but not exported.
    conflict: ClapboardError | None = None


def select_timing(
    settings: ExportSettings,
    existing: ExistingDataset | None,
    reference: ReferenceDataset | None,
    rig_timings: Mapping[Path, Timing | None],
) -> TimingSelection:
    """Return the timing of an export.

    The order of precedence is `--timing`, the `existing` dataset, the `reference` dataset, and `rig_timings`, which has
    the `timing` key of each recording's rig. Raises ClapboardError if the choice contradicts the timing that
    `reference` records.
    """
    timing, origin = settings.timing, "--timing"
    # Without --append, the key of a rig that is given is an option like any other, which must not be ignored.
    is_rig_requested = bool(settings.rig) and any(rig_timings.values()) and not (settings.append or reference)
    if timing is None and existing and not is_rig_requested:
        timing, origin = existing.sidecar.timing, f"the dataset in {existing.directory}"
    if timing is None and reference:
        timing, origin = reference.timing or "arrival", str(reference.directory)
    if timing is None:
        return _select_rig_timing(rig_timings)

    warnings = []
    if settings.timing is None and any(rig_timing not in (None, timing) for rig_timing in rig_timings.values()):
        warnings.append(f"The timing is {timing}, like {origin}. The rig's 'timing' does not apply.")
    if reference and reference.spec.cameras:
        if reference.timing not in (None, timing):
            raise ClapboardError(
                f"{reference.directory} has {reference.timing} timing, and would not merge with the {timing} timing "
                f"of {origin}.",
                f"Export to a new directory with --timing {reference.timing}.",
            )
        if reference.timing is None and settings.timing is None:
            warnings.append(
                f"{reference.directory} does not record its timing. LeRobot's recorder gives arrival timing, and this "
                f"export has {timing} timing. --timing chooses another."
            )
    return TimingSelection(timing, warnings)


def _select_rig_timing(rig_timings: Mapping[Path, Timing | None]) -> TimingSelection:
    """Return the timing of the rigs, of which one without the key has `exposure`."""
    paths_by_timing: dict[Timing, Path] = {timing or "exposure": path for path, timing in rig_timings.items()}
    if len(paths_by_timing) <= 1:
        return TimingSelection(next(iter(paths_by_timing), "exposure"), [])
    conflict = ClapboardError(
        f"The rig of {paths_by_timing['exposure']} has exposure timing, and that of {paths_by_timing['arrival']} "
        "has arrival timing.",
        "Choose one for the dataset with --timing.",
    )
    return TimingSelection("exposure", [f"{conflict} Until then, rows have exposure timing."], conflict)
