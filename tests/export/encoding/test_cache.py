"""The video cache: its key, verification, concurrency and eviction."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from clapboard.common.files.operations import get_cache_directory
from clapboard.dataset.model import CameraShape
from clapboard.errors import ClapboardError
from clapboard.export.encoding.cache import LIMIT_VARIABLE
from clapboard.export.encoding.jobs import encode_videos
from clapboard.messages.serializer import generate_schema_text, serialize_message
from clapboard.recording.reader import open_recording
from clapboard.recording.writer import RecordingWriter
from tests.support.bags import make_numbered_image, to_timestamp_ns
from tests.support.images import (
    make_camera,
    make_compressed_message,
    make_numbered_jpegs,
    make_raw_message,
    make_video_job,
    read_frame_numbers,
    record_stream,
)

CACHED_ENCODE_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from clapboard.dataset.model import CameraShape
from clapboard.export.encoding.jobs import VideoJob, encode_videos
from clapboard.images.convert import read_output_shape
from clapboard.images.recorded_clip import build_recorded_clip
from clapboard.recording.reader import open_recording

stream = open_recording(Path(sys.argv[1])).get_image_stream("/cam")
shape = read_output_shape(stream)
clip = build_recorded_clip(stream, None, np.arange(10, 20))
encode_videos([VideoJob(clip, CameraShape(shape.width, shape.height), 30, "h264")], Path(sys.argv[2]))
print(sorted({"av", "cv2"} & set(sys.modules)))
"""


class EncodeResult(NamedTuple):
    videos: list
    # The frames that were not found in the cache.
    encoded_count: int

    def read_contents(self):
        """Return everything about the videos except their paths, in comparable form."""
        return [
            (video.path.read_bytes(), video.frame_count, video.histogram.tolist(), video.corrupt_frames, video.info)
            for video in self.videos
        ]


@pytest.fixture
def stream(tmp_path):
    """Thirty numbered frames, of which frame 2 is corrupt."""
    messages = make_numbered_jpegs(30)
    messages[2] = make_compressed_message("jpeg", messages[2].data[:-20] + b"\xff\xd9")
    return record_stream(tmp_path / "bag", messages)


@pytest.fixture
def jobs(stream):
    """Three jobs of ten frames each."""
    return [make_video_job(stream, frame_indexes=range(start, start + 10)) for start in (0, 10, 20)]


def run_jobs(jobs, output_directory, **options):
    totals = [0]
    videos = encode_videos(
        jobs, output_directory, 1, progress=lambda stage, count, total: totals.append(total), **options
    )
    return EncodeResult(videos, totals[-1])


def get_entry_path(job):
    return get_cache_directory("video") / f"{job.compute_cache_key()}.mp4"


