"""Requests action chunks from a checkpoint that runs in LeRobot's interpreter."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clapboard.common.arrays import Floats32
from clapboard.common.names import ACTION
from clapboard.dataset.model import DatasetSpec
from clapboard.errors import ClapboardError
from clapboard.interpreter.worker_process import WorkerLostError, WorkerProcess
from clapboard.rollout.observations import Observation

DEFAULT_INFERENCE_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class PolicyInfo:
    """The properties of a loaded policy that its scheduler needs. Lengths are in rows."""

    # Such as "act on cuda".
    description: str
    # The consecutive rows that one request needs.
    history_length: int
    chunk_length: int
    # How much of a chunk LeRobot would execute before the next inference.
    execution_length: int
    # Whether it uses real-time chunking, so that each chunk continues the previous one.
    uses_rtc: bool


class PolicyClient:
    """Loads the checkpoint in `checkpoint_directory`, trained on the dataset `spec`, in a process under `python`.

    The `poll_` methods raise ClapboardError if the process has exited, the policy has failed, or an inference has
    taken over `inference_timeout_s`. They wait for up to `timeout_s`, or without limit if it is None.
    """

    def __init__(
        self,
        checkpoint_directory: Path,
        spec: DatasetSpec,
        python: Path,
        inference_timeout_s: float = DEFAULT_INFERENCE_TIMEOUT_S,
    ) -> None:
        self._action_width = spec.columns[ACTION].width
        self._inference_timeout_s = inference_timeout_s
        self._worker = WorkerProcess(python, ".policy", "The policy process")
        self._loading = self._worker.submit(
            "load",
            directory=str(checkpoint_directory),
            robot_type=spec.robot_type,
            blank_observation=_build_blank_observation(spec),
        )
        self._pending: Future[Any] | None = None
        self._deadline_s = 0.0
        # Whether `reset` was called since the last request.
        self._is_reset = False

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        """The id of the policy process."""
        return self._worker.pid

    @property
    def is_busy(self) -> bool:
        """Whether a request has been made whose reply `poll_chunk` has not consumed yet."""
        return self._pending is not None

    def poll_info(self, timeout_s: float | None = 0.0) -> PolicyInfo | None:
        """Return the policy's properties, or None while it is loading."""
        if not wait([self._loading], timeout_s).done:
            return None
        reply = self._loading.result()
        self._worker.require_running()
        if reply["action_width"] != self._action_width:
            raise ClapboardError(
                f"The policy returns {reply['action_width']} values, and the dataset's action has "
                f"{self._action_width}.",
                "Give the dataset that it was trained on.",
            )
        history_length = 1 - reply["history_offsets"][0]
        return PolicyInfo(
            reply["description"], history_length, reply["chunk_length"], reply["execution_length"], reply["uses_rtc"]
        )

    def request_chunk(
        self, observations: Sequence[Observation], task: str, elapsed_rows: int | None = None, delay_rows: int = 0
    ) -> None:
        """Start an inference, and return at once. The policy must be loaded, and `is_busy` false.

        `observations` are consecutive rows, oldest first. If there are too few, the oldest is repeated, as at the
        start of an episode in training. Real-time chunking uses `elapsed_rows`, the rows from the previous request's
        newest row to this one's (None if the chunks are unrelated), and `delay_rows`, the rows of the new chunk that
        will have passed when it arrives.
        """
        assert not self.is_busy
        offsets = self._loading.result(0)["history_offsets"]
        self._pending = self._worker.submit(
            "predict",
            observations=[observations[max(0, len(observations) - 1 + offset)] for offset in offsets],
            task=task,
            reset=self._is_reset,
            elapsed_rows=elapsed_rows,
            delay_rows=delay_rows,
        )
        self._is_reset = False
        self._deadline_s = time.monotonic() + self._inference_timeout_s

    def poll_chunk(self, timeout_s: float | None = 0.0) -> Floats32 | None:
        """Return the requested chunk [chunk_length, action width], or None if there is none yet.

        Its actions are in the dataset's units, and action i belongs to the i-th row after the newest observation.
        """
        if self._pending is None:
            self._worker.require_running()
            return None
        remaining_s = max(0.0, self._deadline_s - time.monotonic())
        if not wait([self._pending], remaining_s if timeout_s is None else min(timeout_s, remaining_s)).done:
            if time.monotonic() >= self._deadline_s:
                raise WorkerLostError(f"The policy process returned no actions for {self._inference_timeout_s:g} s.")
            self._worker.require_running()
            return None
        reply, self._pending = self._pending, None
        chunk: Floats32 = reply.result()
        return None if self._is_reset else chunk

    def reset(self) -> None:
        """Clear the policy's state before its next inference, and discard the reply to a pending request."""
        self._is_reset = True

    def close(self) -> None:
        """Kill the policy process."""
        self._worker.close()


def _build_blank_observation(spec: DatasetSpec) -> Observation:
    """Return an observation of zeros with the features of `spec`."""
    observation: Observation = {
        key: np.zeros(column.width, np.float32)
        for key, column in spec.columns.items()
        if key.startswith("observation.")
    }
    for key, shape in spec.cameras.items():
        channel_count, dtype = (1, np.float32) if shape.depth else (3, np.uint8)
        observation[key] = np.zeros((shape.height, shape.width, channel_count), dtype)
    return observation
