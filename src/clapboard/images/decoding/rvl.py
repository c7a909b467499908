"""Decode RVL, the run-length and variable-length code of compressedDepth (Wilson, 2017).

The data is a sequence of variable-length integers. Each is a series of nibbles with three value bits, least
significant first, and a continuation bit. The integers repeat one pattern: the number of zero pixels, the number of
nonzero pixels, then the zigzag-encoded difference of each nonzero pixel from the previous one.
"""

import numpy as np
from numpy.typing import NDArray

from clapboard.images.headers import UnreadableImageError

# An integer has at most 32 bits.
_MAX_NIBBLES_PER_INTEGER = 11
# An upper bound for the worst case: six nibbles for a difference, and two run lengths.
_MAX_BYTES_PER_PIXEL = 4
_CONTINUATION_BIT = 0b1000
_VALUE_MASK = 0b0111


def decode_rvl(data: bytes | memoryview, width: int, height: int) -> NDArray[np.uint16]:
    """Return the [height, width] values that `data` encodes, or raise `UnreadableImageError` if it is corrupt."""
    pixel_count = width * height
    integers = _decode_integers(data[: _MAX_BYTES_PER_PIXEL * pixel_count + 8])
    # Each run's position depends on the previous run's length, so this loop cannot be vectorized. A memoryview
    # is faster to index than an array.
    integer_view = memoryview(integers)
    run_starts = []
    index = decoded_count = 0
    while decoded_count < pixel_count and index + 1 < len(integer_view):
        run_starts.append(index)
        decoded_count += integer_view[index] + integer_view[index + 1]
        index += 2 + integer_view[index + 1]
    if decoded_count != pixel_count or index > len(integers):
        raise UnreadableImageError(f"An RVL image is corrupt: its data does not decode to {width}x{height} pixels.")

    is_run_length = np.zeros(index, bool)
    is_run_length[run_starts] = is_run_length[np.add(run_starts, 1)] = True
    run_lengths, zigzag = integers[:index][is_run_length], integers[:index][~is_run_length]
    is_nonzero = np.repeat(np.tile([False, True], len(run_starts)), run_lengths)
    depth = np.zeros(pixel_count, np.uint16)
    depth[is_nonzero] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1)).astype(np.uint16)
    return depth.reshape(height, width)


def _decode_integers(data: bytes | memoryview) -> NDArray[np.int64]:
    """Return the variable-length integers in `data`."""
    # Nibbles fill little-endian 32-bit words from the most significant end.
    ordered_bytes = np.frombuffer(data, "<u4", len(data) // 4).byteswap().view(np.uint8)
    nibbles = np.stack([ordered_bytes >> 4, ordered_bytes & 0xF], axis=1).ravel()
    last_nibbles = np.flatnonzero(nibbles < _CONTINUATION_BIT)
    lengths = np.diff(last_nibbles, prepend=-1)
    # An integer's last nibble is its most significant, so the others are shifted in from back to front.
    integers = nibbles[last_nibbles].astype(np.int64)
    unfinished = np.flatnonzero(lengths > 1)
    for distance in range(1, _MAX_NIBBLES_PER_INTEGER):
        integers[unfinished] = integers[unfinished] << 3 | nibbles[last_nibbles[unfinished] - distance] & _VALUE_MASK
        unfinished = unfinished[lengths[unfinished] > distance + 1]
    return integers
