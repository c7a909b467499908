"""Editing subtasks on the review page, in real Chromium."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.bags import BagBuilder, make_sample_times
from tests.support.episodes.subtasks import STEPS_RIG_TEXT, add_stepped_take, get_subtasks_s
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.legibility import assert_legible
from tests.support.web.review import serve_review
from tests.support.web.review_page import (
    drag_pointer,
    get_screen_point,
    load_takes,
    open_page,
    press_and_save,
    press_keys,
    set_task,
)

pytestmark = pytest.mark.browser
expect.set_options(timeout=TIMEOUT_MS)
# A configured latency is not measured, which would take most of the time of each test.
RIG_TEXT = STEPS_RIG_TEXT.replace(", b]", ", gripper]").replace("compressed}", "compressed, latency_ms: 0}")
MARKED = [(1, "reach"), (2, "grasp"), (3, "place")]
MARKUP = '<img src=x onerror="throw 1">&amp; чашка'


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Two recordings. In the first, take 0 is MARKED. The gripper moves at 2 and 3 s, and at 6.5 and 8 s in take 1."""
    directory, times_s = tmp_path_factory.mktemp("template"), make_sample_times(10, 30)
    gripper = np.searchsorted([1.99, 2.99, 6.49, 7.99], times_s) % 2
    for name, step_times_s in (("monday", [2, 3]), ("tuesday", [])):
        bag = BagBuilder().add_images("/cam/compressed", times_s, delay_s=0)
        for topic in ("/joint_states", "/command"):
            bag.add_joint_states(topic, times_s, ["a", "gripper"], np.c_[times_s, gripper].tolist(), delay_s=0)
        add_stepped_take(add_stepped_take(bag, 1, step_times_s, 4), 5, [], 9)
        bag.write_recording(directory / name, RIG_TEXT)
    return directory


@pytest.fixture
def directories(template_directory, tmp_path):
    return [shutil.copytree(template_directory / name, tmp_path / name) for name in ("monday", "tuesday")]


@pytest.fixture
def review(page, directories):
    with serve_review(*directories) as url:
        open_page(page, url)
        expect(page.locator(".take")).to_have_count(4)
        yield page


def load_subtasks(directory):
    """Return each take's subtasks as (start, name), with the start rounded to 0.1 s."""
    return [[(round(start_s, 1), name) for start_s, name in get_subtasks_s(take)] for take in load_takes(directory)]


def test_subtasks_edited_with_mouse_are_saved_and_undone(review, directories):
    blocks = review.locator("#subtask-lane .block")
    expect(blocks).to_have_text(["reach", "grasp", "place"])
    drag_pointer(review, "#subtask-lane", 1.97, 1.47)
    expect(review.locator("#save-status")).to_have_text("Saved")
    review.mouse.dblclick(*get_screen_point(review, "#subtask-lane", 3.5))
    expect(review.locator("#subtask-suggestions button")).to_have_text(["reach", "grasp", "place"])
    review.keyboard.insert_text(MARKUP)
    press_and_save(review, "Enter")
    expect(blocks.last).to_have_text(MARKUP)

    review.mouse.click(*get_screen_point(review, "#subtask-lane", 7))
    review.click("[data-action=addSubtask]")
    expect(review.locator("#subtask")).to_have_value("grasp")
    assert_legible(review, "subtask_name")
    review.click("#subtask-suggestions [value=place]")
    expect(blocks).to_have_text(["reach", "grasp", MARKUP, "Unlabeled", "place"])
    edited = [(1, "reach"), (1.5, "grasp"), (3, MARKUP)]
    assert load_subtasks(directories[0]) == [edited, [(5, ""), (7, "place")]]
    review.click("[data-action=deleteSubtask]")
    expect(blocks).to_have_count(3)
    press_and_save(review, *"zzzz")
    assert load_subtasks(directories[0]) == [MARKED, []]


def test_subtasks_edited_with_keyboard_are_pasted_across_recordings(review, directories):
    press_keys(review, "ArrowDown")
    expect(review.locator("#current-time")).to_have_text("0:05.00")
    press_keys(review, "Shift+ArrowRight", "b", "Escape")
    expect(review.locator("#save-status")).to_be_empty()
    press_and_save(review, "b", "Enter")
    press_and_save(review, "Shift+ArrowRight", "Shift+ArrowRight", "b", "Enter")
    press_and_save(review, ",", *["ArrowRight"] * 15, "m")
    assert load_subtasks(directories[0])[1] == [(5, "reach"), (6.5, "grasp"), (8, "place")]

    press_and_save(review, ".", "Shift+T", "ArrowDown", "Enter", "c", "Control+a", "Shift+C")
    expected = [[(1, "reach"), (2, "grasp"), (3, "reach")], [(5, "reach"), (6.5, "grasp"), (8, "reach")]]
    assert list(map(load_subtasks, directories)) == [expected, expected]
    press_and_save(review, "z", "x")
    assert list(map(load_subtasks, directories)) == [[MARKED, expected[1][:2]], [[], []]]


def test_accepted_boundaries_are_named_by_steps_and_mismatches_are_reported(review, directories):
    summary = review.locator("#proposal-summary")
    press_keys(review, "Shift+B")
    expect(summary).to_contain_text("No unmarked gripper event")
    press_keys(review, "ArrowDown")
    expect(review.locator("#proposal-lane .block")).to_have_text(["gripper", "gripper"])
    press_and_save(review, "Shift+P", "Shift+P", "y")
    assert load_subtasks(directories[0]) == [MARKED, [(5, "reach"), (8, "grasp")]]

    press_keys(review, "Control+a")
    expect(summary).to_contain_text("5 subtasks proposed in 3 takes. In take 1 of monday, the proposals do not match")
    assert_legible(review, "subtask_proposals")
    press_and_save(review, "Shift+Y")
    expect(review.locator("#toast")).to_contain_text("In take 1 of monday")
    assert load_subtasks(directories[1]) == [MARKED, [(5, "reach"), (6.5, "grasp"), (8, "place")]]

    press_keys(review, "Escape")
    set_task(review, "a task without steps")
    press_and_save(review, "Shift+Y")
    assert load_subtasks(directories[0])[1] == [(5, "reach"), (6.5, "step 2"), (8, "grasp")]
