"""A V4L2 camera, configured as the rig specifies, as a source of frames with wall-clock timestamps."""

import errno
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import videodev2 as v4l2

from clapboard.common.clock_pair import read_clock_pair
from clapboard.devices.cameras.capture import BUFFER_COUNT, CameraFrame, StampKind
from clapboard.devices.cameras.v4l2.device import PixelFormat, V4l2Device
from clapboard.devices.cameras.v4l2.pixel_formats import FOURCCS_BY_FORMAT, convert_to_bgr, extract_jpeg
from clapboard.devices.driver import build_open_error
from clapboard.errors import ClapboardError
from clapboard.rig.devices import CameraDevice

EXPOSURE_UNITS_PER_MS = 10
# Cameras round a control to their own step size, so a value within this fraction of the request counts as applied.
CONTROL_TOLERANCE_FRACTION = 0.05
# A driver's timestamp is plausible only if its age is in this range.
MIN_STAMP_AGE_NS, MAX_STAMP_AGE_NS = -5_000_000, 5_000_000_000
# A camera that sends nothing for this long is reopened.
FRAME_TIMEOUT_S = 3.0
# Relative to /sys.
HARDWARE_STAMPS_PARAMETER = "module/uvcvideo/parameters/hwtimestamps"
_BANDWIDTH_ADVICE = "Use MJPEG, a smaller size, or a port on another USB controller."


class _CameraControl(NamedTuple):
    """A key of the rig's camera entry, and the V4L2 controls that apply it."""

    name: str
    control_id: int
    # The control that switches the automatic mode, and its value for manual control.
    automatic_control_id: int
    manual_value: int = 0
    # Driver units per unit of the rig's value.
    scale: int = 1


_CAMERA_CONTROLS = (
    _CameraControl(
        "exposure_ms",
        v4l2.V4L2_CID_EXPOSURE_ABSOLUTE,
        v4l2.V4L2_CID_EXPOSURE_AUTO,
        v4l2.V4L2_EXPOSURE_MANUAL,
        EXPOSURE_UNITS_PER_MS,
    ),
    _CameraControl("white_balance_k", v4l2.V4L2_CID_WHITE_BALANCE_TEMPERATURE, v4l2.V4L2_CID_AUTO_WHITE_BALANCE),
    _CameraControl("focus", v4l2.V4L2_CID_FOCUS_ABSOLUTE, v4l2.V4L2_CID_FOCUS_AUTO),
    _CameraControl("gain", v4l2.V4L2_CID_GAIN, v4l2.V4L2_CID_AUTOGAIN),
)


def are_hardware_stamps_enabled(sys_directory: Path = Path("/sys")) -> bool:
    """Return whether the uvcvideo driver derives timestamps from the camera's own clock."""
    parameter_path = sys_directory / HARDWARE_STAMPS_PARAMETER
    return parameter_path.is_file() and parameter_path.read_text().strip() in ("1", "Y")


