"""Extracts the image from a serialized message, and detects corrupt and repeated images without decoding them."""

import base64
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clapboard.common.arrays import Bools, Ints
from clapboard.common.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from clapboard.messages.codec import CDR, JSON, ROS1, Codec, build_word_mask
from clapboard.messages.deserializer import (
    ArrayOffset,
    Buffer,
    ByteSpan,
    FieldOffset,
    FieldTree,
    MalformedMessageError,
)
from clapboard.messages.image_header import (
    JPEG_END,
    JPEG_START,
    PNG_END,
    PNG_HEADER,
    SEMI_PLANAR_ENCODINGS,
    find_png_offset,
    get_bytes_per_pixel,
    parse_jpeg_header,
)
from clapboard.messages.payload_batch import PREFIX_BYTES, AnyPayloadBatch, ByteArray, view_column
from clapboard.messages.streams import ImageMessage

# Type names without their package.
RAW_TYPE_NAMES = ("Image", "RawImage")
COMPRESSED_TYPE_NAMES = ("CompressedImage", "CompressedVideo", "FFMPEGPacket")
# The placeholder for a message that cannot be read. No decoder accepts it.
UNREADABLE_IMAGE = ImageMessage("", b"", is_compressed=True)

_RAW_SIZE_FIELDS = ("width", "height", "step")
# From the start of a PNG to the end of its width and height.
_PNG_SIZE_END_OFFSET = 24
# CDR pads a message to a multiple of four bytes.
_MAX_PADDING_BYTES = 3
# A fingerprint is computed from this many bytes of the image data, and its length.
_SAMPLE_BYTES = 32
# One odd 64-bit multiplier for each word of the sample. Fingerprints are part of stored content versions.
_FINGERPRINT_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x27D4EB2F165667C5], np.uint64
)
# A raw image is sampled at this fraction of its data: near the middle, and unlikely to be the start of a row.
_RAW_SAMPLE_NUMERATOR, _RAW_SAMPLE_DENOMINATOR = 4813, 9973


class ImageScanResult(NamedTuple):
    """One array element per scanned message."""

    is_corrupt: Bools
    # Equal for equal images, and rarely equal for different ones.
    fingerprints: NDArray[np.uint64]


def is_image_type(codec: Codec) -> bool:
    """Return whether messages of `codec` hold a raw image, a compressed image or a video packet."""
    if _get_short_type_name(codec) not in RAW_TYPE_NAMES + COMPRESSED_TYPE_NAMES:
        return False
    return codec.encoding == JSON or any(field.name == "data" for field in codec.message_type.fields)


def extract_image(codec: Codec, payload: Buffer) -> ImageMessage:
    """Return the image in the serialized message `payload`, or UNREADABLE_IMAGE if the message is malformed."""
    try:
        tree = codec.read_values(payload)
        data = base64.b64decode(tree["data"]) if isinstance(tree["data"], str) else memoryview(tree["data"]).cast("B")
        if _get_short_type_name(codec) in COMPRESSED_TYPE_NAMES:
            return ImageMessage(str(tree["format"] if "format" in tree else tree["encoding"]), data, is_compressed=True)
        if jpeg := _find_embedded_jpeg(data):
            return ImageMessage("jpeg", jpeg, is_compressed=True)
        width, height, step = (int(tree[name]) for name in _RAW_SIZE_FIELDS)
        return ImageMessage(str(tree["encoding"]), data, False, width, height, step, bool(tree.get("is_bigendian")))
    except (MalformedMessageError, KeyError, TypeError, ValueError, OverflowError):
        return UNREADABLE_IMAGE


