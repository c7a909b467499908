"""Servo buses emulated behind pseudo-terminals. The wire formats are implemented independently of the driver's."""

import json
import os
import random
import select
import threading
import tty
from typing import ClassVar

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
TICKS_PER_TURN = 4096
WRITE, SYNC_READ, SYNC_WRITE = 0x03, 0x82, 0x83
# The bit of a Feetech servo's error byte that reports an overload.
OVERLOAD_ERROR = 32
# Fragments of both protocols' headers.
NOISE_PATTERNS = [b"\xff", b"\xff\xff", b"\x00\xff\xff\xfd", b"\xff\xff\xfd\x00\x01"]


class PseudoTerminal:
    """A pseudo-terminal whose link at `path` exists only while it is plugged in, like those in /dev/serial/by-id."""

    def __init__(self, path):
        self.path = path
        self.master = None

    def plug(self):
        self.master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.path.symlink_to(os.ttyname(self._slave))

    def unplug(self):
        if self.master is not None:
            self.path.unlink()
            os.close(self.master)
            os.close(self._slave)
            self.master = None

    def __enter__(self):
        self.plug()
        return self

    def __exit__(self, *_):
        self.unplug()


class Servo:
    """A servo that reaches its goal instantly while its torque is enabled.

    `angle` is the shaft's position in ticks, and `position` is that value with the homing offset applied.
    """

    # (address, size) by name.
    REGISTERS: ClassVar[dict[str, tuple[int, int]]]

    def __init__(self, angle):
        self.angle, self.error_byte = angle, 0
        self.memory = bytearray(256)
        self.set_register("range_max", TICKS_PER_TURN - 1)
        # A stale goal, far from every pose in the tests, so that enabling the torque without a new goal is detected.
        self.set_register("goal", 7)
        self.max_jump_ticks = 0
        # The address of each write request.
        self.writes = []

    def get_register(self, name):
        address, size = self.REGISTERS[name]
        return self.decode_value(name, int.from_bytes(self.memory[address : address + size], "little"))

    def set_register(self, name, value):
        address, size = self.REGISTERS[name]
        self.memory[address : address + size] = self.encode_value(name, value).to_bytes(size, "little")

    def restart(self, sag_ticks, torque=0):
        """Emulate a power loss in which the joint moves by `sag_ticks`. The RAM and the turn count are reset."""
        ram_address = self.REGISTERS["torque"][0]
        self.memory[ram_address:] = bytes(len(self.memory) - ram_address)
        self.move_to((self.position + sag_ticks) % TICKS_PER_TURN)
        self.set_register("torque", torque)
        self.set_register("goal", self.position if torque else 0)

    def read_memory(self, address, size):
        self.set_register("position", self.position)
        return bytes(self.memory[address : address + size])

    def write_memory(self, address, data):
        """Execute a write request, and return its error byte."""
        self.memory[address : address + len(data)] = data
        self.writes.append(address)
        if self.get_register("torque"):
            jump_ticks = self.get_register("goal") - self.position
            self.max_jump_ticks = max(self.max_jump_ticks, abs(jump_ticks))
            self.angle += jump_ticks
        return 0


class FeetechServo(Servo):
    REGISTERS: ClassVar = {
        "model": (3, 2),
        "range_min": (9, 2),
        "range_max": (11, 2),
        "max_torque": (16, 2),
        "phase": (18, 1),
        "p_gain": (21, 1),
        "homing_offset": (31, 2),
        "mode": (33, 1),
        "torque": (40, 1),
        "goal": (42, 2),
        "position": (56, 2),
    }
    STS3215_MODEL_NUMBER = 777

    def __init__(self, angle):
        super().__init__(angle)
        self.set_register("model", self.STS3215_MODEL_NUMBER)

    @property
    def position(self):
        return (self.angle - self.get_register("homing_offset")) % TICKS_PER_TURN

    def move_to(self, position):
        self.angle = position + self.get_register("homing_offset")

    def encode_value(self, name, value):
        return value if value >= 0 else self._get_sign_mask(name) - value

    def decode_value(self, name, value):
        sign_mask = self._get_sign_mask(name)
        return value if value < sign_mask else sign_mask - value

    def write_memory(self, address, data):
        # The worst case is assumed: writing a goal enables the torque.
        if address == self.REGISTERS["goal"][0]:
            self.set_register("torque", 1)
        return super().write_memory(address, data)

    @staticmethod
    def _get_sign_mask(name):
        return 1 << 11 if name == "homing_offset" else 1 << 15


