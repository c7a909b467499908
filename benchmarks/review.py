"""Measure how long the review page takes to open and to seek, in Chromium.

python -m benchmarks.review [--full]

The recording has three 640x480 cameras at 30 Hz, six joints at 100 Hz, and a take every 30 s. To save disk space its
images are blank, except at the start of each take, where seeks land. Those are about 60 kB each.
"""

import argparse
import json
import os
import struct
import tempfile
import time

import cv2
import numpy as np
import pytest

from benchmarks import harness
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.messages.streams import ReceivedMessage
from clapboard.recording.writer import RecordingWriter
from tests.support.bags import START_NS
from tests.support.web.browser import launch_chromium
from tests.support.web.review import run_review_command

TAKE_PERIOD_S = 30
TAKE_DURATION_S = 20
FIRST_TAKE_S = 1
SEEK_COUNT = 30
CAMERA_RATE_HZ = 30
JOINT_RATE_HZ = 100
JOINT_COUNT = 6
# The number of frames around each take's start that have detail.
DETAILED_FRAME_COUNT = 8
DELIVERY_DELAY_NS = 1_000_000
IMAGE_TYPE, JOINT_TYPE, MARK_TYPE = (
    "sensor_msgs/msg/CompressedImage",
    "sensor_msgs/msg/JointState",
    "std_msgs/msg/String",
)
CAMERA_TOPICS = ("/camera_0/compressed", "/camera_1/compressed", "/camera_2/compressed")
JOINT_TOPICS = ("/joint_states", "/joint_command")
RIG_TEXT = """\
fps: 30
features:
  observation.images.world: {topic: /camera_0/compressed}
  observation.images.left: {topic: /camera_1/compressed}
  observation.images.right: {topic: /camera_2/compressed}
  observation.state: {topic: /joint_states}
  action: {topic: /joint_command}
"""
# The time from navigation to the frame that paints the first images, and to the one that paints the plots.
TIME_PAGE_LOAD_JS = """
const selectors = ["#cameras[data-time]", "#plot:not([hidden])"];
window.loadTimesMs = Promise.all(selectors.map((selector) => new Promise((resolve) => {
  const pollSelector = () => {
    if (document.querySelector(selector)) setTimeout(() => resolve(performance.now()));
    else requestAnimationFrame(pollSelector);
  };
  requestAnimationFrame(pollSelector);
})));
"""
# The time from the next mouse press to the first frame that is painted with every camera's new image.
TIME_NEXT_SEEK_JS = """() => {
  window.seekTimeMs = new Promise((resolve) => addEventListener("mousedown", ({ timeStamp }) => {
    const observer = new MutationObserver(() => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - timeStamp)));
    });
    observer.observe(document.getElementById("cameras"), { attributeFilter: ["data-time"] });
  }, { once: true, capture: true }));
}"""


def serialize_image(bgr):
    """Return a CompressedImage payload of `bgr`."""
    _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_OPTIMIZE, 1, cv2.IMWRITE_JPEG_QUALITY, 80])
    return serialize_message(IMAGE_TYPE, {"format": "jpeg", "data": jpeg.tobytes()})


def build_stamped_message(payload, offset_ns):
    """Return `payload` with its header stamp, which follows the 4-byte CDR header, at `offset_ns` after START_NS."""
    stamp_ns = START_NS + offset_ns
    stamped_payload = payload[:4] + struct.pack("<iI", *divmod(stamp_ns, 10**9)) + payload[12:]
    return ReceivedMessage(stamped_payload, stamp_ns + DELIVERY_DELAY_NS, stamp_ns, 0)


