"""Faults to inject into defect-free demonstrations. A seed selects the episode, joint, camera and magnitude."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.dataset.statistics import convert_stats_to_json
from tests.support.datasets import edit_json
from tests.support.quality.demonstrations import FPS, write_demonstrations


@dataclass(frozen=True)
class Fault:
    """A defect, and the checks that are expected to detect it."""

    # Modifies the `FaultTarget` that it is given.
    inject: Callable
    # A finding from any one of these detects the fault.
    expected_checks: tuple
    # Whether `inject` edits the written files, as opposed to the demonstrations before they are written.
    edits_files: bool = False
    affects_one_episode: bool = True
    version: str = "v3.0"


# By the name of the injecting function, without `inject_`.
FAULTS = {}


def register_fault(*expected_checks, **options):
    """Return a decorator that adds an `inject_` function to FAULTS. `options` are fields of `Fault`."""

    def register_function(inject):
        FAULTS[inject.__name__.removeprefix("inject_")] = Fault(inject, expected_checks, **options)
        return inject

    return register_function


class FaultTarget:
    """Copies of the demonstrations, and the randomly selected episode, camera, joint and row to corrupt."""

    def __init__(self, directory, clean_demonstrations, rng):
        self.directory, self.rng = directory, rng
        self.demonstrations = [clean.select_rows(np.arange(len(clean))) for clean in clean_demonstrations]
        self.episode_index = int(rng.integers(1, len(self.demonstrations)))
        self.episode = self.demonstrations[self.episode_index]
        self.camera = list(self.episode.frames)[rng.integers(len(self.episode.frames))]
        self.arm_joints = [index for index, name in enumerate(self.episode.joint_names) if name != "gripper"]
        self.joint_ranges = np.median([np.ptp(clean.state, axis=0) for clean in clean_demonstrations], axis=0)
        # One of the two joints that move the most in this episode.
        self.joint = int(rng.choice(np.argsort(np.ptp(self.episode.state[:, self.arm_joints], axis=0))[-2:]))
        self.row = int(rng.integers(10, len(self.episode) - 10))

    @property
    def entry(self):
        """The metadata of the episode in the written dataset."""
        return open_dataset(self.directory).entries[self.episode_index]

    def find_most_active_rows(self, duration_s):
        """Return the range of rows, `duration_s` long, over which the joint has its largest displacement."""
        row_count, positions = round(duration_s * FPS), self.episode.state[:, self.joint]
        start = int(np.abs(positions[row_count:] - positions[:-row_count]).argmax())
        return range(start, start + row_count)

    def transform_frames(self, transform, rows):
        """Replace the camera's frames in the range `rows` by `transform(frame)`."""
        frames = self.episode.frames[self.camera]
        frames[rows.start : rows.stop] = [transform(frames[row]) for row in rows]

    def edit_rows(self, transform):
        """Replace the episode's rows in its data file, a list of dicts, by `transform(rows)`."""

        def replace_episode_rows(rows):
            indices = [index for index, row in enumerate(rows) if row["episode_index"] == self.episode_index]
            episode_rows = slice(indices[0], indices[-1] + 1)
            rows[episode_rows] = transform(rows[episode_rows])

        _edit_table(self.entry.data_path, replace_episode_rows)

    def edit_entry(self, mutate):
        """Call `mutate` on the episode's row of the episode metadata, a dict, and save the result."""
        _edit_table(self.directory / layout.EPISODES_FILE, lambda rows: mutate(rows[self.episode_index]))

    def unshare_video(self):
        """Replace the camera's video by a copy, because it may be hard-linked into the cache. Return its path."""
        path = self.entry.videos[self.camera].path
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content)
        return path


def _edit_table(path, mutate):
    """Call `mutate` on the rows of the Parquet file at `path`, a list of dicts, and save the result."""
    table = pq.read_table(path)
    rows = table.to_pylist()
    mutate(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)


