"""Estimate a camera's focal lengths, principal point and distortion from a recording of a calibration board."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from clapboard.common.arrays import Floats, Pixels
from clapboard.common.limits import MAX_IMAGE_SIDE
from clapboard.common.process_pool import count_usable_cores
from clapboard.devices.intrinsics.board_detection import BoardDetection, BoardDetector
from clapboard.errors import ClapboardError
from clapboard.images.thumbnails import iter_gray_thumbnails
from clapboard.messages.streams import ImageStream

MAX_IMAGE_COUNT = 120
# The detector is chosen on about this many of the images.
DETECTOR_TRIAL_IMAGE_COUNT = 12
MIN_VIEW_COUNT = 6
MAX_VIEW_COUNT = 40
# Views that differ by less than this fraction of the image width count as one.
MIN_VIEW_DISTANCE_FRACTION = 0.015
# A view with this multiple of the median reprojection error is blurred or has a misplaced corner, and is dropped.
OUTLIER_ERROR_RATIO = 3
# Focal length and distance cannot be separated unless the board's orientation varies by this angle.
MIN_TILT_SPREAD_DEG = 15
# Limits on the focal length's standard error, relative to it, and on the reprojection error, relative to the width.
MAX_FOCAL_ERROR_FRACTION = 0.02
MAX_REPROJECTION_ERROR_FRACTION = 0.003


@dataclass(frozen=True)
class Intrinsics:
    """A pinhole camera with plumb_bob distortion, and the quality of its fit."""

    width: int
    height: int
    camera_matrix: Floats
    # k1, k2, p1, p2, k3
    distortion: Floats
    view_count: int
    # Root mean square over all corners.
    reprojection_error_px: float
    focal_standard_error_px: float

    @property
    def focal_length_px(self) -> float:
        """The horizontal focal length."""
        return float(self.camera_matrix[0, 0])

    def to_camera_info(self, camera_name: str) -> dict[str, Any]:
        """Return the intrinsics in the layout of a ROS camera_info YAML file."""
        rectified, _ = cv2.getOptimalNewCameraMatrix(self.camera_matrix, self.distortion, (self.width, self.height), 0)
        return {
            "image_width": self.width,
            "image_height": self.height,
            "camera_name": camera_name,
            "camera_matrix": _serialize_matrix(self.camera_matrix),
            "distortion_model": "plumb_bob",
            "distortion_coefficients": _serialize_matrix(self.distortion[None]),
            "rectification_matrix": _serialize_matrix(np.eye(3)),
            "projection_matrix": _serialize_matrix(np.column_stack([rectified, np.zeros(3)])),
        }


class _LensFit(NamedTuple):
    intrinsics: Intrinsics
    view_errors_px: Floats
    # The largest angle between the board's normals in any two views.
    tilt_spread_deg: float


def calibrate_camera(stream: ImageStream, detectors: Sequence[BoardDetector]) -> Intrinsics:
    """Return the intrinsics of the images as published, before any crop or resize.

    `detectors` come from `build_board_detectors`. Raise `ClapboardError` if the views do not determine the lens.
    """
    valid_indexes = np.flatnonzero(~stream.is_corrupt)
    selection = np.linspace(0, len(valid_indexes) - 1, min(len(valid_indexes), MAX_IMAGE_COUNT)).astype(np.int64)
    decoded = iter_gray_thumbnails(stream, valid_indexes[selection], MAX_IMAGE_SIDE)
    images = [image for image in decoded if image is not None]
    detections = _detect_boards(images, detectors)
    if not detections:
        raise ClapboardError(
            f"No board was found in {len(images)} images of {stream.topic}. Check --squares, and give --charuco "
            "for a board with markers. A plain chessboard must be entirely in view."
        )
    height, width = images[0].shape
    views = _select_distinct_views(detections, MIN_VIEW_DISTANCE_FRACTION * width)
    if len(views) < MIN_VIEW_COUNT:
        raise ClapboardError(
            f"{stream.topic} shows the board in only {len(views)} different position(s), and {MIN_VIEW_COUNT} are "
            "needed. Record it again, moving the board to every part of the image and tilting it."
        )
    errors_px = _fit_lens(views, width, height).view_errors_px
    max_error_px = OUTLIER_ERROR_RATIO * np.median(errors_px)
    inliers = [view for view, error_px in zip(views, errors_px, strict=True) if error_px < max_error_px]
    fit = _fit_lens(inliers, width, height)
    _validate_fit(fit, stream.topic)
    return fit.intrinsics


def _validate_fit(fit: _LensFit, topic: str) -> None:
    """Raise `ClapboardError` if the focal length is uncertain or the reprojection error is large."""
    intrinsics = fit.intrinsics
    max_focal_error_px = MAX_FOCAL_ERROR_FRACTION * intrinsics.focal_length_px
    # Negated so that NaN fails the test.
    if not (fit.tilt_spread_deg >= MIN_TILT_SPREAD_DEG and intrinsics.focal_standard_error_px <= max_focal_error_px):
        raise ClapboardError(
            f"These views do not determine the focal length of {topic}: the board's tilt varies by "
            f"{fit.tilt_spread_deg:.0f}° (minimum {MIN_TILT_SPREAD_DEG}°), and the standard error is "
            f"{intrinsics.focal_standard_error_px:.1f} pixels (maximum {MAX_FOCAL_ERROR_FRACTION:.0%} of the focal "
            "length). Record it again, closer, and tilt the board by 30° or more in each direction."
        )
    max_error_px = MAX_REPROJECTION_ERROR_FRACTION * intrinsics.width
    if intrinsics.reprojection_error_px > max_error_px:
        raise ClapboardError(
            f"The best fit for {topic} has a reprojection error of {intrinsics.reprojection_error_px:.1f} pixels "
            f"(maximum {max_error_px:.1f}). Keep the board flat and move it slowly. Fisheye lenses are not supported."
        )


def _detect_boards(images: Sequence[Pixels], detectors: Sequence[BoardDetector]) -> list[BoardDetection]:
    """Return the detections in `images` by the detector that finds the most corners in a sample of them."""
    trial_images = images[:: len(images) // DETECTOR_TRIAL_IMAGE_COUNT + 1]
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        corner_counts = [
            sum(len(detection.board_points) for detection in executor.map(detector, trial_images) if detection)
            for detector in detectors
        ]
        return [detection for detection in executor.map(detectors[int(np.argmax(corner_counts))], images) if detection]


def _select_distinct_views(detections: Sequence[BoardDetection], min_distance_px: float) -> list[BoardDetection]:
    """Select views by farthest-point sampling, so that a pose that is held for a long time counts only once."""
    descriptors = np.array([_compute_view_descriptor(detection) for detection in detections])
    distances_px = np.full(len(descriptors), np.inf)
    selected: list[int] = []
    while len(selected) < MAX_VIEW_COUNT and distances_px.max() >= min_distance_px:
        selected.append(int(distances_px.argmax()))
        distances_px = np.minimum(distances_px, np.linalg.norm(descriptors - descriptors[selected[-1]], axis=1))
    return [detections[index] for index in selected]


def _compute_view_descriptor(detection: BoardDetection) -> list[float]:
    """Return the corners' centroid and normalized covariance, all in pixels: the board's position, size and shape."""
    covariance = np.cov(detection.image_points.T)
    return [*detection.image_points.mean(axis=0), *(2 * covariance.ravel() / np.sqrt(covariance.trace()))]


def _fit_lens(views: Sequence[BoardDetection], width: int, height: int) -> _LensFit:
    """Run OpenCV's calibration on `views` of images of the given size."""
    board_points, image_points = [view.board_points for view in views], [view.image_points for view in views]
    try:
        # k3 is fixed, as in ROS's own calibrator: it fits noise when the board has not reached the image corners.
        result = cv2.calibrateCameraExtended(  # type: ignore[call-overload]
            board_points, image_points, (width, height), None, None, flags=cv2.CALIB_FIX_K3
        )
    except cv2.error:
        raise ClapboardError(
            f"No lens model fits these {len(views)} views of the board. Record it again, tilting the board."
        ) from None
    error_px, camera_matrix, distortion, rotations, _, standard_errors, _, view_errors_px = result
    normals = np.array([cv2.Rodrigues(rotation)[0][:, 2] for rotation in rotations])
    tilt_spread_deg = float(np.degrees(np.arccos(min(np.abs(normals @ normals.T).min(), 1))))
    focal_error_px = float(standard_errors[:2].max())
    intrinsics = Intrinsics(width, height, camera_matrix, distortion.ravel(), len(views), error_px, focal_error_px)
    return _LensFit(intrinsics, view_errors_px.ravel(), tilt_spread_deg)


def _serialize_matrix(matrix: Floats) -> dict[str, Any]:
    return {"rows": len(matrix), "cols": matrix.shape[1], "data": matrix.round(6).ravel().tolist()}
