"""The live view in real Chromium, with protocol messages from a fake feed."""

import json
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from clapboard.messages.protocol.recorder_status import RecorderFault, RecorderStatus, encode_recorder_status
from clapboard.messages.streams import ImageMessage
from clapboard.rig.features import Camera
from clapboard.station.console.state import ConsoleState, StreamSummary, TakeSummary, encode_state
from clapboard.station.views.references import ReferenceView, write_reference_views
from clapboard.web.app import build_app
from clapboard.web.live_routes import LiveCameraStatus, LiveStatus, build_live_router
from clapboard.web.server import serve_app
from tests.support.bags import encode_jpeg
from tests.support.ros import wait_until
from tests.support.scenes import build_fixed_view, convert_to_rgb, render_scene
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.legibility import assert_legible

pytestmark = pytest.mark.browser
expect.set_options(timeout=TIMEOUT_MS)
GRAY_LEVELS = {"world": 60, "wrist": 120, "side": 180}
RUNNING_RECORDER = RecorderStatus(directory="monday", written_counts={"/cam": 1234}, disk_seconds_left=180)
RECORDING_CONSOLE = ConsoleState(
    folder="monday",
    state="recording",
    task="pour",
    subtask="<b>tilt",
    step_number=2,
    step_count=3,
    streams=[StreamSummary(topic="/cam", rate_hz=30, ok=True)],
    takes=[
        TakeSummary(number=0, task="pour", duration_s=4, verdict="good"),
        TakeSummary(number=1, task="pour", duration_s=0, verdict="open"),
    ],
)
READ_CAMERAS_JS = """() => [...document.querySelectorAll("#live-cameras figure:not([data-error])")].map((figure) => [
  figure.querySelector("figcaption").firstChild.data,
  figure.querySelector("canvas").getContext("2d").getImageData(0, 0, 1, 1).data[0],
]).join()"""


class FakeFeed:
    """A station whose cameras each show their entry of GRAY_LEVELS. Requests block while `is_running` is clear."""

    def __init__(self, cameras=("world", "wrist")):
        self.console, self.recorder, self.camera_errors = RECORDING_CONSOLE, RUNNING_RECORDER, dict.fromkeys(cameras)
        self.is_running = threading.Event()
        self.is_running.set()

    def poll_status(self):
        self.is_running.wait(TIMEOUT_MS / 1000)
        return LiveStatus(
            cameras=[
                LiveCameraStatus(feature=feature, error=error, image_id="1", rate_hz=30)
                for feature, error in self.camera_errors.items()
            ],
            console=self.console and json.loads(encode_state(self.console)),
            recorder=self.recorder and json.loads(encode_recorder_status(self.recorder)),
            errors=[],
        )

    def encode_latest_jpeg(self, feature):
        return encode_jpeg(np.full((48, 64, 3), GRAY_LEVELS[feature], np.uint8))


def serve_feed(feed, port=0, cameras=None, views_path=None):
    return serve_app(build_app(live=build_live_router(feed, cameras or {}, views_path)), port=port)


@pytest.fixture
def feed(page):
    """The feed of `page`, which shows an open take."""
    fake_feed = FakeFeed()
    with serve_feed(fake_feed) as url:
        page.goto(url)
        expect_station(page, "● Recording 0:00", "Step 2 of 3: <b>tilt")
        yield fake_feed
        fake_feed.is_running.set()


def expect_station(page, headline, *texts):
    expect(page.locator("#station .state")).to_have_text(headline)
    for text in texts:
        expect(page.locator("#station")).to_contain_text(text)


def expect_cameras(page, *names):
    expected = ",".join(f"{name},{GRAY_LEVELS[name]}" for name in names)
    wait_until(lambda: page.evaluate(READ_CAMERAS_JS) == expected)


