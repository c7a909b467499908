"""The digests of stored clips, which key the video cache."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from clapboard.dataset.arrays.reader import ArrayClip, StoredArray
from clapboard.dataset.model import CameraShape
from clapboard.dataset.video.clips import ParquetClip, VideoClip
from tests.support.datasets import SHAPE


@pytest.fixture
def path(tmp_path) -> Path:
    (tmp_path / "images").write_bytes(b"content")
    return tmp_path / "images"


def test_clip_digest_does_not_depend_on_class_name(path):
    @dataclass(frozen=True)
    class RenamedClip(VideoClip):
        pass

    assert RenamedClip(path, SHAPE, 0, 10).compute_digest() == VideoClip(path, SHAPE, 0, 10).compute_digest()


def test_clip_digest_differs_for_every_decoding_parameter(path):
    array = StoredArray(path, "images", (10, 48, 64, 3), np.dtype(np.uint8))
    video_clip, parquet_clip = VideoClip(path, SHAPE, 0, 10), ParquetClip(path, SHAPE, 0, 10)
    array_clip = ArrayClip(path, SHAPE, 0, 10, array=array)
    clips = [
        video_clip,
        replace(video_clip, start=1),
        replace(video_clip, stop=9),
        replace(video_clip, shape=CameraShape(48, 64)),
        replace(video_clip, shape=replace(SHAPE, depth=True)),
        replace(video_clip, from_s=1.0),
        replace(video_clip, fps=15),
        replace(video_clip, info={"video.depth_max": 5}),
        parquet_clip,
        replace(parquet_clip, key="other"),
        replace(parquet_clip, episode_index=1),
        array_clip,
        replace(array_clip, array=replace(array, name="other")),
        replace(array_clip, swap_red_blue=True),
    ]
    assert len({clip.compute_digest() for clip in clips}) == len(clips)


def test_clip_digest_changes_with_file_content(path):
    clip = VideoClip(path, SHAPE, 0, 10)
    previous_digest = clip.compute_digest()
    path.write_bytes(b"other content")
    assert clip.compute_digest() != previous_digest