def write_faulty_dataset(fault_name, directory, clean_demonstrations, seed):
    """Write a dataset with the fault to `directory`. Return the affected episode's index, or None if all are."""
    fault = FAULTS[fault_name]
    target = FaultTarget(directory, clean_demonstrations, np.random.default_rng([seed, *fault_name.encode()]))
    if not fault.edits_files:
        fault.inject(target)
    write_demonstrations(directory, target.demonstrations, fault.version)
    if fault.edits_files:
        fault.inject(target)
    return target.episode_index if fault.affects_one_episode else None


def is_fault_detected(fault_name, episode_index, findings):
    """Return whether `findings` has a warning or an error for `episode_index` from a check that the fault expects."""
    expected_checks = FAULTS[fault_name].expected_checks
    return any(
        finding.check in expected_checks and finding.severity != "info" and finding.episode == episode_index
        for finding in findings
    )


@register_fault("counts", edits_files=True, affects_one_episode=False)
def inject_wrong_total(target):
    extra_count = int(target.rng.integers(1, 500))
    edit_json(
        target.directory / layout.INFO_FILE, lambda info: info.update(total_frames=info["total_frames"] + extra_count)
    )


@register_fault("episode_ranges", edits_files=True)
def inject_wrong_length(target):
    target.edit_entry(lambda entry: entry.update(length=entry["length"] + int(target.rng.integers(1, 9))))


@register_fault("row_count", edits_files=True)
def inject_lost_rows(target):
    target.edit_rows(lambda rows: rows[: target.row] + rows[target.row + target.rng.integers(1, 6) :])


@register_fault("timestamps", edits_files=True)
def inject_drifting_timestamps(target):
    rate = 1 + target.rng.uniform(0.001, 0.03)
    target.edit_rows(lambda rows: [row | {"timestamp": row["timestamp"] * rate} for row in rows])


@register_fault("indices", edits_files=True)
def inject_repeated_frame_index(target):
    target.edit_rows(lambda rows: [row | {"frame_index": min(row["frame_index"], target.row)} for row in rows])


@register_fault("indices", edits_files=True)
def inject_unknown_task(target):
    target.edit_rows(lambda rows: [row | {"task_index": 7} for row in rows])


@register_fault("not_finite", edits_files=True)
def inject_non_finite_value(target):
    def corrupt_value(rows):
        rows[target.row][target.rng.choice([STATE, ACTION])][target.joint] = target.rng.choice([np.nan, np.inf])
        return rows

    target.edit_rows(corrupt_value)


@register_fault("unreadable_table", edits_files=True, version="v2.1")
def inject_table_without_footer(target):
    path = target.entry.data_path
    path.write_bytes(path.read_bytes()[: -target.rng.integers(1, 2000)])


@register_fault("columns", edits_files=True, version="v2.1")
def inject_missing_column(target):
    pq.write_table(pq.read_table(target.entry.data_path).drop_columns(ACTION), target.entry.data_path)


@register_fault("indices", edits_files=True, affects_one_episode=False)
def inject_orphan_rows(target):
    target.edit_rows(lambda rows: [row | {"episode_index": 99} for row in rows[: target.row]] + rows)


@register_fault("stray_files", edits_files=True, affects_one_episode=False)
def inject_unused_table(target):
    shutil.copy(target.entry.data_path, target.entry.data_path.with_name("file-077.parquet"))


@register_fault("statistics", edits_files=True, affects_one_episode=False)
def inject_stale_statistics(target):
    def offset_mean(stats):
        stats[ACTION]["mean"][target.joint] += target.rng.uniform(0.05, 0.5) * target.joint_ranges[target.joint]

    edit_json(target.directory / layout.STATS_FILE, offset_mean)


@register_fault("episode_statistics", edits_files=True)
def inject_stale_episode_statistics(target):
    key = f"stats/{STATE}/mean"
    target.edit_entry(
        lambda entry: entry.update({key: entry[key] + target.rng.uniform(0.05, 0.5) * target.joint_ranges})
    )


