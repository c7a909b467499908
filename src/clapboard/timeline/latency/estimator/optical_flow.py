"""Optical flow on small grayscale frames: at a fixed grid, averaged over its cells, and along tracked corners.

The grid serves a camera on the arm, where the whole image moves. Corners serve a fixed camera, where the arm may be a
few pixels wide. Dense flow is less precise than either, but it survives blur and blank surfaces.
Distances are in pixels of a frame about 160 pixels wide.
"""

from functools import cache

import cv2
import numpy as np

from clapboard.common.arrays import Bools, Floats32, Ints, Pixels
from clapboard.timeline.latency.estimator.sampling import GRID_COLUMN_COUNT, GRID_POINT_COUNT, GRID_ROW_COUNT

DENSE_FLOW_SIZE_PX = (160, 120)
# Dense flow is weighted by the squared change of gray level beyond its median and the margin, plus the minimum.
CHANGE_WINDOW_PX = 5
CHANGE_MARGIN = 1
MIN_FLOW_WEIGHT = 0.01
GRID_WINDOW_PX = 16
CORNER_WINDOW_PX = 7
PYRAMID_MAX_LEVEL = 2
FLOW_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.01)
# A corner is lost if its window differs between two frames by more than this mean gray level.
MAX_CORNER_RESIDUAL = 25

# The offset limits the amplification of noise in dark regions, and a uniform region maps to NORMALIZED_GRAY_LEVEL.
ILLUMINATION_WINDOW_PX = 15
ILLUMINATION_OFFSET = 12
NORMALIZED_GRAY_LEVEL = 100

DETECTION_INTERVAL_FRAMES = 8
MAX_MOVING_CORNER_COUNT = 24
MAX_CORNER_COUNT = 36
# The limit per cell keeps a hand or an overlay from taking all corners from a small arm.
CELL_SIZE_PX = 40
MAX_CORNERS_PER_CELL = 6
CORNER_SPACING_PX = 5
MAX_CANDIDATE_CORNER_COUNT = 60
MIN_CORNER_QUALITY = 0.03
# Corners are detected only where the gray level changes by more than this, and than this multiple of the median change.
MIN_GRAY_CHANGE = 4
MIN_CHANGE_TO_MEDIAN_RATIO = 1.5
# Shorter tracks are omitted from the result.
MIN_TRACK_STEP_COUNT = 16


