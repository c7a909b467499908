"""Convert one image message to pixels, with the same geometry as export.

`camera` supplies the crop, rotation and output size. The conversions raise `UnreadableImageError` if the message gives
no image. For a live H.264 or H.265 topic, pass the same `ImageDecoder` with each message. OpenCV and FFmpeg are
imported on first use, so `read_output_shape` is cheap.
"""

from typing import TYPE_CHECKING

from clapboard.common.arrays import Floats32, Pixels
from clapboard.images.geometry import ImageShape, compute_geometry
from clapboard.images.headers import parse_image_header
from clapboard.images.stream_info import read_stream_info
from clapboard.messages.streams import ImageMessage, ImageStream

if TYPE_CHECKING:
    from clapboard.images.decoding.decoder import ImageDecoder
    from clapboard.rig.features import Camera

DEFAULT_JPEG_QUALITY = 85
_JPEG_HUFFMAN_TABLE_MARKER = b"\xff\xc4"


def read_output_shape(stream: ImageStream, camera: "Camera | None" = None) -> ImageShape:
    """Return the shape of the images of `stream` as they are exported."""
    stream_info = read_stream_info(stream)
    geometry = compute_geometry(camera, stream_info.width, stream_info.height)
    return ImageShape(geometry.width, geometry.height, stream_info.is_depth)


def decode_rgb(message: ImageMessage, camera: "Camera | None" = None, decoder: "ImageDecoder | None" = None) -> Pixels:
    """Return `message` as RGB, [height, width, 3]. Depth is rendered in false color."""
    from clapboard.images.decoding.decoder import ImageDecoder

    image = (decoder or ImageDecoder()).decode_message(message)
    return image.to_rgb(compute_geometry(camera, *image.size))


def decode_depth(message: ImageMessage, camera: "Camera | None" = None) -> Floats32:
    """Return `message` as depth, [height, width] in meters with 0 for no reading."""
    from clapboard.images.decoding.decoder import ImageDecoder

    image = ImageDecoder(is_depth=True).decode_message(message)
    return image.to_meters(compute_geometry(camera, *image.size))


def convert_to_jpeg(
    message: ImageMessage, camera: "Camera | None" = None, decoder: "ImageDecoder | None" = None
) -> bytes:
    """Return `message` as a JPEG that browsers can display. A JPEG that needs no change is not decoded."""
    header = parse_image_header(message)
    is_transformed = camera is not None and bool(camera.crop or camera.rotate or camera.resize)
    has_true_colors = not header.is_red_blue_swapped and not header.encoding.startswith("bayer")
    if header.codec == "mjpeg" and has_true_colors and not is_transformed:
        data = bytes(message.data)
        # Many USB cameras omit the Huffman tables, and not every browser supplies the default ones.
        if _JPEG_HUFFMAN_TABLE_MARKER in data:
            return data
    return encode_jpeg(decode_rgb(message, camera, decoder))


def encode_jpeg(rgb: Pixels, quality: int = DEFAULT_JPEG_QUALITY) -> bytes:
    """Encode `rgb` of shape [height, width, 3] as a JPEG, with `quality` from 0 to 100."""
    import cv2

    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
