"""The bell patterns and tones of the console's cues."""

import wave
from typing import get_args
from unittest import mock

from clapboard.station.console.state import Cue
from clapboard.station.console.ui.sounds import BellPlayer, TonePlayer, synthesize_wav
from tests.support.ros import wait_until


def count_rings(cue):
    ring_bell = mock.Mock()
    bell = BellPlayer(ring_bell)
    bell.play_cue(cue)
    for step in range(100):
        bell.ring_if_due(step * 0.05)
    return ring_bell.call_count


def test_each_cue_has_its_own_ring_count():
    ring_counts = {cue: count_rings(cue) for cue in get_args(Cue)}
    assert ring_counts == {"start": 1, "stop": 2, "discard": 3, "done": 4, "trouble": 5}


def test_each_cue_has_its_own_tones():
    assert len({synthesize_wav(cue) for cue in get_args(Cue)}) == len(get_args(Cue))


def test_tone_player_pipes_wav_to_aplay(tmp_path, monkeypatch):
    fake_aplay, output_path = tmp_path / "aplay", tmp_path / "played.wav"
    fake_aplay.write_text(f"#!/bin/sh\n/bin/cat > '{tmp_path}/part' && /bin/mv '{tmp_path}/part' '{output_path}'")
    fake_aplay.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    player = TonePlayer()
    player.play_cue("stop")
    wait_until(output_path.exists)
    player.close()
    with wave.open(str(output_path)) as audio:
        assert audio.getnframes() / audio.getframerate() == 0.22
