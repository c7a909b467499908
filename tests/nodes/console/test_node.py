"""The console on a real pseudo-terminal, over real DDS.

Starting a station takes seconds, so each test runs several steps, written as `verify_` functions, on one station.
"""

import json
import signal
import time

import pytest

from clapboard import open_dataset
from clapboard.recording.reader import open_recording
from clapboard.station.console.ui.sounds import BELL_PAUSES_S
from tests.support.command import run_clapboard, run_clapboard_process
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.ros import wait_until
from tests.support.station.terminal import OperatorTerminal

pytestmark = pytest.mark.ros

# Long timeouts, so that load on the test machine is not detected as a fault.
LENIENT_ARM = {"stale_s": 10}
RIG_SECTIONS = (
    "gaps: {camera_s: 10, stream_s: 10, lost_fraction: 1}\nconsole: {tasks: [pick, place], takes_per_task: 1}"
)
RECORDING_PATTERN = "^REC 0:0[1-9]"
# Longer than any pause within a cue, so no cue is ringing after this long without a ring.
BELL_IDLE_DURATION_S = 1.5


def read_mark_summaries(output_directory):
    """Return the event of each mark in the only recording, or for a task mark its task."""
    [directory] = output_directory.iterdir()
    marks = [json.loads(text) for _, text in open_recording(directory).read_marks()]
    return [mark["task"] if mark["event"] == "task" else mark["event"] for mark in marks]


def wait_for_idle_bell(terminal):
    """Return the terminal's ring count once it has stopped increasing."""
    while True:
        ring_count = terminal.ring_count
        time.sleep(BELL_IDLE_DURATION_S)
        if terminal.ring_count == ring_count:
            return ring_count


def verify_missing_camera_blocks_start(console, so101):
    console.wait_for_pattern("^NOT READY")
    console.wait_for_pattern("^Task: pick")
    console.wait_for_pattern("^! wrist: .*")
    console.press_key(" ")
    console.wait_for_pattern(r"Not started\. (.|\n)*wrist(.|\n)*QoS")
    # Wait until the pedal has connected. The note then replaces the notice, so that the pedal's rejection is new.
    console.wait_for_pattern(r"\A(?!(.|\n)*pedal:)")
    console.type_text("mnew \x1b[31mpads\r")
    console.wait_for_pattern("The note is now: new pads")
    so101.pedal.press()
    console.wait_for_pattern("Not started")


def verify_key_arms_follower(console, so101):
    console.wait_for_pattern("^READY   kept 0 of 2 .*follower disarmed")
    assert so101.follower.torques == [0] * 6

    def press_arm_key():
        console.press_key("A")
        # Reading the output keeps the pseudo-terminal's buffer from filling.
        return console.output and so101.follower.torques == [1] * 6

    wait_until(press_arm_key, "arming")
    console.wait_for_pattern("follower (ramping|following)")


def verify_open_take_blocks_quit_until_discarded(console):
    console.press_key(" ")
    console.wait_for_pattern(RECORDING_PATTERN)
    console.press_key("q")
    console.wait_for_pattern("A take is open")
    console.press_key("d")
    console.wait_for_pattern(r"Take 0 +DISCARDED")


def verify_both_consoles_share_one_take(console, attached_console, so101):
    attached_console.wait_for_pattern(r"Take 0 +DISCARDED")
    attached_console.type_text("oZoë\r")
    console.wait_for_pattern("operator: Zoë")
    attached_console.type_text("!")
    console.type_text("!")
    attached_console.wait_for_pattern(RECORDING_PATTERN)
    console.wait_for_pattern(r"front/image_raw/compressed +\d+\.\d Hz +\d\.\d s ago")
    so101.pedal.press()
    for terminal in (console, attached_console):
        terminal.wait_for_pattern(r"Take 1 +GOOD")
        terminal.wait_for_pattern("kept 1 of 2")
        terminal.wait_for_pattern("^Task: place")


def verify_take_with_disarmed_follower_is_redo(console, attached_console, so101):
    attached_console.type_text("x")
    console.wait_for_pattern("follower disarmed")
    console.type_text("!")
    console.wait_for_pattern(RECORDING_PATTERN)
    so101.pedal.press()
    console.wait_for_pattern(r"Take 2 +REDO.*follower was disarmed")


def verify_unplugged_pedal_rings_alert(attached_console, so101):
    attached_console.wait_for_pattern(r"Take 2 +REDO")
    expected_ring_count = wait_for_idle_bell(attached_console) + len(BELL_PAUSES_S["trouble"])
    so101.pedal.unplug()
    attached_console.wait_for_pattern("^! pedal: ")
    wait_until(lambda: attached_console.ring_count >= expected_ring_count, "the alert's rings")


def verify_only_station_console_ends_recording(console, attached_console):
    attached_console.type_text("q")
    attached_console.wait_for_exit()
    assert console.process.poll() is None
    assert not console.is_canonical_mode
    console.type_text("q")
    assert "Kept 1 of 2 take(s)." in console.wait_for_exit()
    assert console.is_canonical_mode
    assert console.ring_count > 0


