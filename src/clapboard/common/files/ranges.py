"""Reads part of an open file, on any operating system."""

import os


def read_range(descriptor: int, size_bytes: int, offset: int) -> bytes:
    """Return `size_bytes` at `offset` of the open binary file `descriptor`, or fewer at the end of the file.

    This moves the file's position, so threads must not share `descriptor`.
    """
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size_bytes)
