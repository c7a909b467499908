"""The crop, rotation and output size of a camera's images. Export and rollout both use `compute_geometry`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from clapboard.errors import ClapboardError
from clapboard.images.headers import validate_image_size

if TYPE_CHECKING:  # Worker processes import this module, and do not need pydantic.
    from clapboard.rig.features import Camera

# x, y, width and height in source pixels.
CropBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class ImageShape:
    """The size in pixels of a camera's exported images, and whether they hold depth."""

    width: int
    height: int
    is_depth: bool = False


@dataclass(frozen=True)
class Geometry:
    """Crop to `crop_box`, rotate clockwise by `rotation_deg`, then scale to `width` by `height`, which are even."""

    crop_box: CropBox
    rotation_deg: int
    width: int
    height: int


def compute_geometry(camera: "Camera | None", source_width: int, source_height: int) -> Geometry:
    """Return the transformation that `camera` specifies for source images of the given size.

    4:2:0 video needs even sides. An odd `resize` is therefore rounded down. Without `resize`, an odd crop box loses its
    last column or row, which leaves all other pixels unchanged. A `resize` equal to that trimmed size gives the same
    result, so that rollout and `--like`, which resize to a dataset's shape, reproduce that dataset's pixels.
    """
    x, y, width, height = 0, 0, source_width, source_height
    if camera and (crop := camera.crop):
        if crop.x + crop.width > source_width or crop.y + crop.height > source_height:
            raise ClapboardError(
                f"The crop of {camera.topic}, {crop.width}x{crop.height} at x={crop.x}, y={crop.y}, extends outside "
                f"its {source_width}x{source_height} images. Change 'crop' in the rig."
            )
        x, y, width, height = crop.x, crop.y, crop.width, crop.height
    rotation_deg = camera.rotate if camera else 0
    even_width, even_height = _round_down_to_even(width), _round_down_to_even(height)
    trimmed_size = (even_height, even_width) if rotation_deg % 180 else (even_width, even_height)
    if camera and (resize := camera.resize) and (resize.width, resize.height) != trimmed_size:
        output_size = validate_image_size(_round_down_to_even(resize.width), _round_down_to_even(resize.height))
        return Geometry((x, y, width, height), rotation_deg, *output_size)
    return Geometry((x, y, even_width, even_height), rotation_deg, *trimmed_size)


def _round_down_to_even(value: int) -> int:
    return value - value % 2
