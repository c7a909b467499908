"""The interface and the request packets that the Feetech and Dynamixel protocols have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Instruction codes.
READ, WRITE, SYNC_READ, SYNC_WRITE = 0x02, 0x03, 0x82, 0x83
BROADCAST_ID = 0xFE
# Encoder resolution.
TICKS_PER_TURN = 4096


class Register(NamedTuple):
    """A range of bytes in a servo's control table."""

    address: int
    size: int
    # Feetech stores a signed value as a magnitude, with the sign in this bit.
    sign_bit: int | None = None


class Reply(NamedTuple):
    """A status packet whose checksum is valid."""

    servo_id: int
    error_byte: int
    data: bytes


class ServoProtocol(ABC):
    """Builds request packets and parses replies for one servo family. It does no I/O."""

    name: str
    registers: Mapping[str, Register]
    # The width of an address or a size in a request.
    address_size_bytes: int
    # The length of a reply without its data.
    reply_overhead_bytes: int
    # Whether the servo adds its homing offset to its position (1) or subtracts it (-1).
    homing_sign: int
    # Whether positions continue past one turn instead of wrapping.
    is_multi_turn: bool
    # Registers in RAM that a follower's driver sets and that a power loss resets.
    restart_indicator_registers: tuple[str, ...]
    # Whether writing a goal position can enable the torque as a side effect.
    goal_may_enable_torque: bool

    @abstractmethod
    def build_packet(self, servo_id: int, instruction: int, parameters: bytes) -> bytes:
        """Return a complete request packet, with its header and checksum."""

    @abstractmethod
    def parse_replies(self, received: bytes, data_size: int) -> list[Reply]:
        """Return the valid replies in `received` to a request for `data_size` bytes.

        Noise, corrupt packets and a truncated last packet are skipped.
        """

    @abstractmethod
    def encode_value(self, register: Register, value: int) -> bytes:
        """Return `value` as `register` stores it."""

    @abstractmethod
    def decode_value(self, register: Register, data: bytes) -> int:
        """Return the value of `register`, given its bytes."""

    @abstractmethod
    def describe_alarm(self, error_byte: int) -> str | None:
        """Return the hardware fault that a reply's `error_byte` reports, or None if it reports none."""

    def is_rejection(self, error_byte: int) -> bool:
        """Return whether a reply's `error_byte` reports that the request was not executed."""
        return False

    def compute_register_span(self, names: Sequence[str]) -> Register:
        """Return the smallest contiguous range that contains all the registers `names`."""
        registers = [self.registers[name] for name in names]
        start = min(register.address for register in registers)
        return Register(start, max(register.address + register.size for register in registers) - start)

    def build_read_packet(self, servo_id: int, register: Register) -> bytes:
        """Return the request that reads `register` from one servo."""
        return self.build_packet(servo_id, READ, self._encode_fields(register.address, register.size))

    def build_write_packet(self, servo_id: int, register: Register, value: int) -> bytes:
        """Return the request that writes `value` to `register` of one servo."""
        parameters = self._encode_fields(register.address) + self.encode_value(register, value)
        return self.build_packet(servo_id, WRITE, parameters)

    def build_sync_read_packet(self, servo_ids: Sequence[int], register: Register) -> bytes:
        """Return the request that reads `register` from several servos, which reply in the order of `servo_ids`."""
        parameters = self._encode_fields(register.address, register.size) + bytes(servo_ids)
        return self.build_packet(BROADCAST_ID, SYNC_READ, parameters)

    def build_sync_write_packet(self, values_by_id: Mapping[int, int], register: Register) -> bytes:
        """Return the request that writes `register` of several servos. Servos do not reply to it."""
        entries = (bytes([servo_id]) + self.encode_value(register, value) for servo_id, value in values_by_id.items())
        parameters = self._encode_fields(register.address, register.size) + b"".join(entries)
        return self.build_packet(BROADCAST_ID, SYNC_WRITE, parameters)

    def _encode_fields(self, *values: int) -> bytes:
        """Encode addresses and sizes, each as `address_size_bytes` little-endian bytes."""
        return b"".join(value.to_bytes(self.address_size_bytes, "little") for value in values)
