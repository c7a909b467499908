import mmap
import resource
import signal

import pytest

from clapboard.common.cache import spill_buffer

CHUNKS = [bytes([value]) * 700 for value in range(9)]


@pytest.fixture(autouse=True)
def small_memory_limit(monkeypatch):
    monkeypatch.setattr(spill_buffer, "MAX_MEMORY_BYTES", 1000)


def fill_buffer_and_get_view():
    buffer = spill_buffer.SpillBuffer()
    for chunk in CHUNKS:
        buffer.append(chunk)
    return buffer.get_view()


def test_buffer_over_memory_limit_moves_to_unnamed_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    view = fill_buffer_and_get_view()
    assert isinstance(view, mmap.mmap)
    assert view[:] == b"".join(CHUNKS)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_buffer_with_unwritable_cache_retains_all_data(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert fill_buffer_and_get_view() == b"".join(CHUNKS)


def test_buffer_on_disk_that_fills_retains_all_data():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        view = fill_buffer_and_get_view()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert view == b"".join(CHUNKS)
