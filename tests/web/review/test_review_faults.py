"""The review page in real Chromium, under lost connections, concurrent edits, small windows and other keyboards."""

import shlex

import numpy as np
import pytest
from playwright.sync_api import expect

from clapboard.episodes.corrections.store import get_corrections_path
from tests.support.bags import BagBuilder, make_sample_times
from tests.support.command import run_clapboard
from tests.support.episodes.takes import get_spans_s
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.legibility import VIEWPORTS, assert_legible
from tests.support.web.review import build_three_take_bag, serve_review
from tests.support.web.review_page import (
    drag_pointer,
    get_screen_point,
    load_takes,
    open_page,
    press_and_save,
    press_keys,
)

pytestmark = pytest.mark.browser
expect.set_options(timeout=TIMEOUT_MS)
ORIGINAL_OUTCOMES = ["success", "failed", "success"]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """Two recordings. In the first, the arm moves during the first and the last take, and the last has a spike."""

    def move_twice(time_s):
        return [np.clip(time_s - 1, 0, 2) + np.clip(time_s - 7, 0, 2) + 5 * (abs(time_s - 8) < 0.01), 0]

    parent = tmp_path_factory.mktemp("recordings")
    return [
        build_three_take_bag(motion=move_twice).write_recording(parent / "monday"),
        build_three_take_bag().write_recording(parent / "tuesday"),
    ]


@pytest.fixture(scope="module")
def url(directories):
    with serve_review(*directories, output_directory=directories[0].parent / "dataset") as server_url:
        yield server_url


@pytest.fixture(autouse=True)
def _delete_corrections(directories):
    for directory in directories:
        get_corrections_path(directory).unlink(missing_ok=True)


@pytest.fixture
def review(page, url):
    """The page, with both recordings loaded."""
    open_page(page, url)
    expect(page.locator(".take")).to_have_count(6)
    return page


def load_outcomes(directory):
    return [take.outcome for take in load_takes(directory)]


def test_selection_after_revert_of_added_take_is_not_the_renumbered_take(review, directories):
    for count, interval_s in ((7, (3.3, 3.7)), (8, (9.3, 9.7))):
        drag_pointer(review, "#take-lane", *interval_s)
        expect(review.locator(".take")).to_have_count(count)
    review.locator(".take").nth(1).click()
    held_routes = []
    review.route("**/api/edits", lambda route: held_routes.append(route), times=1)
    # The first D is queued behind the revert, with the number that the other added take then gets.
    press_keys(review, "Backspace", "d")
    while not held_routes:
        review.wait_for_timeout(10)
    held_routes[0].continue_()
    expect(review.locator("#toast")).to_have_text("That take no longer exists.")
    expect(review.locator("#take-title")).to_have_text("No take selected")
    press_keys(review, "d")
    expect(review.locator("#toast")).to_have_text("Select a take first.")
    assert load_outcomes(directories[0]) == [*ORIGINAL_OUTCOMES, "success"]


def test_take_hidden_by_filter_is_deselected(review, directories):
    review.fill("#filter", "failed")
    press_keys(review, "Enter", "ArrowRight", "d")
    expect(review.locator("#toast")).to_have_text("Select a take first.")
    # The edit itself hides this take, so the next key must not apply to it.
    press_and_save(review, "ArrowDown", "d")
    expect(review.locator("#take-title")).to_have_text("No take selected")
    press_keys(review, "g", "ArrowDown")
    expect(review.locator("#title")).to_have_text("tuesday")
    assert load_outcomes(directories[0]) == ["success", "discarded", "success"]

    review.mouse.click(*get_screen_point(review, "#take-lane", 2))
    expect(review.locator("#filter")).to_have_value("")
    expect(review.locator(".take.selected")).to_have_count(1)


@pytest.mark.parametrize("lost_message", ["request", "response"])
def test_undo_over_dropped_connection_is_applied_once(review, directories, lost_message):
    def drop_connection(route):
        if lost_message == "response":
            route.fetch()
        route.abort()

    press_and_save(review, "f")
    press_and_save(review, "d")
    review.route("**/api/edits", drop_connection)
    press_keys(review, "z")
    expect(review.locator("#save-status")).to_have_text("Not connected")
    press_keys(review, "z")
    review.unroute_all(behavior="wait")
    expect(review.locator("#save-status")).to_have_text("Saved")
    assert load_outcomes(directories[0])[0] == "failed"
    press_and_save(review, "z")
    assert load_outcomes(directories[0]) == ORIGINAL_OUTCOMES


def test_label_of_two_recordings_with_one_conflict_saves_neither(review, directories):
    get_corrections_path(directories[1]).write_text('{"takes": [{"start_ns": 0, "end_ns": 1}]}')
    press_keys(review, "Control+a", "d")
    expect(review.locator("#toast")).to_contain_text("tuesday was edited in another tab or program")
    expect(review.locator("#save-status")).to_have_text("Not saved")
    assert [*map(load_outcomes, directories)] == [ORIGINAL_OUTCOMES] * 2
    press_and_save(review, "d")
    assert [*map(load_outcomes, directories)] == [["discarded"] * 3] * 2


