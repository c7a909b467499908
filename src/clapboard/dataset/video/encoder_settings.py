"""The encoder settings for each kind of camera, and the `info` block that describes them in a dataset."""

import math
from dataclasses import dataclass
from typing import Any

from clapboard.dataset.lerobot.layout import normalize_fps
from clapboard.dataset.model import CameraShape, Codec
from clapboard.dataset.video.pixel_levels import DEFAULT_DEPTH_INFO

# LeRobot's default. A random read decodes at most two frames.
KEYFRAME_INTERVAL = 2
# LeRobot's defaults for SVT-AV1.
AV1_CRF = 30
AV1_PRESET = 12

# x264 takes most of an export's time. These options change its `superfast` preset: they turn off what costs much and
# gains little when every second frame is a keyframe, and keep 4x4 intra prediction, which matters then.
_X264_PARAMETERS = (
    "bframes=0:scenecut=0:weightp=0:subme=0:partitions=none:8x8dct=0",
    # CAVLC output is 10% larger than CABAC's, and is much faster to encode and to decode.
    "cabac=0",
    # A keyframe predicts a second frame, and a chroma sample covers four pixels, so both are quantized more finely.
    "ipratio=1.6:deadzone-intra=9:chroma-qp-offset=-3",
    # At these quantizers, deblocking gains 0.25 dB for an eighth of the encoding time, and also slows every read.
    "no-deblock=1:deadzone-inter=14",
    # The headers are the same at every quantizer, so that videos can be concatenated.
    "stitchable=1",
)
_X265_LOSSLESS_PARAMETERS = "lossless=1:bframes=0:open-gop=0:pools=none:frame-threads=1:info=0:log-level=none"

# Without tags, browsers assume the BT.709 matrix from 720 lines up. The pixels are limited-range BT.601, made from
# sRGB, whose primaries are those of BT.709.
_COLOR_TAGS = {"colorspace": "smpte170m", "color_range": "tv", "color_primaries": "bt709", "color_trc": "iec61966-2-1"}

DEFAULT_QUANTIZER = 26
# Pairs of (maximum detail, quantizer). Detailed images mask more error. x264's rate control applies the same rule, but
# it analyzes every frame, which takes 25% longer than measuring the first frame of each clip.
QUANTIZERS_BY_DETAIL = ((3.3, 24), (9.0, DEFAULT_QUANTIZER), (13.0, 27), (math.inf, 28))


@dataclass(frozen=True)
class EncoderSettings:
    """The settings of one FFmpeg encoder. All use one thread, which makes the output deterministic, and no B-frames."""

    codec: str
    library: str
    pixel_format: str
    crf: int | None
    preset: str | int
    extra_options: dict[str, str]

    @property
    def options(self) -> dict[str, str]:
        """The options to pass to FFmpeg."""
        quality_options = {} if self.crf is None else {"crf": str(self.crf)}
        color_options = _COLOR_TAGS if self.pixel_format == "yuv420p" else {}
        common_options = {"g": str(KEYFRAME_INTERVAL), "preset": str(self.preset)}
        return common_options | quality_options | color_options | self.extra_options


def select_encoder(shape: CameraShape, codec: Codec, detail: float | None = None) -> EncoderSettings:
    """Return the settings for a camera: lossless HEVC if it is depth, and otherwise those of `codec`.

    `detail` selects the H.264 quantizer. It is the mean absolute horizontal luma gradient plus the vertical one, at
    half resolution. None selects `DEFAULT_QUANTIZER`.
    """
    if shape.depth:
        options = {"x265-params": _X265_LOSSLESS_PARAMETERS}
        return EncoderSettings("hevc", "libx265", "gray12le", None, "ultrafast", options)
    if codec == "av1":
        return EncoderSettings("av1", "libsvtav1", "yuv420p", AV1_CRF, AV1_PRESET, {"svtav1-params": "lp=1"})
    quantizer = DEFAULT_QUANTIZER
    if detail is not None:
        quantizer = next(value for max_detail, value in QUANTIZERS_BY_DETAIL if detail <= max_detail)
    options = {"tune": "psnr", "x264-params": ":".join([f"qp={quantizer}", *_X264_PARAMETERS])}
    return EncoderSettings("h264", "libx264", "yuv420p", None, "superfast", options)


def build_video_info(shape: CameraShape, fps: float, codec: Codec) -> dict[str, Any]:
    """Return a camera's `info` block for info.json. LeRobot's editing tools configure their encoder from it."""
    encoder = select_encoder(shape, codec)
    info = {
        "video.height": shape.height,
        "video.width": shape.width,
        "video.codec": encoder.codec,
        "video.pix_fmt": encoder.pixel_format,
        "video.fps": normalize_fps(fps),
        "video.channels": 1 if shape.depth else 3,
        "has_audio": False,
        "video.g": KEYFRAME_INTERVAL,
        "video.crf": encoder.crf,
        "video.preset": encoder.preset,
        "video.fast_decode": 0,
        "video.video_backend": "pyav",
        "video.extra_options": dict(encoder.extra_options),
        "is_depth_map": shape.depth,
    }
    return {**info, **DEFAULT_DEPTH_INFO} if shape.depth else info
