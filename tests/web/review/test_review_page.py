"""The review page in real Chromium."""

import numpy as np
import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

import clapboard
from clapboard.episodes.corrections.store import load_corrections
from clapboard.recording.reader import open_recording
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times, read_image_number
from tests.support.episodes.takes import build_ten_second_bag, get_spans_s
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.review import build_three_take_bag, run_review_command, serve_review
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
MARKUP = '<img src=x onerror="document.title=1">"&amp;</b>'
READ_FRAME_NUMBER_JS = """() => {
  const { data } = document.querySelector("#cameras canvas").getContext("2d").getImageData(0, 24, 64, 1);
  return [0, 1, 2, 3, 4, 5, 6, 7].reduce((sum, bit) => sum + ((data[4 * (8 * bit + 4)] > 125) << bit), 0);
}"""
# The y coordinate, as a fraction of the canvas's height, of each drawn pixel at `fraction` of its width.
READ_PLOT_COLUMN_JS = """(fraction) => {
  const canvas = document.getElementById("plot");
  const { data } = canvas.getContext("2d").getImageData(Math.floor(fraction * canvas.width), 0, 1, canvas.height);
  return [...Array(canvas.height).keys()].filter((y) => data[4 * y + 3] > 0).map((y) => (y + 0.5) / canvas.height);
}"""


def wait_for_frame(page, time_s):
    page.wait_for_selector(f'#cameras[data-time="{time_s}"]')


def test_dragged_boundary_and_new_task_are_exported(page, tmp_path):
    directory = build_three_take_bag().write_recording(tmp_path / "monday")
    original_files = {path: path.read_bytes() for path in directory.iterdir()}
    with run_review_command(directory, "--out", tmp_path / "dataset") as url:
        open_page(page, url)
        expect(page.locator(".take .badge").nth(1)).to_have_text("failed")
        drag_pointer(page, "#take-lane", 1.04, 2.04)
        expect(page.locator("#take-interval")).to_contain_text("0:02.00 – 0:03.00")
        set_task(page, "pour the tea")
        press_keys(page, "e")
        expect(page.locator("#export-summary")).to_have_text("2 episodes, with 1 take excluded.")
        press_keys(page, "Enter")
        expect(page.locator("#export-status .message").first).to_contain_text("Exported 2 episodes")

    dataset = clapboard.open_dataset(tmp_path / "dataset")
    edited, other = dataset.episode(0), dataset.episode(1)
    assert (edited.task, other.task) == ("pour the tea", "wave")
    np.testing.assert_allclose(edited.values["observation.state"][[0, -1], 0], [2, 3], atol=1e-3)
    assert [read_image_number(rgb) for rgb in edited.clips["observation.images.world"].rgb_frames()] == [*range(60, 91)]
    assert {path: path.read_bytes() for path in original_files} == original_files


def test_images_and_values_follow_playhead(page, tmp_path):
    requested_urls, console_errors = [], []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
    with serve_review(build_three_take_bag().write_recording(tmp_path / "monday")) as url:
        open_page(page, url)
        assert page.evaluate(READ_FRAME_NUMBER_JS) == 30
        # Only the last key reaches 5.1 s, so the wait cannot end on the way.
        press_keys(page, "ArrowDown", "Shift+ArrowRight", "ArrowLeft", *["ArrowRight"] * 4)
        wait_for_frame(page, 5.1)
        assert page.evaluate(READ_FRAME_NUMBER_JS) == 153
        expect(page.locator("#joints output span").first).to_have_text("5.100")

        press_keys(page, "Space")
        wait_for_frame(page, 6)
        expect(page.locator("#play")).to_have_attribute("aria-label", "Play")
        assert page.evaluate(READ_FRAME_NUMBER_JS) == 180

        expect(page.locator("#legend > span")).to_have_text(["observation.state", "action"])
        press_keys(page, "v")
        expect(page.locator("#take-lane .block")).to_have_count(1)
        press_keys(page, "?")
        expect(page.locator("#help")).to_contain_text("Split the take")
    assert all(requested_url.startswith(url) for requested_url in requested_urls)
    assert not console_errors