def test_export_dialog_has_current_counts_and_advice_for_its_fields(page, url, directories):
    held_routes = []
    page.route("**/api/recordings/1", lambda route: held_routes.append(route))
    open_page(page, url)
    press_keys(page, "e")
    summary, message = page.locator("#export-summary"), page.locator("#export-status .message").first
    expect(summary).to_have_text("Counting the episodes…")
    page.unroute_all()
    expect(summary).to_have_text("4 episodes, with 2 takes excluded.")
    press_keys(page, "Enter")
    expect(message).to_contain_text("Exported 4 episodes")

    press_keys(page, "Escape")
    press_and_save(page, "d")
    press_keys(page, "e")
    expect(summary).to_have_text("3 episodes, with 3 takes excluded.")
    expect(message).to_contain_text("Takes have been edited since this export")

    page.select_option("[name=format]", "npz")
    page.click("#start-export")
    expect(message).to_contain_text("Enter another directory.")
    assert "--" not in message.inner_text()
    page.click("#export-status summary")
    assert_legible(page, "export")
    arguments = shlex.split(page.locator("#export-status pre").inner_text())[1:]
    run_clapboard(*arguments, "--replace", "--dry-run", "--workers", 1)


def test_dropped_take_is_shown_as_excluded_until_its_boundary_moves(page, directories, tmp_path):
    dataset = tmp_path / "dataset"
    with serve_review(directories[1], output_directory=dataset) as server_url:
        open_page(page, server_url)
        press_keys(page, "e")
        expect(page.locator("#export-summary")).to_have_text("2 episodes, with 1 take excluded.")
        page.click("#start-export")
        expect(page.locator("#export-status details")).to_contain_text("clapboard export")
        run_clapboard("drop", dataset, 1, "--workers", 1)
        press_keys(page, "Escape", "e")
        expect(page.locator("#export-summary")).to_contain_text("1 episode, with 2 takes excluded.")
        expect(page.locator("#export-status")).to_be_empty()
        press_keys(page, "Escape", "ArrowDown", "ArrowDown")
        expect(page.locator("#evaluation")).to_contain_text("Dropped from the dataset")
        press_and_save(page, "Shift+ArrowRight", "i")
        expect(page.locator("#take-counts")).to_contain_text("2 of 3 kept")


def test_accept_all_over_trimmed_take_reports_skipped_proposal(review, directories):
    press_and_save(review, "Shift+ArrowRight", "o")
    press_keys(review, "p")
    expect(review.locator("#proposal-lane .block")).to_have_count(2)
    press_and_save(review, "Shift+Y")
    expect(review.locator("#proposal-summary")).to_contain_text("Skipped 1 proposal over a take whose boundaries")
    expect(review.locator("#proposal-lane .block")).to_have_count(1)
    assert get_spans_s(load_takes(directories[0]))[0] == (1, 2)

    # This is the fullest state of the page: proposals, a finding, a toast and a save status.
    expect(review.locator("#findings .message").first).to_be_visible()
    assert_legible(review, "review")
    for selector in ("#joints div >> nth=0", "#cameras", "#legend", ".take.selected"):
        expect(review.locator(selector)).to_be_in_viewport(ratio=0.99)
    review.set_viewport_size(VIEWPORTS["phone"])
    expect(review.locator("#save-status")).to_be_in_viewport()
    press_keys(review, "?")
    assert_legible(review, "help")


def test_seven_plots_fit_a_laptop_window_beside_proposals(page, tmp_path):
    names, times_s = [f"joint_{index}" for index in range(7)], make_sample_times(3, 30)
    bag = BagBuilder().add_images("/cam/compressed", times_s)
    bag.add_joint_states("/joint_states", times_s, names, lambda time_s: [time_s] * 7)
    rig = "fps: 30\nfeatures: {observation.images.world: {topic: /cam/compressed}, action: {topic: /joint_states}}"
    with serve_review(bag.write_recording(tmp_path / "monday", rig)) as url:
        open_page(page, url)
        page.set_viewport_size(VIEWPORTS["laptop"])
        press_keys(page, "p")
        expect(page.locator("#proposal-row")).to_be_visible()
        expect(page.locator("#joints div").nth(6)).to_be_in_viewport(ratio=0.95)
        page.set_viewport_size({"width": 1366, "height": 520})
        expect(page.locator("#legend")).to_contain_text("Scroll the names for")


def test_shortcuts_work_on_cyrillic_layout_and_space_activates_focused_button(review, directories):
    session = review.context.new_cdp_session(review)
    for key, code, modifiers in (("в", "KeyD", 0), ("я", "KeyZ", 2), ("Я", "KeyZ", 8), ("ъ", "BracketRight", 0)):
        session.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": key, "code": code, "modifiers": modifiers})
    expect(review.locator("#speed")).to_have_text("2×")
    expect(review.locator("#save-status")).to_have_text("Saved")
    assert load_outcomes(directories[0])[0] == "discarded"

    review.focus("[data-action=markFailed]")
    press_and_save(review, "Space")
    assert load_outcomes(directories[0])[0] == "failed"
    expect(review.locator("#current-time")).to_have_text("0:01.00")
