"""Atomic file output, copying, and the location of the cache."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The request number of Linux's ioctl_ficlone(2).
_FICLONE = 0x40049409


def get_cache_directory(name: str) -> Path:
    """Return the path of the cache's subdirectory `name`, without creating it. The user may delete it at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clapboard" / name


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists. A symbolic link is not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def create_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory. It is renamed to `target` if the block succeeds.

    An existing file or empty directory at `target` is replaced. A directory that is not empty raises OSError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.stem}.{secrets.token_hex(4)}.partial{target.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        remove_path(temporary_path)


def write_atomically(target: Path, content: str | bytes) -> None:
    """Write `content` (text as UTF-8) to `target`. After a power failure the file has the old content or the new."""
    with create_atomically(target) as temporary_path, temporary_path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def copy_file(source: Path, target: Path) -> None:
    """Replace `target` with an independent copy of `source`. It is a reflink if the file system has them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if sys.platform == "linux":
        import fcntl  # noqa: TID251

        with source.open("rb") as source_file, target.open("wb") as target_file, suppress(OSError):
            fcntl.ioctl(target_file, _FICLONE, source_file.fileno())
            return
        # ext4 starts writing a file to disk on close if it was opened by truncating an existing one.
        target.unlink()
    shutil.copyfile(source, target)


def carry_over_file(source: Path, target: Path) -> None:
    """Replace `target` with the content of `source`, which the caller deletes once its own output is published.

    This is a hard link, which costs no time and no space, unless `source` shares its storage with another path.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    with suppress(OSError):
        if not source.is_symlink() and source.stat().st_nlink == 1:
            target.hardlink_to(source)
            return
    copy_file(source, target)
    shutil.copymode(source, target)