def test_take_services_respond_after_mark_is_in_recording(ros, tmp_path):
    from std_srvs.srv import Trigger

    rig_path, output_directory = tmp_path / "rig.yaml", tmp_path / "out"
    rig_path.write_text("features: {action: {topic: grip, fields: [data], on_silence: hold}}")
    ros.start_clapboard("record", "--rig", rig_path, "--out", output_directory, "--namespace", "left")
    clients = {
        name: ros.node.create_client(Trigger, f"/left/clapboard/take/{name}") for name in ("start", "discard", "status")
    }
    ros.spin_until(lambda: all(client.service_is_ready() for client in clients.values()), "the take services")

    def call_service(name):
        future = clients[name].call_async(Trigger.Request())
        ros.spin_until(future.done, f"the response to {name}")
        return future.result()

    wait_until(lambda: call_service("status").success, "a ready station")
    assert call_service("start").success
    assert read_mark_summaries(output_directory)[-1] == "start"
    assert json.loads(call_service("status").message)["state"] == "recording"
    repeated_start = call_service("start")
    assert (repeated_start.success, repeated_start.message) == (False, "A take is open already.")
    futures = [clients[name].call_async(Trigger.Request()) for name in ("discard", "start")]
    ros.spin_until(lambda: all(future.done() for future in futures), "the responses to consecutive requests")
    assert [future.result().success for future in futures] == [True, True]
    assert read_mark_summaries(output_directory)[-2:] == ["discard", "start"]
    assert "discarded" in call_service("discard").message
    assert read_mark_summaries(output_directory)[-1] == "discard"


def test_keyboard_session_with_attached_console_records_each_mark_once(ros, tmp_path):
    output_directory = tmp_path / "out"
    with EmulatedSo101(tmp_path, follower=LENIENT_ARM, leader=LENIENT_ARM) as so101:
        so101.rig_path.write_text(so101.rig_path.read_text() + RIG_SECTIONS)
        unplugged_camera = so101.videos["wrist"].rename(tmp_path / "unplugged")
        with OperatorTerminal(ros, "record", "--rig", so101.rig_path, "--out", output_directory) as console:
            verify_missing_camera_blocks_start(console, so101)
            unplugged_camera.rename(so101.videos["wrist"])
            verify_key_arms_follower(console, so101)
            verify_open_take_blocks_quit_until_discarded(console)
            with OperatorTerminal(ros, "console") as attached_console:
                verify_both_consoles_share_one_take(console, attached_console, so101)
                verify_take_with_disarmed_follower_is_redo(console, attached_console, so101)
                verify_unplugged_pedal_rings_alert(attached_console, so101)
                verify_only_station_console_ends_recording(console, attached_console)

    expected_marks = ["pick", "meta", "start", "discard", "meta", "start", "stop", "place", "start", "stop"]
    assert read_mark_summaries(output_directory) == expected_marks
    run_clapboard("export", output_directory, "--out", tmp_path / "dataset", "--workers", 1, "--operator", "Zoë")
    [episode] = open_dataset(tmp_path / "dataset").entries
    assert list(episode.tasks) == ["pick"]


def verify_console_logs_without_terminal(ros, station):
    from std_msgs.msg import String

    station.wait_for_output("Use a pedal, or from another terminal `clapboard console --namespace /left`")
    station.wait_for_output("Ready for a take.")
    mark_publisher = ros.create_publisher(String, "/left/clapboard/marks", subscriber_count=2)
    for text in ("not a mark", '{"event": "start"}', '{"event": "stop"}'):
        mark_publisher.publish(String(data=text))
    station.wait_for_output("REDO (gap: grip has no usable message")


def verify_attached_console_takes_over(attached_console):
    attached_console.wait_for_pattern(r"Take 0 +REDO")
    attached_console.wait_for_pattern("^READY")
    attached_console.press_key(" ")
    attached_console.wait_for_pattern(r"Take 1 +OPEN +wave")


def verify_attached_console_steps_down(ros, station, console_process, attached_console):
    from std_msgs.msg import String

    states = ros.collect_messages(String, "/left/clapboard/console")
    console_process.send_signal(signal.SIGCONT)
    station.wait_for_output("Take 1 started: wave")
    ros.spin_until(
        lambda: [json.loads(state.data)["keeper"] for state in states[-6:]] == ["0 station"] * 6, "one primary"
    )
    attached_console.press_key("f")
    station.wait_for_output("s: failed.")


def verify_attached_console_outlives_station(station, attached_console):
    station.stop()
    attached_console.wait_for_pattern("^STOPPED")
    attached_console.type_text("\x03")
    attached_console.wait_for_exit()
    assert attached_console.is_canonical_mode


def test_attached_console_is_primary_while_station_console_is_stalled(ros, tmp_path):
    rig_path = tmp_path / "rig.yaml"
    rig_path.write_text("features: {action: {topic: grip, fields: [data], on_silence: hold}}")
    options = ["--rig", rig_path, "--out", tmp_path / "out", "--task", "wave", "--namespace", "left"]
    station = ros.start_clapboard("record", *options)
    verify_console_logs_without_terminal(ros, station)
    # The station is not in the default namespace.
    assert "No recorder" in run_clapboard_process("console", "--timeout", 0, status=2).stderr

    [console_process] = [
        process for process in station.list_process_tree() if "clapboard.nodes.console" in process.cmdline()
    ]
    console_process.send_signal(signal.SIGSTOP)
    try:
        with OperatorTerminal(ros, "console", "--namespace", "left", "--timeout", 60) as attached_console:
            verify_attached_console_takes_over(attached_console)
            verify_attached_console_steps_down(ros, station, console_process, attached_console)
            verify_attached_console_outlives_station(station, attached_console)
    finally:
        if console_process.is_running():
            console_process.send_signal(signal.SIGCONT)
