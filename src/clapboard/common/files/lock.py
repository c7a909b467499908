"""An exclusive lock between processes on a file or directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` for the duration of the block, waiting for any other holder.

    The lock is taken on the sibling file `.NAME.lock`, so `path` need not exist and may be replaced inside the block.
    The lock file is deleted afterward. The lock is released if the process dies, and it is not reentrant.
    """
    # Imported here because it takes 20 ms, which commands that only read should not pay.
    from filelock import FileLock

    resolved_path = path.resolve()
    lock_file = resolved_path.with_name(f".{resolved_path.name}.lock")
    with FileLock(lock_file):
        try:
            yield
        finally:
            # Deleting before the release is safe: filelock retries if the file that it locked has been unlinked.
            # Windows refuses it, and there filelock deletes the file itself.
            with suppress(PermissionError):
                lock_file.unlink(missing_ok=True)