def write_recording(directory, duration_s):
    """Write the recording that the module docstring describes, one second at a time."""
    noise = np.random.default_rng(0).integers(0, 255, (8, 90, 120, 3), np.uint8)
    detailed_images = [serialize_image(cv2.resize(image, (640, 480))) for image in noise]
    blank_images = [serialize_image(np.full((480, 640, 3), level, np.uint8)) for level in range(100, 164, 8)]
    names = [f"joint_{index}" for index in range(JOINT_COUNT)]
    # One period of a sine wave, which then repeats.
    joint_payloads = [
        serialize_message(JOINT_TYPE, {"name": names, "position": np.sin(phase + np.arange(JOINT_COUNT))})
        for phase in np.linspace(0, 2 * np.pi, round(2 * np.pi * JOINT_RATE_HZ), endpoint=False)
    ]
    marks_by_phase_s = {0: {"event": "start", "task": "wave"}, TAKE_DURATION_S: {"event": "stop"}}
    with RecordingWriter(directory, rig_text=RIG_TEXT) as writer:
        marks_id = writer.add_topic("/clapboard/marks", MARK_TYPE, generate_schema_text(MARK_TYPE))
        camera_ids = [writer.add_topic(topic, IMAGE_TYPE, generate_schema_text(IMAGE_TYPE)) for topic in CAMERA_TOPICS]
        joint_ids = [writer.add_topic(topic, JOINT_TYPE, generate_schema_text(JOINT_TYPE)) for topic in JOINT_TOPICS]
        for second in range(duration_s):
            phase_s = (second - FIRST_TAKE_S) % TAKE_PERIOD_S
            image_messages = []
            for index in range(second * CAMERA_RATE_HZ, (second + 1) * CAMERA_RATE_HZ):
                is_detailed = phase_s == 0 and index % CAMERA_RATE_HZ < DETAILED_FRAME_COUNT
                images = detailed_images if is_detailed else blank_images
                image_messages.append(
                    build_stamped_message(images[index % len(images)], index * 10**9 // CAMERA_RATE_HZ)
                )
            joint_messages = [
                build_stamped_message(joint_payloads[index % len(joint_payloads)], index * 10**9 // JOINT_RATE_HZ)
                for index in range(second * JOINT_RATE_HZ, (second + 1) * JOINT_RATE_HZ)
            ]
            for topic_id in camera_ids:
                writer.write_messages(topic_id, image_messages)
            for topic_id in joint_ids:
                writer.write_messages(topic_id, joint_messages)
            if mark := marks_by_phase_s.get(phase_s):
                mark_ns = image_messages[DETAILED_FRAME_COUNT // 2].publish_ns
                writer.write_message(
                    marks_id, serialize_message(MARK_TYPE, {"data": json.dumps(mark)}), mark_ns, mark_ns
                )
            writer.flush()


def measure_seeks_ms(page):
    """Click SEEK_COUNT random takes, each different from the one before, and return the time of each seek."""
    rows, index, times_ms = page.locator(".take"), 0, []
    for offset in np.random.default_rng(0).integers(1, rows.count(), SEEK_COUNT).tolist():
        index = (index + offset) % rows.count()
        page.evaluate(TIME_NEXT_SEEK_JS)
        rows.nth(index).click()
        times_ms.append(page.evaluate("window.seekTimeMs"))
        assert not page.locator("[data-error]").count()
        page.wait_for_timeout(100)
    return times_ms


def measure_page(browser, directory):
    """Return table cells for the server's start-up, the page's load and the seeks."""
    start_s = time.perf_counter()
    with run_review_command(directory) as url:
        startup_s = time.perf_counter() - start_s
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script(TIME_PAGE_LOAD_JS)
        page.goto(url)
        load_times_s = [time_ms / 1000 for time_ms in page.evaluate("window.loadTimesMs")]
        seek_times_ms = measure_seeks_ms(page)
        page.close()
    return [
        *(f"{time_s:.2f} s" for time_s in (startup_s, *load_times_s)),
        *(f"{time_ms:.0f} ms" for time_ms in np.percentile(seek_times_ms, (50, 95, 100))),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="an hour instead of six minutes; needs 1 GB of disk")
    minutes = 60 if parser.parse_args().full else 6
    directory = harness.prepare_workload(
        f"review-{minutes}-min", lambda output: write_recording(output / "recording", 60 * minutes)
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        start_s = time.perf_counter()
        with run_review_command(directory):
            first_start_s = time.perf_counter() - start_s
        try:
            with launch_chromium() as browser:
                cells = measure_page(browser, directory)
        except pytest.skip.Exception as reason:
            harness.skip_benchmark(reason)
    headings = ["Recording", "First start", "Start, indexed", "Page: images", "and plots", "Seek", "95%", "Worst"]
    harness.print_table(headings, [[f"{minutes} min, three cameras", f"{first_start_s:.1f} s", *cells]])


if __name__ == "__main__":
    main()
