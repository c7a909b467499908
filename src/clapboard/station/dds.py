"""DDS configuration through environment variables: transport settings for large images, and loopback-only domains."""

import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from clapboard.errors import ClapboardError

# Fast DDS 3 (Kilted) reads the first variable and warns about the second. Fast DDS 2 reads only the second.
FAST_DDS_3_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
FAST_DDS_2_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
PROFILE_VARIABLES = (FAST_DDS_3_PROFILE_VARIABLE, FAST_DDS_2_PROFILE_VARIABLE)
# Fast DDS loads these from the working directory.
IMPLICIT_PROFILE_FILES = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# Two of the profile's segments. A container's default of 64 MB does not hold even one.
MIN_FREE_SHARED_MEMORY_BYTES = 256 << 20
# Cyclone DDS sends images over UDP even on one computer, and by default requests a 1 MiB socket buffer. The kernel
# limits this request to net.core.rmem_max.
CYCLONE_DDS_BUFFER_BYTES = 64 << 20
CYCLONE_DDS_PROFILE = (
    f'<Domain><Internal><SocketReceiveBufferSize max="{CYCLONE_DDS_BUFFER_BYTES >> 20}MiB"/></Internal></Domain>'
)

# The middlewares that ROS's discovery range confines to this computer. Zenoh would connect to the user's router.
FAST_DDS, CYCLONE_DDS = "rmw_fastrtps_cpp", "rmw_cyclonedds_cpp"
# ROS recommends domains up to 101, so robots rarely use these.
PRIVATE_DOMAINS = range(100, 201)
FIRST_DDS_PORT = 7400
PORTS_PER_DOMAIN = 250
# Offsets within a domain's ports: multicast discovery, then unicast discovery of the first 16 participants.
DISCOVERY_PORT_OFFSETS = (0, *range(10, 42, 2))
# DDS does not use this offset.
RESERVATION_PORT_OFFSET = 5
# Variables that could connect a node to another computer, or select other transport settings.
NETWORK_VARIABLE_PREFIXES = (
    "FASTDDS_",
    "FASTRTPS_",
    "CYCLONEDDS_",
    "ZENOH_",
    "RMW_",
    "ROS_SECURITY_",
    "ROS2_EASY_MODE",
)
NETWORK_VARIABLES = ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "ROS_SUPER_CLIENT", "ROS_LOCALHOST_ONLY")


def get_profile_variables(environment: Mapping[str, str], before_kilted: bool) -> dict[str, str]:
    """Return the variable that selects Clapboard's DDS profile, for a ROS release `before_kilted` or not.

    Returns nothing if the user has configured the transports, or if there is too little shared memory.
    """
    if environment.get("RMW_IMPLEMENTATION") == CYCLONE_DDS:
        return {} if environment.get("CYCLONEDDS_URI") else {"CYCLONEDDS_URI": CYCLONE_DDS_PROFILE}
    if _has_user_profile(environment) or not _has_enough_shared_memory():
        return {}
    # Humble supports only ROS_LOCALHOST_ONLY, and Kilted only ROS_AUTOMATIC_DISCOVERY_RANGE.
    is_localhost_only = (before_kilted and environment.get("ROS_LOCALHOST_ONLY") == "1") or (
        environment.get("ROS_DISTRO") != "humble" and environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST"
    )
    profile_path = files("clapboard.config") / ("fastdds_local.xml" if is_localhost_only else "fastdds.xml")
    return {FAST_DDS_2_PROFILE_VARIABLE if before_kilted else FAST_DDS_3_PROFILE_VARIABLE: str(profile_path)}


def build_loopback_environment(environment: Mapping[str, str], domain: int) -> dict[str, str]:
    """Return a copy of `environment` in which nodes discover only the nodes of `domain` on this computer."""
    result = {
        name: value
        for name, value in environment.items()
        if name not in NETWORK_VARIABLES and not name.startswith(NETWORK_VARIABLE_PREFIXES)
    }
    result.update(
        ROS_DOMAIN_ID=str(domain),
        ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST",
        RMW_IMPLEMENTATION=CYCLONE_DDS if environment.get("RMW_IMPLEMENTATION") == CYCLONE_DDS else FAST_DDS,
        SKIP_DEFAULT_XML_FILE="1",
    )
    if environment.get("ROS_DISTRO") == "humble":
        result["ROS_LOCALHOST_ONLY"] = "1"
    return result


@contextmanager
def reserve_private_domain() -> Iterator[int]:
    """Yield the id of a ROS domain that has no node on this computer, reserved against other callers for the block.

    The reservation is a bound loopback port, which the kernel releases even if the process is killed.
    """
    # A random start avoids reusing a domain whose last nodes are still shutting down.
    start_index = int.from_bytes(os.urandom(2), "little") % len(PRIVATE_DOMAINS)
    for domain in (*PRIVATE_DOMAINS[start_index:], *PRIVATE_DOMAINS[:start_index]):
        if str(domain) == os.environ.get("ROS_DOMAIN_ID"):
            continue
        base_port = FIRST_DDS_PORT + PORTS_PER_DOMAIN * domain
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", base_port + RESERVATION_PORT_OFFSET))
                for offset in DISCOVERY_PORT_OFFSETS:
                    with socket.socket(type=socket.SOCK_DGRAM) as test_socket:
                        test_socket.bind(("127.0.0.1", base_port + offset))
            except OSError:
                continue
            yield domain
            return
    raise ClapboardError(
        f"Every ROS domain from {PRIVATE_DOMAINS[0]} to {PRIVATE_DOMAINS[-1]} is in use on this computer.",
        "Stop some nodes.",
    )


def _has_user_profile(environment: Mapping[str, str]) -> bool:
    if any(environment.get(name) for name in (*PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS")):
        return True
    loads_implicit_files = environment.get("SKIP_DEFAULT_XML_FILE") != "1"
    return loads_implicit_files and any(Path(name).exists() for name in IMPLICIT_PROFILE_FILES)


def _has_enough_shared_memory() -> bool:
    if not SHARED_MEMORY_DIRECTORY.is_dir():
        return False
    return shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free >= MIN_FREE_SHARED_MEMORY_BYTES
