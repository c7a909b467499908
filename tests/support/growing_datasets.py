"""Recordings that grow and are corrected, and a summary of a dataset that shows where each episode's rows came from."""

import copy
import shutil
from functools import cache
from typing import NamedTuple

from clapboard.common.names import STATE
from clapboard.dataset.lerobot.reader import open_dataset
from clapboard.episodes.corrections.file import Correction
from clapboard.episodes.corrections.store import load_corrections, save_corrections
from clapboard.recording.reader import open_recording
from tests.support.bags import RIG_TEXT, build_simple_bag, to_timestamp_ns
from tests.support.command import run_clapboard

MAX_DURATION_S = 5


class EpisodeSummary(NamedTuple):
    """One episode of recordings from `build_session_bag`. Times are those of its first and last row."""

    session: int
    start_s: float
    end_s: float
    task: str


@cache
def _build_unmarked_bag(session):
    return build_simple_bag(MAX_DURATION_S, lambda time_s: [time_s, session])


def build_session_bag(session=0, take_count=0, task=None):
    """Return a bag whose joint `a` is the time and `b` is `session`. Take i is marked from i + 0.2 to i + 0.8 s."""
    bag = copy.copy(_build_unmarked_bag(session))
    bag.types, bag.messages = dict(bag.types), list(bag.messages)
    for index in range(take_count):
        bag.add_mark(index + 0.19, "start", task=task).add_mark(index + 0.81, "stop")
    return bag


def write_snapshot(bag, path, end_s=MAX_DURATION_S, rig_text=RIG_TEXT):
    """Write what `bag` has received by `end_s` to `path`: as another tool's file if it ends in .mcap.

    This replaces a previous snapshot there, and keeps its corrections.
    """
    snapshot = copy.copy(bag)
    snapshot.messages = [message for message in bag.messages if message.receive_ns <= to_timestamp_ns(end_s + 0.01)]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".mcap":
        return snapshot.write_external_mcap(path)
    corrections = {file.name: file.read_bytes() for file in path.glob("*.corrections.json")}
    shutil.rmtree(path, ignore_errors=True)
    snapshot.write_recording(path, rig_text)
    for name, content in corrections.items():
        (path / name).write_bytes(content)
    return path


def correct_take(path, start_s, end_s, new_span_s=None, **changes):
    """Add `changes` to the correction of the take from `start_s` to `end_s`, as review would."""
    recording = open_recording(path)
    corrections, was_ns = load_corrections(recording), (to_timestamp_ns(start_s), to_timestamp_ns(end_s))
    if new_span_s:
        changes |= dict(zip(("start_ns", "end_ns"), map(to_timestamp_ns, new_span_s), strict=True))
    entries = {entry.was_ns: entry for entry in corrections.takes}
    entries[was_ns] = Correction(**dict(entries.get(was_ns, {})) | {"was_ns": was_ns} | changes)
    save_corrections(recording, corrections.model_copy(update={"takes": tuple(entries.values())}))


def write_annotations(path, *rows):
    """Write (start_s, end_s, task) `rows` as the CSV file `path`, and return it."""
    lines = (f"{start_s - 0.01},{end_s + 0.01},{task}" for start_s, end_s, task in rows)
    path.write_text("\n".join(["start_s,end_s,task", *lines]))
    return path


def run_export(output_directory, *arguments, status=0):
    """Run `clapboard export` in this process, and return its output."""
    return run_clapboard("export", *arguments, "--out", output_directory, "--workers", 1, status=status)


def summarize_episodes(dataset_directory, split=None):
    """Return an EpisodeSummary for each episode of the LeRobot dataset, or of its `split`, in order."""
    dataset, summaries = open_dataset(dataset_directory), []
    for index in dataset.split(split) if split else range(len(dataset)):
        times_s, sessions = dataset.values(index)[STATE].T.tolist()
        (task,) = dataset.entries[index].tasks
        summaries.append(EpisodeSummary(round(sessions[0]), round(times_s[0], 1), round(times_s[-1], 1), task))
    return summaries