@register_fault("statistics_leak", edits_files=True, affects_one_episode=False)
def inject_statistics_leak(target):
    count, dataset = len(target.demonstrations), open_dataset(target.directory)
    edit_json(
        target.directory / layout.STATS_FILE,
        lambda stats: stats.update(convert_stats_to_json(dataset.measure(range(count)))),
    )
    splits = {"train": f"0:{count - 1}", "val": f"{count - 1}:{count}"}
    edit_json(target.directory / layout.INFO_FILE, lambda info: info.update(splits=splits))


@register_fault("joint_names", edits_files=True, affects_one_episode=False)
def inject_reversed_joint_names(target):
    edit_json(target.directory / layout.INFO_FILE, lambda info: info["features"][ACTION]["names"].reverse())


@register_fault("unreadable_video", edits_files=True, version="v2.1")
def inject_missing_video(target):
    target.entry.videos[target.camera].path.unlink()


@register_fault("unreadable_video", edits_files=True, version="v2.1")
def inject_corrupt_video(target):
    path = target.unshare_video()
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0)]
    with path.open("r+b") as file:
        file.seek(packets[target.row][0])
        file.write(target.rng.bytes(sum(size for _, size in packets[target.row :][: target.rng.integers(2, 10)])))


@register_fault("video_length", edits_files=True, version="v2.1")
def inject_short_video(target):
    path = target.entry.videos[target.camera].path
    source = path.rename(target.directory.with_suffix(".mp4"))
    with av.open(str(source)) as input_video, av.open(str(path), "w") as output_video:
        stream = output_video.add_stream_from_template(input_video.streams.video[0])
        for packet in list(input_video.demux(video=0))[: len(target.episode) - target.rng.integers(1, 20)]:
            packet.stream = stream
            output_video.mux(packet)


@register_fault("black")
def inject_black_camera(target):
    gain = target.rng.uniform(0, 0.06)
    target.transform_frames(
        lambda rgb: cv2.convertScaleAbs(rgb, alpha=gain), target.find_most_active_rows(target.rng.uniform(0.5, 3))
    )


@register_fault("blown_out")
def inject_overexposed_camera(target):
    gain = target.rng.uniform(4, 10)
    target.transform_frames(
        lambda rgb: cv2.convertScaleAbs(rgb, None, gain, 60), target.find_most_active_rows(target.rng.uniform(0.5, 3))
    )


@register_fault("frozen")
def inject_frozen_camera(target):
    rows = target.find_most_active_rows(target.rng.uniform(1.2, 3))
    frozen_frame = target.episode.frames[target.camera][rows.start]
    target.transform_frames(lambda rgb: frozen_frame, rows)


@register_fault("blurred")
def inject_blurred_camera(target):
    sigma = target.rng.uniform(0.008, 0.02) * target.episode.frames[target.camera][0].shape[1]
    target.transform_frames(lambda rgb: cv2.GaussianBlur(rgb, (0, 0), sigma), range(len(target.episode)))


@register_fault("swapped_cameras")
def inject_swapped_cameras(target):
    first, second, *_ = frames = target.episode.frames
    frames[first], frames[second] = frames[second], frames[first]


@register_fault("same_video")
def inject_duplicate_camera(target):
    first, second, *_ = target.episode.frames
    target.episode.frames[second] = target.episode.frames[first]


@register_fault("picture_lag")
def inject_camera_lag(target):
    *_, camera = target.episode.frames
    rows = np.maximum(np.arange(len(target.episode)) - target.rng.integers(3, 10), 0)
    target.episode.frames[camera] = target.episode.select_rows(rows).frames[camera]


@register_fault("unrelated_pictures", "picture_lag")
def inject_unrelated_video(target):
    *_, camera = target.episode.frames
    other_frames = target.demonstrations[0].frames[camera]
    target.episode.frames[camera] = [other_frames[-1 - row % len(other_frames)] for row in range(len(target.episode))]


@register_fault("spike")
def inject_spike(target):
    size = target.rng.uniform(0.3, 2) * target.joint_ranges[target.joint]
    target.episode.state[target.row : target.row + target.rng.integers(1, 3), target.joint] += size


