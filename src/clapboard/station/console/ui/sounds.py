"""Audio cues for an operator who is watching the robot: the terminal bell, which works over SSH, and tones."""

import io
import shutil
import subprocess
import wave
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np

from clapboard.station.console.state import Cue

# The pause after each ring. Terminals drop rings that are less than about 0.2 s apart.
BELL_PAUSES_S: dict[Cue, tuple[float, ...]] = {
    "start": (0.5,),
    "stop": (0.25, 0.6),
    "discard": (0.5, 0.5, 0.6),
    "trouble": (0.22, 0.22, 0.22, 0.22, 0.6),
    "done": (0.25, 0.6, 0.25, 0.6),
}
TONE_FREQUENCIES_HZ: dict[Cue, tuple[int, ...]] = {
    "start": (660, 990),
    "stop": (990, 660),
    "discard": (440, 330, 220),
    "trouble": (1400, 1000, 1400, 1000, 1400, 1000),
    "done": (523, 659, 784, 1047),
}
PLAYER_COMMAND = ("aplay", "--quiet")
MAX_CONCURRENT_PLAYERS = 3
# With these values the longest cue fits into a pipe's buffer, so writing it to the player never blocks.
SAMPLE_RATE_HZ = 16_000
TONE_DURATION_S = 0.11
# Each tone fades in and out, to avoid clicks.
FADE_DURATION_S = 0.01
# Of 16-bit samples.
TONE_AMPLITUDE = 12_000


class BellPlayer:
    """Plays cues as patterns of rings, without blocking. `ring_bell` rings once."""

    def __init__(self, ring_bell: Callable[[], None]) -> None:
        self._ring_bell = ring_bell
        self._queued_pauses_s: deque[float] = deque()
        self._next_ring_s = 0.0

    def play_cue(self, cue: Cue) -> None:
        """Queue the rings of `cue`. They replace those of an outdated cue, except that `done` follows its stop cue."""
        if cue != "done":
            self._queued_pauses_s.clear()
        self._queued_pauses_s += BELL_PAUSES_S[cue]

    def ring_if_due(self, now_s: float) -> None:
        """Play the next queued ring if its time has come. Call it periodically, with the monotonic time."""
        if self._queued_pauses_s and now_s >= self._next_ring_s:
            self._ring_bell()
            self._next_ring_s = now_s + self._queued_pauses_s.popleft()


class TonePlayer:
    """Plays cues on this computer's sound card through ALSA's `aplay`. Does nothing if that is not installed."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_installed = shutil.which(PLAYER_COMMAND[0]) is not None

    def play_cue(self, cue: Cue) -> None:
        """Start to play `cue` in the background."""
        self._processes = [process for process in self._processes if process.poll() is None]
        if not self._is_installed or len(self._processes) >= MAX_CONCURRENT_PLAYERS:
            return
        with suppress(OSError):
            process = subprocess.Popen(
                PLAYER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            self._processes.append(process)
            assert process.stdin
            with process.stdin:
                process.stdin.write(synthesize_wav(cue))

    def close(self) -> None:
        """Stop any cue that is still playing."""
        for process in self._processes:
            process.kill()
            process.wait()


@cache
def synthesize_wav(cue: Cue) -> bytes:
    """Return the tones of `cue` as a mono 16-bit WAV file."""
    times_s = np.arange(round(TONE_DURATION_S * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ
    envelope = np.minimum(1, np.minimum(times_s, TONE_DURATION_S - times_s) / FADE_DURATION_S)
    samples = TONE_AMPLITUDE * envelope * np.sin(2 * np.pi * np.outer(TONE_FREQUENCIES_HZ[cue], times_s))
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE_HZ, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()
