"""Errors for dataset files that are missing or unreadable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clapboard.errors import ClapboardError

LFS_POINTER_PREFIX = b"version https://git-lfs"


class CorruptDatasetError(ClapboardError):
    """The dataset file at `path` is missing, unreadable or inconsistent with the metadata."""

    def __init__(self, cause: str, advice: str = "", *, path: Path | None = None) -> None:
        super().__init__(cause, advice)
        self.path = path


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an I/O or parsing error that the block raises to a `CorruptDatasetError` that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise CorruptDatasetError(f"{path} is missing.", "Copy or download the dataset again.", path=path) from None
    except Exception as error:
        if not _is_parsing_error(error):
            raise
        if _is_lfs_pointer(path):
            reason = "it is a Git LFS pointer, which `git lfs pull` replaces with the real file"
        elif isinstance(error, KeyError):
            reason = f"it lacks {error}"
        else:
            reason = str(error).rstrip(".")
        raise CorruptDatasetError(
            f"{path} cannot be read: {reason}.", "Copy or export the dataset again.", path=path
        ) from None


def _is_parsing_error(error: Exception) -> bool:
    """Return whether reading a file with arbitrary content can raise `error`."""
    # Imported here because video workers use this module and do not otherwise need pyarrow.
    from pyarrow import ArrowException

    builtin_errors = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
    return isinstance(error, (*builtin_errors, ArrowException))


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX
    except OSError:
        return False