class DynamixelServo(Servo):
    REGISTERS: ClassVar = {
        "drive_mode": (10, 1),
        "mode": (11, 1),
        "homing_offset": (20, 4),
        "range_max": (48, 4),
        "range_min": (52, 4),
        "torque": (64, 1),
        "p_gain": (84, 2),
        "goal": (116, 4),
        "position": (132, 4),
    }
    ACCESS_ERROR = 7

    @property
    def position(self):
        return self.angle + self.get_register("homing_offset")

    def move_to(self, position):
        self.angle = position - self.get_register("homing_offset")

    def encode_value(self, name, value):
        return value % 2**32

    def decode_value(self, name, value):
        return value if value < 2**31 else value - 2**32

    def write_memory(self, address, data):
        # The EEPROM, which ends at the torque register, is read-only while the torque is enabled.
        if address < self.REGISTERS["torque"][0] and self.get_register("torque"):
            return self.ACCESS_ERROR
        return super().write_memory(address, data)


class EmulatedArm(PseudoTerminal):
    """A bus of `count` servos with ids from 1. Each `*_probability` is that of one kind of fault per reply."""

    def __init__(
        self,
        path,
        count=6,
        loss_probability=0.0,
        bit_flip_probability=0.0,
        split_probability=0.0,
        noise_probability=0.0,
    ):
        super().__init__(path)
        self.servos = {servo_id: self.SERVO_CLASS(2000 + 10 * servo_id) for servo_id in range(1, count + 1)}
        self.loss_probability, self.bit_flip_probability = loss_probability, bit_flip_probability
        self.split_probability, self.noise_probability = split_probability, noise_probability
        self.is_powered, self.reply_delay_s = True, 0.0
        self.request_count = 0
        # One function for each upcoming sync read. The arm has no power until the last has run.
        self._power_loss_steps = []
        self._random = random.Random(0)
        self._unplugged_event = threading.Event()

    @property
    def positions(self):
        return [servo.position for servo in self.servos.values()]

    @property
    def torques(self):
        return [servo.get_register("torque") for servo in self.servos.values()]

    def move_to(self, positions):
        for servo, position in zip(self.servos.values(), positions, strict=True):
            servo.move_to(position)

    def interrupt_power(self, servo_ids=None, sag_ticks=-300, missed_read_count=0, torque=0):
        """Restart `servo_ids`, or all servos, after leaving the next `missed_read_count` sync reads unanswered."""

        def restart_servos():
            for servo_id in servo_ids or self.servos:
                self.servos[servo_id].restart(sag_ticks, torque)

        self._power_loss_steps = [*[lambda: None] * missed_read_count, restart_servos]

    def calibrate(self, path, seed=0, joints=JOINTS):
        """Store ranges of about 1000 to 3000 ticks in the servos, and write LeRobot's file for them to `path`.

        Each `seed` gives another calibration. Returns the file's content.
        """
        calibration = {}
        for joint, (servo_id, servo) in zip(joints, self.servos.items(), strict=True):
            position = servo.position
            registers = {
                "homing_offset": 97 * servo_id - 300 + seed,
                "range_min": 1000 - seed,
                "range_max": 3000 + servo_id,
            }
            for name, value in registers.items():
                servo.set_register(name, value)
            servo.move_to(position)
            calibration[joint] = {"id": servo_id, "drive_mode": 0, **registers}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(calibration, indent=4))
        return calibration

    def plug(self):
        super().plug()
        self._unplugged_event.clear()
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)
        self._thread.start()

    def unplug(self):
        self._unplugged_event.set()
        self._thread.join()
        super().unplug()

    def _serve_requests(self):
        buffer = b""
        while not self._unplugged_event.is_set():
            if select.select([self.master], [], [], 0.02)[0]:
                buffer += os.read(self.master, 4096)
                while buffer:
                    request, consumed_size = self.parse_request(buffer)
                    if not consumed_size:
                        break
                    buffer = buffer[consumed_size:]
                    if request:
                        self._handle_request(*request)

    def _handle_request(self, servo_id, instruction, parameters):
        if instruction == SYNC_READ and self._power_loss_steps:
            self._power_loss_steps.pop(0)()
            self.is_powered = not self._power_loss_steps
        if self.is_powered:
            self._send_replies(self._execute_request(servo_id, instruction, parameters))
            self.request_count += 1

    def _execute_request(self, servo_id, instruction, parameters):
        """Return the replies, each as (servo id, error byte, data)."""
        width = self.ADDRESS_SIZE_BYTES
        address, size = (int.from_bytes(parameters[offset : offset + width], "little") for offset in (0, width))
        entries = parameters[2 * width :]
        if instruction == SYNC_WRITE:
            for offset in range(0, len(entries), size + 1):
                self.servos[entries[offset]].write_memory(address, entries[offset + 1 : offset + 1 + size])
            return []
        replies = []
        for target_id in entries if instruction == SYNC_READ else [servo_id]:
            if (servo := self.servos.get(target_id)) is None:
                continue
            if instruction == WRITE:
                replies.append((target_id, servo.write_memory(address, parameters[width:]) | servo.error_byte, b""))
            else:
                replies.append((target_id, servo.error_byte, servo.read_memory(address, size)))
        return replies

    def _send_replies(self, replies):
        """Write `replies` to the port, with the configured faults."""
        output = b""
        if self.reply_delay_s:
            self._unplugged_event.wait(self.reply_delay_s)
        for reply in replies:
            packet = bytearray(self.build_reply(*reply))
            if self._random.random() < self.bit_flip_probability:
                packet[self._random.randrange(len(packet))] ^= 1 << self._random.randrange(8)
            if self._random.random() < self.noise_probability:
                output += self._random.choice(NOISE_PATTERNS)
            if self._random.random() >= self.loss_probability:
                output += packet
            if self._random.random() < self.split_probability:
                os.write(self.master, output[:-3])
                output = output[-3:]
                self._unplugged_event.wait(0.0005)
        os.write(self.master, output)


