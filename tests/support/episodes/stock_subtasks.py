"""Reads a dataset's subtasks with stock LeRobot. `python FILE DATASET` prints the result as JSON, on the last line."""

import json
import sys
from unittest import mock


def read_stock_subtasks(directory):
    """Return, by episode, each row's subtask from LeRobot's resolver (`language`) and its SARM target (`sarm`).

    A target is the stage's index plus its progress, which is 0 in the stage's first row and 1 in its last.
    SARM's CLIP encoder, which has no part in its labels, is replaced by zeros, so that nothing is downloaded.
    """
    import torch
    from lerobot.datasets.language_render import active_at
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.processor.converters import batch_to_transition
    from lerobot.rewards.sarm import processor_sarm
    from lerobot.rewards.sarm.configuration_sarm import SARMConfig
    from lerobot.rewards.sarm.modeling_sarm import SARMRewardModel

    dataset = LeRobotDataset("local/dataset", root=directory, video_backend="pyav")
    camera = dataset.meta.camera_keys[0]
    small_model = {"hidden_dim": 8, "num_heads": 1, "num_layers": 1, "n_obs_steps": 2, "max_rewind_steps": 0}
    config = SARMConfig(annotation_mode="dual", image_key=camera, device="cpu", **small_model)
    # The model loads the stages from the dataset into `config`.
    SARMRewardModel(config, dataset_meta=dataset.meta)
    with mock.patch.multiple(
        processor_sarm, **dict.fromkeys(("require_package", "CLIPModel", "CLIPProcessor", "Faker"), mock.DEFAULT)
    ):
        processor = processor_sarm.SARMEncodingProcessorStep(config, dataset_meta=dataset.meta)
    processor._encode_images_batch = processor._encode_text_clip = lambda *_: torch.zeros(1)
    processor.eval()

    rows = [dataset.hf_dataset[index] for index in range(len(dataset))]
    batch = {key: torch.stack([row[key] for row in rows]) for key in ("index", "episode_index")}
    batch["observation.state"] = torch.stack([row["observation.state"] for row in rows])[:, None].repeat(1, 3, 1)
    batch[camera] = dataset[0][camera][None, None, :, :2, :2].repeat(len(rows), 3, 1, 1, 1)
    targets = processor(batch_to_transition(batch))["observation"]
    assert targets["sparse_targets"].equal(targets["dense_targets"])
    episodes = [{"language": [], "sarm": []} for _ in range(dataset.num_episodes)]
    # Each sample has three frames, and the second is its own row.
    for row, target in zip(rows, targets["dense_targets"][:, 1].tolist(), strict=True):
        episode = episodes[int(row["episode_index"])]
        entry = active_at(float(row["timestamp"]), persistent=row["language_persistent"], style="subtask")
        episode["language"].append(entry and entry["content"])
        episode["sarm"].append(target)
    return episodes


if __name__ == "__main__":
    print(json.dumps(read_stock_subtasks(sys.argv[1])))
