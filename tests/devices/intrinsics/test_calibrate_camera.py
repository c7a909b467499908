"""`clapboard calibrate camera`, on boards rendered through a known lens."""

from functools import cache

import cv2
import numpy as np
import pytest

from clapboard.common.files.user_files import parse_yaml
from clapboard.devices.intrinsics.board_detection import build_board_detectors
from clapboard.devices.intrinsics.solver import calibrate_camera
from clapboard.errors import ClapboardError
from clapboard.recording.reader import open_recording
from clapboard.rig.loader import load_rig
from tests.support.bags import RIG_TEXT, BagBuilder
from tests.support.command import run_clapboard

CAMERA_MATRIX = np.array([[520.0, 0, 326], [0, 516, 233], [0, 0, 1]])
DISTORTION = np.array([-0.2, 0.06, 0.001, -0.002, 0])
SQUARE_SIZE_PX = 60


def draw_chessboard():
    """Return a chessboard of 9x6 squares."""
    squares = np.indices((6, 9)).sum(axis=0) % 2 * 255
    return np.kron(squares, np.ones((SQUARE_SIZE_PX, SQUARE_SIZE_PX))).astype(np.uint8)


def draw_charuco_board(is_legacy=False):
    """Return a ChArUco board of 9x6 squares."""
    board = cv2.aruco.CharucoBoard((9, 6), 1.0, 0.75, cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50))
    board.setLegacyPattern(is_legacy)
    return board.generateImage((9 * SQUARE_SIZE_PX, 6 * SQUARE_SIZE_PX))


@cache
def compute_pixel_rays():
    """Return the undistorted, normalized coordinates of each pixel of a 640x480 image."""
    pixels = np.indices((640, 480), np.float32).T.reshape(-1, 1, 2)
    return cv2.undistortPoints(pixels, CAMERA_MATRIX, DISTORTION).reshape(480, 640, 2)


def record_board(board, directory, view_count=14, max_tilt_rad=0.55, motion_scale=1.0):
    """Write a recording of the image `board` at random poses, and return `directory`."""
    rng = np.random.default_rng(0)
    board = cv2.GaussianBlur(np.pad(board, 20, constant_values=255), (0, 0), 1.2)
    centering = np.array([[1, 0, -board.shape[1] / 2], [0, 1, -board.shape[0] / 2], [0, 0, 1]])

    def render_view(frame_index):
        rotation = cv2.Rodrigues(rng.uniform(-1, 1, 3) * [max_tilt_rad, max_tilt_rad, 0.3 * motion_scale])[0]
        translation = rng.uniform(-1, 1, 3) * [230, 170, 120] * motion_scale + [0, 0, 1000]
        homography = np.column_stack([rotation[:, :2], translation]) @ centering
        board_points = cv2.perspectiveTransform(compute_pixel_rays(), np.linalg.inv(homography))
        gray = cv2.GaussianBlur(cv2.remap(board, board_points, None, cv2.INTER_LINEAR, borderValue=255), (0, 0), 0.6)
        return np.dstack([(30 + 0.75 * gray + rng.normal(0, 2, gray.shape)).astype(np.uint8)] * 3)

    return BagBuilder().add_images("/cam/compressed", np.arange(view_count) / 3, render_view).write_recording(directory)


def calibrate_recording(directory, *board_arguments):
    stream = open_recording(directory).get_image_stream("/cam/compressed")
    return calibrate_camera(stream, build_board_detectors(*board_arguments))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("board", "board_arguments"),
    [
        (draw_chessboard(), ["8 X 5"]),
        (draw_charuco_board(), ["6x9", "4x4_50"]),
        (draw_charuco_board(is_legacy=True), ["9x6", "DICT_4X4_50"]),
    ],
    ids=["chessboard by inner corners", "transposed ChArUco", "legacy ChArUco"],
)
def test_calibrate_camera_recovers_the_lens(tmp_path, board, board_arguments):
    intrinsics = calibrate_recording(record_board(board, tmp_path / "board"), *board_arguments)
    assert intrinsics.camera_matrix == pytest.approx(CAMERA_MATRIX, abs=3)
    assert intrinsics.distortion[:2] == pytest.approx(DISTORTION[:2], abs=0.03)
    assert intrinsics.reprojection_error_px < 0.4


@pytest.mark.slow
def test_command_prints_and_saves_ros_camera_info(tmp_path):
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text(RIG_TEXT)
    recording = record_board(draw_chessboard(), tmp_path / "board")
    result = run_clapboard("calibrate", "camera", recording, "--squares", "9x6", "--rig", rig_path, "--camera", "world")

    info = load_rig(rig_path).calibration.camera_info["observation.images.world"]
    assert parse_yaml(result.stdout, "stdout").data == info
    assert (info["image_width"], info["image_height"]) == (640, 480)
    assert info["distortion_model"] == "plumb_bob"
    assert info["camera_matrix"]["data"] == pytest.approx(CAMERA_MATRIX.ravel(), abs=3)
    matrices = {key: value for key, value in info.items() if isinstance(value, dict)}
    assert {key: (matrix["rows"], matrix["cols"], len(matrix["data"])) for key, matrix in matrices.items()} == {
        "camera_matrix": (3, 3, 9),
        "distortion_coefficients": (1, 5, 5),
        "rectification_matrix": (3, 3, 9),
        "projection_matrix": (3, 4, 12),
    }


def test_command_with_unknown_camera_suggests_the_closest(tmp_path):
    recording = record_board(draw_chessboard(), tmp_path / "board", view_count=1)
    result = run_clapboard("calibrate", "camera", recording, "--squares", "9x6", "--camera", "wrld", status=2)
    assert "Did you mean 'world'?" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recording_options", "squares", "error_pattern"),
    [
        ({"max_tilt_rad": 0.02}, "9x6", r"tilt varies by \d° \(minimum 15°\)"),
        ({"max_tilt_rad": 0, "motion_scale": 0}, "9x6", "only 1 different position"),
        ({"view_count": 2}, "12x12", "No board was found"),
    ],
    ids=["no tilt", "no motion", "wrong board"],
)
def test_views_that_do_not_determine_the_lens_are_rejected(tmp_path, recording_options, squares, error_pattern):
    recording = record_board(draw_chessboard(), tmp_path / "board", **recording_options)
    with pytest.raises(ClapboardError, match=error_pattern):
        calibrate_recording(recording, squares)


@pytest.mark.parametrize(
    ("board_arguments", "error_pattern"),
    [(["nine"], "such as 10x7"), (["9x6", "4x4_5O"], "4X4_50"), (["20x20", "4x4_50"], "too few markers")],
)
def test_invalid_board_description_is_rejected_with_advice(board_arguments, error_pattern):
    with pytest.raises(ClapboardError, match=error_pattern):
        build_board_detectors(*board_arguments)