def edit_video_keeping_times(entry_path):
    status = entry_path.stat()
    with entry_path.open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"edit")
    os.utime(entry_path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_frame_count(entry_path):
    record_path = entry_path.with_suffix(".json")
    record_path.write_bytes(record_path.read_bytes().replace(b"[10,", b"[11,", 1))


# Each takes the path of a cached video.
CORRUPTIONS = {
    "video edited": edit_video_keeping_times,
    "video truncated": lambda entry_path: os.truncate(entry_path, 100),
    "video deleted": lambda entry_path: entry_path.unlink(),
    "metadata emptied": lambda entry_path: entry_path.with_suffix(".json").write_text(""),
    "metadata edited": edit_frame_count,
    "directory deleted": lambda entry_path: shutil.rmtree(entry_path.parent),
}


def test_cached_videos_are_copied_and_only_new_ones_encoded(jobs, tmp_path):
    uncached = run_jobs(jobs, tmp_path / "uncached", cache_directory=tmp_path / "empty_cache")
    first = run_jobs(jobs[:2], tmp_path / "first")
    assert first.encoded_count == 20
    assert first.videos[0].corrupt_frames == {2}

    second = run_jobs(jobs, tmp_path / "second")
    assert second.encoded_count == 10
    assert second.read_contents() == uncached.read_contents()
    assert [video.path.stat().st_nlink for video in first.videos + second.videos] == [1] * 5


def test_identical_jobs_are_encoded_once_into_separate_paths(jobs, tmp_path):
    videos, encoded_count = run_jobs([jobs[1], jobs[1]], tmp_path / "output")
    videos[0].path.unlink()
    assert encoded_count == 10
    assert read_frame_numbers(videos[1].path) == list(range(10, 20))


def test_key_changes_with_every_setting_that_changes_the_video(stream):
    variants = [
        make_video_job(stream),
        make_video_job(stream, frame_indexes=range(29)),
        make_video_job(stream, frame_indexes=range(29, -1, -1)),
        make_video_job(stream, frame_indexes=[0, *range(30)]),
        make_video_job(stream, codec="av1"),
        make_video_job(stream, fps=15),
        make_video_job(stream, make_camera(rotate=180)),
        make_video_job(stream, make_camera(crop={"width": 32, "height": 24})),
        make_video_job(stream, make_camera(crop={"x": 2, "width": 32, "height": 24})),
        make_video_job(stream, make_camera(resize={"width": 32, "height": 24})),
    ]
    assert len({job.compute_cache_key() for job in variants}) == len(variants)


def test_key_ignores_settings_that_do_not_change_the_video(stream):
    variant = make_video_job(stream, make_camera(latency_ms=40), fps=30.0)
    assert variant.compute_cache_key() == make_video_job(stream).compute_cache_key()


def test_key_is_independent_of_class_names(stream):
    @dataclass(frozen=True)
    class RenamedShape(CameraShape):
        pass

    job = make_video_job(stream)
    assert replace(job, shape=RenamedShape(64, 48)).compute_cache_key() == job.compute_cache_key()


def test_key_changes_with_one_source_pixel(tmp_path):
    def compute_key(name, image):
        return make_video_job(record_stream(tmp_path / name, [make_raw_message("rgb8", image)] * 3)).compute_cache_key()

    original, edited = make_numbered_image(5), make_numbered_image(5)
    edited[40, 7, 1] ^= 1
    assert compute_key("edited", edited) != compute_key("original", original)


def test_key_is_stable_while_a_recording_grows_closes_and_moves(tmp_path):
    def compute_key(directory):
        stream = open_recording(directory).get_image_stream("/cam")
        return make_video_job(stream, frame_indexes=range(2, 10)).compute_cache_key()

    keys_while_growing, type_name = set(), "sensor_msgs/msg/CompressedImage"
    with RecordingWriter(tmp_path / "live") as writer:
        topic_id = writer.add_topic("/cam", type_name, generate_schema_text(type_name))
        for index, message in enumerate(make_numbered_jpegs(30)):
            stamp_ns = to_timestamp_ns(index / 30)
            fields = {"header": {"stamp": stamp_ns}, "format": "jpeg", "data": message.data}
            writer.write_message(topic_id, serialize_message(type_name, fields), stamp_ns, stamp_ns)
            if index in (9, 19):
                writer.flush()
                keys_while_growing.add(compute_key(tmp_path / "live"))
    shutil.copytree(tmp_path / "live", tmp_path / "moved", copy_function=shutil.copyfile)
    assert keys_while_growing == {compute_key(tmp_path / "live")}
    assert keys_while_growing == {compute_key(tmp_path / "moved")}


def test_video_of_a_corrupt_copy_is_not_reused_for_the_intact_recording(tmp_path, monkeypatch):
    monkeypatch.setattr("clapboard.recording.storage.mcap.writer.CHUNK_BYTES", 1000)
    images = np.random.default_rng(0).integers(1, 256, (3, 48, 64, 3), np.uint8)
    intact_stream = record_stream(tmp_path / "intact", [make_raw_message("rgb8", image) for image in images])
    (path,) = Path(shutil.copytree(tmp_path / "intact", tmp_path / "corrupt")).glob("*.mcap")
    path.write_bytes(path.read_bytes().replace(images[1].tobytes()[1000:2024], bytes(1024)))
    intact_job, corrupt_job = (
        make_video_job(intact_stream),
        make_video_job(open_recording(path).get_image_stream("/cam")),
    )
    assert corrupt_job.compute_cache_key() == intact_job.compute_cache_key()

    for expected_count in (3, 0):
        (video,), encoded_count = run_jobs([corrupt_job], tmp_path / "first")
        assert video.corrupt_frames == {1}
        assert encoded_count == expected_count
    assert not run_jobs([intact_job], tmp_path / "second").videos[0].corrupt_frames


def test_another_pyav_version_encodes_again(jobs, tmp_path, monkeypatch):
    run_jobs(jobs[:1], tmp_path / "first")
    monkeypatch.setattr("clapboard.export.encoding.jobs._read_pyav_version", lambda: "99.0")
    assert run_jobs(jobs[:1], tmp_path / "second").encoded_count == 10


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_encoded_again(corruption, jobs, tmp_path):
    first = run_jobs(jobs[:1], tmp_path / "first")
    expected_contents = first.read_contents()
    CORRUPTIONS[corruption](get_entry_path(jobs[0]))
    second = run_jobs(jobs[:1], tmp_path / "second")
    assert second.encoded_count == 10
    assert second.read_contents() == expected_contents
    assert run_jobs(jobs[:1], tmp_path / "third").encoded_count == 0


def test_deleting_the_cache_during_encoding_is_harmless(jobs, tmp_path):
    def delete_cache(stage, count, total):
        shutil.rmtree(get_cache_directory("video"), ignore_errors=True)

    run_jobs(jobs[:1], tmp_path / "first")
    videos = encode_videos(jobs, tmp_path / "output", 1, progress=delete_cache)
    assert [read_frame_numbers(video.path)[0] for video in videos] == [0, 10, 20]


def test_unwritable_cache_encodes_every_time(jobs, tmp_path):
    get_cache_directory("video").parent.mkdir(exist_ok=True)
    get_cache_directory("video").write_text("a file in place of the directory")
    assert [run_jobs(jobs, tmp_path / "output").encoded_count for _ in range(2)] == [30, 30]


def test_interrupted_encoding_resumes_after_the_complete_videos(jobs, tmp_path):
    def interrupt_last_video(stage, count, total):
        if count == 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode_videos(jobs, tmp_path / "first", 1, progress=interrupt_last_video)
    assert run_jobs(jobs, tmp_path / "second").encoded_count == 10


def test_concurrent_users_get_identical_videos(jobs, tmp_path):
    with ThreadPoolExecutor(4) as executor:
        contents = list(executor.map(lambda name: run_jobs(jobs, tmp_path / name).read_contents(), "abcdefgh"))
    assert contents == [contents[0]] * 8
    assert run_jobs(jobs, tmp_path / "last").encoded_count == 0


def test_eviction_removes_the_least_recently_used_entries(stream, jobs, tmp_path, monkeypatch):
    run_jobs(jobs, tmp_path / "first")
    directory = get_cache_directory("video")
    abandoned_path, legacy_path = directory / ".0.partial.mp4", get_entry_path(jobs[1]).with_suffix(".seal")
    abandoned_path.touch()
    legacy_path.touch()
    for path in directory.iterdir():
        os.utime(path, (1, 1))
    # Entry 0 becomes the most recently used.
    run_jobs(jobs[:1], tmp_path / "again")
    entry_bytes = sum(path.stat().st_size for path in directory.glob(f"{jobs[0].compute_cache_key()}.*"))
    monkeypatch.setenv(LIMIT_VARIABLE, str(2.2 * entry_bytes / 1e9))

    run_jobs([make_video_job(stream, frame_indexes=[0])], tmp_path / "new")
    assert [get_entry_path(job).exists() for job in jobs] == [True, False, False]
    assert not abandoned_path.exists()
    assert not legacy_path.exists()


def test_explicit_cache_directory_is_never_evicted(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    for job in jobs:
        run_jobs([job], tmp_path / "shard", cache_directory=tmp_path / "shared")
        shutil.rmtree(tmp_path / "shard")
    assert run_jobs(jobs, tmp_path / "merged", cache_directory=tmp_path / "shared").encoded_count == 0


def test_non_numeric_limit_is_rejected(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "20 GB")
    with pytest.raises(ClapboardError, match=LIMIT_VARIABLE):
        run_jobs(jobs, tmp_path)


def test_cache_hit_imports_neither_pyav_nor_opencv(jobs, tmp_path):
    run_jobs(jobs, tmp_path / "first")
    command = [sys.executable, "-c", CACHED_ENCODE_SCRIPT, tmp_path / "bag", tmp_path / "second"]
    assert subprocess.check_output(command, text=True) == "[]\n"