@register_fault("jump")
def inject_jump(target):
    size = target.rng.uniform(0.35, 2) * target.joint_ranges[target.joint]
    target.episode.state[target.row :, target.joint] += size
    target.episode.action[target.row :, target.joint] += size


@register_fault("saturation")
def inject_clipped_joint(target):
    commands = target.episode.action[:, target.joint]
    ends = (commands[0], commands[-1])
    sign = 1 if commands.max() - max(ends) > min(ends) - commands.min() else -1
    for values in (target.episode.state, target.episode.action):
        # The sign makes the larger excursion of the joint its maximum.
        positions = sign * values[:, target.joint]
        rest_position, clipped_fraction = max(positions[0], positions[-1]), target.rng.uniform(0.3, 0.6)
        limit = positions.max() - clipped_fraction * (positions.max() - rest_position)
        values[:, target.joint] = sign * np.minimum(positions, limit)


@register_fault("dead_dimension", affects_one_episode=False)
def inject_dead_joint(target):
    for demonstration in target.demonstrations:
        demonstration.state[:, target.joint] = demonstration.action[:, target.joint] = 0.5


@register_fault("not_following")
def inject_stalled_motor(target):
    rows = target.find_most_active_rows(target.rng.uniform(1.5, 2.5))
    target.episode.state[rows.start :, target.joint] = target.episode.state[rows.start, target.joint]


@register_fault("action_timing")
def inject_action_after_state(target):
    target.episode.action = target.episode.action[
        np.maximum(np.arange(len(target.episode.action)) - target.rng.integers(5, 12), 0)
    ]


@register_fault("joint_order", affects_one_episode=False)
def inject_permuted_action(target):
    for demonstration in target.demonstrations:
        demonstration.action[:, target.arm_joints] = demonstration.action[:, np.roll(target.arm_joints, 1)]


@register_fault("mixed_units")
def inject_episode_in_degrees(target):
    target.episode.state, target.episode.action = np.degrees(target.episode.state), np.degrees(target.episode.action)


@register_fault("mixed_units", affects_one_episode=False)
def inject_action_in_degrees(target):
    for demonstration in target.demonstrations:
        demonstration.action = np.degrees(demonstration.action)


@register_fault("idle")
def inject_long_idle(target):
    rows, idle_row_count = np.arange(len(target.episode)), round(target.rng.uniform(3.5, 6) * FPS)
    target.demonstrations[target.episode_index] = target.episode.select_rows(
        np.pad(rows, target.rng.permutation([idle_row_count, 0]), "edge")
    )


@register_fault("duration")
def inject_truncated_episode(target):
    target.demonstrations[target.episode_index] = target.episode.select_rows(
        np.arange(round(len(target.episode) * target.rng.uniform(0.1, 0.35)))
    )


@register_fault("duplicate")
def inject_duplicate(target):
    target.demonstrations[target.episode_index] = target.demonstrations[0].select_rows(
        np.arange(target.rng.integers(15), len(target.demonstrations[0]))
    )


@register_fault("split_leak")
def inject_split_leak(target):
    target.demonstrations[target.episode_index] = replace(target.demonstrations[0], held_out=True)


@register_fault("empty_task", edits_files=True)
def inject_no_task(target):
    target.edit_entry(lambda entry: entry.update(tasks=[""]))


@register_fault("similar_tasks")
def inject_misspelled_task(target):
    task = target.episode.task
    target.episode.task = str(
        target.rng.choice([task.capitalize() + ".", task[:-3] + task[-2:], task.replace(" ", "  ", 1)])
    )


@register_fault("unlike_its_task")
def inject_outlier_motion(target):
    shift = target.rng.uniform(2, 3) * target.joint_ranges * target.rng.choice([-1, 1], len(target.joint_ranges))
    target.episode.state, target.episode.action = target.episode.state[::-1] + shift, target.episode.state[::-1] + shift
    target.episode.frames = {camera: frames[::-1] for camera, frames in target.episode.frames.items()}
