"""Steps marked with an emulated pedal over DDS and adjusted in Chromium reach stock LeRobot on the right rows."""

import time

import numpy as np
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from clapboard.dataset.sidecar.model import ROWS_FILE
from clapboard.recording.reader import open_recording
from clapboard.station.console.state import CONSOLE_STATE_TOPIC, parse_state
from tests.support.emulators.pedals import KEY_A, KEY_B
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.episodes.stock_subtasks import read_stock_subtasks
from tests.support.exports import export_recordings
from tests.support.station.devices import OK, DiagnosticsMonitor, run_arm_command
from tests.support.web.browser import TIMEOUT_MS
from tests.support.web.review import serve_review
from tests.support.web.review_page import open_page, press_and_save, press_keys

pytestmark = [pytest.mark.lerobot, pytest.mark.ros, pytest.mark.browser]
expect.set_options(timeout=TIMEOUT_MS)

STEPS = ["reach", "grasp", "place"]
# Long timeouts, so that load on the test machine is not detected as a fault.
LENIENT_ARM = {"stale_s": 10}
RIG_SECTIONS = (
    f"gaps: {{camera_s: 10, stream_s: 10, lost_fraction: 1}}\nconsole: {{tasks: [{{task: stack, steps: {STEPS}}}]}}"
)
STEP_DURATION_S = 0.5


def record_take(ros, so101, output_directory):
    """Record one take, waiting for the console to show each step. Returns the times of the presses for the steps."""
    from std_msgs.msg import String

    diagnostics, messages = DiagnosticsMonitor(ros), ros.collect_messages(String, CONSOLE_STATE_TOPIC)

    def wait_for_console(*expected):
        def get_shown_values():
            state = parse_state(messages[-1].data)
            return state.state, state.step_number, state.subtask

        ros.spin_until(lambda: messages and get_shown_values() == expected, f"the console to show {expected}")

    record = ros.start_clapboard("record", "--rig", so101.rig_path, "--out", output_directory)
    diagnostics.wait_for_disarmed_station("front", "wrist", "leader", "pedal")
    run_arm_command(ros)
    diagnostics.wait_for_status("follower", OK, "Following")
    wait_for_console("ready", 1, "reach")
    press_times_ns = []
    for number, step in enumerate(STEPS, 1):
        time.sleep(STEP_DURATION_S)
        press_times_ns.append(so101.pedal.press(KEY_A if number == 1 else KEY_B, held_s=0.001))
        wait_for_console("recording", number, step)
    time.sleep(STEP_DURATION_S)
    so101.pedal.press(KEY_A, held_s=0.001)
    wait_for_console("ready", 1, "reach")
    time.sleep(STEP_DURATION_S)
    record.stop()
    return press_times_ns[1:]


def adjust_subtasks(page, url):
    """Drag the start of `grasp`, and add `release` within `place`. Returns the playhead's time in seconds for each."""
    open_page(page, url)
    press_keys(page, "v")
    blocks = page.locator("#subtask-lane .block")
    expect(blocks).to_have_text(STEPS)
    reach, grasp, place = (block.bounding_box() for block in blocks.all())
    y = grasp["y"] + grasp["height"] / 2

    def read_playhead_s():
        return page.evaluate("import('./static/review/state.js').then(({ state }) => state.time_s)")

    page.mouse.move(grasp["x"] + 2, y)
    page.mouse.down()
    page.mouse.move(reach["x"] + reach["width"] / 2, y, steps=3)
    page.mouse.up()
    expect(page.locator("#save-status")).to_have_text("Saved")
    grasp_s = read_playhead_s()
    page.mouse.click(place["x"] + place["width"] / 2, y)
    press_keys(page, "b")
    page.keyboard.insert_text("release")
    press_and_save(page, "Enter")
    expect(blocks).to_have_text([*STEPS, "release"])
    return grasp_s, read_playhead_s()


def assert_stock_subtasks(dataset_directory, names, change_times_ns):
    """Assert that stock LeRobot and SARM move to the next of `names` at the first row not before each change time."""
    row_ns = np.unique(pq.read_table(dataset_directory / ROWS_FILE)["row_ns"].to_numpy())
    step_indexes = np.searchsorted(change_times_ns, row_ns, side="right")
    assert len(set(step_indexes)) == len(names)
    progress = np.concatenate([np.linspace(0, 1, row_count) for row_count in np.bincount(step_indexes)])
    [episode] = read_stock_subtasks(dataset_directory)
    assert episode["language"] == [names[index] for index in step_indexes]
    np.testing.assert_allclose(episode["sarm"], step_indexes + progress, atol=0.002)


def test_subtasks_from_pedal_and_review_change_at_the_right_rows_in_lerobot_and_sarm(ros, page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    pedal = {"buttons": {"a": "start_stop", "b": "step"}}
    with EmulatedSo101(tmp_path, follower=LENIENT_ARM, leader=LENIENT_ARM, pedal=pedal) as so101:
        so101.rig_path.write_text(so101.rig_path.read_text() + RIG_SECTIONS)
        press_times_ns = record_take(ros, so101, tmp_path / "recordings")
    [recording_path] = (path for path in (tmp_path / "recordings").iterdir() if path.is_dir())
    with serve_review(recording_path) as url:
        adjusted_times_s = adjust_subtasks(page, url)
    export_recordings([recording_path], tmp_path / "dataset")

    origin_ns = open_recording(recording_path).start_ns
    grasp_ns, release_ns = (origin_ns + round(time_s * 1e9) for time_s in adjusted_times_s)
    assert grasp_ns < press_times_ns[0]
    # `place` still starts at its pedal press.
    assert_stock_subtasks(tmp_path / "dataset", [*STEPS, "release"], [grasp_ns, press_times_ns[1], release_ns])