def _find_embedded_jpeg(data: bytes | memoryview) -> bytes | None:
    """Return the JPEG that the `data` of a raw image starts with, or None if it has no complete JPEG header.

    usb_cam's `raw_mjpeg` format publishes the camera's JPEG as `yuv422`, followed by the rest of its frame buffer.
    """
    if data[: len(JPEG_START)] != JPEG_START:
        return None
    header = parse_jpeg_header(data)
    if header.scan_offset is None or not header.width:
        return None
    jpeg = bytes(data)
    end_offset = jpeg.find(JPEG_END, header.scan_offset)
    return jpeg if end_offset < 0 else jpeg[: end_offset + len(JPEG_END)]


def find_corruption(image: ImageMessage) -> str | None:
    """Return a phrase that says why `image` is corrupt, or None if its size, header and end marker are valid."""
    if not len(image.data):
        return "it is empty or unreadable"
    if not image.is_compressed:
        return _find_raw_corruption(image)
    data = bytes(image.data)
    if data.startswith(JPEG_START):
        has_end_marker = data.find(JPEG_END, parse_jpeg_header(data).metadata_end_offset) >= 0
        return None if has_end_marker else "the JPEG is truncated"
    if (png_offset := find_png_offset(data)) is not None:
        if PNG_END not in data:
            return "the PNG is truncated"
        width, height, _, _ = PNG_HEADER.unpack(
            data[png_offset : png_offset + PNG_HEADER.size].ljust(PNG_HEADER.size, b"\0")
        )
        return _find_size_error(width, height)
    if "jp" in image.encoding and not any(data[:4]):
        return f"its format is '{image.encoding}', but its data is neither JPEG nor PNG"
    return None


def scan_images(codec: Codec, payloads: AnyPayloadBatch) -> ImageScanResult:
    """Check each image in `payloads`, a non-empty batch, for corruption, and compute its fingerprint.

    A message with the same header as the first is validated from a few of its bytes. Only the others are read whole.
    """
    is_validated, fingerprints = _validate_against_first(codec, payloads)
    is_corrupt = np.zeros(len(payloads), bool)
    for index in np.flatnonzero(~is_validated).tolist():
        image = extract_image(codec, payloads.get_payload(index))
        is_corrupt[index] = find_corruption(image) is not None
        data_sizes = np.array([len(image.data)])
        offset = int(_compute_sample_offsets(data_sizes, image.is_compressed)[0])
        sample = bytes(image.data[offset : offset + _SAMPLE_BYTES]).ljust(_SAMPLE_BYTES, b"\0")
        fingerprints[index] = _compute_fingerprints(np.frombuffer(sample, np.uint8)[None], data_sizes)[0]
    return ImageScanResult(is_corrupt, fingerprints)


def _validate_against_first(codec: Codec, payloads: AnyPayloadBatch) -> tuple[Bools, NDArray[np.uint64]]:
    """Return which messages are valid by comparison with the first, and fingerprints that apply only to those.

    A message passes if it has the first one's layout and image header, a data length that fits its size, and its
    format's end marker. None passes if the first is corrupt, or its data is not the last field and in its prefix.
    """
    none_validated = np.zeros(len(payloads), bool), np.zeros(len(payloads), np.uint64)
    first_payload = payloads.get_payload(0)
    first_image = extract_image(codec, first_payload)
    if codec.encoding not in (CDR, ROS1) or find_corruption(first_image):
        return none_validated
    tree, structural_spans = codec.read_layout(first_payload)
    data = tree["data"]
    if not isinstance(data, ArrayOffset) or list(tree)[-1] != "data" or data.offset + _SAMPLE_BYTES > PREFIX_BYTES:
        return none_validated

    header_spans, end_marker = _get_format_markers(first_image, tree, data.offset)
    prefixes = payloads.read_prefixes(PREFIX_BYTES)
    # The last structural span is the length of the data, which varies between compressed images.
    mask = build_word_mask([*structural_spans[:-1], *header_spans], PREFIX_BYTES)
    words = prefixes.view(np.uint64)
    is_valid = ~((words ^ words[0]) & mask).any(axis=1)

    byte_order = data.dtype[0]
    data_sizes = view_column(prefixes, data.offset - 4, byte_order + "I").astype(np.int64)
    padding_bytes = payloads.sizes - data.offset - data_sizes
    is_valid &= (padding_bytes >= 0) & (padding_bytes <= _MAX_PADDING_BYTES) & (data_sizes >= _SAMPLE_BYTES)
    if not first_image.is_compressed:
        is_valid &= data_sizes == data.length

    sample_offsets = data.offset + _compute_sample_offsets(data_sizes, first_image.is_compressed)
    samples = payloads.read_windows(np.where(is_valid, sample_offsets, 0), _SAMPLE_BYTES)
    if end_marker:
        is_valid &= (samples[:, -len(end_marker) :] == np.frombuffer(end_marker, np.uint8)).all(axis=1)
    return is_valid, _compute_fingerprints(samples, data_sizes)