class FeetechArm(EmulatedArm):
    SERVO_CLASS, ADDRESS_SIZE_BYTES = FeetechServo, 1

    @staticmethod
    def build_reply(servo_id, error_byte, data):
        body = [servo_id, len(data) + 2, error_byte, *data]
        return bytes([255, 255, *body, 255 - sum(body) % 256])

    def parse_request(self, buffer):
        """Return (servo id, instruction, parameters) or None, and how many bytes of `buffer` were consumed."""
        if len(buffer) < 6:
            return None, 0
        packet_size = 4 + buffer[3]
        if buffer[:2] != b"\xff\xff" or buffer[3] < 2:
            return None, 1
        if len(buffer) < packet_size:
            return None, 0
        request = (buffer[2], buffer[4], buffer[5 : packet_size - 1])
        # A request has the same framing as a reply.
        return (request, packet_size) if self.build_reply(*request) == buffer[:packet_size] else (None, 1)


class DynamixelArm(EmulatedArm):
    SERVO_CLASS, ADDRESS_SIZE_BYTES = DynamixelServo, 2

    @staticmethod
    def build_packet(servo_id, body):
        stuffed = bytearray()
        for index, byte in enumerate(body):
            stuffed += bytes([byte, 0xFD] if body[max(index - 2, 0) : index + 1] == b"\xff\xff\xfd" else [byte])
        packet = bytes([255, 255, 253, 0, servo_id, *(len(stuffed) + 2).to_bytes(2, "little"), *stuffed])
        crc = 0
        for byte in packet:
            crc ^= byte << 8
            for _ in range(8):
                crc = crc << 1 ^ (0x18005 if crc & 0x8000 else 0)
        return packet + crc.to_bytes(2, "little")

    @classmethod
    def build_reply(cls, servo_id, error_byte, data):
        return cls.build_packet(servo_id, bytes([0x55, error_byte, *data]))

    def parse_request(self, buffer):
        """Return (servo id, instruction, parameters) or None, and how many bytes of `buffer` were consumed."""
        if len(buffer) < 10:
            return None, 0
        packet_size = 7 + int.from_bytes(buffer[5:7], "little")
        if buffer[:4] != b"\xff\xff\xfd\x00":
            return None, 1
        if len(buffer) < packet_size:
            return None, 0
        servo_id, body = buffer[4], buffer[7 : packet_size - 2].replace(b"\xff\xff\xfd\xfd", b"\xff\xff\xfd")
        if self.build_packet(servo_id, body) != buffer[:packet_size]:
            return None, 1
        return (servo_id, body[0], body[1:]), packet_size
