"""Protocol 2.0 of Dynamixel X-series servos, as used in the Koch and GELLO arms.

A packet is: FF FF FD 00, id, length (2 bytes), instruction, parameters, CRC (2 bytes).
"""

from clapboard.devices.servos.protocol import Register, Reply, ServoProtocol

HEADER_PREFIX = b"\xff\xff\xfd"
HEADER = HEADER_PREFIX + b"\x00"
# Byte stuffing: inside a packet's body, HEADER_PREFIX is sent as this.
STUFFED_PREFIX = HEADER_PREFIX + b"\xfd"
STATUS_INSTRUCTION = 0x55
HARDWARE_ALERT_BIT = 0x80
CRC_POLYNOMIAL = 0x8005
CRC_SIZE_BYTES = 2
# Offsets after the header. A reply's body starts with the instruction and the error byte.
BODY_OFFSET, REPLY_DATA_OFFSET = 3, 5
REGISTERS = {
    "model": Register(0, 2),
    "return_delay": Register(9, 1),
    "drive_mode": Register(10, 1),
    "mode": Register(11, 1),
    "homing_offset": Register(20, 4),
    "range_max": Register(48, 4),
    "range_min": Register(52, 4),
    "torque": Register(64, 1),
    "d_gain": Register(80, 2),
    "i_gain": Register(82, 2),
    "p_gain": Register(84, 2),
    "goal": Register(116, 4),
    "position": Register(132, 4),
}


def _compute_crc_table_entry(byte: int) -> int:
    crc = byte << 8
    for _ in range(8):
        crc = (crc << 1 ^ (CRC_POLYNOMIAL if crc & 0x8000 else 0)) & 0xFFFF
    return crc


_CRC_TABLE = [_compute_crc_table_entry(byte) for byte in range(256)]


def _compute_crc(data: bytes) -> bytes:
    """Return the CRC-16 of `data`, in the byte order of a packet."""
    crc = 0
    for byte in data:
        crc = (crc << 8 & 0xFFFF) ^ _CRC_TABLE[crc >> 8 ^ byte]
    return crc.to_bytes(CRC_SIZE_BYTES, "little")


class DynamixelProtocol(ServoProtocol):
    """Packets with byte stuffing and a CRC-16. Four-byte registers are signed, in two's complement."""

    name = "dynamixel"
    registers = REGISTERS
    address_size_bytes = 2
    reply_overhead_bytes = 11
    homing_sign = 1
    is_multi_turn = True
    restart_indicator_registers = ("torque",)
    goal_may_enable_torque = False

    def build_packet(self, servo_id: int, instruction: int, parameters: bytes) -> bytes:
        body = (bytes([instruction]) + parameters).replace(HEADER_PREFIX, STUFFED_PREFIX)
        packet = HEADER + bytes([servo_id]) + (len(body) + CRC_SIZE_BYTES).to_bytes(2, "little") + body
        return packet + _compute_crc(packet)

    def parse_replies(self, received: bytes, data_size: int) -> list[Reply]:
        replies = []
        # Byte stuffing keeps the header out of every body, so each split is at the start of a packet.
        for packet in received.split(HEADER)[1:]:
            crc_offset = BODY_OFFSET + int.from_bytes(packet[1:BODY_OFFSET], "little") - CRC_SIZE_BYTES
            crc = packet[crc_offset : crc_offset + CRC_SIZE_BYTES]
            if crc_offset < REPLY_DATA_OFFSET or crc != _compute_crc(HEADER + packet[:crc_offset]):
                continue
            body = packet[BODY_OFFSET:crc_offset].replace(STUFFED_PREFIX, HEADER_PREFIX)
            instruction, error_byte, data = body[0], body[1], body[2:]
            if instruction == STATUS_INSTRUCTION and (len(data) == data_size or self.is_rejection(error_byte)):
                replies.append(Reply(packet[0], error_byte, data))
        return replies

    def encode_value(self, register: Register, value: int) -> bytes:
        return value.to_bytes(register.size, "little", signed=register.size == 4)

    def decode_value(self, register: Register, data: bytes) -> int:
        return int.from_bytes(data, "little", signed=register.size == 4)

    def describe_alarm(self, error_byte: int) -> str | None:
        return "hardware error" if error_byte & HARDWARE_ALERT_BIT else None

    def is_rejection(self, error_byte: int) -> bool:
        return bool(error_byte & ~HARDWARE_ALERT_BIT)


DYNAMIXEL = DynamixelProtocol()
