"""Compares the sampled values of columns: whether one tracks another, and which command belongs to which joint."""

from collections.abc import Sequence

import numpy as np

from clapboard.common.arrays import NS_PER_MS, Floats
from clapboard.station.rig_generator.numeric.candidates import Column

# Samples of two topics that are further apart in time are not compared.
MAX_PAIRING_OFFSET_NS = 100 * NS_PER_MS
# A joint tracks its command if the median error is below this constant plus this multiple of its standard deviation.
TRACKING_TOLERANCE = 0.05
TRACKING_DEVIATION_RATIO = 0.5
# A joint at rest varies by less than this fraction of the largest position, in whatever unit it has.
MAX_JITTER_FRACTION = 0.01
# Columns with at least this correlation show the same motion, possibly in different units.
MIN_CORRELATION = 0.9
# The fraction of an array's values that must track their joints. A blocked gripper does not.
MIN_TRACKING_FRACTION = 0.75
# The default order of an array is replaced only by an order with less than this fraction of its cost.
MAX_REORDER_COST_RATIO = 0.5
_COST_TOLERANCE = 1e-6


def pair_samples(source: Column, reference: Column) -> tuple[Floats, Floats]:
    """Return the values of `source` and `reference` at those sample times of `reference` at which both are known."""
    if not len(source.values):
        return source.values, source.values
    if source.topic.has_all_payloads:
        # A command stays in effect until the next one.
        indexes = np.searchsorted(source.receive_ns, reference.receive_ns, "right") - 1
        is_known = indexes >= 0
    else:
        midpoints_ns = source.receive_ns[:-1] + np.diff(source.receive_ns) // 2
        indexes = np.searchsorted(midpoints_ns, reference.receive_ns)
        is_known = np.abs(source.receive_ns[indexes] - reference.receive_ns) <= MAX_PAIRING_OFFSET_NS
    return source.values[indexes[is_known]], reference.values[is_known]


def compute_error(source: Column, reference: Column, quantile: float = 0.5) -> float:
    """Return the `quantile` of the absolute difference of the columns. Infinite if they share no time."""
    source_values, reference_values = pair_samples(source, reference)
    if not len(source_values):
        return np.inf
    return float(np.sort(np.abs(source_values - reference_values))[round(quantile * (len(source_values) - 1))])


def compute_correlation(source: Column, reference: Column) -> float:
    """Return the magnitude of the columns' correlation. 0 if either is constant during the time that they share."""
    source_values, reference_values = pair_samples(source, reference)
    if not len(source_values) or not np.ptp(source_values) or not np.ptp(reference_values):
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(abs(np.corrcoef(source_values, reference_values)[0, 1])))


def is_tracking(command: Column, state: Column) -> bool:
    """Return whether `state` stays near `command`, in the same units."""
    deviation = float(state.values.std()) if len(state.values) else 0.0
    return compute_error(command, state) <= TRACKING_TOLERANCE + TRACKING_DEVIATION_RATIO * deviation


def is_contradicted(pairs: Sequence[tuple[Column, Column]]) -> bool:
    """Return whether most of the moving second columns in `pairs` neither track nor correlate with their first."""
    agreements = [
        is_tracking(source, reference) or compute_correlation(source, reference) >= MIN_CORRELATION
        for source, reference in pairs
        if reference.is_moving and len(source.values)
    ]
    return 2 * sum(agreements) < len(agreements)


def is_clearly_moving(joints: Sequence[Column]) -> bool:
    """Return whether any of `joints` moves by more than a joint under a constant command can sag or jitter."""
    magnitude = max((float(np.abs(joint.values).max(initial=0)) for joint in joints), default=0)
    min_range = max(TRACKING_TOLERANCE, MAX_JITTER_FRACTION * magnitude)
    return any(joint.is_moving if joint.is_gripper else joint.value_range > min_range for joint in joints)


def find_default_order(commands: Sequence[Column], joints: Sequence[Column]) -> list[Column] | None:
    """Return `joints`, or those that are not grippers, whichever has one joint for each of `commands`."""
    orders = (list(joints), [joint for joint in joints if not joint.is_gripper])
    return next((order for order in orders if len(order) == len(commands)), None)


def match_columns(commands: Sequence[Column], joints: Sequence[Column]) -> list[Column] | None:
    """Return the one of `joints` that follows each of `commands`, or None if the values do not show that."""
    if len(commands) > len(joints):
        return None
    errors = np.array([[compute_error(command, joint) for joint in joints] for command in commands])
    if np.isfinite(errors).all():
        matches = _assign_joints(errors, commands, joints)
        if np.mean(list(map(is_tracking, commands, matches))) >= MIN_TRACKING_FRACTION:
            return matches
    correlations = np.array([[compute_correlation(command, joint) for joint in joints] for command in commands])
    matches = _assign_joints(1 - correlations, commands, joints)
    is_correlated = np.array(list(map(compute_correlation, commands, matches))) >= MIN_CORRELATION
    return matches if is_correlated.mean() >= MIN_TRACKING_FRACTION else None


def _assign_joints(costs: Floats, commands: Sequence[Column], joints: Sequence[Column]) -> list[Column]:
    """Return a distinct joint per command with the lowest total of `costs`, or the default order if it is close."""
    from scipy.optimize import linear_sum_assignment

    rows, indexes = linear_sum_assignment(costs)
    if default_order := find_default_order(commands, joints):
        default_cost = costs[rows, [joints.index(joint) for joint in default_order]].sum()
        if costs[rows, indexes].sum() + _COST_TOLERANCE >= MAX_REORDER_COST_RATIO * default_cost:
            return default_order
    return [joints[index] for index in indexes]
