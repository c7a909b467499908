"""Build image messages in every format, record them as streams, and encode and read back videos."""

import struct
from fractions import Fraction

import av
import cv2
import numpy as np

from clapboard.dataset.model import CameraShape
from clapboard.export.encoding.jobs import VideoJob, encode_videos
from clapboard.images.convert import read_output_shape
from clapboard.images.decoding.decoder import ImageDecoder
from clapboard.images.geometry import compute_geometry
from clapboard.images.image import allocate_yuv
from clapboard.images.recorded_clip import build_recorded_clip
from clapboard.messages.streams import ImageMessage
from clapboard.recording.reader import open_recording
from clapboard.rig.features import Camera
from tests.support.bags import BagBuilder, encode_jpeg, make_numbered_image, read_image_number

QUADRANT_COLORS = np.array([[(230, 20, 20), (20, 200, 40)], [(30, 40, 220), (240, 230, 120)]], np.uint8)
RECORDED_RATE_HZ = 30


def make_quadrant_image(width=64, height=48):
    """Return an RGB image of QUADRANT_COLORS, which reveals any channel swap, flip or wrong color matrix."""
    return cv2.resize(QUADRANT_COLORS, (width, height), interpolation=cv2.INTER_NEAREST)


def sample_quadrant_colors(image):
    """Return the pixel at the center of each quadrant, as a 2x2 grid of signed integers."""
    height, width = image.shape[:2]
    return image[np.ix_([height // 4, 3 * height // 4], [width // 4, 3 * width // 4])].astype(int)


def make_camera(**settings):
    """Return a rig camera on the topic /cam."""
    return Camera(topic="/cam", **settings)


def make_raw_message(encoding, pixels, padding_bytes=0, is_big_endian=False, height=None):
    """Return an uncompressed message, with `padding_bytes` after each row. Semi-planar data needs its `height`."""
    ordered = pixels.byteswap() if is_big_endian else pixels
    rows = np.ascontiguousarray(ordered).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, ((0, 0), (0, padding_bytes)), constant_values=77)
    size = pixels.shape[1], height or len(pixels)
    return ImageMessage(encoding, rows.tobytes(), False, *size, rows.shape[1], is_big_endian)


def make_compressed_message(label, data):
    """Return a compressed message whose `format` field is `label`."""
    return ImageMessage(label, bytes(data), True)


def encode_image_file(suffix, pixels, *opencv_options):
    """Return the bytes of RGB or single-channel `pixels` in the file format that `suffix` names."""
    return cv2.imencode(suffix, pixels[..., ::-1] if pixels.ndim == 3 else pixels, opencv_options)[1].tobytes()


def make_numbered_jpegs(count, **size):
    """Return `count` JPEG messages, each showing its own index."""
    images = (make_numbered_image(index % 256, **size) for index in range(count))
    return [make_compressed_message("jpeg", encode_jpeg(image)) for image in images]


def encode_rvl(depth):
    """Return `depth` as compressedDepth's RVL data with its size header. This is a plain scalar implementation."""
    values = depth.astype(np.int16).ravel().tolist()
    integers, previous_value, start = [], 0, 0
    while start < len(values):
        nonzero_start = next((index for index in range(start, len(values)) if values[index]), len(values))
        end = next((index for index in range(nonzero_start, len(values)) if not values[index]), len(values))
        integers += [nonzero_start - start, end - nonzero_start]
        for value in values[nonzero_start:end]:
            difference = value - previous_value
            integers.append(2 * difference if difference >= 0 else -2 * difference - 1)
            previous_value = value
        start = end
    nibbles = ""
    for integer in integers:
        *lower_digits, highest_digit = reversed(f"{integer:o}")
        nibbles += "".join(f"{int(digit) + 8:x}" for digit in lower_digits) + highest_digit
    words = [int(nibbles[offset : offset + 8].ljust(8, "0"), 16) for offset in range(0, len(nibbles), 8)]
    return struct.pack(f"<II{len(words)}I", depth.shape[1], depth.shape[0], *words)


def encode_video_packets(codec, images, parameters="keyint=10:bframes=0", colorspace="ITU601"):
    """Encode `images` as "h264" or "h265". Return the messages in decoding order, and each one's index in `images`."""
    library = {"h264": "x264", "h265": "x265"}[codec]
    encoder = av.CodecContext.create(f"lib{library}", "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, RECORDED_RATE_HZ), 1
    logging_parameters = ":log-level=none:pools=none" if codec == "h265" else ""
    encoder.options = {"crf": "15", f"{library}-params": f"{parameters}:scenecut=0{logging_parameters}"}
    if colorspace == "ITU709":
        encoder.colorspace = 1
    packets = []
    for index, rgb in enumerate(images):
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(format="yuv420p", dst_colorspace=colorspace)
        frame.pts = index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    return [make_compressed_message(codec, packet) for packet in packets], [packet.pts for packet in packets]


def decode_yuv(message, camera=None):
    """Return `message` as the planar 4:2:0 frame that the video encoder receives."""
    image = ImageDecoder().decode_message(message)
    geometry = compute_geometry(camera, *image.size)
    yuv = allocate_yuv(geometry)
    image.write_yuv(geometry, yuv)
    return yuv


def record_stream(directory, messages, topic="/cam", display_indexes=None):
    """Write `messages` to a recording and return its stream. With `display_indexes`, stamps are in display order."""
    bag = BagBuilder()
    for index, message in enumerate(messages):
        if message.is_compressed:
            type_name, fields = "sensor_msgs/msg/CompressedImage", {"format": message.encoding}
        else:
            type_name = "sensor_msgs/msg/Image"
            fields = {key: getattr(message, key) for key in ("encoding", "width", "height", "step")}
            fields["is_bigendian"] = int(message.is_big_endian)
        fields["data"] = message.data
        offset_s = (display_indexes[index] - index) / RECORDED_RATE_HZ if display_indexes else 0.0
        bag.add_stamped_message(topic, type_name, index / RECORDED_RATE_HZ, fields, stamp_offset_s=offset_s)
    return open_recording(bag.write_recording(directory)).get_image_stream(topic)


def make_video_job(stream, camera=None, frame_indexes=None, codec="h264", fps=30):
    """Return the job that encodes `frame_indexes` of `stream`, by default all of them."""
    shape = read_output_shape(stream, camera)
    frame_indexes = np.arange(len(stream.refs)) if frame_indexes is None else np.array(frame_indexes)
    clip = build_recorded_clip(stream, camera, frame_indexes)
    return VideoJob(clip, CameraShape(shape.width, shape.height, shape.is_depth), fps, codec)


def encode_stream(directory, stream, camera=None, **job_options):
    """Encode `stream` into `directory` in this process, and return the `EncodedVideo`."""
    return encode_videos([make_video_job(stream, camera, **job_options)], directory / "videos", worker_count=1)[0]


def read_video(path):
    """Return every frame of the video at `path` as RGB."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def read_frame_numbers(path):
    """Return the number that each frame shows in a video of `make_numbered_image` frames."""
    return [read_image_number(rgb) for rgb in read_video(path)]
