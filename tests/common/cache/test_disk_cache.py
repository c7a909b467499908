import numpy as np

from clapboard.common.cache import disk_cache


def test_load_entry_returns_saved_header_and_arrays():
    disk_cache.save_entry(("key", 1), {"name": "肩"}, [np.arange(3, dtype=np.uint8), np.array([[0.5, 2.0]])])
    header, arrays = disk_cache.load_entry("key", 1)
    assert header == {"name": "肩"}
    assert arrays[0].tolist() == [0, 1, 2]
    assert arrays[1].view(np.float64).tolist() == [0.5, 2.0]
    assert disk_cache.load_entry("key", 2) is None


def test_load_entry_of_other_store_version_is_miss(monkeypatch):
    disk_cache.save_entry(("key",), {}, [])
    monkeypatch.setattr(disk_cache, "STORE_VERSION", disk_cache.STORE_VERSION + 1)
    assert disk_cache.load_entry("key") is None


def test_save_entry_keeps_cache_under_size_limit(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_CACHE_BYTES", 5000)
    monkeypatch.setattr(disk_cache, "TRIM_INTERVAL_BYTES", 0)
    for index in range(20):
        disk_cache.save_entry([index], {}, [np.zeros(1000, np.uint8)])
    assert 2000 < sum(path.stat().st_size for path in disk_cache.get_store_directory().iterdir()) < 5200