class FlowExtractor:
    """Accumulates the optical flow of grid points and corners over a sequence of frames."""

    def __init__(self) -> None:
        self._dense_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._previous_frame: Pixels | None = None
        self._corners: Floats32 = np.zeros((0, 2), np.float32)
        self._corner_ids: Ints = np.zeros(0, np.int64)
        self._next_corner_id = 0
        # The frame, and the positions of the current corners, at the last detection.
        self._detection_frame: Pixels | None = None
        self._detection_corners = self._corners
        # One entry per frame, for the step into that frame.
        self._grid_flows: list[Floats32] = []
        self._corner_flows: list[tuple[Ints, Floats32]] = []

    def add_frame(self, gray: Pixels | None, *, is_contiguous: bool = True) -> None:
        """Track the points into the frame `gray`, which is None if it is corrupt.

        A corrupt frame ends all tracks, and so does `is_contiguous=False`, which marks a jump in time.
        """
        frame = None if gray is None else _normalize_illumination(gray)
        previous_frame, self._previous_frame = self._previous_frame, frame
        if frame is None or previous_frame is None or not is_contiguous:
            self._retain_corners(np.zeros(len(self._corners), bool))
            self._detection_frame = None
            self._grid_flows.append(np.full((2 * GRID_POINT_COUNT, 2), np.nan, np.float32))
            self._corner_flows.append((self._corner_ids, self._corners))
            return
        # Starting half a step back centers the flow on the grid point, so that it favors neither frame. The offset is
        # an integer, because interpolation error would depend on the previous step and so introduce a lag.
        previous_flow = self._grid_flows[-1][:GRID_POINT_COUNT]
        start_points = _build_grid(*frame.shape) - np.where(np.isnan(previous_flow), 0, np.round(previous_flow / 2))
        flow, is_tracked = _compute_flow(previous_frame, frame, start_points, GRID_WINDOW_PX, np.inf)
        flow[~is_tracked] = np.nan
        self._grid_flows.append(np.concatenate([flow, self._compute_cell_flow(previous_frame, frame)]))

        flow, is_tracked = _compute_flow(previous_frame, frame, self._corners, CORNER_WINDOW_PX, MAX_CORNER_RESIDUAL)
        self._corners = self._corners + flow
        self._retain_corners(is_tracked)
        self._corner_flows.append((self._corner_ids, flow[is_tracked]))
        if self._detection_frame is None or len(self._grid_flows) % DETECTION_INTERVAL_FRAMES == 0:
            self._update_corners(previous_frame, frame)

    def get_flow(self) -> Floats32:
        """Return [tracks, frames - 1, 2]: pixels moved from each frame to the next, NaN where a point was not tracked.

        The GRID_POINT_COUNT grid points come first, then as many cells, then the corners.
        """
        ids_by_frame, flows = zip(*self._corner_flows, strict=True)
        corner_ids = np.concatenate(ids_by_frame)
        frame_indexes = np.repeat(np.arange(len(flows)), list(map(len, flows)))
        is_long = np.bincount(corner_ids)[corner_ids] >= MIN_TRACK_STEP_COUNT
        track_ids, track_indexes = np.unique(corner_ids[is_long], return_inverse=True)
        corner_flow = np.full((len(track_ids), len(flows), 2), np.nan, np.float32)
        corner_flow[track_indexes, frame_indexes[is_long]] = np.concatenate(flows)[is_long]
        return np.concatenate([np.stack(self._grid_flows, axis=1), corner_flow])[:, 1:]

    def _compute_cell_flow(self, previous_frame: Pixels, frame: Pixels) -> Floats32:
        """Return the mean dense flow of the changing pixels in each grid cell, as [cells, 2]."""
        first, second = (cv2.resize(image, DENSE_FLOW_SIZE_PX) for image in (previous_frame, frame))
        flow = self._dense_flow.calc(first, second, np.empty(0, np.float32))
        # Without weights, a blank surface or a static background would dilute the flow of a small object.
        change = cv2.blur(cv2.absdiff(first, second), (CHANGE_WINDOW_PX, CHANGE_WINDOW_PX)).astype(np.float32)
        weights = np.square(np.maximum(change - np.median(change[::4, ::4]) - CHANGE_MARGIN, 0)) + MIN_FLOW_WEIGHT
        cell_flow, cell_weights = (
            cv2.resize(image, (GRID_COLUMN_COUNT, GRID_ROW_COUNT), interpolation=cv2.INTER_AREA)
            for image in (cv2.multiply(flow, cv2.merge([weights, weights])), weights)
        )
        return np.asarray(cell_flow / cell_weights[..., None], np.float32).reshape(-1, 2)

    def _retain_corners(self, selection: Bools | Ints) -> None:
        self._corners, self._corner_ids = self._corners[selection], self._corner_ids[selection]
        self._detection_corners = self._detection_corners[selection]

    def _update_corners(self, previous_frame: Pixels, frame: Pixels) -> None:
        """Drop corners that have merged with older ones, and detect new ones where `frame` is changing."""
        self._retain_corners(~np.tril(np.abs(self._corners[:, None] - self._corners).max(axis=2) < 1, -1).any(axis=1))
        is_idle = np.abs(self._corners - self._detection_corners).max(axis=1) < 1
        # A pixel that differs from both frames shows where an object is now, and not where it was.
        detection_frame = previous_frame if self._detection_frame is None else self._detection_frame
        change = cv2.min(cv2.absdiff(frame, previous_frame), cv2.absdiff(frame, detection_frame))
        change = cv2.blur(change, (CORNER_SPACING_PX, CORNER_SPACING_PX))
        mask = (change > max(MIN_GRAY_CHANGE, MIN_CHANGE_TO_MEDIAN_RATIO * np.median(change[::4, ::4]))).view(np.uint8)
        for x, y in self._corners.astype(int).tolist():
            cv2.circle(mask, (x, y), CORNER_SPACING_PX - 1, (0,), -1)
        new_corners = _detect_corners(frame, mask, self._corners[~is_idle])
        # Evict idle corners, newest first: an old one may be on an arm that has only paused.
        self._retain_corners(np.sort(np.argsort(is_idle, kind="stable")[: MAX_CORNER_COUNT - len(new_corners)]))
        self._corners = np.concatenate([self._corners, new_corners])
        self._corner_ids = np.concatenate([self._corner_ids, self._next_corner_id + np.arange(len(new_corners))])
        self._next_corner_id += len(new_corners)
        self._detection_frame, self._detection_corners = frame, self._corners