def test_live_page_shows_console_streams_arms_and_alerts(page, feed):
    topic = "/a_station_namespace/wrist_camera/color/image_raw/compressed"
    streams = [StreamSummary(topic=topic, rate_hz=29.8, lost=2, ok=False)]
    changes = {"state": "ready", "streams": streams, "arms": {"left": "holding"}, "alerts": [f"{topic} is frozen"]}
    feed.console = RECORDING_CONSOLE.model_copy(update=changes)
    feed.camera_errors["wrist"] = f"{topic} is frozen: it repeats one image."
    expect_station(page, "Ready", "2 lost", "fault · 30 Hz", "holding", "is frozen")
    expect(page.locator("#station .state")).to_have_class("state bad")
    expect(page.locator("figure[data-error]")).to_have_count(1)
    assert_legible(page, "live_fault")


def test_live_page_with_stalled_server_shows_nothing_as_current(page, feed):
    expect_cameras(page, "world", "wrist")
    feed.is_running.clear()
    expect_station(page, "Not connected", "Takes, as last reported")
    expect(page.locator("figure[data-error='Not connected']")).to_have_count(2)
    assert_legible(page, "live_stalled")
    feed.console = feed.recorder = None
    feed.is_running.set()
    # The page has missed the recorder's end, so it reports neither a crash nor a normal stop.
    expect_station(page, "No recorder", "its terminal says why")
    expect_cameras(page, "world", "wrist")


def test_live_page_after_restart_with_other_cameras_names_each_image(page):
    with serve_feed(FakeFeed()) as url:
        page.goto(url)
        expect_cameras(page, "world", "wrist")
    for cameras in (("wrist", "world"), ("side", "wrist", "world"), ("world",)):
        with serve_feed(FakeFeed(cameras), urlsplit(url).port):
            expect_cameras(page, *cameras)


def test_live_page_distinguishes_crashes_from_normal_stop_and_keeps_takes(page, feed):
    badges = page.locator("#station .badge")
    # The console still reports an open take and healthy streams for some seconds after the recorder is killed.
    feed.recorder = None
    expect_station(page, "Recorder not responding", "has not closed monday")
    expect(badges).to_have_text(["unknown", "good"])
    assert_legible(page, "live_crash")

    feed.console, feed.recorder = None, RUNNING_RECORDER
    expect_station(page, "Recorder running", "The console does not report", "3 min", "1,234")
    expect(badges).to_have_text(["unknown", "good"])

    faults = [RecorderFault(code="write_failed", message="The disk is full")]
    feed.recorder = RecorderStatus(directory="monday", is_recording=False, faults=faults)
    expect_station(page, "Recorder failed", "The disk is full")

    feed.recorder = RecorderStatus(directory="monday", is_recording=False)
    expect_station(page, "Stopped", "saved in monday")
    feed.recorder = None
    page.route("**/api/live", lambda route: route.abort())
    expect_station(page, "Stopped", "Not connected", "0 · pour")
    assert_legible(page, "live_stopped")

    feed.recorder = RecorderStatus(directory="tuesday")
    page.unroute_all()
    expect_station(page, "Recorder running")
    expect(badges).to_have_count(0)


def test_live_page_overlays_reference_with_camera_geometry(page, tmp_path):
    views_path, cameras = tmp_path / "rig.views.json", {"world": Camera(topic="/cam", rotate=90)}
    image = ImageMessage("jpeg", bytes(encode_jpeg(convert_to_rgb(render_scene()))), is_compressed=True)
    with serve_feed(FakeFeed(["world"]), cameras=cameras, views_path=views_path) as url:
        page.goto(url)
        button, overlay = page.get_by_role("button", name="Overlay reference"), page.locator("canvas.reference")
        button.click()
        expect(page.locator("#toast")).to_contain_text("world has no reference view yet")
        expect(overlay).to_be_hidden()
        write_reference_views(views_path, {"world": ReferenceView(build_fixed_view(), image)})
        button.click()
        expect(overlay).to_be_visible()
        expect(button).to_have_attribute("aria-pressed", "true")
        assert overlay.evaluate("(canvas) => [canvas.width, canvas.height]") == [120, 160]
        assert overlay.bounding_box() == page.locator("#live-cameras canvas").first.bounding_box()
        assert_legible(page, "live_overlay")
        button.click()
        expect(overlay).to_be_hidden()
