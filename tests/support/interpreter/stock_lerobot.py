"""A worker service that runs stock LeRobot alone, as the reference for tests in the other environment."""

from functools import cache
from importlib.util import find_spec

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors


@cache
def load_dataset(directory):
    return LeRobotDataset("local/dataset", root=directory, video_backend="pyav")


class ReferenceService:
    def has_module(self, name):
        return find_spec(name) is not None

    def save_checkpoint(self, dataset_directory, directory):
        """Save an untrained ACT with its processors, as lerobot-train does."""
        torch.manual_seed(0)
        metadata = load_dataset(dataset_directory).meta
        sizes = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "chunk_size": 2, "n_action_steps": 1}
        config = ACTConfig(device="cpu", pretrained_backbone_weights=None, use_vae=False, **sizes)
        self._policy = make_policy(config, metadata)
        self._preprocessor, self._postprocessor = make_pre_post_processors(config, dataset_stats=metadata.stats)
        # LeRobot's default. A loader that kept this setting would download the weights.
        self._policy.config.pretrained_backbone_weights = "ResNet18_Weights.IMAGENET1K_V1"
        for component in (self._policy, self._preprocessor, self._postprocessor):
            component.save_pretrained(directory)

    def read_frame(self, dataset_directory, row_index):
        frame = load_dataset(dataset_directory)[row_index]
        return {key: frame[key].numpy() for key in self._policy.config.input_features}

    def select_action(self, frame):
        batch = self._preprocessor({key: torch.from_numpy(value) for key, value in frame.items()})
        return self._postprocessor(self._policy.select_action(batch))[0].numpy()


def create_service():
    return ReferenceService()
