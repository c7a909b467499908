"""Random sequences of recording, correcting and exporting, compared with a simple model of the dataset."""

import os
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from clapboard.episodes.corrections.store import find_corrections_path
from clapboard.recording.reader import open_recording
from tests.support.bags import RIG_TEXT
from tests.support.command import run_clapboard
from tests.support.growing_datasets import (
    MAX_DURATION_S,
    EpisodeSummary,
    build_session_bag,
    correct_take,
    run_export,
    summarize_episodes,
    write_snapshot,
)

# Raise this for a longer search.
SEED_COUNT = int(os.environ.get("CLAPBOARD_GROWTH_SEEDS", "4"))
STEP_COUNT = 30


@dataclass
class Session:
    """One recording. Take i is marked from i + 0.2 to i + 0.8 s, and a discard mark follows at i + 1.1 s."""

    number: int
    path: Path
    # By take: "success", "failed" or "discarded".
    marked_outcomes: list[str]
    end_s: float
    # By take index: the corrected `task`, `outcome` and `end_s`.
    corrections: dict[int, dict] = field(default_factory=dict)
    # Earlier states of it, which lack the later marks and corrections.
    backups: list[Path] = field(default_factory=list)

    def write(self):
        bag = build_session_bag(self.number)
        for index, outcome in enumerate(self.marked_outcomes):
            bag.add_mark(index + 0.19, "start").add_mark(index + 0.81, "stop", success=outcome != "failed")
            if outcome == "discarded":
                bag.add_mark(index + 1.1, "discard")
        write_snapshot(bag, self.path, self.end_s)

    def list_finished_takes(self):
        return [index for index in range(len(self.marked_outcomes)) if index + 0.81 < self.end_s]

    def is_accepted(self, index):
        outcome = self.marked_outcomes[index]
        if outcome == "discarded" and self.end_s < index + 1.1:
            outcome = "success"
        return self.corrections.get(index, {}).get("outcome", outcome) == "success"


class DatasetModel:
    """Performs each operation on the files, and predicts the dataset."""

    def __init__(self, directory, seed):
        self.random = random.Random(seed)
        self.directory, self.dataset = directory, directory / "dataset"
        self.rig_path = directory / "rig.yaml"
        self.rig_path.write_text(RIG_TEXT)
        self.sessions = []
        # Both by (session number, take index).
        self.expected = {}
        self.sides = {}
        self.name_count = 0

    def make_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def record_session(self):
        outcomes = ["success", *self.random.choices(["success", "failed", "discarded"], [4, 1, 2], k=3)]
        path = self.directory / "bags" / (self.make_name("bag") + self.random.choice(["", ".mcap"]))
        self.sessions.append(Session(len(self.sessions), path, outcomes, self.random.choice([1, 1.5, 2])))
        self.sessions[-1].write()

    def grow_session(self):
        session = self.random.choice(self.sessions)
        session.end_s = min(session.end_s + self.random.choice([0.5, 1, 2]), MAX_DURATION_S)
        session.write()

    def rename_session(self):
        session = self.random.choice(self.sessions)
        session.path = session.path.rename(session.path.with_stem(self.make_name("renamed")))

    def repair_session(self):
        """Replace a recording with its repaired copy, and keep the original as a backup."""
        session, repaired = self.random.choice(self.sessions), self.directory / "bags" / self.make_name("repaired")
        corrections_path = find_corrections_path(open_recording(session.path))
        run_clapboard("repair", session.path, "--out", repaired)
        # The repaired copy has a corrections file of its own.
        if corrections_path:
            corrections_path.unlink()
        backup_directory = self.directory / self.make_name("backup")
        backup_directory.mkdir()
        session.backups.append(session.path.rename(backup_directory / session.path.name))
        session.path = repaired

    def correct_session(self):
        session = self.random.choice(self.sessions)
        index = self.random.choice(session.list_finished_takes())
        choices = [{"task": self.make_name("corrected")}, {"end_s": index + self.random.choice([0.6, 0.7])}]
        # The very first take stays, so that the dataset is never empty.
        if session.number or index:
            choices += [{"outcome": outcome} for outcome in ("success", "failed", "discarded")]
        changes = self.random.choice(choices)
        session.corrections.setdefault(index, {}).update(changes)
        new_span_s = (index + 0.19, changes.pop("end_s") + 0.01) if "end_s" in changes else None
        correct_take(session.path, index + 0.19, index + 0.81, new_span_s, **changes)

    def append_sessions(self):
        sessions = self.random.sample(self.sessions, self.random.randint(1, len(self.sessions)))
        sessions += [self.sessions[0]] if not self.expected and self.sessions[0] not in sessions else []
        paths = [session.path for session in sessions]
        paths += [path for session in sessions for path in session.backups if self.random.random() < 0.5]
        task = self.random.choice("AB")
        self.export_paths(paths, "--append", "--task", task)
        self.predict_export(sessions, task)

    def export_all_sessions(self):
        """Export without --append, which must either be refused or change only what an edit asks for."""
        task = self.random.choice("AB")
        has_other_task = any(
            episode.task != task and "task" not in self.sessions[number].corrections.get(index, {})
            for (number, index), episode in self.expected.items()
            if self.sessions[number].is_accepted(index)
        )
        if has_other_task:
            self.export_paths([self.directory / "bags"], "--task", task, status=2)
            self.check_dataset(self.dataset)
            self.export_paths([self.directory / "bags"], "--task", task, "--reapply")
            self.expected = {key: episode._replace(task=task) for key, episode in self.expected.items()}
        else:
            self.export_paths([self.directory / "bags"], "--task", task)
        self.predict_export(self.sessions, task)

    def import_dataset(self):
        if self.expected:
            imported = self.directory / "imported"
            run_clapboard("import", self.dataset, "--out", imported, "--workers", 1)
            self.check_dataset(imported)
            shutil.rmtree(imported)

    def export_paths(self, paths, *options, status=0):
        run_export(self.dataset, *paths, "--rig", self.rig_path, "--val", 0.3, *options, status=status)

    def predict_export(self, sessions, default_task):
        for session in sessions:
            for index in session.list_finished_takes():
                key, changes = (session.number, index), session.corrections.get(index, {})
                if not session.is_accepted(index):
                    self.expected.pop(key, None)
                    self.sides.pop(key, None)
                    continue
                task = changes.get("task", self.expected[key].task if key in self.expected else default_task)
                end_s = changes.get("end_s", index + 0.8)
                self.expected[key] = EpisodeSummary(session.number, round(index + 0.2, 1), round(end_s, 1), task)
        self.check_dataset(self.dataset)

    def check_dataset(self, directory):
        """Assert that each accepted take is present once, with its task and rows, on the side that it first had."""
        assert sorted(summarize_episodes(directory)) == sorted(self.expected.values())
        training_episodes = summarize_episodes(directory, "train")
        for key, episode in self.expected.items():
            is_training = episode in training_episodes
            assert self.sides.setdefault(key, is_training) == is_training


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_operations_keep_each_accepted_take_exactly_once(seed, tmp_path):
    model = DatasetModel(tmp_path, seed)
    weights = {
        model.record_session: 2,
        model.grow_session: 4,
        model.rename_session: 2,
        model.repair_session: 1.5,
        model.correct_session: 5,
        model.append_sessions: 5,
        model.export_all_sessions: 2,
        model.import_dataset: 1,
    }
    model.record_session()
    for operation in model.random.choices(list(weights), weights.values(), k=STEP_COUNT):
        print(operation.__name__)
        operation()
    model.export_all_sessions()
