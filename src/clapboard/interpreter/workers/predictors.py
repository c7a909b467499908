"""The two ways to get a whole action chunk from a LeRobot policy."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from lerobot.inference import ExecutionMode, chunk_inference_context, predict_chunk, supports_rtc_inference
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.processor import (
    NormalizerProcessorStep,
    RelativeActionsProcessorStep,
    policy_output_to_transition,
    transition_to_policy_action,
)

from .server import WorkerError

# These predict `horizon` actions from their oldest observation on, and return only `n_action_steps` of them.
HORIZON_POLICY_TYPES = ("diffusion", "multi_task_dit")
# These condition each chunk on the previous one having been executed exactly, with no inference time in between.
SYNCHRONOUS_POLICY_TYPES = ("lingbot_va", "praxis")
HISTORY_SETTINGS = ("observation_delta_indices", "image_observation_delta_indices", "state_observation_delta_indices")


class Predictor(ABC):
    """A policy with its pre- and postprocessor."""

    def __init__(self, policy: Any, preprocessor: Any, postprocessor: Any) -> None:
        self._policy, self._preprocessor, self._postprocessor = policy, preprocessor, postprocessor
        # The rows that the policy reads, in ascending order. The newest is 0.
        self.history_offsets = [0]
        # The number of actions that LeRobot would execute before the next inference. None for all of them.
        self.execution_length: int | None = getattr(policy.config, "n_action_steps", None)
        self.uses_rtc = False

    def reset(self) -> None:
        """Clear the observation history and any state from previous chunks."""
        for component in (self._policy, self._preprocessor, self._postprocessor):
            component.reset()

    @abstractmethod
    def predict(self, batches: list[Any], elapsed_rows: int | None, delay_rows: int) -> Any:
        """Return the postprocessed chunk [rows, values] for `batches`, one per history offset."""


class DirectPredictor(Predictor):
    """Uses LeRobot's chunk interface, for a policy that reads one row and declares the ChunkPolicySpec `spec`."""

    def __init__(self, policy: Any, preprocessor: Any, postprocessor: Any, spec: Any) -> None:
        super().__init__(policy, preprocessor, postprocessor)
        self.execution_length = spec.execution_steps
        self._spec = replace(spec, execution_steps=spec.prediction_steps)
        self._relative_step = _find_step(preprocessor, RelativeActionsProcessorStep)
        self._normalizer_step = _find_step(preprocessor, NormalizerProcessorStep)
        self._previous: Any = None
        self._mode = ExecutionMode.CHUNK
        self.uses_rtc = ExecutionMode.RTC_GUIDED in spec.modes and supports_rtc_inference(policy)
        if self.uses_rtc:
            is_trained = ExecutionMode.RTC_TRAINED in spec.modes
            self._mode = ExecutionMode.RTC_TRAINED if is_trained else ExecutionMode.RTC_GUIDED
            policy.config.rtc_config = RTCConfig(mode="trained" if is_trained else "guided")
            self._default_horizon = policy.config.rtc_config.execution_horizon
            if hasattr(policy, "init_rtc_processor"):
                policy.init_rtc_processor()

    def reset(self) -> None:
        super().reset()
        self._previous = None

    def predict(self, batches: list[Any], elapsed_rows: int | None, delay_rows: int) -> Any:
        with chunk_inference_context(self._mode):
            self._previous = predict_chunk(
                self._policy,
                self._postprocessor,
                self._preprocessor(batches[-1]),
                spec=self._spec,
                mode=self._mode,
                canonical_action_dim=self._policy.config.action_feature.shape[0],
                model_action_dim=self._previous.model_actions.shape[1] if self._previous else None,
                device=self._policy.config.device,
                relative_step=self._relative_step,
                normalizer_step=self._normalizer_step,
                **self._prepare_continuation(elapsed_rows, delay_rows),
            )
        return self._previous.canonical_actions

    def _prepare_continuation(self, elapsed_rows: int | None, delay_rows: int) -> dict[str, Any]:
        """Return the arguments of `predict_chunk` with which the new chunk continues the rest of the previous one."""
        if not (self.uses_rtc and self._previous) or elapsed_rows is None:
            return {}
        remaining_rows = self._spec.prediction_steps - elapsed_rows
        if elapsed_rows < 0 or remaining_rows <= 0:
            return {}
        # The rows within the delay are never executed, so guidance must extend past them to have any effect.
        horizon = min(max(self._default_horizon, 2 * delay_rows), remaining_rows)
        self._policy.config.rtc_config.execution_horizon = horizon
        max_delay = self._spec.training_max_delay if self._mode is ExecutionMode.RTC_TRAINED else horizon
        return {
            "rtc_horizon": horizon,
            "inference_delay": min(delay_rows, max_delay, horizon),
            "model_continuation": self._previous.model_actions[elapsed_rows:],
            "canonical_continuation": self._previous.canonical_actions[elapsed_rows:],
        }


