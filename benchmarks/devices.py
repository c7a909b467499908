"""All of `clapboard record` on emulated devices: CPU per node, stream rates, and the delay of alerts and take statuses.

python -m benchmarks.devices [--seconds N]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.harness import print_table, skip_benchmark
from clapboard.common.files.user_files import dump_yaml, parse_yaml
from clapboard.recording.reader import open_recording
from clapboard.station.console.state import CONSOLE_STATE_TOPIC, ConsoleState, parse_state
from tests.support.emulators.cameras import write_mjpeg
from tests.support.emulators.so101 import EmulatedSo101
from tests.support.ros import open_private_ros
from tests.support.station.terminal import OperatorTerminal

WIDTH, HEIGHT = 640, 480
CAMERA_NAMES = ("front", "wrist", "top")
FINAL_TAKE_STATUSES = ("good", "redo")


def generate_webcam_jpegs() -> list[bytes]:
    """Return 30 JPEGs of about 70 kB each."""
    generator = np.random.default_rng(0)
    textures = (generator.integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8) for _ in range(30))
    images = (cv2.resize(texture, (WIDTH, HEIGHT)) for texture in textures)
    return [cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])[1].tobytes() for image in images]


def configure_cameras(so101: EmulatedSo101) -> None:
    """Add a third camera to the rig, and give all three a video of realistic size."""
    document = parse_yaml(so101.rig_path.read_text(), "rig").data
    document["features"]["observation.images.top"] = {"topic": "top/image_raw/compressed"}
    document["devices"]["top"] = {"type": "camera", "path": "top.avi", "topic": "top/image_raw/compressed"}
    so101.rig_path.write_text(dump_yaml(document))
    jpegs = generate_webcam_jpegs()
    for name in CAMERA_NAMES:
        write_mjpeg(so101.rig_path.with_name(f"{name}.avi"), jpegs, (WIDTH, HEIGHT))


def read_cpu_times_s(record: Any) -> dict[str, float]:
    """Return the CPU time so far of the process `record` and of each node that it started, by name."""

    def get_node_name(process: Any) -> str:
        remappings = (argument for argument in process.cmdline() if argument.startswith("__node:="))
        return next(remappings, "record").removeprefix("__node:=")

    return {get_node_name(process): sum(process.cpu_times()[:2]) for process in record.list_process_tree()}


class ConsoleTimer:
    """Types into the console's terminal, and measures how long its published state takes to respond."""

    def __init__(self, ros: Any, terminal: OperatorTerminal) -> None:
        from std_msgs.msg import String

        self._ros, self._terminal = ros, terminal
        self._states = ros.collect_messages(String, CONSOLE_STATE_TOPIC)

    def wait_for_state(
        self, condition: Callable[[ConsoleState], object], action: Callable[[], object] = lambda: None
    ) -> float:
        """Call `action`, and return the seconds until the console's state satisfies `condition`."""

        def is_satisfied() -> object:
            # Reading the output keeps the terminal's buffer from filling up.
            return self._terminal.output and self._states and condition(parse_state(self._states[-1].data))

        start_s = time.monotonic()
        action()
        self._ros.spin_until(is_satisfied)
        return time.monotonic() - start_s

    def record_take(self, duration_s: float) -> float:
        """Record one take, and return the seconds from its stop to its final status."""
        self.wait_for_state(lambda state: state.state == "recording", lambda: self._terminal.press_key("!"))
        end_s = time.monotonic() + duration_s
        while self._terminal.output and time.monotonic() < end_s:
            time.sleep(0.1)
        self.wait_for_state(lambda state: state.elapsed_s >= duration_s)
        return self.wait_for_state(
            lambda state: state.takes[-1].verdict in FINAL_TAKE_STATUSES, lambda: self._terminal.type_text(" ")
        )

    def measure_alert_delay(self, text: str, inject_fault: Callable[[], object]) -> float:
        """Return the seconds from calling `inject_fault` to an alert that contains `text`."""
        return self.wait_for_state(lambda state: any(text in alert for alert in state.alerts), inject_fault)


