"""The sort orders of the review page, in real Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.bags import build_simple_bag
from tests.support.exports import add_take
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.review import serve_review
from tests.support.web.review_page import load_takes, open_page, press_and_save, press_keys

pytestmark = pytest.mark.browser
expect.set_options(timeout=TIMEOUT_MS)


def write_recordings(directory):
    """Write two recordings whose tasks say how each take differs, and return their paths."""

    def compute_monday_motion(time_s):
        return [time_s, np.sin(2 * time_s) + 0.15 * np.sin(25 * time_s) * (time_s > 1.1)]

    def compute_tuesday_motion(time_s):
        return [time_s, np.sin(2 * time_s) + 0.5 * (abs(time_s - 2.5) < 0.015)]

    monday = add_take(add_take(build_simple_bag(3, compute_monday_motion), 0.1, 0.9, "short"), 1.2, 2.5, "shaky")
    tuesday = add_take(add_take(build_simple_bag(3, compute_tuesday_motion), 0.1, 1.8, "long"), 1.9, 2.9, "spike")
    return monday.write_recording(directory / "monday"), tuesday.write_recording(directory / "tuesday")


def test_sorted_list_starts_with_worst_take_and_keys_follow_its_order(page, tmp_path):
    monday, tuesday = write_recordings(tmp_path)
    with serve_review(monday, tuesday) as url:
        open_page(page, url)
        expect(page.locator("#take-counts")).to_have_text("4 of 4 kept")
        expected_first_rows = {
            "findings": "tuesday · spike",
            "jerk": "monday · shaky",
            "shortest": "monday · short",
            "longest": "tuesday · long",
        }
        for order, expected_text in expected_first_rows.items():
            expect(page.locator(".take .badge.warn")).to_have_count(1)
            page.select_option("#sort", order)
            expect(page.locator(".take").first).to_contain_text(expected_text)
        expect(page.locator(".take.selected")).to_contain_text("long")
        expect(page.locator("#title")).to_have_text("tuesday")
        press_keys(page, "ArrowDown")
        expect(page.locator(".take.selected")).to_contain_text("shaky")
        press_and_save(page, "d")
        page.select_option("#sort", "time")
        expect(page.locator("#takes h3")).to_have_text(["monday", "tuesday"])
        expect(page.locator(".take")).to_contain_text(["short", "shaky", "long", "spike"])
    assert [take.outcome for path in (monday, tuesday) for take in load_takes(path)].count("discarded") == 1
    assert load_takes(monday)[1].outcome == "discarded"
