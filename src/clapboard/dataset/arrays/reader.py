"""Reads the arrays in any tool's HDF5 and npz files. Nothing is ever unpickled."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from clapboard.common.arrays import Floats32, Pixels
from clapboard.common.files.identity import FileIdentity
from clapboard.dataset.errors import translate_read_errors
from clapboard.dataset.model import MAX_CHANNEL_COUNT
from clapboard.dataset.video.clips import FileClip
from clapboard.dataset.video.pixel_levels import MM_PER_M

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
NPZ_SUFFIX = ".npz"
# The limit on what is read at once: one numeric array of an episode, or one image.
MAX_READ_BYTES = 1 << 30
_IMAGE_NAME_PATTERN = re.compile(r"image|_rgb$")


@dataclass(frozen=True)
class StoredArray:
    """The header of the array `name` in the HDF5 or npz file at `path`. Its data is read on demand."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # The array's HDF5 attribute "names".
    value_names: tuple[str, ...] = ()

    @property
    def is_pickled(self) -> bool:
        """Whether reading it would require unpickling. HDF5 stores object arrays without pickle."""
        return self.dtype.hasobject and is_npz(self.path)

    @property
    def holds_encoded_images(self) -> bool:
        """For a camera's array: whether each row is a JPEG or PNG file instead of pixels."""
        return len(self.shape) <= 2

    @property
    def holds_color_pixels(self) -> bool:
        """Whether it is uint8 [rows, height, width, 3], or that with the channels first."""
        return self.dtype == np.uint8 and len(self.shape) == 4 and 3 in (self.shape[1], self.shape[3])

    def read_all(self) -> NDArray[Any]:
        """Return the whole array."""
        with _translate_array_errors(self.path):
            self._validate_read_size(self.shape)
            identity = FileIdentity.from_path(self.path)
            if is_npz(self.path):
                with _open_npz(self.path, identity).open(f"{self.name}.npy") as member:
                    return np.asarray(npy.read_array(member, allow_pickle=False))
            return np.asarray(_open_hdf5(self.path, identity)[self.name][()])

    def iter_rows(self, start: int, stop: int) -> Iterator[Any]:
        """Yield rows `start` to `stop - 1`. Only an npz array in Fortran order is loaded whole."""
        with _translate_array_errors(self.path):
            self._validate_read_size(self.shape[1:])
            identity = FileIdentity.from_path(self.path)
            if not is_npz(self.path):
                array = _open_hdf5(self.path, identity)[self.name]
                yield from (array[row] for row in range(start, stop))
                return
            member, data_offset, is_fortran_order = _open_npz_member(self.path, identity, self.name)
            if is_fortran_order:
                yield from self.read_all()[start:stop]
                return
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            for row in range(start, stop):
                member.seek(data_offset + row * row_bytes)
                yield np.frombuffer(member.read(row_bytes), self.dtype).reshape(self.shape[1:])

    def _validate_read_size(self, shape: tuple[int, ...]) -> None:
        if math.prod(shape) * self.dtype.itemsize > MAX_READ_BYTES:
            raise ValueError(f"{self.name} has the shape {list(self.shape)}, which is over 1 GiB to read at once")


@dataclass(frozen=True)
class StoredEpisode:
    """The arrays and attributes of one episode in an HDF5 or npz file."""

    # Names the episode in messages: the file's path, and the group if the file holds several episodes.
    label: str
    arrays: dict[str, StoredArray]
    # HDF5 attributes, scalar arrays and text arrays, as built-in Python values.
    attributes: dict[str, Any]
    # In robomimic's layout, the names of the lists under `mask` that contain the episode. None in other layouts.
    masks: tuple[str, ...] | None = None


def is_npz(path: Path) -> bool:
    """Return whether `path` has the npz suffix, in any case."""
    return path.suffix.lower() == NPZ_SUFFIX


def read_stored_episodes(path: Path) -> list[StoredEpisode]:
    """Return one episode per HDF5 group under "episodes" or robomimic's "data", or else the whole file as one."""
    with _translate_array_errors(path):
        if is_npz(path):
            return [_build_stored_episode(str(path), _list_npz_arrays(path), {})]
        file = _open_hdf5(path, FileIdentity.from_path(path))
        if demos := _read_robomimic_episodes(path, file):
            return demos
        groups = {f"{path}:{name}": group for name, group in file["episodes"].items()} if "episodes" in file else {}
        return [
            _build_stored_episode(label, _list_hdf5_arrays(path, group), {**file.attrs, **group.attrs})
            for label, group in (groups or {str(path): file}).items()
        ]


def _read_robomimic_episodes(path: Path, file: Any) -> list[StoredEpisode]:
    """Return an episode for each group with actions under `data` in the h5py `file`, such as `data/demo_0`."""
    data, masks_by_demo = file.get("data"), defaultdict(list)
    demos = {name: group for name, group in _list_subgroups(data).items() if "actions" in group}
    if demos and "mask" in _list_subgroups(file):
        for mask_name, array in _list_hdf5_arrays(path, file["mask"]).items():
            for name in _convert_to_builtin(array.read_all().reshape(-1)):
                masks_by_demo[name].append(mask_name)
    attributes = {**file.attrs, **data.attrs} if demos else {}
    return [
        replace(
            _build_stored_episode(f"{path}:{name}", _list_hdf5_arrays(path, group), {**attributes, **group.attrs}),
            masks=tuple(masks_by_demo[name]),
        )
        for name, group in demos.items()
    ]


def _list_subgroups(item: Any) -> dict[str, Any]:
    """Return the groups directly under the h5py `item`, which may also be an array or None."""
    return {name: child for name, child in item.items() if hasattr(child, "items")} if hasattr(item, "items") else {}