def test_keyboard_edits_are_saved_and_undo_reverts_them(page, tmp_path):
    directory = build_three_take_bag().write_recording(tmp_path / "monday")
    with serve_review(directory) as url:
        open_page(page, url)
        press_and_save(page, "Shift+ArrowRight", "s")
        press_and_save(page, "d")
        press_and_save(page, "ArrowDown", "d", "r")
        press_and_save(page, "ArrowDown", "Shift+ArrowRight", "o", "f")
        drag_pointer(page, "#take-lane", 8.5, 9.5)
        expect(page.locator(".take")).to_have_count(5)
        takes = load_takes(directory)
        assert get_spans_s(takes) == [(1, 2), (2, 3), (4, 6), (7, 8), (8.5, 9.5)]
        assert [take.outcome for take in takes] == ["success", "discarded", "failed", "failed", "success"]
        assert {take.task for take in takes} == {"wave"}

        press_and_save(page, *"zzzzzzz")
        assert not load_corrections(open_recording(directory)).takes
        press_and_save(page, "Shift+Z")
        assert get_spans_s(load_takes(directory)) == [(1, 2), (2, 3), (4, 6), (7, 9)]


def test_task_with_markup_labels_several_recordings_as_text(page, tmp_path):
    directories = [
        build_three_take_bag().write_recording(tmp_path / "<b>monday"),
        build_three_take_bag(motion=lambda time_s: [time_s, 1]).write_recording(tmp_path / "tuesday"),
    ]
    with serve_review(tmp_path) as url:
        open_page(page, url)
        expect(page.locator(".take")).to_have_count(6)
        press_keys(page, "/")
        page.keyboard.insert_text("failed")
        press_keys(page, "Enter", "Control+a")
        set_task(page, MARKUP)
        for directory in directories:
            assert [take.task for take in load_takes(directory)] == ["wave", MARKUP, "wave"]
        expect(page.locator(".take .truncate")).to_have_text([MARKUP] * 2)
        expect(page.locator("#title")).to_have_text("<b>monday")
        assert page.locator("main img").count() == 0

        page.locator(".take").nth(1).click()
        expect(page.locator("#title")).to_have_text("tuesday")
        press_and_save(page, "z")
        assert not any(load_corrections(open_recording(directory)).takes for directory in directories)


def test_adjusted_proposals_become_takes_of_unmarked_recording(page, tmp_path):
    def move_twice(time_s):
        return [np.clip(time_s - 1, 0, 2) + np.clip(time_s - 6, 0, 2), 0]

    directory = build_ten_second_bag(move_twice).write_recording(tmp_path / "monday")
    with serve_review(directory) as url:
        open_page(page, url)
        press_keys(page, "p")
        expect(page.locator("#proposal-lane .block")).to_have_count(2)
        handle = page.locator("#proposal-lane .handle.end_s").last.bounding_box()
        lane = page.locator("#proposal-lane").bounding_box()
        handle_s = 10 * (handle["x"] + handle["width"] / 2 - lane["x"]) / lane["width"]
        drag_pointer(page, "#proposal-lane", handle_s, handle_s + 1)
        press_and_save(page, "Shift+Y")
        expect(page.locator(".take .badge")).to_have_text(["no task"] * 2)
    np.testing.assert_allclose(get_spans_s(load_takes(directory)), [(1, 3), (6, 9)], atol=0.2)


def test_revert_either_half_of_split_take_restores_it(page, tmp_path):
    directory = build_three_take_bag().write_recording(tmp_path / "monday")
    original_takes = load_takes(directory)
    with serve_review(directory) as url:
        open_page(page, url)
        for half_index in (0, 1):
            page.locator(".take").first.click()
            page.mouse.click(*get_screen_point(page, "#ruler", 2))
            press_and_save(page, "s")
            expect(page.locator(".take")).to_have_count(4)
            page.locator(".take").nth(half_index).click()
            press_and_save(page, "Backspace")
            expect(page.locator(".take")).to_have_count(3)
            assert load_takes(directory) == original_takes


