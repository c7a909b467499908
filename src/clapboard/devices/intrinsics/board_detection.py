"""Detect the corners of a printed chessboard or ChArUco board in an image."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from clapboard.common.arrays import Floats32, Pixels
from clapboard.errors import ClapboardError, format_choices

MIN_SQUARES_PER_SIDE = 4
MAX_SQUARES_PER_SIDE = 50
DEFAULT_MARKER_RATIO = 0.75
MIN_MARKER_RATIO = 0.1
MIN_CHARUCO_CORNER_COUNT = 8
# A chessboard is searched at this width or less, for speed. Its corners are then refined at full resolution.
MAX_SEARCH_WIDTH_PX = 960
# The refinement window's radius is a third of the corner spacing, so that it holds one corner, within this range.
REFINEMENT_RADIUS_RANGE_PX = (2, 15)
REFINEMENT_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 0.01)


@dataclass(frozen=True)
class BoardDetection:
    """The corners that were detected in one image."""

    # [corners, 3] in units of one square. Intrinsics do not depend on the squares' physical size.
    board_points: Floats32
    # [corners, 2] in pixels.
    image_points: Floats32


# Takes a grayscale image, and returns None if the board is not in it.
BoardDetector = Callable[[Pixels], BoardDetection | None]


def build_board_detectors(
    squares: str, dictionary_name: str | None = None, marker_ratio: float = DEFAULT_MARKER_RATIO
) -> list[BoardDetector]:
    """Return one detector for each board layout that the arguments could describe.

    `squares` gives the columns and rows, such as "10x7". With `dictionary_name`, the board is a ChArUco board whose
    markers have `marker_ratio` times the side of a square. Without it, the board is a chessboard.
    """
    column_count, row_count = _parse_square_counts(squares)
    if dictionary_name is None:
        # Other tools count inner corners instead of squares, so accept either.
        corner_counts = ((column_count - 1, row_count - 1), (column_count, row_count))
        return [partial(_detect_chessboard, counts) for counts in corner_counts]
    if not MIN_MARKER_RATIO <= marker_ratio < 1:
        raise ClapboardError(
            f"--marker-ratio is {marker_ratio}, but must be at least {MIN_MARKER_RATIO} and below 1. Give a marker's "
            f"side divided by a square's, such as {DEFAULT_MARKER_RATIO}."
        )
    dictionary = _load_marker_dictionary(dictionary_name)
    if (marker_count := column_count * row_count // 2) > len(dictionary.bytesList):
        raise ClapboardError(
            f"{dictionary_name} has too few markers: {len(dictionary.bytesList)}, and {column_count}x{row_count} "
            f"squares need {marker_count}. Check --charuco and --squares."
        )
    detectors: list[BoardDetector] = []
    for size in dict.fromkeys([(column_count, row_count), (row_count, column_count)]):
        # OpenCV before 4.6, and many generators, start a board with an even row count on the other color.
        for is_legacy in (False,) if size[1] % 2 else (False, True):
            board = cv2.aruco.CharucoBoard(size, 1.0, marker_ratio, dictionary)
            board.setLegacyPattern(is_legacy)
            detectors.append(partial(_detect_charuco_board, board))
    return detectors


def _parse_square_counts(squares: str) -> tuple[int, int]:
    """Parse the value of --squares into (columns, rows)."""
    match = re.fullmatch(r"\s*(\d{1,3})\s*[x×*,]\s*(\d{1,3})\s*", squares.lower())
    if not match or not all(MIN_SQUARES_PER_SIDE <= int(count) <= MAX_SQUARES_PER_SIDE for count in match.groups()):
        raise ClapboardError(
            f"--squares is '{squares}'. Give the numbers of columns and rows, each from {MIN_SQUARES_PER_SIDE} to "
            f"{MAX_SQUARES_PER_SIDE}, such as 10x7."
        )
    return int(match[1]), int(match[2])


def _load_marker_dictionary(name: str) -> cv2.aruco.Dictionary:
    """Return OpenCV's predefined ArUco dictionary `name`. Case and the prefix "DICT_" are optional."""
    dictionary_ids = {
        key.upper().removeprefix("DICT_"): getattr(cv2.aruco, key) for key in dir(cv2.aruco) if key.startswith("DICT_")
    }
    key = name.upper().removeprefix("DICT_")
    if key not in dictionary_ids:
        choices = format_choices(key, dictionary_ids, "dictionaries")
        raise ClapboardError(f"There is no marker dictionary '{name}'. {choices}")
    return cv2.aruco.getPredefinedDictionary(dictionary_ids[key])


def _detect_chessboard(corner_counts: tuple[int, int], image: Pixels) -> BoardDetection | None:
    """Detect a fully visible chessboard with `corner_counts`, (columns, rows), inner corners."""
    column_count, row_count = corner_counts
    downscale = -(-image.shape[1] // MAX_SEARCH_WIDTH_PX)
    search_image = cv2.resize(image, None, fx=1 / downscale, fy=1 / downscale, interpolation=cv2.INTER_AREA)
    flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
    is_found, points = cv2.findChessboardCorners(search_image, corner_counts, flags=flags)
    if not is_found:
        return None
    grid = ((np.asarray(points, np.float32) + 0.5) * downscale - 0.5).reshape(row_count, column_count, 2)
    min_spacing_px = min(np.linalg.norm(np.diff(grid, axis=axis), axis=2).min() for axis in (0, 1))
    radius_px = int(np.clip(min_spacing_px / 3, *REFINEMENT_RADIUS_RANGE_PX))
    refined = cv2.cornerSubPix(image, grid.reshape(-1, 2), (radius_px, radius_px), (-1, -1), REFINEMENT_STOP_CRITERIA)
    rows, columns = np.divmod(np.arange(len(refined)), column_count)
    board_points = np.column_stack([columns, rows, np.zeros_like(rows)]).astype(np.float32)
    return BoardDetection(board_points, np.asarray(refined, np.float32))


def _detect_charuco_board(board: cv2.aruco.CharucoBoard, image: Pixels) -> BoardDetection | None:
    """Detect the visible corners of `board`, if there are enough of them and they are not collinear."""
    points, corner_ids, _, _ = cv2.aruco.CharucoDetector(board).detectBoard(image)
    if corner_ids is None or len(corner_ids) < MIN_CHARUCO_CORNER_COUNT:
        return None
    if board.checkCharucoCornersCollinear(corner_ids):
        return None
    board_points = np.asarray(board.getChessboardCorners(), np.float32)[np.asarray(corner_ids, np.int64).ravel()]
    return BoardDetection(board_points, np.asarray(points, np.float32).reshape(-1, 2))
