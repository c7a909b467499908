"""PedalDriver and its sources, on emulated pedals of each kind."""

import errno
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import serial

from clapboard.devices.health import HealthLevel
from clapboard.devices.pedals import driver
from clapboard.devices.pedals.gestures import ButtonEdge
from clapboard.devices.pedals.sources import BytePedal, JoyState, KeyboardPedal
from clapboard.rig.devices import PedalDevice
from tests.support.emulators.drivers import wait_for_health
from tests.support.emulators.pedals import (
    AUTOREPEAT,
    EV_SYN,
    KEY_A,
    KEY_B,
    KEY_C,
    KEY_LEFTCTRL,
    PRESS,
    RELEASE,
    SYN_DROPPED,
    BytePedals,
    KeyboardPedals,
    encode_input_event,
    encode_key_report,
)
from tests.support.ros import wait_until

NS_PER_MS = 1_000_000


class PedalFixture:
    """A driver, and the gestures that it has reported."""

    def __init__(self, directory, **settings):
        self.gestures = []
        self.driver = driver.PedalDriver(PedalDevice(type="pedal", **settings), directory, self.gestures.append)

    def wait_for_gestures(self, gesture_count):
        """Return all gestures, once there are at least `gesture_count`."""
        wait_until(lambda: len(self.gestures) >= gesture_count, "gestures")
        return self.gestures

    def wait_for_health(self, text):
        return wait_for_health(self.driver, text)


@pytest.fixture
def start_pedal(tmp_path):
    with ExitStack() as stack:

        def start_pedal(**settings):
            pedal = PedalFixture(tmp_path, **settings)
            stack.enter_context(pedal.driver.run_in_background())
            return pedal

        yield start_pedal


@pytest.fixture
def keyboard(tmp_path):
    with KeyboardPedals(tmp_path / "event") as pedals:
        yield pedals


@pytest.fixture
def serial_port(tmp_path):
    with BytePedals(tmp_path / "port") as pedals:
        yield pedals


def test_three_pedals_act_once_at_kernel_timestamp(start_pedal, keyboard):
    pedal = start_pedal(path="event", buttons={"a": "start_stop", "KEY_B": "fail", "46": "discard"})
    keyboard.send_bytes(
        encode_key_report(1000 * NS_PER_MS, KEY_A, PRESS)
        + encode_key_report(1500 * NS_PER_MS, KEY_A, AUTOREPEAT) * 20
        + encode_key_report(4000 * NS_PER_MS, KEY_A, RELEASE)
    )
    fail_ns, discard_ns = keyboard.press(KEY_B), keyboard.press(KEY_C)
    assert pedal.wait_for_gestures(3) == [("start_stop", 1000 * NS_PER_MS), ("fail", fail_ns), ("discard", discard_ns)]


@pytest.mark.slow
def test_single_pedal_tap_toggles_and_hold_only_discards(start_pedal, keyboard):
    pedal = start_pedal(path="event")
    tap_ns, hold_ns = keyboard.press(held_s=0.9), time.time_ns() // NS_PER_MS * NS_PER_MS
    keyboard.send_bytes(encode_key_report(hold_ns, KEY_B, PRESS))
    # The hold is recognized before the release.
    assert pedal.wait_for_gestures(2) == [("start_stop", tap_ns), ("discard", hold_ns)]
    keyboard.send_bytes(encode_key_report(time.time_ns(), KEY_B, RELEASE))
    second_tap_ns = keyboard.press()
    assert pedal.wait_for_gestures(3)[2:] == [("start_stop", second_tap_ns)]


def test_keyboard_source_handles_partial_dropped_and_modifier_events(keyboard):
    press = encode_key_report(NS_PER_MS, KEY_LEFTCTRL, PRESS) + encode_key_report(NS_PER_MS, KEY_B, PRESS)
    overflow = encode_input_event(2 * NS_PER_MS, EV_SYN, SYN_DROPPED, 0)
    with closing(KeyboardPedal(keyboard.path, PedalDevice(type="pedal"))) as source:
        keyboard.send_bytes(press[:-30])
        assert source.read_edges() == []
        keyboard.send_bytes(press[-30:] + overflow + encode_key_report(2 * NS_PER_MS, KEY_B, RELEASE))
        assert source.read_edges() == [ButtonEdge("any", True, NS_PER_MS), ButtonEdge("any", None, 2 * NS_PER_MS)]


def test_unbound_key_is_named_in_a_warning(start_pedal, keyboard):
    pedal = start_pedal(path="event", buttons={"a": "handover"})
    keyboard.press(KEY_C)
    assert pedal.wait_for_health("the key 'c'").level == HealthLevel.WARN


