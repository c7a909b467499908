"""Layout of the console's screen."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from clapboard.station.console.state import ConsoleState, StreamSummary, TakeSummary
from clapboard.station.console.ui.font import render_large_text
from clapboard.station.console.ui.screen import render_screen

RECORDING_STATE = ConsoleState(
    state="recording",
    task="put the cube in the bowl",
    elapsed_s=65,
    kept=3,
    target=50,
    streams=[StreamSummary(topic=f"/camera_{number}", rate_hz=30, age_s=0.1, ok=True) for number in range(5)],
    disk_seconds_left=3720,
    takes=[TakeSummary(number=0, task="", duration_s=2, verdict="redo", reason="gap: a camera")],
)


def render_text(state, **options):
    return "\n".join(line.text for line in render_screen(state, 80, 24, **options))


def test_screen_of_80_by_24_has_large_text_and_all_sections():
    screen = render_text(RECORDING_STATE)
    large_lines = [*render_large_text("REC 1:05  3/50"), *render_large_text("put the cube in the")]
    for expected_text in (*large_lines, "disk 1 h 2 min", "camera_4", "gap: a"):
        assert expected_text in screen


def test_screen_without_large_font_has_no_block_characters():
    assert "█" not in render_text(RECORDING_STATE, use_large_font=False)


@pytest.mark.slow
@given(st.text(st.characters() | st.sampled_from("\x1b\a\n\x9b把")), st.integers(1, 200), st.integers(1, 70))
def test_any_text_is_printable_and_fits_any_window(text, width, height):
    state = ConsoleState(
        folder=text,
        task=text,
        notice=text,
        alerts=[text],
        meta={"note": text},
        arms={text: text},
        takes=[TakeSummary(number=0, task=text, duration_s=1, verdict="redo", reason=text)],
        streams=[StreamSummary(topic=text)],
    )
    lines = render_screen(state, width, height, prompt=text)
    assert len(lines) == height
    assert all(line.text.isprintable() for line in lines)
    assert max(cell_len(line.text) for line in lines) <= width
