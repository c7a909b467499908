"""Release 0.1.0 wrote videos without color tags, so their codec parameters differ from those of new videos."""

import numpy as np
import pytest

import clapboard
from clapboard.dataset.lerobot import video_packing
from tests.support.bags import JOINT_NAMES, BagBuilder, make_sample_times
from tests.support.command import run_clapboard
from tests.support.images import QUADRANT_COLORS, make_quadrant_image, sample_quadrant_colors


def read_all_frames(name):
    dataset = clapboard.open_dataset(name)
    (camera,) = dataset.spec.cameras
    return [np.stack(list(episode.clips[camera].rgb_frames())) for episode in dataset]


@pytest.mark.slow
def test_append_to_untagged_videos_with_packing_keeps_all_colors(release, monkeypatch):
    monkeypatch.setattr(video_packing, "MAX_UNPACKED_EPISODE_COUNT", 0)
    previous_frames = read_all_frames("lerobot_v3")
    bag = BagBuilder().add_images("/cam/compressed", make_sample_times(1, 30), lambda _: make_quadrant_image())
    for topic in ("/joint_states", "/command"):
        bag.add_joint_states(topic, make_sample_times(1, 50), JOINT_NAMES, lambda time_s: [time_s, -time_s])
    bag.add_mark(0.1, "start", task="push").add_mark(0.9, "stop").write_recording(release / "second")
    run_clapboard("export", "second", "--rig", "rig.yaml", "--out", "lerobot_v3", "--append", "--workers", 1)
    *frames, new_frames = read_all_frames("lerobot_v3")
    assert all(np.array_equal(*pair) for pair in zip(frames, previous_frames, strict=True))
    assert np.abs(sample_quadrant_colors(new_frames[0]) - QUADRANT_COLORS).max() <= 8
