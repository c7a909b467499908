"""Formats an openpi `TrainConfig` that uses only openpi's own transforms."""

import shlex
from collections.abc import Collection
from pathlib import Path

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.policies import OPENPI_CAMERAS, assign_camera_slots
from clapboard.dataset.training.relative_actions import compute_relative_mask, find_wrapping_columns

CONFIG_NAME = "pi05_clapboard"
# AlohaInputs is the stock transform that takes one to three cameras and, without `adapt_to_pi`, any state and action.
# AlohaOutputs would return 14 columns whatever the action's width.
CONFIG_TEMPLATE = """\
TrainConfig(
    name={name!r},
    model=pi0_config.Pi0Config(pi05=True),
    data=SimpleDataConfig(
        repo_id={repo_id!r},
        base_config=DataConfig(
            repack_transforms=_transforms.Group(inputs=[_transforms.RepackTransform({repack_mapping!r})]),
            action_sequence_keys=({action_key!r},),
            prompt_from_task=True,
        ),
        data_transforms=lambda model: _transforms.Group(
            inputs=[aloha_policy.AlohaInputs(adapt_to_pi=False), _transforms.DeltaActions({mask!r})],
            outputs=[_transforms.AbsoluteActions({mask!r}), lambda data: {{"actions": data["actions"][..., :{width}]}}],
        ),
    ),
    weight_loader=weight_loaders.CheckpointWeightLoader("gs://openpi-assets/checkpoints/pi05_base/params"),
    wandb_enabled=False,
),"""


def format_openpi_config(train_directory: Path, spec: DatasetSpec, wrapping_names: Collection[str] = ()) -> str:
    """Return an entry of openpi's `_CONFIGS` that fine-tunes pi05 on the dataset in `train_directory`.

    The action columns in `wrapping_names` stay absolute.
    """
    cameras = {slot: key for key, slot in assign_camera_slots("openpi", spec).items()}
    if OPENPI_CAMERAS.scene not in cameras:
        # AlohaInputs requires this input, and masks only the others.
        cameras[OPENPI_CAMERAS.scene] = cameras.pop(next(iter(cameras)))
    # DeltaActions slices the state to the length of the mask.
    mask = compute_relative_mask(spec, wrapping_names)[: spec.columns[STATE].width]
    return CONFIG_TEMPLATE.format(
        name=CONFIG_NAME,
        repo_id="/".join(train_directory.absolute().parts[-2:]),
        repack_mapping={"images": cameras, "state": STATE, "actions": ACTION, "prompt": "prompt"},
        action_key=ACTION,
        mask=mask if any(mask) else None,
        width=spec.columns[ACTION].width,
    )


def format_openpi_instructions(dataset: Dataset) -> str:
    """Return the configuration for the training `dataset`, and the commands that train with it."""
    return "\n".join(
        [
            "# Add this entry to _CONFIGS in openpi's src/openpi/training/config.py:",
            format_openpi_config(dataset.directory, dataset.spec, find_wrapping_columns(dataset)),
            "# Then run:",
            f"export HF_LEROBOT_HOME={shlex.quote(str(dataset.directory.absolute().parent.parent))}",
            f"uv run scripts/compute_norm_stats.py --config-name {CONFIG_NAME}",
            f"uv run scripts/train.py {CONFIG_NAME} --exp-name first",
        ]
    )


def format_openpi_server_command() -> str:
    """Return the command that serves a checkpoint of the training run of `format_openpi_instructions`."""
    return (
        f"uv run scripts/serve_policy.py policy:checkpoint --policy.config={CONFIG_NAME} "
        f"--policy.dir=checkpoints/{CONFIG_NAME}/first/STEP"
    )
