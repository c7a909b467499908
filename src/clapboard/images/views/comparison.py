"""Finds moved and swapped cameras, for `doctor`, the console and `check`. docs/design/views.md explains the method."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from clapboard.common.arrays import Bools, Floats, Floats32
from clapboard.images.views.view import VIEW_HEIGHT_PX, VIEW_WIDTH_PX, View

# A displacement under this fraction of the image is not reported.
MIN_DISPLACEMENT_FRACTION = 0.025
# The same for a reference view that is not steady, since a head returns to about the same pose.
MIN_UNSTEADY_DISPLACEMENT_FRACTION = 0.1
SEARCH_RADIUS_PX = 32
# A view that is this similar to its reference has not moved, so no transform is searched for.
MIN_UNMOVED_SIMILARITY = 0.75
# The (rotation in degrees, scale) pairs whose best translations are candidates, and the number of those for each.
CANDIDATE_COUNTS = {
    (0, 1.0): 5,
    **{(rotation_deg, 1.0): 1 for rotation_deg in (-12, -8, -4, 4, 8, 12)},
    **{(0, scale): 1 for scale in (0.86, 0.93, 1.07, 1.15)},
}
# The camera counts as unmoved at any translation of up to this many pixels.
UNMOVED_RADIUS_PX = 2

WINDOW_SIZE_PX = (15, 15)
# Added to the variance of a window, so that one without edges correlates with nothing.
WINDOW_NOISE_VARIANCE = 0.02
# A window supports a transform if it correlates this well under it, and this much better than under the alternative.
MIN_WINDOW_CORRELATION, MIN_CORRELATION_MARGIN = 0.5, 0.3
# Support is counted in the cells of a grid, each of which gives a full vote once this fraction of it is covered. So an
# object, however textured, has only the votes of the cells that it covers.
GRID_SIZE, FULL_VOTE_FRACTION = (4, 4), 0.15
# A camera has moved if the votes for a transform exceed the weighted votes for no motion by MIN_VOTE_MARGIN.
UNMOVED_VOTE_WEIGHT = 1.5
MIN_VOTE_MARGIN = 3.0
# The windows that support it must also span this fraction of the width or the height, which one object rarely does.
MIN_SUPPORT_EXTENT = 0.55

# Two views with this `edge_energy` and less than this similarity show different scenes.
MIN_TEXTURED_ENERGY, MAX_UNRELATED_SIMILARITY = 0.55, 0.12
# Cameras are swapped if reassigning them raises their similarity by this difference and by this ratio.
MIN_SWAP_SIMILARITY_GAIN, MIN_SWAP_SIMILARITY_RATIO = 0.07, 1.25
# A wrist camera looks fixed in a take in which its arm rests, as one arm of two often does. So its name counts too.
WRIST_CAMERA_PATTERN = re.compile(r"wrist|gripper|(?<![a-z])hand(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class ViewChanges:
    """The result of `compare_views`. The keys are camera features, and no camera is in both fields."""

    # The mean displacement as a fraction of the image, or None if the view no longer resembles its reference.
    moved: dict[str, float | None] = field(default_factory=dict)
    # The camera whose reference view the key camera now shows.
    swapped: dict[str, str] = field(default_factory=dict)

    @property
    def cameras(self) -> set[str]:
        """The cameras that have moved or are swapped."""
        return self.moved.keys() | self.swapped.keys()


class _Candidate(NamedTuple):
    # The 2x3 affine matrix that maps the current view onto the reference.
    matrix: Floats
    displacement_fraction: float


def compare_views(references: Mapping[str, View], views: Mapping[str, View], *, find_moves: bool = True) -> ViewChanges:
    """Return how `views` differ from the `references` of the same cameras.

    A camera that is missing or blank in either is ignored. One that moves with the robot can only be swapped.
    Without `find_moves`, that holds for all.
    """
    cameras = [key for key in views if key in references and not (views[key].is_blank or references[key].is_blank)]
    similarities = np.array(
        [[compute_similarity(references[other], views[key]) for other in cameras] for key in cameras]
    )
    changes = ViewChanges(swapped=_find_swaps({camera: references[camera] for camera in cameras}, similarities))
    for index, camera in enumerate(cameras if find_moves else ()):
        reference, view, similarity = references[camera], views[camera], similarities[index, index]
        if camera in changes.swapped or is_robot_mounted(camera, reference) or similarity >= MIN_UNMOVED_SIMILARITY:
            continue
        is_textured = min(reference.edge_energy, view.edge_energy) >= MIN_TEXTURED_ENERGY
        if displacement := _find_displacement(reference.edges, view.edges):
            if reference.is_steady or displacement >= MIN_UNSTEADY_DISPLACEMENT_FRACTION:
                changes.moved[camera] = displacement
        elif is_textured and _correlate_unmoved(reference.edges, view.edges)[0] < MAX_UNRELATED_SIMILARITY:
            changes.moved[camera] = None
    return changes


def is_robot_mounted(camera: str, reference: View) -> bool:
    """Return whether the camera with the feature name `camera` and the view `reference` moves with the robot."""
    return not reference.is_fixed or bool(WRIST_CAMERA_PATTERN.search(camera))


def compute_similarity(first: View, second: View) -> float:
    """Return the correlation of two views without any alignment: 1 if they are equal, and about 0 if unrelated."""
    first_edges, second_edges = first.edges, second.edges
    return float(np.sum(first_edges * second_edges)) / _multiply_norms(first_edges, second_edges)


def format_displacement(displacement_fraction: float | None) -> str:
    """Return a value of `ViewChanges.moved` as the words that follow "has moved"."""
    return "to a different view" if displacement_fraction is None else f"by {displacement_fraction:.0%} of the image"


def _find_swaps(references: Mapping[str, View], similarities: Floats) -> dict[str, str]:
    """Return `ViewChanges.swapped`. `similarities` has a row per view and a column per reference, in the same order."""
    cameras, rows = list(references), np.arange(len(references))
    if len(rows) < 2 or (similarities.argmax(axis=1) == rows).all():
        return {}
    # Imported here, because SciPy is slow to load and is rarely reached.
    from scipy.optimize import linear_sum_assignment

    columns = linear_sum_assignment(similarities, maximize=True)[1]
    rows, columns = rows[rows != columns], columns[rows != columns]
    swaps = {cameras[row]: cameras[column] for row, column in zip(rows, columns, strict=True)}
    if not swaps:
        return {}
    current, reassigned = similarities[rows, rows].clip(min=0), similarities[rows, columns]
    margins = reassigned - np.maximum(current + MIN_SWAP_SIMILARITY_GAIN, current * MIN_SWAP_SIMILARITY_RATIO)
    # One wrist camera can pass through the view of another, so without a fixed camera each of them must match better.
    # The references may be the swapped ones, so the name and the fixed view need not be of the same camera.
    are_all_on_robot = all(map(WRIST_CAMERA_PATTERN.search, swaps)) or not any(
        references[key].is_fixed for key in swaps
    )
    return swaps if (margins.min() if are_all_on_robot else margins.mean()) > 0 else {}


def _find_displacement(reference: Floats32, edges: Floats32) -> float | None:
    """Return the displacement of the transform that most of the image supports, or None if the camera has not moved."""
    unmoved = np.maximum(
        _correlate_windows(reference, edges),
        _correlate_windows(reference, _warp_edges(edges, _correlate_unmoved(reference, edges)[1])),
    )
    best_margin, best_displacement = MIN_VOTE_MARGIN, None
    for matrix, displacement in _iter_candidates(reference, edges):
        moved = _correlate_windows(reference, _warp_edges(edges, matrix))
        is_moved, is_unmoved = _find_support(moved, unmoved), _find_support(unmoved, moved)
        margin = _count_votes(is_moved) - UNMOVED_VOTE_WEIGHT * _count_votes(is_unmoved)
        if margin > best_margin and _measure_extent(is_moved) >= MIN_SUPPORT_EXTENT:
            best_margin, best_displacement = margin, displacement
    return best_displacement


def _iter_candidates(reference: Floats32, edges: Floats32) -> Iterator[_Candidate]:
    """Yield the transforms at the highest peaks of the cross-correlation, if they displace the image enough."""
    center = ((VIEW_WIDTH_PX - 1) / 2, (VIEW_HEIGHT_PX - 1) / 2)
    points = np.mgrid[0:VIEW_WIDTH_PX:8j, 0:VIEW_HEIGHT_PX:8j].reshape(2, -1)
    for (rotation_deg, scale), count in CANDIDATE_COUNTS.items():
        rotation = np.asarray(cv2.getRotationMatrix2D(center, rotation_deg, scale), np.float64)
        scores = _correlate_translations(reference, _warp_edges(edges, rotation), SEARCH_RADIUS_PX)
        ys, xs = np.nonzero(scores == cv2.dilate(scores, np.ones((3, 3), np.uint8)))
        for index in np.argsort(-scores[ys, xs])[:count]:
            matrix = rotation.copy()
            matrix[:, 2] -= (xs[index] - SEARCH_RADIUS_PX, ys[index] - SEARCH_RADIUS_PX)
            distances_px = np.hypot(*(matrix[:, :2] @ points + matrix[:, 2:] - points))
            if (displacement := float(distances_px.mean()) / VIEW_WIDTH_PX) >= MIN_DISPLACEMENT_FRACTION:
                yield _Candidate(matrix, displacement)


def _correlate_unmoved(reference: Floats32, edges: Floats32) -> tuple[float, Floats]:
    """Return the highest similarity within UNMOVED_RADIUS_PX, and the affine matrix that gives it."""
    _, similarity, _, (x, y) = cv2.minMaxLoc(_correlate_translations(reference, edges, UNMOVED_RADIUS_PX))
    return similarity, np.array([[1, 0, UNMOVED_RADIUS_PX - x], [0, 1, UNMOVED_RADIUS_PX - y]], np.float64)


def _correlate_translations(reference: Floats32, edges: Floats32, radius_px: int) -> Floats32:
    """Return the similarity at each translation of up to `radius_px`, with no translation at the center."""
    scores = cv2.matchTemplate(np.pad(edges, radius_px), reference, cv2.TM_CCORR)
    return np.asarray(scores / _multiply_norms(reference, edges), np.float32)


def _correlate_windows(first: Floats32, second: Floats32) -> Floats32:
    """Return the correlation of two edge maps in the window around each pixel."""
    first_variance = cv2.blur(first * first, WINDOW_SIZE_PX) + WINDOW_NOISE_VARIANCE
    second_variance = cv2.blur(second * second, WINDOW_SIZE_PX) + WINDOW_NOISE_VARIANCE
    return np.asarray(cv2.blur(first * second, WINDOW_SIZE_PX) / np.sqrt(first_variance * second_variance), np.float32)


def _find_support(correlations: Floats32, alternative_correlations: Floats32) -> Bools:
    return correlations > np.maximum(alternative_correlations + MIN_CORRELATION_MARGIN, MIN_WINDOW_CORRELATION)


def _measure_extent(is_supporting: Bools) -> float:
    """Return the larger side of the box around most supporting pixels, as a fraction of that side of the image."""
    low, high = np.quantile(np.argwhere(is_supporting) / is_supporting.shape, [0.03, 0.97], axis=0)
    return float((high - low).max())


def _count_votes(is_supporting: Bools) -> float:
    cell_fractions = cv2.resize(is_supporting.astype(np.float32), GRID_SIZE, interpolation=cv2.INTER_AREA)
    return float(np.minimum(cell_fractions / FULL_VOTE_FRACTION, 1).sum())


def _warp_edges(edges: Floats32, matrix: Floats) -> Floats32:
    return np.asarray(cv2.warpAffine(edges, matrix, (VIEW_WIDTH_PX, VIEW_HEIGHT_PX)), np.float32)


def _multiply_norms(first: Floats32, second: Floats32) -> float:
    return cv2.norm(first) * cv2.norm(second) + 1e-6
