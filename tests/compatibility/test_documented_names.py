"""Every import path, flag, rig key and executable that release 0.1.0 documented still exists."""

import inspect
import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import typer

import clapboard
from clapboard.cli.app import build_app
from clapboard.rig.calibration import Calibration
from clapboard.rig.model import Rig
from clapboard.sim.scenario import Scenario, Timing
from clapboard.sim.synthesize import synthesize

REPOSITORY = Path(__file__).parents[2]
INTERFACE = json.loads((Path(__file__).parent / "release_0_1_0/interface.json").read_text())
EXECUTABLES = "arm camera console exporter follow live_view pedal policy policy_arbiter recorder sim synchronizer"
CAMERA = "observation.images.world"


def iter_key_paths(schema, definitions, prefix=()):
    """Yield the dotted path of each key that the JSON `schema` accepts. A `*` stands for a name that users choose."""
    if "$ref" in schema:
        yield from iter_key_paths(definitions[schema["$ref"].rpartition("/")[2]], definitions, prefix)
    children = [(prefix, child) for key in ("anyOf", "oneOf", "allOf") for child in schema.get(key, ())]
    children += [((*prefix, key), child) for key, child in schema.get("properties", {}).items()]
    children += [((*prefix, "*"), schema.get("additionalProperties")), (prefix, schema.get("items"))]
    for path, child in children:
        if isinstance(child, dict):
            yield ".".join(path)
            yield from iter_key_paths(child, definitions, path)


@pytest.mark.parametrize("command_name", INTERFACE["flags"])
def test_command_has_the_released_flags(command_name):
    command = typer.main.get_command(build_app(command_name.split()[0]))
    for name in command_name.split():
        command = command.commands[name]
    flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    assert set(INTERFACE["flags"][command_name]) <= flags


@pytest.mark.parametrize(("model", "name"), [(Rig, "rig_keys"), (Calibration, "calibration_keys")])
def test_file_model_has_the_released_keys(model, name):
    schema = model.model_json_schema()
    assert set(INTERFACE[name]) <= set(iter_key_paths(schema, schema["$defs"]))


@pytest.mark.parametrize("name", EXECUTABLES.split())
def test_released_executable_has_a_module(name):
    assert (REPOSITORY / "ros2_ws/executables" / name).is_file()
    assert find_spec(f"clapboard.nodes.{name}")


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("clapboard.timeline.live.LiveAligner", ["rig", "latencies"]),
        ("clapboard.station.console.state.parse_state", ["text"]),
        pytest.param("clapboard.nodes.aligned.AlignedIntake", ["node", "rig", "latencies"], marks=pytest.mark.ros),
        pytest.param(
            "clapboard.nodes.filter.AlignedTimeSynchronizer",
            ["fs", "queue_size", "slop", "allow_headerless", "lead", "latencies_ms"],
            marks=pytest.mark.ros,
        ),
    ],
)
def test_documented_callable_keeps_its_parameters(path, parameters):
    module_name, _, name = path.rpartition(".")
    signature = inspect.signature(getattr(import_module(module_name), name))
    assert list(signature.parameters)[: len(parameters)] == parameters


def test_documented_dataset_api_works(release):
    dataset = clapboard.open_dataset("lerobot_v3")
    assert isinstance(dataset, clapboard.Dataset)
    assert isinstance(dataset.spec, clapboard.DatasetSpec)
    assert (len(dataset), len(dataset.entries), len(dataset.tasks)) == (3, 3, 3)
    assert (dataset.spec.fps, dataset.info["fps"], dataset.spec.robot_type) == (30, 30, "two_joint_arm")
    assert list(dataset.spec.columns["action"].names) == ["a", "b"]
    assert list(dataset.spec.cameras) == [CAMERA]
    assert list(dataset.split("all")) == [0, 1, 2]

    episode = dataset.episode(2)
    assert isinstance(episode, clapboard.Episode)
    assert (episode.task, episode.length, episode.success, episode.held_out) == ("lift", 30, False, False)
    np.testing.assert_array_equal(dataset.values(2)["action"], episode.values["action"])
    assert clapboard.to_channels_first(next(iter(episode.clips[CAMERA].rgb_frames()))).shape == (3, 48, 64)

    assert dataset.frame(0, row=10, offsets={"action": range(16)})["action"].shape == (16, 2)
    sample = dataset.samples(split="train", history=2, chunk=50)[0]
    assert sample["action_is_pad"].sum() == 20
    assert dataset.measure(episodes=[0]) is not None

    dataset.stats.save("stats.json")
    normalized = dataset.stats.normalize("action", sample["action"], "quantile")
    restored = clapboard.Statistics.load("stats.json").denormalize("action", normalized, "quantile")
    np.testing.assert_allclose(restored, sample["action"], atol=1e-3)
    with pytest.raises(clapboard.ClapboardError):
        clapboard.open_dataset("absent")


def test_documented_simulator_api_works(tmp_path):
    timing = Timing(
        rate_hz=10, latency_ms=80, stamp_jitter_ms=1, delay_ms=2, jitter_ms=3, clock_offset_s=0, drift_ms_per_s=0,
        stamped=True, drop_fraction=0.01, silences_s=[(1, 2)],
    )  # fmt: skip
    streams = dict.fromkeys(("world", "wrist", "state", "command"), timing)
    scenario = Scenario(takes=["success"], cameras=["wrist"], size=(32, 24), picture_noise=0, **streams)
    truth = synthesize(tmp_path / "late", scenario)
    exposures_ns = truth.exposure_ns["observation.images.wrist"]
    assert truth.state_at(exposures_ns).shape == (len(exposures_ns), 3)
