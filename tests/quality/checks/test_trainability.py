"""`check` fails exactly the datasets on which stock LeRobot cannot take a training step."""

from dataclasses import replace

import pytest

from clapboard.common.names import ACTION, STATE
from clapboard.dataset.lerobot import layout
from clapboard.dataset.model import Column
from clapboard.dataset.policies import ENVIRONMENT_STATE
from clapboard.quality.checks.runner import check_dataset
from tests.support.datasets import JOINTS, SHAPE, SPEC, WORLD, edit_json, make_episodes, write_dataset

VECTOR = Column(JOINTS)


def write_variant(directory, columns=SPEC.columns, camera=WORLD, camera_entry=(), extra_stats=()):
    """Write a dataset with `columns` and the optional `camera`, then update its camera entry and its statistics."""
    spec = replace(SPEC, columns=columns, cameras={WORLD: SHAPE} if camera else {})
    episodes = [
        replace(episode, clips={camera: episode.clips[WORLD]} if camera else {})
        for episode in make_episodes((6,), spec)
    ]
    write_dataset(directory, episodes, replace(spec, cameras={camera: SHAPE} if camera else {}))
    edit_json(directory / layout.INFO_FILE, lambda info: info["features"].get(camera, {}).update(camera_entry))
    edit_json(directory / layout.STATS_FILE, lambda stats: stats.update(extra_stats))
    return directory


# The arguments of `write_variant`.
TRAINABLE_VARIANTS = {
    "environment_state": {"columns": SPEC.columns | {ENVIRONMENT_STATE: VECTOR}, "camera": None},
    "float64_and_other_axis_names": {
        "columns": dict.fromkeys(SPEC.columns, Column(JOINTS, "float64")),
        "camera_entry": {"names": ["height", "width", "rgb"]},
    },
}
UNTRAINABLE_VARIANTS = {
    "plural_action_key": {"columns": {STATE: VECTOR, "actions": VECTOR}},
    "only_action_parts": {"columns": {STATE: VECTOR, "action.arm": VECTOR}},
    "state_without_prefix": {"columns": {"state": VECTOR, ACTION: VECTOR}},
    "camera_without_prefix": {"camera": "image"},
    "no_camera": {"camera": None},
    "scalar_action": {"columns": {STATE: VECTOR, ACTION: Column(("gripper",))}},
    "scalar_state": {"columns": {STATE: Column(("gripper",)), ACTION: VECTOR}},
    "no_axis_names": {"camera_entry": {"names": None}},
    "text_in_statistics": {"extra_stats": {"__fingerprints__": {ACTION: "sha256:00"}}},
}
VARIANTS = TRAINABLE_VARIANTS | UNTRAINABLE_VARIANTS


def compute_act_loss(directory):
    """Return the training loss of a small ACT on one batch, built as `lerobot-train` builds them."""
    from lerobot.datasets.factory import resolve_delta_timestamps
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors
    from torch.utils.data import default_collate

    sizes = {"dim_model": 16, "dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    config = ACTConfig(device="cpu", pretrained_backbone_weights=None, chunk_size=4, n_action_steps=4, **sizes)
    metadata = LeRobotDatasetMetadata("local/variant", directory)
    offsets = resolve_delta_timestamps(config, metadata)
    dataset = LeRobotDataset("local/variant", directory, delta_timestamps=offsets, video_backend="pyav")
    policy = make_policy(config, ds_meta=metadata).train()
    preprocessor, _ = make_pre_post_processors(config, dataset_stats=metadata.stats)
    return policy.forward(preprocessor(default_collate([dataset[0], dataset[1]])))[0].item()


@pytest.mark.parametrize("name", VARIANTS)
def test_check_variant_has_error_only_if_untrainable(name, tmp_path):
    findings = check_dataset(write_variant(tmp_path / "dataset", **VARIANTS[name]), "none", workers=1).findings
    errors = {finding.check for finding in findings if finding.severity == "error"}
    assert errors == ({"untrainable"} if name in UNTRAINABLE_VARIANTS else set())


@pytest.mark.lerobot
@pytest.mark.parametrize("name", VARIANTS)
def test_lerobot_variant_raises_only_if_untrainable(name, tmp_path):
    pytest.importorskip("lerobot")
    directory = write_variant(tmp_path / "dataset", **VARIANTS[name])
    if name in TRAINABLE_VARIANTS:
        assert compute_act_loss(directory) > 0
    else:
        with pytest.raises((AttributeError, KeyError, RuntimeError, TypeError, ValueError)):
            compute_act_loss(directory)


def test_check_openpi_keys_advises_import(samples):
    findings = check_dataset(samples / "cases/openpi_keys/input", "none").findings
    errors = [finding for finding in findings if finding.severity == "error"]
    assert len(errors) == 3
    assert all("clapboard import" in finding.advice for finding in errors)
