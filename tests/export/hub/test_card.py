"""The generated dataset card."""

from clapboard import open_dataset
from clapboard.export.hub.card import render_dataset_card
from tests.support.datasets import NUMERIC_SPEC, make_episodes, write_dataset


def test_card_escapes_markup_in_task_text(tmp_path):
    task = "a | b\n---\n# <img src=x> [link](https://example.com) `code`"
    write_dataset(tmp_path / "dataset", make_episodes([3], NUMERIC_SPEC, tasks=[task]), NUMERIC_SPEC)
    card = render_dataset_card(open_dataset(tmp_path / "dataset"), "lab/cubes", "1", None)
    (task_row,) = (line for line in card.splitlines() if "img" in line)
    assert task_row.count("|") == 3
    assert not set("<>[]`:") & set(task_row)
