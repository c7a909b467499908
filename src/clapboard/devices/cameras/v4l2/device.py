"""The V4L2 system calls for one capture device, on the structures of the `videodev2` library."""

import ctypes
import os
import select
from contextlib import suppress
from fcntl import ioctl
from itertools import count
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple

import videodev2 as v4l2

# `videodev2` gives request numbers as signed integers.
_REQUEST_MASK = 0xFFFF_FFFF


class PixelFormat(NamedTuple):
    """The layout of the frames that a device delivers."""

    fourcc: int
    width: int
    height: int
    stride_bytes: int


class KernelBuffer(NamedTuple):
    """A copy of one dequeued buffer."""

    data: bytes
    # On the driver's clock, which is usually the monotonic one.
    driver_ns: int
    # The driver also counts the frames for which it had no free buffer.
    sequence_number: int
    has_error: bool


class _Plane(ctypes.Structure):
    """The kernel's `v4l2_plane`. That of `videodev2` is too small on 64-bit systems, and misplaces `data_offset`."""

    _fields_ = (
        ("bytesused", ctypes.c_uint32),
        ("length", ctypes.c_uint32),
        ("mem_offset", ctypes.c_ulong),
        ("data_offset", ctypes.c_uint32),
        ("reserved", ctypes.c_uint32 * 11),
    )


class V4l2Device:
    """An open V4L2 device file. Each method raises OSError with the kernel's errno."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._mappings: list[mmap] = []
        capability = v4l2.v4l2_capability()
        # Any other kind of file rejects the request, and then lists no formats.
        with suppress(OSError):
            self._send_request(v4l2.VIDIOC_QUERYCAP, capability)
        # Many CSI cameras have only the multi-planar interface. Every supported format uses one plane of it.
        self._is_multiplanar = bool(capability.device_caps & v4l2.V4L2_CAP_VIDEO_CAPTURE_MPLANE)
        self._buffer_type = (
            v4l2.V4L2_BUF_TYPE_VIDEO_CAPTURE_MPLANE if self._is_multiplanar else v4l2.V4L2_BUF_TYPE_VIDEO_CAPTURE
        )

    def close(self) -> None:
        """Unmap the buffers and close the file, which also stops the stream."""
        for mapping in self._mappings:
            mapping.close()
        os.close(self._descriptor)

    def list_fourccs(self) -> list[int]:
        """Return the pixel formats that the device can capture. The list is empty for any other kind of file."""
        fourccs = []
        # The enumeration ends with an error.
        with suppress(OSError):
            for index in count():
                description = v4l2.v4l2_fmtdesc(index=index, type=self._buffer_type)
                fourccs.append(self._send_request(v4l2.VIDIOC_ENUM_FMT, description).pixelformat)
        return fourccs

    def set_format(self, fourcc: int, width: int, height: int) -> PixelFormat:
        """Request a format, and return the nearest one, which the driver has applied."""
        request = v4l2.v4l2_format(type=self._buffer_type)
        pixels = request.fmt.pix_mp if self._is_multiplanar else request.fmt.pix
        pixels.pixelformat, pixels.width, pixels.height = fourcc, width, height
        self._send_request(v4l2.VIDIOC_S_FMT, request)
        stride_bytes = (pixels.plane_fmt[0] if self._is_multiplanar else pixels).bytesperline
        return PixelFormat(pixels.pixelformat, pixels.width, pixels.height, stride_bytes)

    def set_frame_rate(self, fps: int) -> float:
        """Request `fps`, and return the rate that the driver has applied, or 0 if it reports none."""
        request = v4l2.v4l2_streamparm(type=self._buffer_type)
        period = request.parm.capture.timeperframe
        period.numerator, period.denominator = 1, fps
        self._send_request(v4l2.VIDIOC_S_PARM, request)
        return float(period.denominator / period.numerator) if period.numerator else 0.0

    def set_control(self, control_id: int, value: int) -> int:
        """Request `value` for a control, and return the value that the camera then reports."""
        self._send_request(v4l2.VIDIOC_S_CTRL, v4l2.v4l2_control(id=control_id, value=value))
        return int(self._send_request(v4l2.VIDIOC_G_CTRL, v4l2.v4l2_control(id=control_id)).value)

    def start_stream(self, buffer_count: int) -> None:
        """Map and queue about `buffer_count` buffers, as the driver allows, and start capturing."""
        request = v4l2.v4l2_requestbuffers(count=buffer_count, type=self._buffer_type, memory=v4l2.V4L2_MEMORY_MMAP)
        for index in range(self._send_request(v4l2.VIDIOC_REQBUFS, request).count):
            buffer = self._send_request(v4l2.VIDIOC_QUERYBUF, self._build_buffer_request(index))
            plane = self._get_plane(buffer)
            offset = plane.mem_offset if self._is_multiplanar else plane.m.offset
            self._mappings.append(mmap(self._descriptor, plane.length, offset=offset))
            self._send_request(v4l2.VIDIOC_QBUF, buffer)
        self._send_request(v4l2.VIDIOC_STREAMON, ctypes.c_int(self._buffer_type))

    def read_buffer(self, timeout_s: float) -> KernelBuffer | None:
        """Return the oldest filled buffer, or None if there is none within `timeout_s`."""
        if not select.select([self._descriptor], [], [], timeout_s)[0]:
            return None
        buffer = self._send_request(v4l2.VIDIOC_DQBUF, self._build_buffer_request())
        plane = self._get_plane(buffer)
        result = KernelBuffer(
            data=self._mappings[buffer.index][plane.data_offset if self._is_multiplanar else 0 : plane.bytesused],
            driver_ns=buffer.timestamp.tv_sec * 10**9 + buffer.timestamp.tv_usec * 1000,
            sequence_number=buffer.sequence,
            has_error=bool(buffer.flags & v4l2.V4L2_BUF_FLAG_ERROR),
        )
        self._send_request(v4l2.VIDIOC_QBUF, self._build_buffer_request(buffer.index))
        return result

    def _send_request(self, request_number: int, argument: Any) -> Any:
        """Run an ioctl, and return `argument`, which the kernel has updated in place."""
        ioctl(self._descriptor, request_number & _REQUEST_MASK, argument)
        return argument

    def _build_buffer_request(self, index: int = 0) -> Any:
        buffer = v4l2.v4l2_buffer(index=index, type=self._buffer_type, memory=v4l2.V4L2_MEMORY_MMAP)
        if self._is_multiplanar:
            buffer.length, buffer.m.planes = 1, ctypes.cast(ctypes.pointer(_Plane()), ctypes.POINTER(v4l2.v4l2_plane))
        return buffer

    def _get_plane(self, buffer: Any) -> Any:
        """Return the structure that has the `length` and `bytesused` of the memory of `buffer`."""
        return ctypes.cast(buffer.m.planes, ctypes.POINTER(_Plane))[0] if self._is_multiplanar else buffer
