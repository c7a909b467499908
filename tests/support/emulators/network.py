"""Two new network namespaces, joined only by an Ethernet link with delay and loss.

The link is a pair of TAP devices and a relay, because not every kernel has netem.
"""

import fcntl
import os
import random
import select
import shutil
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pytest

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000
MAX_FRAME_BYTES = 65536


class Host(NamedTuple):
    """One network namespace. A command that starts with `command_prefix` runs in it."""

    tap_descriptor: int
    command_prefix: tuple[str, ...]


class Link:
    """Delays every frame by `delay_s`. While `loss_fraction` is set, it drops frames that contain `lossy_marker`."""

    def __init__(self, hosts, delay_s, lossy_marker):
        self.hosts, self.loss_fraction, self.dropped_count = hosts, 0.0, 0
        self.stopping = threading.Event()
        self._delay_s, self._lossy_marker = delay_s, lossy_marker

    def relay_frames(self):
        descriptors, generator, queue = [host.tap_descriptor for host in self.hosts], random.Random(0), deque()
        while not self.stopping.is_set():
            timeout_s = max(0, queue[0][0] - time.monotonic()) if queue else 0.05
            for descriptor in select.select(descriptors, [], [], timeout_s)[0]:
                frame = os.read(descriptor, MAX_FRAME_BYTES)
                if self._lossy_marker in frame and generator.random() < self.loss_fraction:
                    self.dropped_count += 1
                else:
                    queue.append((time.monotonic() + self._delay_s, sum(descriptors) - descriptor, frame))
            while queue and queue[0][0] <= time.monotonic():
                os.write(*queue.popleft()[1:])


def _create_host(stack, address):
    """Move the calling thread into a new namespace that has `address`, and return it."""
    os.unshare(os.CLONE_NEWNET)
    namespace_file = stack.enter_context(open("/proc/thread-self/ns/net", "rb"))  # noqa: PTH123, SIM115
    tap_file = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: PTH123, SIM115
    fcntl.ioctl(tap_file, TUNSETIFF, struct.pack("16sH22x", b"tap0", IFF_TAP | IFF_NO_PI))
    commands = f"link set lo up\naddress add {address}/24 dev tap0\nlink set tap0 up\nroute add default dev tap0\n"
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    return Host(tap_file.fileno(), ("nsenter", f"--net=/proc/{os.getpid()}/fd/{namespace_file.fileno()}"))


@contextmanager
def open_link(delay_s, lossy_marker):
    """Yield a Link between two new hosts. Skips the test without the privilege to create them."""
    if not (hasattr(os, "unshare") and shutil.which("ip") and shutil.which("nsenter")):
        pytest.skip("network namespaces need Linux, iproute2 and nsenter")
    with ExitStack() as stack:
        try:
            with ThreadPoolExecutor(1) as executor:
                hosts = [executor.submit(_create_host, stack, f"192.0.2.{index}").result() for index in (1, 2)]
        except OSError as error:
            pytest.skip(f"a network namespace cannot be created: {error}")
        link = Link(hosts, delay_s, lossy_marker)
        thread = threading.Thread(target=link.relay_frames)
        thread.start()
        stack.callback(thread.join)
        stack.callback(link.stopping.set)
        yield link
