"""Checks that Clapboard's Python environment fits the ROS 2 installation that it runs beside."""

import os
import platform
import shutil
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from clapboard.station.doctor.findings import Finding

INSTALL_ADVICE = "In a new terminal, source ROS 2, and run in the Clapboard directory: python3 install.py"


@dataclass(frozen=True)
class Installation:
    """The facts about a Python environment that `check_installation` evaluates."""

    # None without a sourced ROS.
    ros_distribution: str | None
    has_ros_wheels: bool = False
    hides_system_packages: bool = False
    # In import order: the first is in use, and the last is the one that ROS was built against.
    numpy_versions: tuple[str, ...] = ()
    # The `ros2` on the PATH, if it does not belong to this environment.
    external_ros2_path: str | None = None


def read_installation() -> Installation:
    """Return the facts about the environment of this process."""
    is_virtual = sys.prefix != sys.base_prefix
    ros2_path = shutil.which("ros2")
    is_ros2_external = is_virtual and ros2_path is not None and not Path(ros2_path).is_relative_to(sys.prefix)
    return Installation(
        ros_distribution=os.environ.get("ROS_DISTRO"),
        has_ros_wheels=any(distributions(name="ros-rclpy", path=site.getsitepackages([sys.prefix]))),
        hides_system_packages=is_virtual and sys.base_prefix not in site.PREFIXES,
        numpy_versions=tuple(numpy.version for numpy in distributions(name="numpy")),
        external_ros2_path=ros2_path if is_ros2_external else None,
    )


def check_installation(installation: Installation) -> list[Finding]:
    """Return a finding for each conflict with the sourced ROS, or else one that names the versions in use."""
    ros_name = f"ROS 2 {installation.ros_distribution}" if installation.ros_distribution else "the ROS wheels"
    conflicts = _iter_conflicts(installation) if installation.ros_distribution else ()
    findings = [Finding("install", "warning", "Python", f"{conflict} {INSTALL_ADVICE}") for conflict in conflicts]
    return findings or [Finding("install", "ok", "Python", f"Python {platform.python_version()}, with {ros_name}.")]


def _iter_conflicts(installation: Installation) -> Iterator[str]:
    if installation.has_ros_wheels:
        yield "This environment has the ROS wheels, whose libraries conflict with the sourced ROS. Delete it."
    if installation.hides_system_packages:
        yield "This environment hides the system's packages, which ROS packages need."
    versions = installation.numpy_versions
    if versions and versions[0].split(".")[0] != versions[-1].split(".")[0]:
        yield f"NumPy {versions[0]} replaces the system's {versions[-1]}, which breaks packages such as cv_bridge."
    if path := installation.external_ros2_path:
        yield f"{path} runs outside this environment, so `ros2 launch` cannot import Clapboard's dependencies."
