"""The description of differences between dataset specs."""

from dataclasses import replace

from clapboard.dataset.model import CameraShape, Column
from clapboard.dataset.spec_diff import list_spec_differences
from tests.support.datasets import JOINTS, SPEC, STATE, WRIST

OTHER_SPEC = replace(
    SPEC,
    fps=60,
    codec="av1",
    columns={STATE: Column(JOINTS[::-1])},
    cameras=SPEC.cameras | {WRIST: CameraShape(32, 24)},
)


def test_equal_specs_have_no_differences():
    assert list_spec_differences(SPEC, SPEC) == []


def test_differences_without_encoding_list_fps_and_features():
    assert list_spec_differences(OTHER_SPEC, SPEC, compare_encoding=False) == [
        "fps: 60 here, 30 there",
        "observation.state: float32 [gripper, elbow, shoulder] here, float32 [shoulder, elbow, gripper] there",
        "observation.images.wrist: 32x24 here, 64x48 there",
        "action: absent here, float32 [shoulder, elbow, gripper] there",
    ]


def test_differences_with_encoding_list_codec():
    assert "codec: av1 here, h264 there" in list_spec_differences(OTHER_SPEC, SPEC)
