import pytest

from clapboard.common.cache import lru_eviction
from clapboard.common.cache.lru_eviction import CacheEntry, evict_least_recently_used, trim_cache_directory


def create_entry(directory, name, last_used_s):
    paths = (directory / f"{name}.json", directory / f"{name}.mp4")
    for path in paths:
        path.touch()
    return CacheEntry(last_used_s, 100, paths)


@pytest.mark.parametrize(("max_bytes", "expected_stems"), [(300, "abc"), (299, "ac"), (100, "a"), (0, "")])
def test_evict_deletes_oldest_entries_until_rest_fit(tmp_path, max_bytes, expected_stems):
    entries = [create_entry(tmp_path, name, time_s) for name, time_s in {"a": 3, "b": 1, "c": 2}.items()]
    evict_least_recently_used(entries, max_bytes)
    assert sorted(path.stem for path in tmp_path.iterdir()) == sorted(2 * expected_stems)


def test_evict_continues_after_file_that_is_already_deleted(tmp_path):
    entries = [create_entry(tmp_path, "a", 1), create_entry(tmp_path, "b", 2)]
    entries[0].paths[0].unlink()
    evict_least_recently_used(entries, 0)
    assert not list(tmp_path.iterdir())


def test_trim_deletes_temporary_file_only_once_abandoned(tmp_path, monkeypatch):
    for name in ("entry", ".temporary"):
        (tmp_path / name).write_bytes(b"data")
    trim_cache_directory(tmp_path, 0)
    assert [path.name for path in tmp_path.iterdir()] == [".temporary"]
    monkeypatch.setattr(lru_eviction, "ABANDONED_FILE_AGE_S", -1)
    trim_cache_directory(tmp_path, 0)
    assert not list(tmp_path.iterdir())
