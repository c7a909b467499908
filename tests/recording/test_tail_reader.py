import pytest

from clapboard.recording import tail_reader
from clapboard.recording.tail_reader import TailReader
from tests.support.bag_formats import read_all_messages, record_incrementally
from tests.support.bags import BagBuilder, build_simple_bag, to_timestamp_ns


@pytest.mark.parametrize("split_bytes", [10**9, 6000], ids=["one file", "splits"])
def test_poll_after_each_flush_finds_all_written_messages(tmp_path, split_bytes):
    reader = TailReader(tmp_path / "take")
    for _, messages in record_incrementally(build_simple_bag(0.5), tmp_path / "take", 20, split_bytes=split_bytes):
        reader.poll_files()
        assert read_all_messages(reader.build_recording()) == messages
        expected_times_ns = [message.receive_ns for message in messages if message.topic == "/command"][-15:]
        assert reader.get_latest_records("/command", 15)["receive_ns"].tolist() == expected_times_ns


@pytest.mark.parametrize("split_bytes", [10**9, 1], ids=["one file", "splits"])
def test_evict_retains_last_old_messages_of_each_topic(tmp_path, monkeypatch, split_bytes):
    monkeypatch.setattr(tail_reader, "HELD_MESSAGE_COUNT", 2)
    bag = BagBuilder()
    for time_s in range(10):
        bag.add_scalar("/held", time_s, str(time_s)).add_scalar("/other", time_s, str(time_s))
    reader = TailReader(tmp_path / "take")
    for _ in record_incrementally(bag, tmp_path / "take", 4, split_bytes=split_bytes):
        reader.poll_files()
    reader.evict_messages(to_timestamp_ns(6), held_topics=["/held"])
    recording = reader.build_recording()
    assert "".join(text for _, text in recording.read_texts("/held")) == "456789"
    assert "".join(text for _, text in recording.read_texts("/other")) == "56789"
