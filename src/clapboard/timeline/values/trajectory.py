"""Convert the points of JointTrajectory messages to the path that a trajectory controller commands.

When a trajectory starts, the controller discards the rest of the previous one, and moves from its current setpoint to
the first point. Between points it interpolates, and after the last one it holds. As in ros2_control, a segment is
cubic if its points have velocities, and quintic if they also have accelerations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_MS, NS_PER_S, Bools, Floats, Ints
from clapboard.timeline.clocks.envelope import MAX_DELIVERY_DELAY_NS
from clapboard.timeline.clocks.model import ClockModel
from clapboard.timeline.clocks.statistics import estimate_median
from clapboard.timeline.clocks.timebase import StreamFit
from clapboard.timeline.tracks import compute_capture_order
from clapboard.timeline.values.angles import unwrap_columns
from clapboard.timeline.values.splines import Spline, compute_state_weights

# A trajectory that is stamped within this range of times after its arrival is scheduled to start then.
MIN_LEAD_TIME_NS = 2 * NS_PER_MS
MAX_LEAD_TIME_NS = 60 * NS_PER_S
# Trajectories at shorter intervals are streamed. If their stamps are ahead, the sender's clock is.
MIN_SCHEDULED_INTERVAL_NS = 200 * NS_PER_MS

_NEVER_NS = np.iinfo(np.int64).max
# A setpoint's weight in a later one is ignored below this value, which is under the precision of a float64.
_MIN_WEIGHT = 1e-18


class SetpointPath(NamedTuple):
    """The vertices of a path. Each array has one entry per vertex."""

    time_ns: Ints
    values: Floats
    message_index: Ints
    # Whether the path moves to the next vertex. Otherwise it holds until then.
    is_ramp: Bools
    # None if it moves linearly.
    spline: Spline | None = None


def fit_scheduled_starts(fit: StreamFit, stamp_ns: Ints, controller_clock: ClockModel) -> StreamFit:
    """Return `fit`, or the start times on `controller_clock` if any of `stamp_ns` schedules its trajectory for later.

    Clock fitting alone would take such a stamp for a clock that is ahead, and start the trajectory on arrival.
    """
    arrival_ns = fit.arrival_ns
    is_streamed = len(arrival_ns) > 2 and estimate_median(np.diff(arrival_ns)) < MIN_SCHEDULED_INTERVAL_NS
    if is_streamed or controller_clock.kind == "receive":
        return fit
    lead_ns = controller_clock.correct_stamps(stamp_ns, arrival_ns) - arrival_ns
    lead_ns[(stamp_ns == 0) | (lead_ns < -MAX_DELIVERY_DELAY_NS) | (lead_ns > MAX_LEAD_TIME_NS)] = 0
    if not (lead_ns > MIN_LEAD_TIME_NS).any():
        return fit
    return StreamFit(ClockModel(fit.clock.topic), arrival_ns + lead_ns, arrival_ns)


def select_waypoints(point_ns: Ints, values: Floats, message_index: Ints) -> SetpointPath:
    """Return the published points that precede all later-received points, without the controller's ramps."""
    is_retained = point_ns < _compute_following_minimum(point_ns)
    message_index = message_index[is_retained]
    is_ramp = np.zeros(len(message_index), np.bool_)
    is_ramp[:-1] = message_index[1:] == message_index[:-1]
    return SetpointPath(point_ns[is_retained], values[is_retained], message_index, is_ramp)


