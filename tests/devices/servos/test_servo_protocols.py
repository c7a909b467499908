"""Packets compared with those of the vendors' SDKs, which also validate the emulators that other tests depend on."""

import dynamixel_sdk
import pytest
import scservo_sdk
from hypothesis import given
from hypothesis import strategies as st

from clapboard.devices.servos.dynamixel import DYNAMIXEL
from clapboard.devices.servos.feetech import FEETECH
from clapboard.devices.servos.protocol import Reply
from tests.support.emulators.servos import OVERLOAD_ERROR, DynamixelArm, FeetechArm

BOTH_PROTOCOLS = pytest.mark.parametrize(
    ("protocol", "arm_class"), [(FEETECH, FeetechArm), (DYNAMIXEL, DynamixelArm)], ids=["feetech", "dynamixel"]
)
SERVO_IDS = st.lists(st.integers(0, 252), min_size=1, max_size=12, unique=True)
# The listed values contain bytes of the header, which need byte stuffing.
DYNAMIXEL_VALUES = st.integers(-(2**31), 2**31 - 1) | st.sampled_from([0x00FDFFFF, -0x02020001, -0x02000001, -1])
REPLIES = [Reply(1, 0, b"\xff\xff"), Reply(2, 0, b"\x34\x08"), Reply(3, 0, b"\xff\x07")]


class FakeSdkPort:
    """An SDK's PortHandler that stores written packets, and returns `incoming` to reads."""

    is_using = False

    def __init__(self, incoming=b""):
        self.incoming, self.packets = list(incoming), []

    def writePort(self, packet):
        self.packets.append(bytes(packet))
        return len(packet)

    def readPort(self, length):
        data, self.incoming = self.incoming[:length], self.incoming[length:]
        return data

    def isPacketTimeout(self):
        return not self.incoming

    def clearPort(self):
        pass

    def setPacketTimeout(self, length):
        pass

    def pop_packet(self):
        """Return the last packet that was written, and release the port for the next request."""
        self.is_using = False
        return self.packets.pop()


class StuffingPacketHandler(dynamixel_sdk.Protocol2PacketHandler):
    """Sends the result of the SDK's byte stuffing. dynamixel-sdk 4.1.0 computes it, but sends the unstuffed packet."""

    def txPacket(self, port, packet):
        return super().txPacket(port, self.addStuffing(packet))


def test_feetech_sync_read_equals_documented_packet():
    request = FEETECH.build_sync_read_packet(range(1, 7), FEETECH.registers["position"])
    assert request == bytes.fromhex("FF FF FE 0A 82 38 02 01 02 03 04 05 06 26")


@given(SERVO_IDS, st.integers(-2047, 2047), st.sampled_from(["goal", "homing_offset"]))
def test_feetech_requests_equal_sdk_requests(servo_ids, value, register_name):
    port, register = FakeSdkPort(), FEETECH.registers[register_name]
    sdk = scservo_sdk.sms_sts(port)
    word = sdk.scs_toscs(value, register.sign_bit)
    sdk.readTx(servo_ids[0], register.address, 2)
    assert port.pop_packet() == FEETECH.build_read_packet(servo_ids[0], register)
    sdk.write2ByteTxOnly(servo_ids[0], register.address, word)
    assert port.pop_packet() == FEETECH.build_write_packet(servo_ids[0], register, value)
    sdk.write1ByteTxOnly(servo_ids[0], scservo_sdk.SMS_STS_TORQUE_ENABLE, 1)
    assert port.pop_packet() == FEETECH.build_write_packet(servo_ids[0], FEETECH.registers["torque"], 1)

    reader = scservo_sdk.GroupSyncRead(sdk, scservo_sdk.SMS_STS_PRESENT_POSITION_L, 2)
    writer = scservo_sdk.GroupSyncWrite(sdk, register.address, 2)
    for servo_id in servo_ids:
        reader.addParam(servo_id)
        writer.addParam(servo_id, [sdk.scs_lobyte(word), sdk.scs_hibyte(word)])
    reader.txPacket()
    assert port.pop_packet() == FEETECH.build_sync_read_packet(servo_ids, FEETECH.registers["position"])
    writer.txPacket()
    assert port.pop_packet() == FEETECH.build_sync_write_packet(dict.fromkeys(servo_ids, value), register)


