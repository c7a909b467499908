"""Hermite splines between states, where a state is a position followed by its derivatives per second."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from clapboard.common.arrays import NS_PER_S, Floats, Ints


class Spline(NamedTuple):
    """What a path has besides its positions. Each array has one entry per vertex."""

    # [vertex, velocity or acceleration, column]
    derivatives: Floats
    # How many entries of both states the segment to the next vertex matches: 1 is linear, 2 cubic and 3 quintic.
    orders: Ints

    def compute_deviations(self, first: Ints, steps: Floats, duration_ns: Ints, progress: Floats) -> Floats:
        """Return the spline minus the straight line, at `progress` (0 to 1) along the segments that start at `first`.

        `steps` has each segment's change of position in each column.
        """
        weights = compute_state_weights(self.orders[first], duration_ns, progress, 3)[:, :1]
        steps = steps[:, None]
        states = np.hstack([np.zeros_like(steps), self.derivatives[first], steps, self.derivatives[first + 1]])
        deviations: Floats = (weights @ states - progress[:, None, None] * steps)[:, 0]
        return deviations


def compute_state_weights(orders: Ints, duration_ns: Ints, progress: Floats, state_size: int) -> Floats:
    """Return, per segment, the matrix from its stacked start and end states to its state at `progress` (0 to 1).

    The result has the shape [segment, state_size, 2 * state_size]. `orders` is as in `Spline`.
    """
    weights = np.zeros((len(orders), state_size, 2 * state_size))
    for order in range(1, state_size + 1):
        if len(segments := np.flatnonzero(orders == order)):
            columns = np.r_[:order, state_size : state_size + order]
            basis = _evaluate_monomials(progress[segments], state_size, 2 * order) @ _get_coefficients(order)
            weights[np.ix_(segments, np.arange(state_size), columns)] = basis
    scales = (np.maximum(duration_ns, 1)[:, None] / NS_PER_S) ** np.arange(state_size)
    scaled_weights: Floats = weights * np.tile(scales, 2)[:, None, :] / scales[:, :, None]
    return scaled_weights


@cache
def _get_coefficients(order: int) -> Floats:
    """Return the matrix from `order` entries of the states at 0 and at 1 to the coefficients of their polynomial."""
    constraints = _evaluate_monomials(np.array([0.0, 1.0]), order, 2 * order)
    return np.asarray(np.linalg.inv(constraints.reshape(2 * order, 2 * order)), np.float64)


def _evaluate_monomials(progress: Floats, derivative_count: int, power_count: int) -> Floats:
    """Return the [progress, derivative, power] values of each power of `progress` and of its derivatives."""
    factors = np.array([[math.perm(power, k) for power in range(power_count)] for k in range(derivative_count)])
    exponents = np.maximum(np.arange(power_count) - np.arange(derivative_count)[:, None], 0)
    monomials: Floats = factors * progress[:, None, None] ** exponents
    return monomials
