import shutil
from contextlib import closing

from clapboard.common.files.operations import get_cache_directory
from clapboard.recording.reader import open_recording
from tests.support.bag_formats import open_humble_db3, read_all_messages, write_zstd_mcap


def test_unclosed_database_is_read_with_its_log_and_not_modified(tmp_path, bag):
    (live_directory := tmp_path / "live").mkdir()
    with closing(open_humble_db3(bag, live_directory / "bag_0.db3", journal_mode="WAL")):
        directory = shutil.copytree(live_directory, tmp_path / "unclosed")
    original_contents = {path: path.read_bytes() for path in directory.iterdir()}
    assert read_all_messages(open_recording(directory)) == sorted(bag.messages)
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_contents


def test_modified_cached_copy_is_decompressed_again(tmp_path, bag):
    recording = open_recording(write_zstd_mcap(bag, tmp_path / "bag"))
    (copy_path,) = get_cache_directory("unpacked").iterdir()
    copy_path.write_bytes(b"modified")
    assert read_all_messages(recording) == sorted(bag.messages)