class QueuePredictor(Predictor):
    """Replays the history through `select_action`, and then reads the action queue that the newest row has filled.

    LeRobot has no chunk interface for policies with an observation history: only `select_action` stores it.
    """

    def __init__(self, policy: Any, preprocessor: Any, postprocessor: Any) -> None:
        super().__init__(policy, preprocessor, postprocessor)
        config = policy.config
        offsets = {offset for name in HISTORY_SETTINGS for offset in getattr(config, name, None) or () if offset < 0}
        self.history_offsets = sorted(offsets | set(range(1 - config.n_obs_steps, 1)))
        if config.type in HORIZON_POLICY_TYPES:
            config.n_action_steps = config.horizon - config.n_obs_steps + 1

    def predict(self, batches: list[Any], elapsed_rows: int | None, delay_rows: int) -> Any:
        self.reset()
        queue = _get_action_queue(self._policy)
        with torch.inference_mode():
            for offset in range(self.history_offsets[0], 0):
                # While its queue is not empty, a policy stores the observation and skips inference.
                queue.append(torch.zeros(1, *self._policy.config.action_feature.shape))
                batch = batches[bisect_right(self.history_offsets, offset) - 1]
                self._policy.select_action(self._preprocessor(dict(batch)))
            queue.clear()
            output = self._policy.select_action(self._preprocessor(batches[-1]))
            actions = [transition_to_policy_action(policy_output_to_transition(output)), *queue]
            # One at a time, as in LeRobot's own loop. Relative actions are added to the newest row's state.
            return torch.cat([self._postprocessor(action.reshape(1, -1)).reshape(1, -1) for action in actions])


def create_predictor(policy: Any, preprocessor: Any, postprocessor: Any) -> Predictor:
    """Return the predictor that fits `policy`."""
    if policy.config.type in SYNCHRONOUS_POLICY_TYPES:
        raise WorkerError(
            f"A {policy.config.type} policy requires the robot to wait during inference, and a rollout never does.",
            "Run it with lerobot-rollout.",
        )
    try:
        spec = policy.chunk_inference_spec()
    except ValueError:
        # This is how a policy declines the chunk interface.
        spec = None
    if spec and spec.current_observation_only:
        return DirectPredictor(policy, preprocessor, postprocessor, spec)
    return QueuePredictor(policy, preprocessor, postprocessor)


def _find_step(pipeline: Any, step_type: type) -> Any:
    """Return the enabled step of `step_type` in `pipeline`, or None."""
    return next(
        (step for step in pipeline.steps if isinstance(step, step_type) and getattr(step, "enabled", True)), None
    )


def _get_action_queue(policy: Any) -> "deque[Any]":
    """Return the queue in which `policy` keeps the rest of a chunk, or an unused one if it predicts single actions."""
    for name in policy._action_queue_attrs:
        queue = getattr(policy, name, None)
        queue = queue.get("action") if isinstance(queue, dict) else queue
        if isinstance(queue, deque):
            return queue
    return deque()
