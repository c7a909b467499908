"""Emulated cameras: video files, and a V4L2 device at the level of its system calls."""

import errno
import mmap
import os
import queue
import time
from fractions import Fraction

import av
import cv2
import numpy as np
import videodev2 as v4l2

DEFAULT_SIZE = (64, 48)
_REQUEST_NAMES = [name for name in dir(v4l2) if name.startswith("VIDIOC_")]


def build_test_image(index, size=DEFAULT_SIZE):
    """Return a red BGR image of `size` (width, height) with a white column whose position encodes `index`."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 2] = 200
    pixels[:, index % width] = 255
    return pixels


def build_test_jpeg(index, size=DEFAULT_SIZE):
    """Return `build_test_image(index, size)` as JPEG bytes."""
    return cv2.imencode(".jpg", build_test_image(index, size))[1].tobytes()


def write_mjpeg(path, jpegs, size=DEFAULT_SIZE):
    """Write a 30 fps video whose packets are exactly the bytes in `jpegs`, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mjpeg", rate=30)
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = *size, "yuvj420p"
        for index, data in enumerate(jpegs):
            packet = av.Packet(data)
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, index, index, Fraction(1, 30)
            container.mux(packet)
    return path


class V4l2Emulator:
    """A camera of DEFAULT_SIZE without a focus control, whose `handle_ioctl` and `map_buffer` replace the system calls.

    Its device file is the FIFO `path`, which is readable while a frame is queued.
    """

    BUFFER_BYTES = 4 * mmap.PAGESIZE
    MAX_EXPOSURE = 200

    def __init__(self, path):
        self.path = path
        self.fourccs = [v4l2.V4L2_PIX_FMT_YUYV, v4l2.V4L2_PIX_FMT_MJPEG]
        self.stride_bytes = 0
        self.start_errno = None
        self.controls = {
            v4l2.V4L2_CID_EXPOSURE_AUTO: v4l2.V4L2_EXPOSURE_APERTURE_PRIORITY,
            v4l2.V4L2_CID_EXPOSURE_ABSOLUTE: 156,
            v4l2.V4L2_CID_AUTO_WHITE_BALANCE: 1,
            v4l2.V4L2_CID_WHITE_BALANCE_TEMPERATURE: 4000,
        }
        os.mkfifo(path)
        self._fifo = path.open("r+b", buffering=0)
        self._frames, self._mappings, self._queued_indexes = queue.SimpleQueue(), {}, []
        self._sequence_number = -1

    def send_frame(self, data, stamp_ns=None, has_error=False, skipped_count=0):
        """Queue one buffer. `stamp_ns` defaults to now on the monotonic clock, which the kernel uses."""
        self._sequence_number += 1 + skipped_count
        self._frames.put(
            (data, time.monotonic_ns() if stamp_ns is None else stamp_ns, self._sequence_number, has_error)
        )
        self._fifo.write(b"x")

    def unplug(self):
        """Make the next read fail."""
        self.send_frame(None)

    def map_buffer(self, descriptor, length, offset):
        mapping = self._mappings[offset // self.BUFFER_BYTES] = mmap.mmap(-1, length)
        return mapping

    def handle_ioctl(self, descriptor, request_number, argument):
        request_name = next(name for name in _REQUEST_NAMES if getattr(v4l2, name) % 2**32 == request_number)
        match request_name.removeprefix("VIDIOC_"):
            case "ENUM_FMT":
                _require(argument.index < len(self.fourccs), errno.EINVAL)
                argument.pixelformat = self.fourccs[argument.index]
            case "S_FMT":
                argument.fmt.pix.width, argument.fmt.pix.height = DEFAULT_SIZE
                argument.fmt.pix.bytesperline = self.stride_bytes
            case "S_CTRL":
                _require(argument.id in self.controls, errno.EINVAL)
                if argument.id == v4l2.V4L2_CID_EXPOSURE_ABSOLUTE:
                    _require(self.controls[v4l2.V4L2_CID_EXPOSURE_AUTO] == v4l2.V4L2_EXPOSURE_MANUAL, errno.EACCES)
                    argument.value = min(argument.value, self.MAX_EXPOSURE)
                self.controls[argument.id] = argument.value
            case "G_CTRL":
                argument.value = self.controls[argument.id]
            case "REQBUFS":
                argument.count, self._queued_indexes = 2, []
            case "QUERYBUF":
                argument.length, argument.m.offset = self.BUFFER_BYTES, argument.index * self.BUFFER_BYTES
            case "QBUF":
                self._queued_indexes.append(argument.index)
            case "STREAMON":
                _require(not self.start_errno, self.start_errno)
            case "DQBUF":
                self._fill_buffer(argument)

    def _fill_buffer(self, buffer):
        self._fifo.read(1)
        data, stamp_ns, buffer.sequence, has_error = self._frames.get()
        _require(data is not None, errno.ENODEV)
        buffer.index, buffer.bytesused = self._queued_indexes.pop(0), len(data)
        buffer.flags = v4l2.V4L2_BUF_FLAG_ERROR if has_error else 0
        buffer.timestamp.tv_sec, buffer.timestamp.tv_usec = divmod(stamp_ns // 1000, 10**6)
        self._mappings[buffer.index][: len(data)] = data


def _require(condition, error_number):
    if not condition:
        raise OSError(error_number, os.strerror(error_number))