def _get_format_markers(image: ImageMessage, layout_tree: FieldTree, data_offset: int) -> tuple[list[ByteSpan], bytes]:
    """Return the spans of the message that give `image` its format or size, and the bytes that must end its data."""
    if not image.is_compressed:
        fields = [layout_tree[name] for name in _RAW_SIZE_FIELDS]
        return [(field.offset, field.offset + 4) for field in fields if isinstance(field, FieldOffset)], b""
    if image.data[: len(JPEG_START)] == JPEG_START:
        return [(data_offset, data_offset + len(JPEG_START))], JPEG_END
    if (png_offset := find_png_offset(image.data)) is not None:
        return [(data_offset + png_offset, data_offset + png_offset + _PNG_SIZE_END_OFFSET)], PNG_END
    return [], b""


def _compute_sample_offsets(data_sizes: Ints, is_compressed: bool) -> Ints:
    """Return where in each image's data its fingerprint is sampled.

    The end of compressed data depends on the whole image. The edges of a raw image are often blank.
    """
    end_offsets: Ints = np.maximum(0, data_sizes - _SAMPLE_BYTES)
    return end_offsets if is_compressed else end_offsets * _RAW_SAMPLE_NUMERATOR // _RAW_SAMPLE_DENOMINATOR


def _compute_fingerprints(samples: ByteArray, data_sizes: Ints) -> NDArray[np.uint64]:
    hashes: NDArray[np.uint64] = (samples.view(np.uint64) * _FINGERPRINT_MULTIPLIERS).sum(axis=1, dtype=np.uint64)
    return hashes + data_sizes.astype(np.uint64)


def _get_short_type_name(codec: Codec) -> str:
    """Return `RawImage` for both `foxglove_msgs/msg/RawImage` and the JSON schema name `foxglove.RawImage`."""
    return codec.type_name.rpartition("/")[2].rpartition(".")[2]


def _find_size_error(width: int, height: int) -> str | None:
    if max(width, height) > MAX_IMAGE_SIDE or width * height > MAX_IMAGE_PIXELS:
        return (
            f"{width}x{height} is over Clapboard's limit of {MAX_IMAGE_SIDE:,} pixels per side "
            f"and {MAX_IMAGE_PIXELS:,} in total"
        )
    return None if width > 0 and height > 0 else f"its size is {width}x{height}"


def _find_raw_corruption(image: ImageMessage) -> str | None:
    """Return a phrase if the uncompressed `image` has an invalid size or too few bytes, and otherwise None."""
    if size_error := _find_size_error(image.width, image.height):
        return size_error
    encoding = image.encoding.strip().lower()
    if encoding in SEMI_PLANAR_ENCODINGS:
        expected_bytes = image.width * image.height * 3 // 2
    else:
        expected_bytes = max(image.step, image.width * get_bytes_per_pixel(encoding)) * image.height
    if len(image.data) < expected_bytes:
        description = f"{image.encoding} {image.width}x{image.height}"
        return f"{description} needs {expected_bytes} bytes, and the message has {len(image.data)}"
    return None