@given(SERVO_IDS, DYNAMIXEL_VALUES)
def test_dynamixel_requests_equal_sdk_requests(servo_ids, value):
    port, sdk, goal = FakeSdkPort(), StuffingPacketHandler(), DYNAMIXEL.registers["goal"]
    sdk.readTx(port, servo_ids[0], 116, 4)
    assert port.pop_packet() == DYNAMIXEL.build_read_packet(servo_ids[0], goal)
    sdk.write4ByteTxOnly(port, servo_ids[0], 116, value)
    assert port.pop_packet() == DYNAMIXEL.build_write_packet(servo_ids[0], goal, value)
    sdk.write1ByteTxOnly(port, servo_ids[0], 64, 1)
    assert port.pop_packet() == DYNAMIXEL.build_write_packet(servo_ids[0], DYNAMIXEL.registers["torque"], 1)

    reader, writer = dynamixel_sdk.GroupSyncRead(port, sdk, 132, 4), dynamixel_sdk.GroupSyncWrite(port, sdk, 116, 4)
    for servo_id in servo_ids:
        reader.addParam(servo_id)
        writer.addParam(servo_id, list(value.to_bytes(4, "little", signed=True)))
    reader.txPacket()
    assert port.pop_packet() == DYNAMIXEL.build_sync_read_packet(servo_ids, DYNAMIXEL.registers["position"])
    writer.txPacket()
    assert port.pop_packet() == DYNAMIXEL.build_sync_write_packet(dict.fromkeys(servo_ids, value), goal)


@given(st.integers(0, 252), st.integers(0, 0xFFFF) | st.just(0xFFFF))
def test_feetech_reply_parses_as_in_sdk(servo_id, word):
    packet = FeetechArm.build_reply(servo_id, OVERLOAD_ERROR, word.to_bytes(2, "little"))
    sdk = scservo_sdk.sms_sts(FakeSdkPort(packet))
    sdk_value, sdk_result, sdk_error_byte = sdk.read2ByteRx(servo_id)
    [reply] = FEETECH.parse_replies(packet, 2)
    assert sdk_result == scservo_sdk.COMM_SUCCESS
    assert reply.servo_id == servo_id
    assert reply.error_byte == sdk_error_byte
    assert FEETECH.decode_value(FEETECH.registers["position"], reply.data) == sdk.scs_tohost(sdk_value, 15)


@given(st.integers(0, 252), DYNAMIXEL_VALUES)
def test_dynamixel_reply_parses_as_in_sdk(servo_id, value):
    packet = DynamixelArm.build_reply(servo_id, 0, value.to_bytes(4, "little", signed=True))
    sdk_value, sdk_result, _ = dynamixel_sdk.PacketHandler(2.0).read4ByteRx(FakeSdkPort(packet), servo_id)
    [reply] = DYNAMIXEL.parse_replies(packet, 4)
    assert sdk_result == dynamixel_sdk.COMM_SUCCESS
    assert sdk_value == value % 2**32
    assert DYNAMIXEL.decode_value(DYNAMIXEL.registers["position"], reply.data) == value


@BOTH_PROTOCOLS
def test_parse_replies_with_flipped_bit_skips_only_that_reply(protocol, arm_class):
    first, middle, last = (arm_class.build_reply(*reply) for reply in REPLIES)
    for bit_index in range(8 * len(middle)):
        corrupt = bytearray(middle)
        corrupt[bit_index // 8] ^= 1 << bit_index % 8
        assert protocol.parse_replies(first + corrupt + last, 2) == [REPLIES[0], REPLIES[2]]


@BOTH_PROTOCOLS
def test_parse_replies_with_truncated_reply_skips_only_that_reply(protocol, arm_class):
    first, middle, last = (arm_class.build_reply(*reply) for reply in REPLIES)
    for length in range(len(middle)):
        assert protocol.parse_replies(first + middle[:length] + last, 2) == [REPLIES[0], REPLIES[2]]
