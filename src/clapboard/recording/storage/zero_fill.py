"""Finds the run of zero bytes that a power failure leaves at the end of a file.

A file system may commit a file's new size before its data. After a power failure, the missing data reads as zeros.
"""

from clapboard.common.files.ranges import read_range

# Most files do not end in zeros, so the first read is small.
_FIRST_READ_BYTES = 64
_READ_BYTES = 1 << 20


def find_zero_fill_offset(descriptor: int, size_bytes: int) -> int:
    """Return the offset at which the trailing zeros of an open file start; `size_bytes` if there are none."""
    end, read_bytes = size_bytes, _FIRST_READ_BYTES
    while end:
        start = max(0, end - read_bytes)
        if nonzero_bytes := len(read_range(descriptor, end - start, start).rstrip(b"\0")):
            return start + nonzero_bytes
        end, read_bytes = start, _READ_BYTES
    return 0
