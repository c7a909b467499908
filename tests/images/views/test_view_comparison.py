"""Moved and swapped cameras are found, and changes of the scene are not reported."""

import cv2
import numpy as np
import pytest

from clapboard import open_dataset
from clapboard.images.views.comparison import ViewChanges, compare_views
from clapboard.images.views.view import build_view
from tests.support.scenes import build_fixed_view, build_wrist_view, render_scene, render_wrist_frame


def compare_camera(reference, view):
    return compare_views({"camera": reference}, {"camera": view})


@pytest.mark.parametrize("shift", [(8, 0), (0, -8), (-6, 6), (25, 0)])
def test_compare_views_with_shifted_camera_measures_displacement(shift):
    changes = compare_camera(build_fixed_view(object_x=10), build_fixed_view(shift=shift, object_x=60, gain=0.6))
    assert changes.moved == {"camera": pytest.approx(np.hypot(*shift) / 160, abs=0.01)}


@pytest.mark.parametrize("options", [{"rotation_deg": 6}, {"scale": 1.1}, {"rotation_deg": 180}, {"scene": 5}])
def test_compare_views_with_rotated_zoomed_or_redirected_camera_reports_move(options):
    assert list(compare_camera(build_fixed_view(), build_fixed_view(**options)).moved) == ["camera"]


@pytest.mark.parametrize("options", [{"object_x": 30}, {"gain": 0.3}, {"gain": 1.6}, {"shift": (2, 0)}, {"gain": 0}])
def test_compare_views_with_moved_object_other_lighting_or_small_shift_reports_nothing(options):
    assert compare_camera(build_fixed_view(object_x=10), build_fixed_view(**options)) == ViewChanges()


def test_compare_views_with_object_on_blank_background_reports_nothing():
    images = np.full((2, 120, 160), 200, np.uint8)
    images[0, 40:80, 50:100] = images[1, 40:80, 70:120] = render_scene()[:40, :50]
    assert compare_camera(build_view(images[:1]), build_view(images[1:])) == ViewChanges()


def test_compare_views_with_shaking_camera_reports_only_large_move():
    shaking_view = build_view([render_scene(shift=(0.48 * (-1) ** index, 0)) for index in range(12)])
    assert list(compare_camera(shaking_view, build_fixed_view(shift=(25, 0))).moved) == ["camera"]
    assert compare_camera(shaking_view, build_fixed_view(shift=(8, 0))) == ViewChanges()


def test_compare_views_with_wrist_or_head_camera_reports_no_move():
    assert compare_camera(build_wrist_view(), build_view([render_wrist_frame(100)])) == ViewChanges()
    head_view = build_view([render_scene(shift=(np.sin(index), 0)) for index in range(12)])
    assert compare_camera(head_view, build_fixed_view(shift=(10, 0))) == ViewChanges()


def test_compare_views_with_resting_wrist_camera_reports_no_move():
    assert compare_views({"left_wrist": build_fixed_view()}, {"left_wrist": build_fixed_view(5)}) == ViewChanges()


def test_compare_views_with_wrist_camera_in_view_of_other_wrist_reports_no_swap():
    references = {"left_wrist": build_fixed_view(0), "right_wrist": build_fixed_view(1)}
    assert not compare_views(
        references, {"left_wrist": build_fixed_view(1), "right_wrist": build_fixed_view(2)}
    ).swapped


def test_compare_views_with_three_reassigned_cameras_names_each_source():
    references = {"a": build_fixed_view(0), "b": build_wrist_view(), "c": build_fixed_view(3), "d": build_fixed_view(4)}
    views = {**references, "a": build_view([render_wrist_frame(100)]), "b": references["c"], "c": references["a"]}
    assert compare_views(references, views) == ViewChanges(swapped={"a": "b", "b": "c", "c": "a"})


@pytest.mark.slow
def test_compare_views_with_real_episodes_reports_only_shift_and_swap(samples):
    dataset = open_dataset(samples / "real" / "kinova_drawer")
    exterior, wrist = "observation.images.cam_exterior", "observation.images.cam_wrist"

    def read_view(episode, camera, rows, left=0):
        images = [next(dataset.get_clip(episode, camera).slice_rows(row, row + 1).rgb_frames()) for row in rows]
        return build_view([cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[:, left : left + 600] for rgb in images])

    references = {camera: read_view(0, camera, range(0, dataset.entries[0].length, 60)) for camera in (exterior, wrist)}
    views = {camera: read_view(2, camera, [50]) for camera in references}
    assert compare_views(references, views) == ViewChanges()
    assert list(compare_views(references, {exterior: read_view(2, exterior, [50], left=30)}).moved) == [exterior]
    assert len(compare_views(references, {exterior: views[wrist], wrist: views[exterior]}).swapped) == 2
