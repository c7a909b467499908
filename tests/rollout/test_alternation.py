"""The order in which a blind comparison runs its checkpoints."""

import random
from collections import Counter

from clapboard.episodes.segmentation.marks import TakeLog
from clapboard.messages.protocol.marks import Mark
from clapboard.rollout.alternation import CheckpointAlternation


def run_takes(checkpoint_count, end_events, seed=0, has_control=True):
    """Run one take per entry of `end_events`, which is the mark that ends it. Returns the checkpoint of each."""
    alternation, take_log, indices = CheckpointAlternation(checkpoint_count, random.Random(seed)), TakeLog(), []
    for end_event in end_events:
        take_log.apply_mark(Mark(event="start", stamp_ns=1))
        alternation.update_selection(take_log, has_control=has_control)
        indices.append(alternation.index)
        assert not alternation.update_selection(take_log, has_control=has_control)
        take_log.apply_mark(Mark(event=end_event, stamp_ns=2))
        assert alternation.update_selection(take_log, has_control=has_control) == (checkpoint_count > 1)
    return indices


def test_alternation_runs_every_checkpoint_once_per_round_in_random_order():
    indices = run_takes(3, ["stop"] * 180)
    rounds = {tuple(indices[start : start + 3]) for start in range(0, len(indices), 3)}
    assert len(rounds) == 6
    assert all(sorted(order) == [0, 1, 2] for order in rounds)


def test_alternation_makes_up_for_discarded_takes():
    end_events = ["stop", "discard", "discard", "stop", "discard", "stop", "stop"]
    for seed in range(20):
        indices = run_takes(2, end_events, seed)
        assert Counter(index for index, event in zip(indices, end_events, strict=True) if event == "stop") == {
            0: 2,
            1: 2,
        }


def test_alternation_with_one_checkpoint_never_selects():
    assert run_takes(1, ["stop"] * 3) == [0, 0, 0]
