"""Selects the instructions that an export prints: how to train a policy on it, and how to run that policy."""

import shlex
from pathlib import Path
from typing import NamedTuple

from clapboard.dataset.lerobot.reader import Dataset
from clapboard.dataset.model import DatasetSpec
from clapboard.dataset.policies import build_local_repo_id, format_training_command, list_policy_incompatibilities
from clapboard.dataset.sidecar.model import Sidecar
from clapboard.dataset.training.groot import format_groot_instructions, format_groot_server_command
from clapboard.dataset.training.openpi import format_openpi_instructions, format_openpi_server_command
from clapboard.dataset.training.relative_actions import build_relative_options

DEFAULT_POLICY = "act"
# Stands for a rig file that the export does not know.
RIG_PLACEHOLDER = "RIG"
# A training directory is named with this many characters of the content version, because LeRobot refuses to reuse one.
VERSION_PREFIX_LENGTH = 8


class Instructions(NamedTuple):
    """Shell commands, with comments. Each is None if it does not apply to the dataset."""

    # It begins with the configuration that openpi or GR00T needs.
    training: str | None = None
    running: str | None = None


def format_instructions(
    dataset_directory: Path, spec: DatasetSpec, sidecar: Sidecar, policy_name: str | None, rig: str | None
) -> Instructions:
    """Return how to train `policy_name`, or the default policy, on an export, and how to run it on `rig`."""
    client_advice = ""
    if spec.cameras and sidecar.timing == "exposure":
        client_advice = "# A client that sends the latest images needs a dataset exported with --timing arrival.\n"
    if policy_name == "openpi":
        training = format_openpi_instructions(Dataset(dataset_directory / "train"))
        return Instructions(training, client_advice + format_openpi_server_command())
    if policy_name == "groot":
        training = format_groot_instructions(Dataset(dataset_directory / "train"))
        return Instructions(training, client_advice + format_groot_server_command())
    held_out_flags = [episode.held_out for episode in sidecar.episodes]
    if sidecar.format == "lerobot-v2.1" and any(held_out_flags):
        return Instructions(
            "GR00T and openpi would train on the held-out episodes of this dataset too. Export with --policy groot or "
            "--policy openpi, which write separate training and validation datasets."
        )
    policy_name = policy_name or DEFAULT_POLICY
    if sidecar.format != "lerobot" or list_policy_incompatibilities(policy_name, spec):
        return Instructions()
    chunk_size = sidecar.relative_chunk_size
    dataset_name = build_local_repo_id(dataset_directory).partition("/")[2]
    run_directory = f"outputs/train/{dataset_name}_{policy_name}_{sidecar.content_version[:VERSION_PREFIX_LENGTH]}"
    relative_options = build_relative_options(Dataset(dataset_directory), chunk_size) if chunk_size else ()
    training = format_training_command(
        policy_name,
        dataset_directory,
        spec,
        [episode.task for episode in sidecar.episodes],
        held_out_flags,
        sidecar.split.fraction if sidecar.split else 0,
        [*relative_options, f"--output_dir={run_directory}"],
    )
    options = ["--rig", rig or RIG_PLACEHOLDER, "--checkpoint", run_directory, "--dataset", str(dataset_directory)]
    running = shlex.join(["clapboard", "rollout", *options, "--out", "rollouts"])
    if spec.cameras:
        running = f"{_describe_other_runtimes(sidecar)}\n{running}"
    return Instructions(training, running)


def _describe_other_runtimes(sidecar: Sidecar) -> str:
    """Return a shell comment that says whether LeRobot's own runtime suits the timing of `sidecar`."""
    if sidecar.timing == "arrival":
        return "# This dataset has arrival timing, which suits lerobot-rollout too."
    return "# This dataset has exposure timing. For lerobot-rollout instead, export with --timing arrival."
