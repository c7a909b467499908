"""The protocol of Feetech STS servos, as used in the SO-100 and SO-101.

A packet is: FF FF, id, length, instruction or error byte, data, checksum.
"""

from clapboard.devices.servos.protocol import Register, Reply, ServoProtocol

HEADER = b"\xff\xff"
# The meaning of each bit of a reply's error byte.
ALARM_BITS = {1: "wrong voltage", 2: "angle sensor fault", 4: "overheated", 8: "overcurrent", 32: "overloaded"}
REGISTERS = {
    "model": Register(3, 2),
    "return_delay": Register(7, 1),
    "range_min": Register(9, 2),
    "range_max": Register(11, 2),
    "max_torque": Register(16, 2),
    "phase": Register(18, 1),
    "p_gain": Register(21, 1),
    "d_gain": Register(22, 1),
    "i_gain": Register(23, 1),
    "protection_current": Register(28, 2),
    "homing_offset": Register(31, 2, sign_bit=11),
    "mode": Register(33, 1),
    "overload_torque": Register(36, 1),
    "torque": Register(40, 1),
    "acceleration": Register(41, 1),
    "goal": Register(42, 2, sign_bit=15),
    "torque_limit": Register(48, 2),
    "lock": Register(55, 1),
    "position": Register(56, 2, sign_bit=15),
    "max_acceleration": Register(85, 1),
}


class FeetechProtocol(ServoProtocol):
    """Packets with an 8-bit checksum, and signed values in sign-magnitude form."""

    name = "feetech"
    registers = REGISTERS
    address_size_bytes = 1
    reply_overhead_bytes = 6
    homing_sign = -1
    is_multi_turn = False
    # Torque alone is not enough: a goal may have enabled it again, and some servos reportedly start with it enabled.
    restart_indicator_registers = ("torque", "acceleration")
    goal_may_enable_torque = True

    def build_packet(self, servo_id: int, instruction: int, parameters: bytes) -> bytes:
        body = bytes([servo_id, len(parameters) + 2, instruction]) + parameters
        return HEADER + body + bytes([~sum(body) & 0xFF])

    def parse_replies(self, received: bytes, data_size: int) -> list[Reply]:
        replies, packet_size = [], data_size + self.reply_overhead_bytes
        start = received.find(HEADER)
        while 0 <= start <= len(received) - packet_size:
            # Data can contain the header's bytes, so only the length and the checksum identify a reply.
            body = received[start + len(HEADER) : start + packet_size]
            is_valid = body[0] != 0xFF and body[1] == data_size + 2 and sum(body) & 0xFF == 0xFF
            if is_valid:
                replies.append(Reply(servo_id=body[0], error_byte=body[2], data=body[3:-1]))
            start = received.find(HEADER, start + (packet_size if is_valid else 1))
        return replies

    def encode_value(self, register: Register, value: int) -> bytes:
        if register.sign_bit is not None and value < 0:
            value = -value | 1 << register.sign_bit
        return value.to_bytes(register.size, "little")

    def decode_value(self, register: Register, data: bytes) -> int:
        value = int.from_bytes(data, "little")
        if register.sign_bit is not None and value >> register.sign_bit & 1:
            return -(value ^ 1 << register.sign_bit)
        return value

    def describe_alarm(self, error_byte: int) -> str | None:
        return ", ".join(description for bit, description in ALARM_BITS.items() if error_byte & bit) or None


FEETECH = FeetechProtocol()
