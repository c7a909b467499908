"""One meaning per column: detects features that two rigs convert differently, or that are in other units."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

import numpy as np

from clapboard.common.arrays import Floats
from clapboard.common.names import STATE
from clapboard.dataset.model import DatasetSpec
from clapboard.errors import ClapboardError, format_choices
from clapboard.rig.features import UNIT_CONVERSION_FACTORS, TopicTimingConfig
from clapboard.rig.naming import is_gripper_name, strip_position_suffix

# These keys say where a value is read, and how it is timed, resampled or framed. Every other key defines its meaning,
# so that a key that is added to the rig is compared by default.
NEUTRAL_KEYS = {
    *TopicTimingConfig.model_fields,
    *("joints", "fields", "names", "method", "wrap", "on_silence", "initial", "crop", "resize", "urdf"),
}
PER_COLUMN_KEYS = ("scale", "offset", "threshold")
JOINT_QUANTITY_STEMS = {"velocit": "velocity", "effort": "effort"}
# `scale: 57.3` equals `convert: rad_to_deg` to this relative precision.
CONVERSION_TOLERANCE = 1e-3
# Degrees are 57 times radians, and percent or millimeters at least 100 times their base unit. Two datasets in one unit
# can differ in their range of motion, but hardly by this factor.
MIN_UNIT_RATIO = 15
# A smaller magnitude is noise around zero, which says nothing about the unit.
MIN_INFORMATIVE_MAGNITUDE = 0.01
# A value that exceeds one turn is not in radians, meters or a fraction.
MAX_BASE_UNIT_MAGNITUDE = 2 * math.pi
EQUIVALENCE_ADVICE = "If they do mean the same, say so with {options}."

# A rig as the sidecar stores it, without its default values.
RigJson = Mapping[str, Any]
# The values of the keys that define a column's meaning.
Convention = dict[str, Any]


def list_convention_differences(rig: RigJson, reference: RigJson, spec: DatasetSpec) -> dict[str, str]:
    """Return, by feature of `spec`, the first column that `rig` (here) converts unlike `reference` (there)."""
    differences = {}
    for key in [*spec.columns, *spec.cameras]:
        if key not in rig["features"] or key not in reference["features"]:
            continue
        names = spec.columns[key].names if key in spec.columns else None
        for name, actual, expected in _pair_columns(
            _list_columns(rig, key), _list_columns(reference, key), names or ()
        ):
            if not _are_equivalent(actual, expected):
                label = f"{key} [{name}]" if name else key
                differences[key] = (
                    f"{label}: {_format_keys(actual, expected)} here, {_format_keys(expected, actual)} there"
                )
                break
    return differences


def list_range_differences(
    magnitudes: Mapping[str, Floats], reference: Mapping[str, Floats], spec: DatasetSpec
) -> dict[str, str]:
    """Return, by feature, how its values (here) are too large or small to be in the units of `reference` (there).

    Both mappings have the largest absolute value of each column of `spec`.
    """
    differences: dict[str, str] = {}
    for key in spec.columns.keys() & magnitudes.keys() & reference.keys():
        actual, expected, names = magnitudes[key], reference[key], spec.columns[key].names or ()
        if actual.shape != expected.shape or not names:
            continue
        # A gripper often has a unit of its own, and would hide that of the other columns.
        is_gripper = np.array([is_gripper_name(name) for name in names])
        for label, mask in ((key, ~is_gripper), (f"{key} [{names[int(is_gripper.argmax())]}]", is_gripper)):
            if not mask.any():
                continue
            actual_max, expected_max = float(actual[mask].max()), float(expected[mask].max())
            low, high = sorted((actual_max, expected_max))
            if low >= MIN_INFORMATIVE_MAGNITUDE and high > max(MIN_UNIT_RATIO * low, MAX_BASE_UNIT_MAGNITUDE):
                description = f"{label}: values up to {actual_max:.3g} here, up to {expected_max:.3g} there"
                differences.setdefault(key, description)
    return dict(sorted(differences.items()))


def require_equivalence(differences: Mapping[str, str], patterns: Collection[str], heading: str, advice: str) -> None:
    """Raise ClapboardError with `heading` and those `differences` whose feature matches none of `patterns`."""
    keys = [key for key in differences if not any(fnmatchcase(key, pattern) for pattern in patterns)]
    if keys:
        options = " ".join(f"--equivalent {key}" for key in keys)
        lines = "\n  ".join([heading, *(differences[key] for key in keys)])
        raise ClapboardError(f"{lines}\n{advice} {EQUIVALENCE_ADVICE.format(options=options)}")


def validate_feature_patterns(patterns: Iterable[str], spec: DatasetSpec) -> None:
    """Raise ClapboardError if one of the `--equivalent` `patterns` matches no feature of `spec`."""
    keys = [*spec.columns, *spec.cameras]
    for pattern in patterns:
        if not any(fnmatchcase(key, pattern) for key in keys):
            raise ClapboardError(
                f"--equivalent: no feature is named '{pattern}'.", format_choices(pattern, keys, "features")
            )


def _list_columns(rig: RigJson, feature: str) -> list[tuple[str | None, Convention]]:
    """Return (name, convention) for each column of `feature`. Unnamed columns of a source may be merged."""
    columns: list[tuple[str | None, Convention]] = []
    entry = rig["features"][feature]
    for source in entry if isinstance(entry, list) else [entry]:
        convention = _extract_convention(source)
        # The next state has the convention of the state, unless it converts the values again.
        if convention.pop("from", None) and STATE in rig["features"] and not convention:
            joints = [strip_position_suffix(name) for name in source.get("joints", ())]
            columns += [column for column in _list_columns(rig, STATE) if not joints or column[0] in joints]
            continue
        per_column = {key: convention[key] for key in PER_COLUMN_KEYS if isinstance(convention.get(key), list)}
        column_count = max(map(len, per_column.values()), default=1)
        for index, name in enumerate(source.get("names") or source.get("joints") or [None] * column_count):
            values = {key: values[index] for key, values in per_column.items() if index < len(values)}
            columns.append((name and strip_position_suffix(name), convention | values))
    return columns


def _extract_convention(source: Mapping[str, Any]) -> Convention:
    """Return the keys of the rig entry `source` that define its meaning, without those that spell out a default."""
    convention = {key: value for key, value in source.items() if key not in NEUTRAL_KEYS}
    # Of the resampling methods, only this one yields another quantity than the signal itself.
    if source.get("method") == "peak":
        convention["method"] = "peak"
    # With `joints`, a path such as `feedback.velocities` selects the quantity in place of `field`.
    path = " ".join(source.get("fields", ())) if "joints" in source else ""
    for stem, quantity in JOINT_QUANTITY_STEMS.items():
        if stem in path:
            convention["field"] = quantity
    if convention.get("rotation") == "quaternion":
        del convention["rotation"]
    return convention


def _pair_columns(
    actual: Sequence[tuple[str | None, Convention]],
    expected: Sequence[tuple[str | None, Convention]],
    exported_names: Sequence[str],
) -> list[tuple[str | None, Convention, Convention]]:
    """Pair the exported columns by name if both rigs name them all, and otherwise by their order."""
    actual_by_name, expected_by_name = dict(actual), dict(expected)
    names = [strip_position_suffix(name) for name in exported_names]
    if names and all(name in actual_by_name and name in expected_by_name for name in names):
        return [(name, actual_by_name[name], expected_by_name[name]) for name in names]
    if len(actual) == len(expected):
        return [(first[0] or second[0], first[1], second[1]) for first, second in zip(actual, expected, strict=True)]
    # The width of a source without names is unknown, so each run of equal conventions counts once.
    runs = [[convention for convention, _ in groupby(column[1] for column in side)] for side in (actual, expected)]
    return [
        (None, runs[0][min(index, len(runs[0]) - 1)], runs[1][min(index, len(runs[1]) - 1)])
        for index in range(max(map(len, runs)))
    ]


def _are_equivalent(first: Convention, second: Convention) -> bool:
    def split_conversion(convention: Convention) -> tuple[tuple[float, float], Convention]:
        others = dict(convention)
        factor = UNIT_CONVERSION_FACTORS.get(others.pop("convert", ""), 1.0) * others.pop("scale", 1.0)
        return (factor, others.pop("offset", 0.0)), others

    (first_numbers, first_others), (second_numbers, second_others) = split_conversion(first), split_conversion(second)
    return first_others == second_others and bool(np.allclose(first_numbers, second_numbers, CONVERSION_TOLERANCE))


def _format_keys(convention: Convention, other: Convention) -> str:
    """Format the keys in which `convention` differs from `other`."""
    keys = [key for key in convention | other if convention.get(key) != other.get(key)]
    return ", ".join(
        f"{key} {json.dumps(convention[key], ensure_ascii=False)}" if key in convention else f"no {key}"
        for key in sorted(keys)
    ).replace('"', "")