def test_proposals_accepted_one_at_a_time_keep_labels(page, tmp_path):
    bag = build_ten_second_bag(lambda time_s: [np.clip(time_s - 1, 0, 2) + np.clip(time_s - 6, 0, 2), 0])
    bag.add_mark(0.2, "start", task="pour", operator="left").add_mark(9.8, "stop", success=False)
    directory = bag.write_recording(tmp_path / "monday")
    with serve_review(directory) as url:
        open_page(page, url)
        press_keys(page, "p")
        for remaining_count, time_s in ((2, 2), (1, 7)):
            expect(page.locator("#proposal-lane .block")).to_have_count(remaining_count)
            page.mouse.click(*get_screen_point(page, "#ruler", time_s))
            press_and_save(page, "y")
        expect(page.locator(".take .badge")).to_have_text(["failed"] * 2)
    labels = [(take.task, take.outcome, take.meta) for take in load_takes(directory)]
    assert labels == [("pour", "failed", {"operator": "left"})] * 2


def test_proposal_that_merges_takes_warns(page, tmp_path):
    with serve_review(build_three_take_bag().write_recording(tmp_path / "monday")) as url:
        open_page(page, url)
        press_keys(page, "p")
        expect(page.locator("#proposal-summary")).to_contain_text("would merge 3 takes")


def test_edit_from_stale_tab_is_rejected(page, tmp_path):
    directory = build_three_take_bag().write_recording(tmp_path / "monday")
    with serve_review(directory) as url, serve_review(directory) as second_url:
        open_page(page, url)
        # A focus event would refresh the tab, which must stay stale.
        second = page.context.new_page()
        second.add_init_script("addEventListener('focus', (event) => event.stopImmediatePropagation())")
        open_page(second, second_url)
        set_task(page, "pour")
        press_keys(second, "d")
        expect(second.locator("#toast")).to_contain_text("another tab")
        expect(second.locator("#task")).to_have_value("pour")
        assert load_takes(directory)[0].outcome == "success"
        press_and_save(second, "d")
    assert (load_takes(directory)[0].task, load_takes(directory)[0].outcome) == ("pour", "discarded")


def test_next_flagged_take_shows_its_finding(page, tmp_path):
    def move_with_spike(time_s):
        return [np.sin(2 * time_s) + 5 * (abs(time_s - 8) < 0.01), np.cos(2 * time_s)]

    with serve_review(build_three_take_bag(motion=move_with_spike).write_recording(tmp_path / "monday")) as url:
        open_page(page, url)
        expect(page.locator(".take .badge")).to_have_text(["kept", "failed", "warning"])
        press_keys(page, "n")
        expect(page.locator("#take-title")).to_have_text("Take 2")
        page.locator("#findings .message", has_text="observation.state").first.click()
        assert float(page.locator("#current-time").inner_text().removeprefix("0:")) == pytest.approx(8, abs=0.05)


def test_plot_draws_each_joint_in_its_lane_and_omits_dropout(page, tmp_path):
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(10, 30), delay_s=0)
    times_s = np.r_[make_sample_times(4, 30), make_sample_times(10, 30, 6)]
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, times_s, JOINT_NAMES, lambda time_s: [time_s, 0], delay_s=0)
    with serve_review(bag.write_recording(tmp_path / "monday")) as url:
        open_page(page, url)
        expect(page.locator("#plot")).to_be_visible()
        early, dropout, late = (np.array(page.evaluate(READ_PLOT_COLUMN_JS, x)) for x in (0.1, 0.5, 0.9))
    # The upper lane has the ramp, which covers 76% of its height. The lower lane has the constant at its center.
    assert early[early < 0.5].mean() == pytest.approx(0.25 + 0.4 * 0.38, abs=0.01)
    assert late[late < 0.5].mean() == pytest.approx(0.25 - 0.4 * 0.38, abs=0.01)
    assert late[late > 0.5].mean() == pytest.approx(0.75, abs=0.01)
    assert dropout.size == 0


def test_reading_missing_json_key_throws(page, tmp_path):
    read_missing_key = """async () => {
      const { getJson } = await import("/static/api.js");
      return (await getJson("recordings/0")).takes[0].misspelled_key;
    }"""
    with serve_review(build_three_take_bag().write_recording(tmp_path / "monday")) as url:
        open_page(page, url)
        with pytest.raises(PlaywrightError, match='has no key "misspelled_key"'):
            page.evaluate(read_missing_key)
