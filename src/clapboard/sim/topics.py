"""The simulated rig's topics. All are under /sim, so that the simulator can never command a real arm."""

from clapboard.messages.protocol.topics import MARKS_TOPIC
from clapboard.sim.world import Scene

NAMESPACE = "/sim"
CAMERAS = {"world": f"{NAMESPACE}/cam/world/compressed", "wrist": f"{NAMESPACE}/cam/wrist/compressed"}
STATE = f"{NAMESPACE}/joint_states"
COMMAND = f"{NAMESPACE}/joint_command"
ENVIRONMENT = f"{NAMESPACE}/environment_state"
SUCCESS = f"{NAMESPACE}/success"
FINISHED = f"{NAMESPACE}/finished"
MARKS = f"{NAMESPACE}/{MARKS_TOPIC}"

# These are published as a JointState, the only standard type that has both names and a stamp.
ENVIRONMENT_NAMES = ("cube_x", "cube_y", "target_x", "target_y")


def get_environment_values(scene: Scene) -> tuple[float, ...]:
    """Return the values of ENVIRONMENT_NAMES in `scene`, in meters."""
    return (scene.cube.x, scene.cube.y, *scene.target)
