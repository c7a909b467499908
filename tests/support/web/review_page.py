"""Operate the review page in a browser."""

from playwright.sync_api import expect

from clapboard.episodes.segmentation.segmenter import segment_recording
from tests.support.episodes.takes import load_timeline


def open_page(page, url):
    page.goto(url)
    page.wait_for_selector("#cameras[data-time]")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def press_and_save(page, *keys):
    press_keys(page, *keys)
    expect(page.locator("#save-status")).to_have_text("Saved")


def set_task(page, task):
    press_keys(page, "t")
    page.keyboard.insert_text(task)
    press_and_save(page, "Enter")


def get_screen_point(page, lane, time_s):
    """Return the (x, y) of `time_s` in `lane`, assuming that the view shows all ten seconds."""
    box = page.locator(lane).bounding_box()
    return box["x"] + box["width"] * time_s / 10, box["y"] + box["height"] / 2


def drag_pointer(page, lane, from_s, to_s):
    page.mouse.move(*get_screen_point(page, lane, from_s))
    page.mouse.down()
    page.mouse.move(*get_screen_point(page, lane, to_s), steps=3)
    page.mouse.up()


def load_takes(directory):
    return segment_recording(load_timeline(directory)).takes