def measure_alert_delays(timer: ConsoleTimer, so101: EmulatedSo101) -> list[tuple[str, str]]:
    """Disconnect the devices one after another, and return a table row with the delay of each alert."""
    faults_by_alert_text = {
        "follower:": lambda: setattr(so101.follower, "is_powered", False),
        "leader:": so101.leader.unplug,
        "pedal:": so101.pedal.unplug,
        "wrist:": so101.videos["wrist"].unlink,
        "/top/image_raw/compressed has stopped": so101.rig_path.with_name("top.avi").unlink,
    }
    return [
        (text.rstrip(":"), f"{timer.measure_alert_delay(text, inject_fault):.2f}")
        for text, inject_fault in faults_by_alert_text.items()
    ]


def summarize_streams(recording_directory: Path, start_ns: int, end_ns: int) -> list[tuple[str, str, str]]:
    """Return a table row with the rate and the longest interval of each device's stream between the two times."""
    rows = []
    for name, topic in open_recording(recording_directory).topics.items():
        if name.endswith(("compressed", "joint_states")):
            receive_ns = topic.times.receive_ns
            receive_ns = receive_ns[(receive_ns > start_ns) & (receive_ns < end_ns)]
            rate_hz = len(receive_ns) * 1e9 / (end_ns - start_ns)
            rows.append((name, f"{rate_hz:.1f}", f"{np.diff(receive_ns).max() / 1e6:.0f}"))
    return rows


def run_benchmark(directory: Path, duration_s: float) -> None:
    with open_private_ros(directory) as ros, EmulatedSo101(directory) as so101:
        configure_cameras(so101)
        arguments = ("record", "--rig", so101.rig_path, "--out", directory / "out", "--task", "idle")
        with OperatorTerminal(ros, *arguments) as terminal:
            timer = ConsoleTimer(ros, terminal)
            timer.wait_for_state(lambda state: state.state == "ready" and state.arms)
            ros.start_clapboard("arm").finish()
            initial_cpu_s, start_ns = read_cpu_times_s(terminal.process), time.time_ns()
            long_take_delay_s = timer.record_take(duration_s)
            final_cpu_s, end_ns = read_cpu_times_s(terminal.process), time.time_ns()
            follower_mode = terminal.wait_for_pattern(r"follower (\w+)")[1]
            short_take_delay_s = max(timer.record_take(1) for _ in range(4))
            alert_rows = measure_alert_delays(timer, so101)
            terminal.type_text("q")
            terminal.wait_for_exit()

    elapsed_s = (end_ns - start_ns) / 1e9
    cpu_percents = {node: 100 * (final_cpu_s[node] - initial_cpu_s[node]) / elapsed_s for node in final_cpu_s}
    cpu_percents["all"] = sum(cpu_percents.values())
    print_table(
        (f"Process (the follower is {follower_mode})", "% of a core"),
        [(node, f"{percent:.1f}") for node, percent in cpu_percents.items()],
    )
    print_table(
        ("Stream", "Hz", "Longest interval, ms"),
        summarize_streams(next((directory / "out").iterdir()), start_ns, end_ns),
    )
    print_table(("Fault (the follower loses power, the others are unplugged)", "Seconds to the alert"), alert_rows)
    print_table(
        ("Final status of", "Seconds after the stop"),
        [
            (f"a take of {duration_s:g} s", f"{long_take_delay_s:.2f}"),
            ("the slowest of four takes of 1 s", f"{short_take_delay_s:.2f}"),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="the length of the take in which CPU is measured")
    duration_s = parser.parse_args().seconds
    if find_spec("rclpy") is None:
        skip_benchmark("rclpy is not installed.")
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(Path(directory), duration_s)


if __name__ == "__main__":
    main()