def _build_stored_episode(label: str, arrays: dict[str, StoredArray], attributes: dict[str, Any]) -> StoredEpisode:
    """Return the episode, with its scalar and text arrays moved from `arrays` to `attributes`."""
    for name, array in list(arrays.items()):
        is_text = array.dtype.kind in "SUO" and len(array.shape) == 1 and not _IMAGE_NAME_PATTERN.search(name)
        if not array.is_pickled and (not array.shape or is_text):
            attributes[name] = arrays.pop(name).read_all()
    return StoredEpisode(label, arrays, {name: _convert_to_builtin(value) for name, value in attributes.items()})


def _convert_to_builtin(value: Any) -> Any:
    """Recursively convert NumPy values to built-in ones, and bytes to str."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list):
        return [_convert_to_builtin(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _list_hdf5_arrays(path: Path, group: Any) -> dict[str, StoredArray]:
    """Return every array under the h5py `group`, by its path relative to that group."""
    arrays = {}

    def add_array(name: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            names = _convert_to_builtin(item.attrs.get("names"))
            value_names = tuple(map(str, names)) if isinstance(names, list) else ()
            arrays[name] = StoredArray(path, item.name, item.shape, np.dtype(item.dtype.str), value_names)

    group.visititems(add_array)
    return arrays


def _list_npz_arrays(path: Path) -> dict[str, StoredArray]:
    archive, arrays = _open_npz(path, FileIdentity.from_path(path)), {}
    for name in (name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")):
        with archive.open(f"{name}.npy") as member:
            header = _read_npy_header(member)
        arrays[name] = StoredArray(path, name, header.shape, header.dtype)
    return arrays


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]


def _read_npy_header(member: IO[bytes]) -> _NpyHeader:
    read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    return _NpyHeader(*read_header(member))


@contextmanager
def _translate_array_errors(path: Path) -> Iterator[None]:
    """Extend `translate_read_errors` to the errors of zipfile, zlib and h5py."""
    with translate_read_errors(path):
        try:
            yield
        except (BadZipFile, zlib.error, RuntimeError) as error:
            raise ValueError(error) from None


# The next three functions keep the latest file open. `identity` is in the cache key so that a changed file is reopened.


@lru_cache(maxsize=1)
def _open_hdf5(path: Path, identity: FileIdentity) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)


@lru_cache(maxsize=1)
def _open_npz(path: Path, identity: FileIdentity) -> ZipFile:
    return ZipFile(path)


@lru_cache(maxsize=1)
def _open_npz_member(path: Path, identity: FileIdentity, name: str) -> tuple[IO[bytes], int, bool]:
    """Return the open member of the array `name`, the offset of its data, and whether it is in Fortran order.

    A compressed member can only be read sequentially, so keeping it open lets the next row range continue from there.
    """
    member = _open_npz(path, identity).open(f"{name}.npy")
    header = _read_npy_header(member)
    return member, member.tell(), header.is_fortran_order


@dataclass(frozen=True, kw_only=True)
class ArrayClip(FileClip):
    """Images in `array`: uint8 or floats from 0 to 1, with channels first or last, or one JPEG or PNG per row."""

    array: StoredArray
    swap_red_blue: bool = False
    # Rotate the color images by 180 degrees.
    is_upside_down: bool = False

    def rgb_frames(self) -> Iterator[Pixels]:
        """Yield each row's image as uint8 [height, width, 3]."""
        for row_data in self.array.iter_rows(self.start, self.stop):
            with translate_read_errors(self.path):
                if self.array.holds_encoded_images:
                    rgb = self._decode_image(np.asarray(row_data).tobytes())
                else:
                    rgb = _convert_to_rgb(row_data)
            rgb = rgb[::-1, ::-1] if self.is_upside_down else rgb
            yield np.ascontiguousarray(rgb[..., ::-1] if self.swap_red_blue else rgb)

    def depth_frames(self) -> Iterator[Floats32]:
        """Yield each row's depth in meters, trimmed to even sides. Stored floats are meters, and integers are mm."""
        units_per_meter = np.float32(1 if self.array.dtype.kind == "f" else MM_PER_M)
        even_shape = self.shape.trim_to_even()
        for row_data in self.array.iter_rows(self.start, self.stop):
            depth_m = row_data.reshape(self.shape.height, self.shape.width).astype(np.float32) / units_per_meter
            yield np.nan_to_num(depth_m[: even_shape.height, : even_shape.width], posinf=0, neginf=0)

    def _list_decoding_parameters(self) -> list[object]:
        return ["array", self.array.name, self.swap_red_blue, self.is_upside_down]


def is_channels_last(image_shape: tuple[int, ...]) -> bool:
    """Return whether `image_shape` is [height, width] or [height, width, channels], not [channels, height, width]."""
    return len(image_shape) == 2 or image_shape[2] <= MAX_CHANNEL_COUNT


def _convert_to_rgb(image: NDArray[Any]) -> Pixels:
    """Return a gray, RGB or RGBA `image` in either channel order as uint8 [height, width, 3]."""
    image = np.atleast_3d(image) if is_channels_last(image.shape) else np.moveaxis(image, 0, -1)
    if image.dtype.kind == "f":
        if not 0 <= image.min() <= image.max() <= 1:
            raise ValueError("its images are floats outside 0 to 1, so their scale is unknown; store them as uint8")
        image = np.rint(image * 255).astype(np.uint8)
    return image[..., :3] if image.shape[2] >= 3 else np.repeat(image[..., :1], 3, axis=2)