def compute_commanded_path(
    start_ns: Ints,
    time_from_start_ns: Ints,
    values: Floats,
    message_index: Ints,
    wrap: Floats | None,
    find_start_values: Callable[[int, int], Floats],
    derivatives: Floats | None = None,
) -> SetpointPath:
    """Return the controller's setpoint over time. The arrays have one entry per point, in arrival order.

    `start_ns` is the start time of each point's trajectory, and `wrap` has the columns' periods.
    `find_start_values(start_ns, message_index)` gives the setpoint before the first trajectory, or NaN for a column
    in which it is unknown. Such a column starts at its first point. It may add a row each for the velocity and the
    acceleration, which are otherwise 0. `derivatives` is as in `NumericStream`.
    """
    if derivatives is None:
        derivatives = np.empty((len(values), 0, values.shape[1]))
    point_ns = start_ns + np.maximum(time_from_start_ns, 0)
    is_last = np.r_[message_index[1:] != message_index[:-1], True]
    # Drop a trajectory that is replaced before it starts, and a point that is not earlier than the next one.
    trajectory_index = np.cumsum(is_last) - is_last
    is_started = start_ns < _compute_following_minimum(start_ns[is_last])[trajectory_index]
    is_valid = is_started & (is_last | (point_ns < np.roll(point_ns, -1)))
    point_ns, values, message_index = point_ns[is_valid], values[is_valid], message_index[is_valid]
    orders = 1 + np.isfinite(derivatives[is_valid]).all(axis=2).cumprod(axis=1).sum(axis=1)
    derivatives = np.nan_to_num(derivatives[is_valid], posinf=0, neginf=0)
    state_size = 1 + derivatives.shape[1]

    # From here on, `first`, `last`, `start_ns` and `end_ns` have one entry per trajectory.
    last = np.flatnonzero(is_last[is_valid])
    first = np.r_[0, last[:-1] + 1]
    start_ns = start_ns[is_valid][first]
    end_ns = np.r_[start_ns[1:], _NEVER_NS]
    is_reached = point_ns < np.repeat(end_ns, last - first + 1)
    reached_counts = np.add.reduceat(is_reached, first, dtype=np.int64)
    is_preempted = first + reached_counts <= last

    # When a trajectory ends, the setpoint is on the way to `target`, from `origin` or else from its start value.
    target = np.minimum(first + reached_counts, last)
    origin = np.maximum(first + reached_counts - 1, first)
    origin_ns = np.where(reached_counts > 0, point_ns[origin], start_ns)
    duration_ns = point_ns[target] - origin_ns
    progress = (np.minimum(end_ns, point_ns[target]) - origin_ns) / np.maximum(duration_ns, 1)
    weights = compute_state_weights(np.minimum(orders[origin], orders[target]), duration_ns, progress, state_size)
    # A trajectory that is not preempted ends at rest at its last point.
    weights[~is_preempted] = 0
    weights[~is_preempted, 0, state_size] = 1
    initial_state = np.zeros((state_size, values.shape[1]))
    start_values = np.atleast_2d(find_start_values(int(start_ns[0]), int(message_index[0])))[:state_size]
    initial_state[: len(start_values)] = start_values
    initial_state[0] = np.where(np.isnan(initial_state[0]), values[0], initial_state[0])
    unwrapped = unwrap_columns(np.vstack([initial_state[0], values]), wrap)[1:]
    point_states = np.hstack([unwrapped[:, None], derivatives])
    origin_weights, target_weights = weights[:, :, :state_size], weights[:, :, state_size:]
    start_weights = origin_weights * (reached_counts == 0)[:, None, None]
    point_terms = (origin_weights - start_weights) @ point_states[origin] + target_weights @ point_states[target]
    start_states = _solve_recurrence(
        np.vstack([np.zeros_like(start_weights[:1]), start_weights[:-1]]),
        np.vstack([initial_state[None], point_terms[:-1]]),
    )
    setpoints, start_derivatives = start_states[:, 0], start_states[:, 1:]
    if wrap is not None:
        # Return each angle to the range of the published ones.
        columns = np.flatnonzero(wrap)
        centers = (values.min(axis=0) + values.max(axis=0))[columns] / 2
        setpoints[:, columns] -= np.rint((setpoints[:, columns] - centers) / wrap[columns]) * wrap[columns]

    # A trajectory whose first point is at its start makes the setpoint jump, so the previous one needs a last vertex.
    has_lead_in = point_ns[first] > start_ns
    is_interrupted = is_preempted[:-1] & ~has_lead_in[1:]
    is_point_ramp = np.ones(len(point_ns), np.bool_)
    is_point_ramp[last] = False
    lead_ins = (start_ns, setpoints, message_index[first], has_lead_in, start_derivatives, orders[first])
    points = (point_ns, values, message_index, is_point_ramp, derivatives, np.minimum(orders, np.roll(orders, -1)))
    interruptions = (
        start_ns[1:] - 1,
        setpoints[1:],
        message_index[first[:-1]],
        ~is_interrupted,
        start_derivatives[1:],
        orders[first[1:]],
    )
    vertices: list[Any] = [
        np.concatenate([lead_in[has_lead_in], point[is_reached], interruption[is_interrupted]])
        for lead_in, point, interruption in zip(lead_ins, points, interruptions, strict=True)
    ]
    order = compute_capture_order(vertices[0])
    time_ns, values, message_index, is_ramp, derivatives, orders = (array[order] for array in vertices)
    return SetpointPath(
        time_ns, values, message_index, is_ramp, Spline(derivatives, orders) if state_size > 1 else None
    )


def _compute_following_minimum(times_ns: Ints) -> Ints:
    """Return, for each of `times_ns`, the minimum of those after it."""
    minimum_ns: Ints = np.minimum.accumulate(np.r_[times_ns, _NEVER_NS][::-1])[::-1][1:]
    return minimum_ns


def _solve_recurrence(weights: Floats, terms: Floats) -> Floats:
    """Return x with x[i] = weights[i] @ x[i - 1] + terms[i], in place of `terms`. `weights[0]` must be 0.

    A prefix scan takes a logarithmic number of array operations, where a loop would take one per message.
    """
    distance = 1
    while np.abs(weights).max() > _MIN_WEIGHT:
        terms[distance:] += weights[distance:] @ terms[:-distance]
        weights[distance:] = weights[distance:] @ weights[:-distance]
        distance *= 2
    return terms
