"""Selection of the Fast DDS profile, and reservation of private domains."""

from pathlib import Path

import pytest

from clapboard.station import dds


@pytest.fixture
def enough_shared_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(dds, "SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr(dds, "MIN_FREE_SHARED_MEMORY_BYTES", 0)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("environment", "uses_network"),
    [
        ({}, True),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET"}, True),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, False),
        ({"ROS_LOCALHOST_ONLY": "1"}, False),
        ({"ROS_DISTRO": "humble", "ROS_LOCALHOST_ONLY": "1"}, False),
        ({"ROS_DISTRO": "humble", "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, True),
    ],
)
def test_profile_has_udp_only_if_ros_uses_the_network(enough_shared_memory, environment, uses_network):
    (profile_path,) = dds.get_profile_variables(environment, before_kilted=True).values()
    assert ("UDPv4" in Path(profile_path).read_text()) == uses_network


@pytest.mark.parametrize("variable", [*dds.PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS"])
def test_profile_does_not_override_user_transports(enough_shared_memory, variable):
    assert dds.get_profile_variables({variable: "custom"}, before_kilted=False) == {}


def test_profile_is_omitted_without_enough_shared_memory(enough_shared_memory, monkeypatch):
    monkeypatch.setattr(dds, "MIN_FREE_SHARED_MEMORY_BYTES", 2**62)
    assert dds.get_profile_variables({}, before_kilted=False) == {}


def test_reserved_domain_is_not_reserved_again():
    with dds.reserve_private_domain() as first_domain:
        for _ in range(300):
            with dds.reserve_private_domain() as second_domain:
                assert second_domain != first_domain
