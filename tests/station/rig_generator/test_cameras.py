"""The selection and naming of cameras."""

import pytest

from clapboard.station.rig_generator.generator import generate_rig
from tests.support.bags import BagBuilder, make_numbered_image, make_sample_times
from tests.support.station.graph import build_snapshot


@pytest.mark.parametrize(
    ("view_by_topic", "expected_topics"),
    [
        (
            {
                "/zed/zed_node/rgb/image_rect_color": 0,
                "/zed/zed_node/left/image_rect_color": 0,
                "/zed/zed_node/left_raw/image_raw_color": 1,
                "/zed/zed_node/left/image_rect_gray": 2,
                "/zed/zed_node/right/image_rect_color": 3,
                "/zed/zed_node/stereo/image_rect_color": 4,
            },
            {"zed_left": "/zed/zed_node/left/image_rect_color", "zed_right": "/zed/zed_node/right/image_rect_color"},
        ),
        (
            {"/robot/cam_high/image_raw": 0, "/robot/cam_left_wrist/image_raw": 0},
            {"high": "/robot/cam_high/image_raw", "left_wrist": "/robot/cam_left_wrist/image_raw"},
        ),
        (
            {"/camera/wrist/color/image_raw": 0, "/camera/wrist/color/image_rect": 1, "/d435/d435/color/image_raw": 2},
            {"d435": "/d435/d435/color/image_raw", "wrist": "/camera/wrist/color/image_rect"},
        ),
        ({"/zed/rgb/image": 0, "/zed/left/image": 1}, {"zed": "/zed/rgb/image", "zed_left": "/zed/left/image"}),
    ],
)
def test_each_view_is_one_camera_named_after_it(view_by_topic, expected_topics):
    bag = BagBuilder()
    for topic, view in view_by_topic.items():
        bag.add_images(topic, make_sample_times(0.2, 15), lambda frame, view=view: make_numbered_image(frame + view))
    rig = generate_rig(list(build_snapshot(bag).samples.values()), "test")
    topics = {
        key.removeprefix("observation.images."): entry.settings["topic"] for key, (entry,) in rig.features.items()
    }
    assert topics == expected_topics
