"""Lists the connected devices from /sys and /dev. Only `find_servos` opens a device."""

import os
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from clapboard.devices.servos.bus import ServoBus
from clapboard.devices.servos.dynamixel import DYNAMIXEL
from clapboard.devices.servos.feetech import FEETECH

# Five PCsensor models and one VEC model.
PEDAL_USB_IDS = ("0c45:7403", "0c45:7404", "413d:2107", "1a86:e026", "3553:b001", "05f3:00ff")
# KEY_A and BTN_0. A pedal's keyboard interface has one of them; its mouse and media interfaces have neither.
PEDAL_KEY_CODES = (30, 256)
# The (protocol, baud) pairs of the supported arms, in the order in which they are tried.
SERVO_BUS_SETTINGS = ((FEETECH, 1_000_000), (DYNAMIXEL, 1_000_000), (DYNAMIXEL, 57_600))


@dataclass(frozen=True)
class SystemPaths:
    """The mount points of the device and sysfs file systems."""

    dev: Path = Path("/dev")
    sys: Path = Path("/sys")


DEFAULT_SYSTEM_PATHS = SystemPaths()


@dataclass(frozen=True)
class DeviceInfo:
    """A device that is connected to this computer."""

    # The most stable path: the by-id link, or the by-path link if two devices have the same id.
    path: Path
    # The kernel's device file, such as /dev/video0, whose number can change between boots.
    kernel_path: Path
    name: str
    # Whether the current user may open the device.
    is_accessible: bool
    # "vendor:product". This and the next two fields are None for a device that is not on USB.
    usb_id: str | None
    usb_bus: int | None
    usb_mbit_s: float | None


@dataclass(frozen=True)
class ServoBusInfo:
    """The servos that respond on a serial port, and the protocol and baud rate that they use."""

    protocol: str
    baud: int
    ids: tuple[int, ...]


def find_cameras(system_paths: SystemPaths = DEFAULT_SYSTEM_PATHS) -> list[DeviceInfo]:
    """Return the first video device of each camera. A camera's further devices carry only metadata."""
    entries = _list_sysfs_entries(system_paths, "video4linux", "video*")
    entries = [entry for entry in entries if _read_attribute(entry / "index") in ("", "0")]
    return _describe_devices(entries, system_paths.dev, system_paths.dev / "v4l", os.R_OK | os.W_OK)


def find_serial_ports(system_paths: SystemPaths = DEFAULT_SYSTEM_PATHS) -> list[DeviceInfo]:
    """Return the USB serial ports."""
    entries = _list_sysfs_entries(system_paths, "tty", "ttyACM*") + _list_sysfs_entries(system_paths, "tty", "ttyUSB*")
    return _describe_devices(entries, system_paths.dev, system_paths.dev / "serial", os.R_OK | os.W_OK)


def find_pedals(system_paths: SystemPaths = DEFAULT_SYSTEM_PATHS) -> list[DeviceInfo]:
    """Return the keyboard pedals in PEDAL_USB_IDS, including inaccessible ones. Real keyboards are never returned."""
    entries = [entry for entry in _list_sysfs_entries(system_paths, "input", "event*") if _is_pedal(entry)]
    return _describe_devices(entries, system_paths.dev / "input", system_paths.dev / "input", os.R_OK)


def find_servos(port: Path, ids: Iterable[int] = range(1, 9)) -> ServoBusInfo | None:
    """Probe `port` for the servos `ids` with each of SERVO_BUS_SETTINGS, and return the first that gets a reply.

    It only reads from servos. If none responds, it returns None after about 2.5 s.
    """
    requested_ids = list(ids)
    for protocol, baud in SERVO_BUS_SETTINGS:
        with closing(ServoBus(port, protocol, baud)) as bus:
            # Few attempts at first, because every absent id costs a timeout with every setting.
            if responding_ids := bus.find_responding_ids(requested_ids, attempt_count=2):
                responding_ids += bus.find_responding_ids(set(requested_ids) - set(responding_ids))
                return ServoBusInfo(protocol.name, baud, tuple(sorted(responding_ids)))
    return None


def _list_sysfs_entries(system_paths: SystemPaths, device_class: str, pattern: str) -> list[Path]:
    """Return the entries of /sys/class/`device_class` that match `pattern`, with video2 before video10."""
    entries = (system_paths.sys / "class" / device_class).glob(pattern)
    return sorted(entries, key=lambda entry: (len(entry.name), entry.name))


def _is_pedal(entry: Path) -> bool:
    if _read_usb_id(_find_usb_directory(entry)) not in PEDAL_USB_IDS:
        return False
    # A bitmap with one bit per key code, as hexadecimal 64-bit words with the most significant first.
    words = re.findall("[0-9a-f]+", _read_attribute(entry / "device/capabilities/key"))
    key_bitmap = int("0" + "".join(word.zfill(16) for word in words), 16)
    return any(key_bitmap >> code & 1 for code in PEDAL_KEY_CODES)


def _describe_devices(
    entries: list[Path], device_directory: Path, link_directory: Path, access_mode: int
) -> list[DeviceInfo]:
    """Describe sysfs `entries` whose device files are in `device_directory` and udev links in `link_directory`."""
    usb_directories = [_find_usb_directory(entry) for entry in entries]
    identities = {usb: (_read_usb_id(usb), _read_attribute(usb / "serial")) for usb in usb_directories if usb}
    devices = []
    for entry, usb in zip(entries, usb_directories, strict=True):
        kernel_path = device_directory / entry.name
        has_duplicate_id = usb is not None and list(identities.values()).count(identities[usb]) > 1
        product, bus, speed = (_read_attribute(usb / key) if usb else "" for key in ("product", "busnum", "speed"))
        devices.append(
            DeviceInfo(
                path=_find_stable_path(kernel_path, link_directory, has_duplicate_id),
                kernel_path=kernel_path,
                name=product or _read_attribute(entry / "name") or entry.name,
                is_accessible=os.access(kernel_path, access_mode),
                usb_id=_read_usb_id(usb),
                usb_bus=int(bus) if bus else None,
                usb_mbit_s=float(speed) if speed[:1].isdigit() else None,
            )
        )
    return devices


def _find_stable_path(kernel_path: Path, link_directory: Path, has_duplicate_id: bool) -> Path:
    """Return the udev link to `kernel_path` that identifies the device across boots, or `kernel_path` if none does."""
    subdirectories = ("by-path",) if has_duplicate_id else ("by-id", "by-path")
    links = (link for name in subdirectories for link in sorted((link_directory / name).glob("*")))
    return next((link for link in links if link.resolve() == kernel_path.resolve()), kernel_path)


def _find_usb_directory(entry: Path) -> Path | None:
    """Return the sysfs directory of the USB device that `entry` belongs to, or None if it is not on USB."""
    return next((parent for parent in entry.resolve().parents if (parent / "idVendor").is_file()), None)


def _read_usb_id(usb_directory: Path | None) -> str | None:
    if usb_directory is None:
        return None
    return f"{_read_attribute(usb_directory / 'idVendor')}:{_read_attribute(usb_directory / 'idProduct')}"


def _read_attribute(path: Path) -> str:
    """Return the text of a sysfs attribute. It is empty if the file is missing, as it is after an unplug."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
