"""Decides whether the red and blue channels of a stored image array are swapped."""

from pathlib import Path

import numpy as np

from clapboard.common.arrays import Pixels
from clapboard.common.cache.disk_cache import compute_digest
from clapboard.common.files.operations import create_atomically, get_cache_directory
from clapboard.dataset.arrays.reader import ArrayClip
from clapboard.errors import ClapboardError

# Red and blue that differ by no more than this are JPEG noise in a gray image, for which the order does not matter.
_MAX_GRAY_DIFFERENCE = 8
_PREVIEW_WIDTH, _CAPTION_HEIGHT = 480, 40
_OPTIONS = ("--no-swap-red-blue", "--swap-red-blue")


def require_gray_images(clip: ArrayClip, label: str) -> None:
    """Raise ClapboardError, with a preview of both color orders, if the encoded images of `clip` have color.

    Many recorders pass RGB to `cv2.imencode`, which expects BGR, and nothing in the file shows whether one did.
    """
    for row in (len(clip) // 2, 0, len(clip) - 1):
        (rgb,) = clip.slice_rows(row, row + 1).rgb_frames()
        if np.abs(rgb[..., 0].astype(np.int16) - rgb[..., 2]).max() <= _MAX_GRAY_DIFFERENCE:
            continue
        try:
            hint = f"{_write_preview(rgb, clip)} shows both readings. "
        except OSError:
            hint = ""
        raise ClapboardError(
            f"{label} stores '{clip.array.name}' as JPEG or PNG files, and does not say whether its recorder swapped "
            "red and blue, as those that pass RGB to OpenCV do.",
            f"{hint}Add {' or '.join(_OPTIONS)}, whichever gives the true colors.",
        )


def _write_preview(rgb: Pixels, clip: ArrayClip) -> Path:
    """Write `rgb` beside its swapped copy, each under the option that selects it, and return the PNG's path."""
    import cv2

    height = int(np.clip(_PREVIEW_WIDTH * rgb.shape[0] // rgb.shape[1], 1, 2 * _PREVIEW_WIDTH))
    resized, panels = cv2.resize(rgb, (_PREVIEW_WIDTH, height), interpolation=cv2.INTER_AREA), []
    for option, bgr in zip(_OPTIONS, (resized[..., ::-1], resized), strict=True):
        caption = np.zeros((_CAPTION_HEIGHT, _PREVIEW_WIDTH, 3), np.uint8)
        cv2.putText(caption, option, (10, _CAPTION_HEIGHT - 12), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 255, 255), 2)
        panels.append(np.vstack([caption, bgr]))
    path = get_cache_directory("previews") / f"colors-{compute_digest(str(clip.path.resolve()))[:8]}.png"
    with create_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".png", np.hstack(panels))[1].tobytes())
    return path
