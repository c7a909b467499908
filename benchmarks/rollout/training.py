"""Trains LeRobot's ACT, with its own loss and processors, and saves a stock checkpoint.

Arguments: the dataset's directory, the checkpoint's directory and the number of steps.

Only a few channels of the backbone are trained, and the images are decoded once and kept in memory. lerobot-train does
neither, and would take many hours on a CPU.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.dataset_metadata import LeRobotDatasetMetadata
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors

import clapboard
from benchmarks.rollout.narrow_backbone import copy_weights, narrow_backbone
from clapboard.common.names import ACTION, STATE

CHUNK_LENGTH = 32
# How many actions of each chunk LeRobot's own loop executes.
EXECUTION_LENGTH = 12
BATCH_SIZE = 32
PEAK_LEARNING_RATE = 2e-3
WARMUP_FRACTION = 0.05
MAX_GRADIENT_NORM = 1.0
REPORT_COUNT = 20


def load_rows(dataset_directory, device):
    """Return every row's state, uint8 [3, height, width] images and chunk of actions, as tensors by feature key."""
    dataset = clapboard.open_dataset(dataset_directory)

    def load_episode(index):
        episode = dataset.episode(index)
        # The last action is repeated, so that the policy learns to stay where a demonstration ends.
        chunk_rows = np.minimum(np.arange(episode.length)[:, None] + np.arange(CHUNK_LENGTH), episode.length - 1)
        images = {key: np.stack(list(clip.rgb_frames())) for key, clip in episode.clips.items()}
        return {STATE: episode.values[STATE], ACTION: episode.values[ACTION][chunk_rows], **images}

    with ThreadPoolExecutor() as executor:
        episodes = list(executor.map(load_episode, range(len(dataset))))
    rows = {key: torch.from_numpy(np.concatenate([arrays[key] for arrays in episodes])) for key in episodes[0]}
    return {key: (value.permute(0, 3, 1, 2) if value.ndim == 4 else value).to(device) for key, value in rows.items()}


def sample_batch(rows):
    """Return BATCH_SIZE random `rows` in the format of LeRobot's data loader."""
    actions = rows[ACTION]
    indices = torch.randint(len(actions), (BATCH_SIZE,), device=actions.device)
    batch = {key: value[indices] / 255 if value.ndim == 4 else value[indices] for key, value in rows.items()}
    return batch | {"action_is_pad": actions.new_zeros((BATCH_SIZE, CHUNK_LENGTH), dtype=torch.bool)}


def train_policy(dataset_directory, checkpoint_directory, step_count):
    """Train for `step_count` steps, on a GPU if there is one. Nothing is downloaded."""
    torch.manual_seed(0)
    config = ACTConfig(
        chunk_size=CHUNK_LENGTH,
        n_action_steps=EXECUTION_LENGTH,
        pretrained_backbone_weights=None,
        dim_model=64,
        n_heads=4,
        dim_feedforward=256,
        n_encoder_layers=2,
        dropout=0.0,
        use_vae=False,
        push_to_hub=False,
    )
    metadata = LeRobotDatasetMetadata("local/pushcube", dataset_directory)
    policy = make_policy(config, metadata).train()
    narrow_backbone(policy.model)
    # By default, lerobot-train also replaces the images' statistics, whose deviation can be small, with constants.
    image_statistics = {"mean": np.full((3, 1, 1), 0.5), "std": np.full((3, 1, 1), 0.25)}
    statistics = metadata.stats | dict.fromkeys(config.image_features, image_statistics)
    preprocessor, postprocessor = make_pre_post_processors(config, dataset_stats=statistics)
    rows = load_rows(dataset_directory, config.device)
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LEARNING_RATE, step_count, pct_start=WARMUP_FRACTION, cycle_momentum=False
    )
    losses = []
    for step in range(1, step_count + 1):
        loss, _ = policy(preprocessor(sample_batch(rows)))
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        if step % max(step_count // REPORT_COUNT, 1) == 0:
            print(f"Step {step} on {len(rows[ACTION])} rows: loss {np.mean(losses):.4f}", flush=True)
            losses.clear()
    stock_policy = make_policy(config, metadata)
    copy_weights(policy.model.state_dict(), stock_policy.model)
    for component in (stock_policy, preprocessor, postprocessor):
        component.save_pretrained(checkpoint_directory)


if __name__ == "__main__":
    train_policy(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
