"""Decoding of terminal input."""

import pytest

from clapboard.station.console.ui.keyboard import KeyCommand, KeyDecoder


def decode_reads(*reads):
    """Return the commands for `reads`, which arrive one second apart."""
    decoder = KeyDecoder()
    return [command for time_s, data in enumerate(reads) for command in decoder.decode_input(data, time_s)]


def test_prompt_supports_editing_and_split_utf8():
    assert decode_reads(b"tdrop", b"\x15caf\xc3", b"\xa9x\x7f\r") == [KeyCommand("task", "café")]


def test_escape_cancels_prompt():
    assert decode_reads(b"mdiscard", b"\x1b", b"", b"f") == [KeyCommand("fail")]


def test_paste_pedal_keys_and_unknown_sequences_trigger_nothing():
    assert decode_reads(b"\x1b[200~A d q\x1b[201~", b"abc", b"\x1b[1;5A\x1b[[A") == []


def test_split_arrow_sequence_is_not_the_arm_key():
    assert decode_reads(b"\x1b", b"[", b"", b"A", b"\x1bOA") == [KeyCommand("previous")] * 2


def test_pasted_newline_does_not_submit_prompt():
    assert decode_reads(b"t\x1b[200~two\nlines\x1b[201~\n") == [KeyCommand("task", "two lines")]


def test_repeated_space_in_one_read_toggles_once():
    assert decode_reads(b"     ", b" ") == [KeyCommand("start_stop")] * 2


@pytest.mark.parametrize("key", [b" ", b"h"])
def test_held_toggle_key_acts_once_despite_repeat_delay(key):
    decoder = KeyDecoder()
    assert [len(decoder.decode_input(key, time_s)) for time_s in (10, 10.66, 10.7, 10.74, 12)] == [1, 0, 0, 0, 1]
