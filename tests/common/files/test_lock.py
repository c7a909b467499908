"""The lock on a path."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from clapboard.common.files.lock import lock_path


def test_lock_path_serializes_holders(tmp_path):
    counter_path = tmp_path / "counter"
    counter_path.write_text("0")

    def increment_counter(_):
        with lock_path(counter_path):
            count = int(counter_path.read_text())
            # Lets another thread run between the read and the write.
            time.sleep(0.002)
            counter_path.write_text(str(count + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(20)))
    assert counter_path.read_text() == "20"


def test_lock_path_after_exception_leaves_no_file(tmp_path):
    with pytest.raises(RuntimeError), lock_path(tmp_path / "missing"):
        raise RuntimeError
    assert list(tmp_path.iterdir()) == []
