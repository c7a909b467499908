"""A /dev and a /sys with USB devices in them, laid out as the kernel and udev do."""

from clapboard.devices.discovery import SystemPaths

KEYBOARD_KEY_BITMAP = "1000000000007 ff9f207ac14057ff febeffdfffefffff fffffffffffffffe"
MOUSE_KEY_BITMAP = "70000 0 0 0 0"
# The directory in /dev that has udev's links, by device class.
LINK_DIRECTORIES = {"video4linux": "v4l", "tty": "serial", "input": "input"}


class EmulatedSysfs:
    """Builds both trees under `directory`. Pass `system_paths` to the discovery functions."""

    def __init__(self, directory):
        self.system_paths = SystemPaths(directory / "dev", directory / "sys")

    def add_device(
        self, device_class, name, usb_port, usb_id, product, serial="", index=0, key_bitmap=KEYBOARD_KEY_BITMAP
    ):
        """Add interface `index` of a USB device, and return its device file.

        `device_class` is a key of LINK_DIRECTORIES, `name` is like video0, and `usb_port` is like 1-2.
        """
        dev_directory, sys_directory = self.system_paths.dev, self.system_paths.sys
        usb_directory = sys_directory / "devices/usb" / usb_port
        entry = usb_directory / f"{usb_port}:1.{index}" / device_class / name
        attributes = {
            usb_directory / "idVendor": usb_id[:4],
            usb_directory / "idProduct": usb_id[5:],
            usb_directory / "product": product,
            usb_directory / "serial": serial,
            usb_directory / "busnum": usb_port[0],
            usb_directory / "speed": 480,
            entry / "index": index,
            entry / "device/capabilities/key": key_bitmap,
        }
        for path, value in attributes.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        device_path = dev_directory / ("input" if device_class == "input" else "") / name
        link_directory = dev_directory / LINK_DIRECTORIES[device_class]
        links = {
            sys_directory / "class" / device_class / name: entry,
            link_directory / "by-id" / f"usb-{product}{serial}-{index}": device_path,
            link_directory / "by-path" / f"usb-{usb_port}-{index}": device_path,
        }
        for link, target in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        device_path.touch()
        return device_path
