"""Validation of a station's options, and the nodes that it starts."""

import pytest

from clapboard.errors import ClapboardError
from clapboard.station.bringup import build_station_nodes, plan_station
from tests.support.bags import RIG_TEXT
from tests.support.command import run_clapboard


def test_station_has_one_essential_recorder_and_one_node_per_device(tmp_path):
    station = plan_station("so101", tmp_path, namespace="left")
    nodes = build_station_nodes(station)
    assert [node.module for node in nodes if node.is_essential] == ["recorder"]
    modules_by_device = {node.parameters["device"]: node.module for node in nodes if "device" in node.parameters}
    assert modules_by_device == {name: device.type for name, device in station.rig_file.rig.devices.items()}
    assert {node.namespace for node in nodes} == {"/left"}
    assert len({node.name for node in nodes}) == len(nodes)
    assert not list(tmp_path.iterdir())


def test_simulated_rig_defaults_to_sim_namespace(tmp_path):
    assert plan_station("sim", tmp_path).namespace == "/sim"


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--rig", "so11"], "Did you mean 'so101'"),
        (["--namespace", "2nd floor"], "not a ROS namespace"),
        (["--out", f"{__file__}/below"], "not a writable directory"),
        (["--task", "long " * 20_000], "too long"),
    ],
)
def test_record_rejects_invalid_options_before_starting(tmp_path, options, expected_error):
    assert expected_error in run_clapboard("record", "--rig", "sim", "--out", tmp_path, *options, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_full_disk_is_rejected_before_recording(tmp_path):
    (tmp_path / "rig.yaml").write_text(RIG_TEXT + "recorder: {min_free_gb: 999999}")
    with pytest.raises(ClapboardError, match="nearly full"):
        plan_station(str(tmp_path / "rig.yaml"), tmp_path / "new" / "deeper")
