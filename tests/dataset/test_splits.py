"""Selection of the held-out episodes."""

import math
from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard import ClapboardError
from clapboard.dataset.splits import list_split_warnings, select_held_out_episodes


@given(st.lists(st.sampled_from("abc")).map(lambda tasks: [*tasks, *"aabbcc"]), st.floats(0, 0.5))
def test_split_holds_out_last_fraction_of_each_task(tasks, fraction):
    held_out = select_held_out_episodes(tasks, None, fraction)
    for task in "abc":
        task_flags = [flag for flag, episode_task in zip(held_out, tasks, strict=True) if episode_task == task]
        assert task_flags == sorted(task_flags)
        assert sum(task_flags) == math.ceil(len(task_flags) * fraction)


@pytest.mark.parametrize(
    ("operators", "expected_operators"),
    [("abbbbbbbbb", "a"), ("aaabcccccc", "b"), ("aaaabbbbbb", "aaaa"), ("aaaaaaabcc", "cc")],
)
def test_split_by_operator_skips_one_that_is_far_too_large(operators, expected_operators):
    flags = select_held_out_episodes(["wave"] * len(operators), operators, 0.1, unit="operator")
    assert "".join(compress(operators, flags)) == expected_operators


def test_split_keeps_episodes_of_one_take_together():
    assert select_held_out_episodes(["a"] * 5, [0, 1, 2, 3, 3], 0.2) == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("tasks", "take_ids", "fraction", "expected_flags"),
    [
        (["a", "a", "rare"], None, 0.2, [False, True, False]),
        (["a", "a", "rare", "rare"], [0, 1, 2, 2], 0.2, [False, True, False, False]),
        (["rare", "a", "a", "a"], None, 0.9, [False, False, True, True]),
    ],
)
def test_split_task_with_one_take_is_for_training_and_listed(tasks, take_ids, fraction, expected_flags):
    assert select_held_out_episodes(tasks, take_ids, fraction) == expected_flags
    (warning,) = list_split_warnings(tasks, expected_flags, fraction)
    assert warning.endswith("for training: 'rare'.")


def test_split_fixed_flags_stay_and_count_toward_fraction():
    fixed_flags = [False, True, False, None, None, None]
    assert select_held_out_episodes(["a"] * 6, None, 0.3, (), fixed_flags) == [False, True, False, False, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["pick", "place"], None, 0, ["plaec"]), "Did you mean 'place'"),
        ((["a"], None, 0, ["a"]), "Every task is held out"),
        ((["a"], None, 20), "from 0 to below 1"),
        ((["a"], None, math.nan), "from 0 to below 1"),
    ],
)
def test_invalid_split_raises_with_reason(arguments, message):
    with pytest.raises(ClapboardError, match=message):
        select_held_out_episodes(*arguments)
