"""LeRobot's `intervention` column, which is true in the rows in which an operator controlled a rollout."""

from clapboard.dataset.model import Column, DatasetSpec
from clapboard.errors import ClapboardError
from clapboard.export.sources import ExportSources
from clapboard.rig.model import Rig

INTERVENTION = "intervention"
INTERVENTION_COLUMN = Column(None, "bool")


def has_intervention_column(spec: DatasetSpec) -> bool:
    """Return whether `spec` has the column. A rig's feature of the same name has named float values instead."""
    return spec.columns.get(INTERVENTION) == INTERVENTION_COLUMN


def needs_intervention_column(sources: ExportSources, rig: Rig) -> bool:
    """Return whether the export of `sources` includes policy takes, or must match a dataset that has the column.

    Raises ClapboardError if it does, and `rig` uses the column's name for a feature.
    """
    existing = sources.stored.existing if sources.stored else None
    is_needed = sources.settings.acceptance.policy_takes == "include" or any(
        has_intervention_column(dataset.spec) for dataset in (existing, sources.reference) if dataset
    )
    if is_needed and INTERVENTION in rig.features:
        raise ClapboardError(
            f"The rig has a feature named '{INTERVENTION}', which is the column for the operator's rows in a rollout.",
            "Rename the feature.",
        )
    return is_needed