@pytest.mark.slow
def test_pedal_unplugged_while_pressed_reconnects_without_gesture(start_pedal, keyboard):
    pedal = start_pedal(path="event", hold_s=60, optional=True)
    keyboard.send_bytes(encode_key_report(time.time_ns(), KEY_B, PRESS))
    wait_until(lambda: pedal.driver.press_count)
    keyboard.unplug()
    assert pedal.wait_for_health("Plug it in").level == HealthLevel.ERROR
    keyboard.plug()
    keyboard.send_bytes(encode_key_report(time.time_ns(), KEY_B, RELEASE))
    press_ns = keyboard.press()
    assert pedal.wait_for_gestures(1) == [("start_stop", press_ns)]


@pytest.mark.parametrize(("is_optional", "level"), [(False, HealthLevel.ERROR), (True, HealthLevel.OK)])
def test_absent_pedal_is_an_error_unless_optional(start_pedal, monkeypatch, is_optional, level):
    monkeypatch.setattr(driver, "find_pedals", list)
    assert start_pedal(optional=is_optional).wait_for_health("No known USB pedal").level == level


def test_optional_pedal_with_wrong_device_is_an_error(start_pedal):
    pedal = start_pedal(path="/dev/null", optional=True)
    assert pedal.wait_for_health("not this kind of device").level == HealthLevel.ERROR


def test_optional_pedal_with_two_candidates_is_an_error(start_pedal, monkeypatch):
    monkeypatch.setattr(driver, "find_pedals", lambda: [SimpleNamespace(path=name) for name in "ab"])
    assert start_pedal(optional=True).wait_for_health("Several pedals").level == HealthLevel.ERROR


def test_byte_pedal_ignores_repeats_and_other_bytes(start_pedal, serial_port):
    pedal = start_pedal(kind="bytes", path="port", buttons={"1": "start_stop", "2": "handover"})
    pedal.wait_for_health("Ready")
    serial_port.send_bytes(b"\x00\xffready\r\n1\r\n1\r\n1\r\n2")
    assert [gesture.action for gesture in pedal.wait_for_gestures(2)] == ["start_stop", "handover"]


def test_byte_pedal_when_unplugged_is_an_error(start_pedal, serial_port):
    pedal = start_pedal(kind="bytes", path="port", buttons={"1": "start_stop"})
    pedal.wait_for_health("Ready")
    serial_port.unplug()
    assert pedal.wait_for_health("Plug it in").level == HealthLevel.ERROR


def test_byte_source_with_bounce_reports_one_press_and_one_release(serial_port):
    device = PedalDevice(type="pedal", kind="bytes", path="port", buttons={1: "start_stop"}, releases={1: "0"})
    with closing(BytePedal(serial_port.path, device)) as source:
        serial_port.send_bytes(b"10101")
        assert [edge.is_pressed for edge in wait_until(source.read_edges)] == [True]
        serial_port.send_bytes(b"010")
        assert [edge.is_pressed for edge in wait_until(source.read_edges)] == [False]
        assert source.read_edges() == []


@pytest.mark.slow
@pytest.mark.parametrize("released_level", [False, True])
def test_modem_line_pedal_works_with_either_polarity(start_pedal, serial_port, monkeypatch, released_level):
    # A pseudo-terminal has no modem lines, so pyserial's property is replaced by a scripted sequence of levels.
    released, pressed = [released_level], [not released_level]
    levels = released * 3 + pressed + released + pressed * 10 + released * 20

    def read_cts(_port):
        if not levels:
            raise OSError(errno.EIO, "Input/output error")
        return levels.pop(0)

    monkeypatch.setattr(serial.Serial, "cts", property(read_cts))
    pedal = start_pedal(kind="modem_line", path="port", buttons={"cts": "discard"}, debounce_ms=500)
    pedal.wait_for_health("no modem lines")
    assert pedal.gestures[0].action == "discard"


@pytest.mark.slow
def test_joy_pedal_acts_on_changes_after_baseline_and_times_out(start_pedal):
    pedal = start_pedal(kind="joy", buttons={0: "start_stop", 2: "discard"})
    for receive_ns, buttons in enumerate([[0, 0, 1], [0, 0, 1], [1, 1, 0], *[[1, 0, 0]] * 12, [0, 0, 1]]):
        pedal.driver.joy_states.put(JoyState(receive_ns, buttons))
    assert pedal.wait_for_gestures(2) == [("start_stop", 2), ("discard", 15)]
    assert pedal.wait_for_health("No message on joy for more than 0.6 s").level == HealthLevel.ERROR


def test_joy_pedal_with_too_few_buttons_is_an_error(start_pedal):
    pedal = start_pedal(kind="joy", buttons={0: "start_stop", 2: "discard"})
    pedal.driver.joy_states.put(JoyState(0, [0, 1]))
    assert pedal.wait_for_health("has 2 buttons, so no button 2").level == HealthLevel.ERROR
