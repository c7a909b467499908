"""Converts the images of a LeRobot device to the content of ROS image messages."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from clapboard.errors import ClapboardError
from clapboard.rig.devices import LeRobotDevice

# High enough that the dataset's video codec causes nearly all of the loss.
JPEG_QUALITY = 95
JPEG_ENCODING = "jpeg"
# By (channel count, dtype). As in ROS, LeRobot's integer depth is in millimeters, and its float depth in meters.
RAW_ENCODINGS = {(3, "uint8"): "rgb8", (1, "uint16"): "16UC1", (1, "float32"): "32FC1"}


class EncodedImage(NamedTuple):
    """An image and its topic. `encoding` is JPEG_ENCODING for a CompressedImage, or else that of an Image."""

    topic: str
    encoding: str
    data: bytes
    width: int
    height: int


def encode_image(device_name: str, device: LeRobotDevice, image_key: str, image: NDArray[Any]) -> EncodedImage:
    """Return the message content for `image`, which `device` returned under `image_key`."""
    height, width, channel_count = np.atleast_3d(image).shape[-3:]
    if not (encoding := RAW_ENCODINGS.get((channel_count, image.dtype.name))):
        raise ClapboardError(
            f"Its camera '{image_key or device_name}' returns {image.dtype} images of shape {image.shape}.",
            "Configure it for uint8 RGB, or for depth as uint16 or float32.",
        )
    is_depth = channel_count == 1
    topic = device.get_image_topic(device_name, image_key, is_depth)
    if is_depth or device.format == "uncompressed":
        return EncodedImage(topic, encoding, image.tobytes(), width, height)
    pixels = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return EncodedImage(topic, JPEG_ENCODING, jpeg.tobytes(), width, height)
