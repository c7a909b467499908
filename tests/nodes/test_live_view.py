"""The live view, over real DDS."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from clapboard.station.console.state import CONSOLE_STATE_TOPIC, ConsoleState, TakeSummary, encode_state
from clapboard.station.console.stream_monitor import CHANGE_WINDOW_SIZE
from tests.support.bags import RIG_TEXT, encode_jpeg, make_numbered_image
from tests.support.ros import wait_until
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.review import run_review_command

pytestmark = pytest.mark.ros
expect.set_options(timeout=TIMEOUT_MS)
READ_FIRST_BITS_JS = """() => {
  const { data } = document.querySelector("#live-cameras canvas").getContext("2d").getImageData(0, 24, 64, 1);
  return [data[4 * 4] > 125, data[4 * 12] > 125];
}"""


@pytest.mark.browser
def test_live_view_shows_station_and_subscribes_only_while_open(ros, page, tmp_path):
    from sensor_msgs.msg import CompressedImage
    from std_msgs.msg import String

    (tmp_path / "rig.yaml").write_text(RIG_TEXT)
    camera = ros.node.create_publisher(CompressedImage, "/cam/compressed", 1)
    console = ros.node.create_publisher(String, CONSOLE_STATE_TOPIC, 1)
    takes = [TakeSummary(number=0, task="<b>pour", duration_s=4.0, verdict="redo", reason="the wrist camera stalled")]
    state = encode_state(ConsoleState(state="recording", task="<b>pour", elapsed_s=65, takes=takes))

    # The two lowest bits of each image's number are those of 2.
    image_numbers = itertools.cycle(range(2, 256, 4))

    def publish_messages(image_number=None):
        image = make_numbered_image(image_number or next(image_numbers))
        camera.publish(CompressedImage(format="jpeg", data=encode_jpeg(image)))
        console.publish(String(data=state))
        page.wait_for_timeout(50)

    def is_station_displayed():
        text = page.locator("#station").inner_text()
        expected_texts = ("Recording 1:05", "<b>pour", "the wrist camera stalled")
        return all(expected in text for expected in expected_texts) and page.evaluate(READ_FIRST_BITS_JS) == [
            False,
            True,
        ]

    with run_review_command("--live", "--rig", tmp_path / "rig.yaml") as url:
        ros.spin_until(lambda: "clapboard_review" in ros.node.get_node_names())
        assert camera.get_subscription_count() == 0
        page.goto(url)
        figure = page.locator("#live-cameras figure")
        expect(figure).to_have_attribute("data-error", "No messages on /cam/compressed")
        wait_until(is_station_displayed, pause=publish_messages)
        for _ in range(CHANGE_WINDOW_SIZE):
            publish_messages()
            # This processes the image even if the browser is slow to poll.
            page.request.get(f"{url}api/live")
        wait_until(lambda: "is frozen" in (figure.get_attribute("data-error") or ""), pause=lambda: publish_messages(2))
        # The last image of a camera that has stopped must not look current.
        expect(figure).to_have_attribute("data-error", "No messages on /cam/compressed")
        page.close()
        ros.spin_until(lambda: camera.get_subscription_count() == console.get_subscription_count() == 0)


@pytest.mark.browser
def test_record_with_view_opens_page_that_shows_normal_stop(ros, page, tmp_path, monkeypatch):
    url_path = tmp_path / "url_path"
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > "{url_path}"\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    record = ros.start_clapboard("record", "--rig", "sim", "--out", tmp_path / "recordings", "--view")
    url = wait_until(lambda: url_path.exists() and re.fullmatch(r"(http://127\.0\.0\.1:\d+/)\n", url_path.read_text()))[
        1
    ]

    page.goto(url)
    expect(page.locator("#station")).to_contain_text("Takes kept")
    expect(page.locator("#live-cameras figcaption").nth(1)).to_contain_text("Hz")
    record.stop()
    expect(page.locator("#station")).to_contain_text("Not connected")
    expect(page.locator("#station .state")).to_have_text("Stopped")
