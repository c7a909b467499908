import numpy as np
import pytest
from mcap.writer import Writer

from clapboard.recording.reader import open_recording
from clapboard.recording.topic import TopicKind
from clapboard.rig.features import Source
from tests.support.bag_formats import BAG_WRITERS
from tests.support.bags import BagBuilder, build_simple_bag, make_noise_image, make_sample_times


def make_dimmed_image(frame):
    """Return `make_noise_image(frame)` with only its top rows changed, which a fingerprint does not sample."""
    image = make_noise_image(frame)
    image[:5] //= 2
    return image


def read_digests(path):
    return open_recording(path).get_image_stream("/cam").digests.tolist()


def test_topic_kind_follows_message_type(tmp_path):
    bag = build_simple_bag(0.1).add_scalar("/task", 0, "wave").add_message("/clock", "rosgraph_msgs/msg/Clock", 0, {})
    topics = open_recording(bag.write_recording(tmp_path / "bag")).topics
    assert {name: topic.kind for name, topic in topics.items()} == {
        "/cam/compressed": TopicKind.IMAGE,
        "/joint_states": TopicKind.NUMERIC,
        "/command": TopicKind.NUMERIC,
        "/task": TopicKind.OTHER,
        "/clock": TopicKind.OTHER,
    }


def test_reordered_messages_of_external_bag_are_sorted_by_arrival(tmp_path):
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start()
        channel_id = writer.register_channel("/x", "json", 0)
        for time_ns in (3, 1, 2):
            writer.add_message(channel_id, time_ns, b'{"value": %d, "on": true}' % time_ns, time_ns)
        writer.finish()
    data = open_recording(tmp_path / "a.mcap").read_numeric_source(Source(topic="/x"))
    assert data.names == ("value", "on")
    np.testing.assert_array_equal(data.streams[0].values, [[1, 1], [2, 1], [3, 1]])


@pytest.mark.parametrize("bag_format", ["clapboard", "mcap, no checksums", "db3", "ros1"])
def test_image_digests_depend_on_pixels_and_not_on_path(tmp_path, bag_format):
    original_path, dimmed_path = (
        BAG_WRITERS[bag_format](
            BagBuilder().add_images("/cam", make_sample_times(1, 5), make_image, raw=True),
            tmp_path / make_image.__name__,
        )
        for make_image in (make_noise_image, make_dimmed_image)
    )
    digests = read_digests(original_path)
    assert len({*digests, *read_digests(dimmed_path)}) == 12
    assert read_digests(original_path.rename(tmp_path / f"moved{original_path.suffix}")) == digests
