"""Choose among the equivalent values of a rotation, so that a sequence of them has no false jumps.

A quaternion has two signs, a rotation vector can gain full turns, and so can Euler angles. Each choice is a branch.
This module needs no SciPy, since it also serves plain quaternion columns.
"""

import numpy as np
from numpy.typing import ArrayLike

from clapboard.common.arrays import Bools, Floats
from clapboard.rig.poses import RotationForm

# Four numbers whose norm is further than this from 1 are not an orientation.
MAX_NORM_ERROR = 0.1
# Every rule for a quaternion's sign changes somewhere. The usual one, w >= 0, does so for a tool that points straight
# down. It is used only above this |w|, which is a rotation of 128 degrees.
MIN_DECISIVE_W = 0.44
# Otherwise the axis must have a positive component along this direction, which no multiple of 15 degrees about a
# coordinate axis makes zero.
CANONICAL_AXIS = np.array([0.77, 0.52, 0.37])
# Roll and yaw start within half a turn of this angle, so that both signs of 180 degrees give the same value.
CANONICAL_EULER_CENTER_RAD = np.pi / 8
# A reference cannot select a sign for an orientation half a turn away. The first orientation is the reference only if
# it has at least this |dot product| with the mean one, which is a rotation of at most 60 degrees.
MIN_REFERENCE_COSINE = 0.866


def select_canonical_sign(quaternion: ArrayLike) -> Floats:
    """Return the xyzw `quaternion` or its negation, by a rule that is stable around common tool orientations."""
    values = np.asarray(quaternion, np.float64)
    is_w_decisive = abs(values[3]) > MIN_DECISIVE_W * np.linalg.norm(values)
    return -values if (values[3] if is_w_decisive else values[:3] @ CANONICAL_AXIS) < 0 else values


def select_reference(quaternions: Floats) -> Floats:
    """Return the first of the nonzero xyzw `quaternions`, or their mean if that is far from it, canonically signed.

    A recording can start in a home pose that is half a turn from the orientations of its takes.
    """
    mean = np.linalg.eigh(quaternions.T @ quaternions)[1][:, -1]
    return select_canonical_sign(quaternions[0] if abs(quaternions[0] @ mean) >= MIN_REFERENCE_COSINE else mean)


def select_canonical_rpy(rpy: Floats) -> Floats:
    """Return the angles `rpy`, in radians, each within half a turn of CANONICAL_EULER_CENTER_RAD."""
    range_start = CANONICAL_EULER_CENTER_RAD - np.pi
    return (rpy - range_start) % (2 * np.pi) + range_start


def make_continuous(values: Floats, form: RotationForm, reference: Floats) -> Floats:
    """Return the [time, column] rotations `values` of `form`, each on the branch nearest to the one before it.

    The first is nearest to `reference`, a rotation of the same form. Angles are in radians.
    """
    if form in ("rot6d_rows", "rot6d_columns"):
        return values
    sequence = np.vstack([reference, values])
    if form == "quaternion":
        return np.asarray(values * _compute_alignment_signs(sequence)[1:, None])
    return (_unwrap_rpy(sequence) if form == "rpy" else _unwrap_rotation_vectors(sequence))[1:]


def _accumulate_parity(is_flip: Bools) -> Bools:
    """Return, for each of `len(is_flip) + 1` elements, whether an odd number of flips precedes it."""
    return np.concatenate([[False], np.logical_xor.accumulate(is_flip)])


def _compute_alignment_signs(vectors: Floats) -> Floats:
    """Return the sign of each of `vectors` that keeps it from opposing the previous nonzero one."""
    signs, is_nonzero = np.ones(len(vectors)), vectors.any(axis=1)
    if len(nonzero := vectors[is_nonzero]):
        is_flip = np.einsum("ij,ij->i", nonzero[1:], nonzero[:-1]) < 0
        signs[is_nonzero] = np.where(_accumulate_parity(is_flip), -1, 1)
    return signs


def _unwrap_rotation_vectors(vectors: Floats) -> Floats:
    angles = np.linalg.norm(vectors, axis=1)
    axes = vectors / np.where(angles > 0, angles, 1)[:, None]
    signs = _compute_alignment_signs(axes)
    return axes * (signs * np.unwrap(signs * angles))[:, None]


def _unwrap_rpy(angles: Floats) -> Floats:
    """Return the roll, pitch and yaw rows in `angles` (radians) as the same rotations, without jumps."""
    # When the pitch passes 90 degrees, the principal roll and yaw jump by half a turn, and these values do not.
    mirrored = angles * [1, -1, 1] + np.pi

    def compute_distances(candidates: Floats) -> Floats:
        distances: Floats = np.square((candidates[1:] - angles[:-1] + np.pi) % (2 * np.pi) - np.pi).sum(axis=1)
        return distances

    is_flip = compute_distances(mirrored) < compute_distances(angles)
    return np.unwrap(np.where(_accumulate_parity(is_flip)[:, None], mirrored, angles), axis=0)
