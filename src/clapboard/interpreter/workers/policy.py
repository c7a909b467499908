"""Loads a LeRobot checkpoint with its saved processors, and predicts action chunks with it."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.utils.device_utils import auto_select_torch_device
from lerobot.utils.import_utils import register_third_party_plugins
from numpy.typing import NDArray

from .predictors import create_predictor
from .server import WorkerError, format_exception

MILLIMETERS_PER_METER = 1000
# Settings of the training run that do not apply to a rollout, and their replacements.
CONFIG_OVERRIDES = {
    # torchvision would download them, although the checkpoint overwrites them.
    "pretrained_backbone_weights": None,
    # The scheduler blends overlapping chunks by their times.
    "temporal_ensemble_coeff": None,
    # As in lerobot-rollout. A new input shape would otherwise compile for minutes while the robot moves.
    "compile_model": False,
}

Observation = dict[str, NDArray[Any]]


class PolicyService:
    """One checkpoint. `load` must be called first."""

    def load(self, directory: str, robot_type: str | None, blank_observation: Observation) -> dict[str, Any]:
        """Load the checkpoint in `directory`, and describe it.

        It is run once on `blank_observation`, which reveals features that do not fit and the shape of its chunks, and
        takes the cost of the first inference before the robot moves.
        """
        # Leave one core for the arbiter and the recorder.
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) - 1)))
        self._device = auto_select_torch_device()
        self._robot_type = robot_type
        try:
            config = PreTrainedConfig.from_pretrained(directory)
            config.device = self._device.type
            for name, value in CONFIG_OVERRIDES.items():
                if hasattr(config, name):
                    setattr(config, name, value)
            policy = _load_policy(Path(directory), config)
            preprocessor, postprocessor = make_pre_post_processors(
                config, directory, preprocessor_overrides={"device_processor": {"device": config.device}}
            )
            self._depth_units_per_meter = _read_depth_units_per_meter(Path(directory))
        except Exception as error:
            raise WorkerError(
                f"LeRobot cannot load {directory}: {format_exception(error)}",
                "Use the release that trained it. Nothing is downloaded, so any base model or tokenizer must be in "
                "the Hugging Face cache.",
            ) from None
        self._use_mixed_precision = bool(config.use_amp) and self._device.type == "cuda"
        predictor = self._predictor = create_predictor(policy, preprocessor, postprocessor)
        chunk = self.predict([blank_observation] * len(predictor.history_offsets), "", reset=True)
        predictor.reset()
        return {
            "description": f"{config.type} on {config.device}",
            "history_offsets": predictor.history_offsets,
            "chunk_length": len(chunk),
            "execution_length": min(predictor.execution_length or len(chunk), len(chunk)),
            "uses_rtc": predictor.uses_rtc,
            "action_width": chunk.shape[1],
        }

    def predict(
        self,
        observations: list[Observation],
        task: str,
        reset: bool,
        elapsed_rows: int | None = None,
        delay_rows: int = 0,
    ) -> NDArray[np.float32]:
        """Return the chunk [rows, values] for `observations`, one per history offset, in the dataset's units.

        `reset` clears the policy's state first. The other parameters are those of `PolicyClient.request_chunk`.
        """
        if reset:
            self._predictor.reset()
        try:
            batches = [self._build_batch(observation, task) for observation in observations]
            with torch.autocast(self._device.type, enabled=self._use_mixed_precision):
                chunk = self._predictor.predict(batches, elapsed_rows, delay_rows)
        except Exception as error:
            raise WorkerError(
                f"The policy failed on {', '.join(observations[-1])}: {format_exception(error)}",
                "Check that the dataset is the one that it was trained on.",
            ) from None
        return np.asarray(chunk.float().cpu().numpy(), np.float32)

    def _build_batch(self, observation: Observation, task: str) -> Any:
        """Return `observation` as tensors on the device, with depth in the unit that the policy was trained on."""
        arrays = {
            key: value * self._depth_units_per_meter if value.ndim == 3 and value.dtype != np.uint8 else value
            for key, value in observation.items()
        }
        return prepare_observation_for_inference(arrays, self._device, task, self._robot_type)


def _load_policy(directory: Path, config: Any) -> Any:
    """Return the policy in `directory`. A PEFT adapter is merged into its base model."""
    policy_class = get_policy_class(config.type)
    if not (directory / "adapter_config.json").is_file():
        # Without `strict`, a missing weight would keep its random initial value.
        return policy_class.from_pretrained(directory, config=config, strict=True)
    from peft import PeftConfig, PeftModel

    adapter = PeftConfig.from_pretrained(directory)
    base_policy = policy_class.from_pretrained(
        adapter.base_model_name_or_path, config=config, revision=adapter.revision
    )
    return PeftModel.from_pretrained(base_policy, directory, config=adapter).merge_and_unload().eval()


def _read_depth_units_per_meter(directory: Path) -> int:
    """Return 1 if the checkpoint was trained on depth in meters, and else 1000 for LeRobot's default, millimeters."""
    path = directory / "train_config.json"
    dataset_config = json.loads(path.read_bytes()).get("dataset", {}) if path.is_file() else {}
    return 1 if dataset_config.get("depth_output_unit") == "m" else MILLIMETERS_PER_METER


def create_service() -> PolicyService:
    """Return the object whose methods the parent calls."""
    register_third_party_plugins()
    return PolicyService()
