"""ServoBus against emulated servos."""

import time
from contextlib import closing

import pytest

from clapboard.devices.servos.bus import ServoBus
from clapboard.devices.servos.dynamixel import DYNAMIXEL
from clapboard.devices.servos.feetech import FEETECH
from clapboard.errors import ClapboardError
from tests.support.emulators.servos import DynamixelArm, FeetechArm

BAUD = 1_000_000


@pytest.mark.parametrize(
    ("protocol", "arm_class"), [(FEETECH, FeetechArm), (DYNAMIXEL, DynamixelArm)], ids=["feetech", "dynamixel"]
)
def test_bus_on_faulty_link_returns_correct_values_or_none(protocol, arm_class, tmp_path):
    faults = {
        "loss_probability": 0.02,
        "bit_flip_probability": 0.02,
        "split_probability": 0.2,
        "noise_probability": 0.2,
    }
    with arm_class(tmp_path / "bus", **faults) as arm, closing(ServoBus(arm.path, protocol, BAUD)) as bus:
        readings = [bus.read_positions(range(1, 7)) for _ in range(80)]
        assert None in readings
        assert {tuple(reading.ticks) for reading in readings if reading} == {tuple(arm.positions)}
        for homing_offset in (-2047, -5, 0, 1234):
            bus.write_register(3, "homing_offset", homing_offset)
            assert arm.servos[3].get_register("homing_offset") == homing_offset
            assert bus.read_register(3, "homing_offset") == homing_offset


def test_reading_timestamp_is_midway_between_request_and_reply(tmp_path):
    with FeetechArm(tmp_path / "bus") as arm, closing(ServoBus(arm.path, FEETECH, BAUD)) as bus:
        arm.reply_delay_s, reading = 0.01, None
        while reading is None:
            time.sleep(0.05)
            start_ns, reading, end_ns = time.time_ns(), bus.read_positions([1, 2]), time.time_ns()
    assert reading.round_trip_ns >= 10_000_000
    assert start_ns + 5_000_000 <= reading.stamp_ns <= end_ns - 5_000_000


def test_write_register_when_rejected_raises(tmp_path):
    with DynamixelArm(tmp_path / "bus") as arm, closing(ServoBus(arm.path, DYNAMIXEL, BAUD)) as bus:
        arm.servos[1].set_register("torque", 1)
        with pytest.raises(ClapboardError, match="rejected the request to set its mode to 4"):
            bus.write_register(1, "mode", 4)


def test_bus_on_port_in_use_raises(tmp_path):
    with (
        DynamixelArm(tmp_path / "bus") as arm,
        closing(ServoBus(arm.path, DYNAMIXEL, BAUD)),
        pytest.raises(ClapboardError, match="is in use"),
    ):
        ServoBus(arm.path, DYNAMIXEL, BAUD)
