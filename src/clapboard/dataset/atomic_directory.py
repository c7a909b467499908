"""Atomic replacement of a dataset directory, so that readers see either the old dataset or the new one."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clapboard.common.files.identity import FileIdentity
from clapboard.common.files.lock import lock_path
from clapboard.common.files.operations import carry_over_file, remove_path
from clapboard.common.files.output_guard import get_working_directory, require_replaceable
from clapboard.dataset.sidecar.manifest import list_unignored_files
from clapboard.errors import ClapboardError

# Constants of Linux's renameat2(2).
AT_FDCWD = -100
RENAME_EXCHANGE = 2


@contextmanager
def publish_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory that replaces `output_directory` if the block succeeds.

    The block holds the lock on `output_directory`, so concurrent calls run one after the other. If another program
    changes `output_directory` during the block, this raises ClapboardError and publishes nothing.
    """
    require_replaceable(output_directory)
    target = output_directory.resolve()
    staging, backup = target.with_name(f".{target.name}.partial"), target.with_name(f".{target.name}.old")
    with _create_parents(target), lock_path(target):
        # Recover from a process that was killed while it built or swapped the directories.
        if backup.exists() and not target.exists():
            backup.rename(target)
        remove_path(backup)
        remove_path(staging)

        staging.mkdir()
        initial_files = _snapshot_files(target)
        try:
            if target.exists():
                shutil.copymode(target, staging)
            yield staging
            if changed_files := sorted({name for name, _ in initial_files ^ _snapshot_files(target)}):
                raise ClapboardError(
                    f"{target / changed_files[0]} changed during the export, and the change would be lost.",
                    "Run the command again.",
                )
            _replace_directory(target, staging, backup)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise ClapboardError(
                    f"The disk is full, so {target} was not changed.", "Free some space and run the command again."
                ) from None
            raise
        finally:
            remove_path(staging)


def clear_directory(directory: Path) -> None:
    """Delete everything inside `directory`."""
    for path in list(directory.iterdir()):
        remove_path(path)


def _snapshot_files(directory: Path) -> set[tuple[str, FileIdentity]]:
    """Return the relative path and the identity of each file in `directory`."""
    # The change time is ignored, because the export itself changes it by hard-linking these files.
    return {
        (name, FileIdentity.from_path(directory / name, follow_symlinks=False).clear_ctime())
        for name in list_unignored_files(directory)
    }


@contextmanager
def _create_parents(path: Path) -> Iterator[None]:
    """Create the missing parent directories of `path`, and afterward remove those that are still empty."""
    missing_parents = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for parent in missing_parents:
                parent.rmdir()


def _replace_directory(target: Path, staging: Path, backup: Path) -> None:
    """Give `target` the contents of `staging`, which afterward is absent or holds files to delete."""
    if not target.exists():
        staging.rename(target)
        return
    is_working_directory = target == get_working_directory()
    _swap_directories(target, staging, backup)
    if is_working_directory:
        # The user's shell refers to the original directory by inode, so refill that one and swap it back.
        clear_directory(staging)
        shutil.copytree(target, staging, symlinks=True, copy_function=_link_file, dirs_exist_ok=True)
        _swap_directories(target, staging, backup)


def _link_file(source: str, destination: str) -> None:
    carry_over_file(Path(source), Path(destination))


def _swap_directories(target: Path, staging: Path, backup: Path) -> None:
    """Exchange `target` and `staging`. Where that cannot be atomic, `backup` is the temporary name of `target`."""
    # The old files are about to be deleted, so the new ones must survive a power failure.
    for path in staging.rglob("*"):
        if path.is_file():
            # Windows flushes only a file that is open for writing. A read-only file was carried over unchanged.
            with suppress(PermissionError), path.open("r+b") as file:
                os.fsync(file.fileno())
    if not _exchange_atomically(staging, target):
        target.rename(backup)
        staging.rename(target)
        backup.rename(staging)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """Exchange two paths in one system call, and return whether it worked. It needs Linux and a local file system."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE) == 0)
