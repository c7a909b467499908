"""The one definition of "this file has not changed", for cache keys and for detecting concurrent edits."""

import os
from pathlib import Path
from typing import NamedTuple


class FileIdentity(NamedTuple):
    """The `stat` fields that identify one version of one file. Two equal identities mean unchanged content.

    No program can set `ctime_ns` back, so an edit that restores the size and modification time is still detected.
    Two writes within one tick of the file system's clock (up to `FILE_TIME_RESOLUTION_NS`) are not told apart.
    """

    device: int
    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_stat(cls, status: os.stat_result) -> "FileIdentity":
        """Build the identity from the result of `stat`, `lstat` or `fstat`."""
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @classmethod
    def from_path(cls, path: Path, *, follow_symlinks: bool = True) -> "FileIdentity":
        """Read the identity of the file at `path`. Raises OSError if it cannot be accessed."""
        return cls.from_stat(path.stat(follow_symlinks=follow_symlinks))

    def clear_ctime(self) -> "FileIdentity":
        """Return a copy with `ctime_ns` set to 0, for comparing across a rename or hard link, which update ctime."""
        return self._replace(ctime_ns=0)


# An upper bound on the step in which a kernel advances file timestamps.
FILE_TIME_RESOLUTION_NS = 20_000_000
