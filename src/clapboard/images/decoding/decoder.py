"""Decode image messages of any supported format."""

from typing import cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from clapboard.images.decoding.ffmpeg import convert_av_frame, convert_packet_frame, open_decoder
from clapboard.images.decoding.h26x import PacketDecoder
from clapboard.images.decoding.raw import decode_raw_image
from clapboard.images.decoding.rvl import decode_rvl
from clapboard.images.geometry import Geometry
from clapboard.images.headers import PACKET_CODECS, ImageHeader, UnreadableImageError, parse_image_header
from clapboard.images.image import Array, DepthImage, Image, RgbImage
from clapboard.messages.image_header import DEPTH_HEADER, JPEG_END
from clapboard.messages.streams import ImageMessage


class ImageDecoder:
    """Decodes the messages of one topic. H.264 and H.265 are stateful, and need every message in order."""

    def __init__(self, is_depth: bool = False, jpeg_downscale_log2: int = 0) -> None:
        """`is_depth` reads mono16 as millimeters. JPEGs are shrunk by 2 ** `jpeg_downscale_log2`, which is 0 to 3."""
        self._is_depth = is_depth
        self._jpeg_downscale_log2 = jpeg_downscale_log2
        self._contexts_by_codec: dict[str, VideoCodecContext] = {}
        self._packet_decoder: PacketDecoder | None = None
        self._packet_count = 0

    def decode_message(self, message: ImageMessage, header: ImageHeader | None = None) -> Image:
        """Return the image in `message`, or raise `UnreadableImageError`. Pass `header` if it is already parsed."""
        header = header or parse_image_header(message)
        if header.codec == "raw":
            return decode_raw_image(message, header.encoding, header.is_depth or self._is_depth)
        if header.codec in PACKET_CODECS:
            return self._decode_video_packet(bytes(message.data), header)
        data = memoryview(message.data)[header.offset :]
        image: Image
        if header.codec == "rvl":
            image = DepthImage(decode_rvl(data, header.width, header.height))
        else:
            image = convert_av_frame(self._decode_image_file(data, header.codec), header.encoding, self._is_depth)
        if header.offset and header.encoding == "32fc1":
            return DepthImage(_convert_inverse_depth(image.pixels, message))
        if header.is_red_blue_swapped:
            width, height = image.size
            return RgbImage(image.to_rgb(Geometry((0, 0, width, height), 0, width, height)), is_bgr=True)
        return image

    def _decode_image_file(self, data: memoryview, codec: str) -> av.VideoFrame:
        """Decode the bytes of a JPEG, PNG, TIFF, WebP or BMP file with the FFmpeg decoder `codec`."""
        is_jpeg = codec == "mjpeg"
        if codec not in self._contexts_by_codec:
            # Xvid's inverse DCT is as accurate as the default, and makes decoding about 14% faster.
            options = {"idct": "xvid", "lowres": str(self._jpeg_downscale_log2)} if is_jpeg else {}
            self._contexts_by_codec[codec] = open_decoder(codec, **options)
        # Zeros are valid JPEG data, so zero padding would hide a truncation.
        content = bytes(data).rstrip(b"\0") if is_jpeg and data[-2:] != JPEG_END else data
        try:
            # Packet(content) would borrow the bytes, without the padding that FFmpeg's decoders read into.
            packet = av.Packet(len(content))
            packet.update(cast(bytes, content))
            # Otherwise FFmpeg treats a PNG as a difference, and adds the previous image to it.
            packet.is_keyframe = True
            (frame,) = self._contexts_by_codec[codec].decode(packet)
        except (av.FFmpegError, ValueError):
            del self._contexts_by_codec[codec]
            format_name = "JPEG" if is_jpeg else codec.upper()
            raise UnreadableImageError(f"A {format_name} image of {len(data)} bytes is corrupt.") from None
        return frame

    def _decode_video_packet(self, data: bytes, header: ImageHeader) -> Image:
        self._packet_decoder = self._packet_decoder or PacketDecoder(header.codec)
        self._packet_count += 1
        frames = self._packet_decoder.decode_packet(data, self._packet_count)
        if not frames:
            raise UnreadableImageError("This video packet gives no image yet: decoding starts at a keyframe.")
        return convert_packet_frame(frames[-1], header.encoding)


def _convert_inverse_depth(inverse_depth: Array, message: ImageMessage) -> Array:
    """Convert compressedDepth's quantized inverse depth to meters, with the parameters in the header of `message`."""
    _, gain, offset = DEPTH_HEADER.unpack_from(message.data)
    with np.errstate(all="ignore"):
        return np.where(inverse_depth > 0, np.float32(gain) / (inverse_depth - np.float32(offset)), np.float32(0))