def _normalize_illumination(frame: Pixels) -> Pixels:
    """Divide each pixel by its local mean, which removes exposure changes, flicker and its rolling bands."""
    offset_frame = cv2.add(frame, ILLUMINATION_OFFSET)
    local_mean = cv2.blur(offset_frame, (ILLUMINATION_WINDOW_PX, ILLUMINATION_WINDOW_PX))
    return np.asarray(cv2.divide(offset_frame, local_mean, scale=NORMALIZED_GRAY_LEVEL))


@cache
def _build_grid(height: int, width: int) -> Floats32:
    """Return the (x, y) of the center of each grid cell of a frame."""
    rows, columns = np.divmod(np.arange(GRID_POINT_COUNT), GRID_COLUMN_COUNT)
    centers = [(columns + 0.5) * width / GRID_COLUMN_COUNT, (rows + 0.5) * height / GRID_ROW_COUNT]
    return np.column_stack(centers).round().astype(np.float32)


def _detect_corners(frame: Pixels, mask: Pixels, moving_corners: Floats32) -> Floats32:
    """Return new corners of `frame` inside `mask`, preferring the cells that have few of `moving_corners`."""
    capacity = MAX_MOVING_CORNER_COUNT - len(moving_corners)
    if capacity <= 0 or not mask.any():
        return moving_corners[:0]
    detected = cv2.goodFeaturesToTrack(
        frame, MAX_CANDIDATE_CORNER_COUNT, MIN_CORNER_QUALITY, CORNER_SPACING_PX, mask=mask, blockSize=CORNER_SPACING_PX
    )
    candidates = np.asarray([] if detected is None else detected, np.float32).reshape(-1, 2)
    cells = np.concatenate([moving_corners, candidates]) // CELL_SIZE_PX
    ranks_in_cell = np.tril((cells[:, None] == cells).all(axis=2), -1).sum(axis=1)[len(moving_corners) :]
    order = np.argsort(ranks_in_cell, kind="stable")[:capacity]
    is_selected: Bools = ranks_in_cell[order] < MAX_CORNERS_PER_CELL
    selected_indexes: Ints = order[is_selected]
    return np.asarray(candidates[selected_indexes])


def _compute_flow(
    previous_frame: Pixels, frame: Pixels, points: Floats32, window_px: int, max_residual: float
) -> tuple[Floats32, Bools]:
    """Return the displacements of `points` between the frames, and which of them were tracked and are still inside."""
    if not len(points):
        return points, np.zeros(0, bool)
    end_points, status, residuals = cv2.calcOpticalFlowPyrLK(
        previous_frame,
        frame,
        points,
        None,
        winSize=(window_px, window_px),
        maxLevel=PYRAMID_MAX_LEVEL,
        criteria=FLOW_STOP_CRITERIA,
    )
    height, width = frame.shape
    is_inside = ((end_points > 1) & (end_points < (width - 2, height - 2))).all(axis=1)
    is_tracked = (status[:, 0] > 0) & (residuals[:, 0] < max_residual) & is_inside
    return np.asarray(end_points - points, np.float32), is_tracked