class V4l2Source:
    """The V4L2 device at `path`, configured as `camera` specifies. Raises ClapboardError if that is not possible."""

    def __init__(self, path: Path, camera: CameraDevice) -> None:
        self._path, self._camera = path, camera
        # The clock of the driver's timestamps: "monotonic", "wall" or "none". It is None before the first frame.
        self._driver_clock: str | None = None
        self.stamp_kind: StampKind = "kernel"
        # The values that the camera reports, by the rig's key.
        self.actual_settings: dict[str, float] = {}
        # A description of each setting that the camera did not apply.
        self.setting_errors: list[str] = []
        try:
            self._device = V4l2Device(path)
        except OSError as error:
            raise build_open_error(path, error.errno, "video") from None
        try:
            # In this order, because setting the format can reset the rate and the controls.
            self._pixel_format = self._set_format()
            self._set_rate_and_controls()
            self._device.start_stream(BUFFER_COUNT)
        except OSError as error:
            self.close()
            raise self._build_start_error(error) from None
        except ClapboardError:
            self.close()
            raise

    def close(self) -> None:
        """Release the device."""
        self._device.close()

    def capture_frame(self) -> CameraFrame | None:
        """Block until the next frame, and return it, or None if it is corrupt or its timestamp is implausible.

        Raises ClapboardError after FRAME_TIMEOUT_S, and OSError if the camera is unplugged.
        """
        buffer = self._device.read_buffer(FRAME_TIMEOUT_S)
        if buffer is None:
            if self._driver_clock is None:
                raise ClapboardError(f"{self._path} started, but sends no frames.", _BANDWIDTH_ADVICE)
            raise ClapboardError(f"{self._path} stopped sending frames. Plug it in again.")
        # A buffer with an error may also lack its timestamp, so it must not decide the driver's clock.
        if buffer.has_error or (stamp_ns := self._convert_to_wall_clock(buffer.driver_ns)) is None:
            return None
        camera = self._camera
        data = (extract_jpeg if camera.format == "mjpeg" else convert_to_bgr)(buffer.data, self._pixel_format)
        return CameraFrame(stamp_ns, data, camera.width, camera.height, buffer.sequence_number) if data else None

    def _set_format(self) -> PixelFormat:
        """Apply the first suitable pixel format that has the configured size. Raises ClapboardError if none has."""
        camera, available_fourccs = self._camera, self._device.list_fourccs()
        if not available_fourccs:
            raise ClapboardError(
                f"{self._path} provides no video. It may be a camera's metadata device: choose a path in "
                "/dev/v4l/by-id that ends in index0."
            )
        nearest_sizes = []
        for fourcc in (fourcc for fourcc in FOURCCS_BY_FORMAT[camera.format] if fourcc in available_fourccs):
            applied = self._device.set_format(fourcc, camera.width, camera.height)
            if applied[:3] == (fourcc, camera.width, camera.height):
                return applied
            nearest_sizes.append(f"{applied.width}x{applied.height}")
        if nearest_sizes:
            raise ClapboardError(
                f"{self._path} has no {camera.width}x{camera.height} mode; its nearest is {nearest_sizes[0]}. "
                "Set 'width' and 'height' to a mode that it has."
            )
        if camera.format == "mjpeg":
            raise ClapboardError(f"{self._path} has no MJPEG mode. Set 'format: uncompressed'.")
        names = ", ".join(fourcc.to_bytes(4, "little").decode(errors="replace") for fourcc in available_fourccs)
        raise ClapboardError(f"{self._path} has no supported pixel format, only {names}. Use its maker's ROS driver.")

    def _set_rate_and_controls(self) -> None:
        """Apply `fps` and each control that the rig specifies, and record which of them the camera did not apply."""
        requested_values: dict[str, float] = {"fps": self._camera.fps}
        # The driver rejects a setting that the camera lacks, which then has no actual value.
        with suppress(OSError):
            self.actual_settings["fps"] = self._device.set_frame_rate(self._camera.fps)
        for control in _CAMERA_CONTROLS:
            if (requested := getattr(self._camera, control.name)) is None:
                continue
            requested_values[control.name] = requested
            with suppress(OSError):
                self._device.set_control(control.automatic_control_id, control.manual_value)
            with suppress(OSError):
                applied_units = self._device.set_control(control.control_id, round(requested * control.scale))
                self.actual_settings[control.name] = applied_units / control.scale
        for name, requested in requested_values.items():
            if (actual := self.actual_settings.get(name)) is None:
                self.setting_errors.append(f"{name} cannot be set")
            elif abs(actual - requested) > CONTROL_TOLERANCE_FRACTION * max(requested, 1):
                self.setting_errors.append(f"{name} is {actual:g}, not {requested:g}")

    def _build_start_error(self, error: OSError) -> ClapboardError:
        if error.errno == errno.ENOSPC:
            return ClapboardError(f"{self._path} does not start: USB bandwidth has run out.", _BANDWIDTH_ADVICE)
        if error.errno in (errno.EBUSY, errno.ENODEV):
            return build_open_error(self._path, error.errno, "video")
        return ClapboardError(f"{self._path} does not start ({error.strerror}). Plug it in again.")

    def _convert_to_wall_clock(self, driver_ns: int) -> int | None:
        """Return the driver's timestamp on the wall clock, or None if it is implausible.

        If the first frame's timestamp fits neither the monotonic nor the wall clock, all frames get their arrival time.
        """
        monotonic_ns, wall_ns = read_clock_pair()
        ages_ns = {"monotonic": monotonic_ns - driver_ns, "wall": wall_ns - driver_ns}
        plausible = [clock for clock, age_ns in ages_ns.items() if MIN_STAMP_AGE_NS <= age_ns <= MAX_STAMP_AGE_NS]
        # Decided once per connection, because a measured latency is valid for only one kind of timestamp.
        if self._driver_clock is None:
            if plausible and driver_ns:
                self._driver_clock = plausible[0]
                self.stamp_kind = "camera" if are_hardware_stamps_enabled() else "kernel"
            else:
                self._driver_clock, self.stamp_kind = "none", "arrival"
        if self._driver_clock == "none":
            return wall_ns
        return wall_ns - ages_ns[self._driver_clock] if self._driver_clock in plausible else None
