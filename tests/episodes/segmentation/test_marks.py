import pytest
from hypothesis import given
from hypothesis import strategies as st

from clapboard.episodes.segmentation.marks import replay_marks
from clapboard.messages.protocol.marks import Mark, encode_mark, parse_mark, parse_marks


def replay_events(*events):
    marks = [Mark(event, 10 * (index + 1), **details) for index, (event, details) in enumerate(events)]
    return replay_marks(marks, 0, 1000)


START, STOP, FAIL, DISCARD = ("start", {}), ("stop", {}), ("stop", {"success": False}), ("discard", {})


@pytest.mark.parametrize(
    ("events", "outcomes"),
    [
        ([START, STOP, START, FAIL], ["success", "failed"]),
        ([START, START, STOP], ["unfinished", "success"]),
        ([START, STOP, START], ["success", "unfinished"]),
        ([START, STOP, START, DISCARD], ["success", "discarded"]),
        ([START, STOP, START, FAIL, DISCARD, DISCARD], ["success", "discarded"]),
        ([START, DISCARD, STOP], ["discarded"]),
        ([DISCARD, STOP], []),
    ],
)
def test_mark_sequence_gives_expected_outcomes(events, outcomes):
    assert [take.outcome for take in replay_events(*events).takes] == outcomes


def test_stop_without_open_take_is_ignored_with_warning():
    log = replay_events(START, STOP, STOP)
    assert (log.takes[0].start_ns, log.takes[0].end_ns) == (10, 20)
    assert "Ignored a stop" in log.warnings[0]


def test_task_mark_applies_from_next_start_and_meta_from_open_take():
    log = replay_events(
        *[("task", {"task": "a"}), START, STOP],
        *[START, ("task", {"task": "b"}), ("meta", {"meta": {"operator": "left"}}), STOP],
        *[("start", {"task": "c"}), STOP, START, STOP],
    )
    assert [take.task for take in log.takes] == ["a", "a", "c", "b"]
    assert [take.meta.get("operator") for take in log.takes] == [None, "left", "left", "left"]


def test_replay_marks_sorts_by_timestamp():
    assert replay_marks([Mark("stop", 20), Mark("start", 10)], 0, 30).takes[0].outcome == "success"


def test_parse_mark_without_timestamp_uses_receive_time():
    assert parse_mark('{"event": "start"}', 77).stamp_ns == 77


@pytest.mark.parametrize(
    "text", ["start", "[" * 5000, '{"event": "strat"}', '{"event": "stop", "success": "false"}', '{"event": "task"}']
)
def test_parse_marks_with_invalid_text_warns(text):
    marks, warnings = parse_marks([(1, text), (2, '{"event": "start"}')])
    assert marks == [Mark("start", 2)]
    assert warnings[0].startswith("Ignored the mark")


@given(st.text(min_size=1).map(str.strip).filter(bool), st.integers(1, 2**63 - 1), st.booleans())
def test_encoded_mark_round_trips(text, stamp_ns, success):
    for mark in (Mark("start", stamp_ns, text, meta={"note": text}), Mark("stop", stamp_ns, success=success)):
        assert parse_mark(encode_mark(mark), 0) == mark


@pytest.mark.parametrize("stamp", [1_750_000_004.5, 1_750_000_004_500, 1_750_003_604_500_000_000])
def test_discard_with_wrong_timestamp_unit_or_zone_discards_its_take(stamp):
    texts = ['{"event": "start"}', '{"event": "stop"}', f'{{"event": "discard", "stamp_ns": {stamp}}}'] * 2
    marks, warnings = parse_marks(((1_750_000_002 + index) * 10**9, text) for index, text in enumerate(texts[:5]))
    assert [take.outcome for take in replay_marks(marks, 0, 2**62).takes] == ["discarded", "success"]
    assert "stamp_ns" in warnings[0]
