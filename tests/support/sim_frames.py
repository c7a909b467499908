"""Find the simulation time that a rendered frame shows."""

import cv2
import numpy as np

from clapboard.sim.world import TICK_NS, interpolate_state


def find_best_offset_ms(jpeg, camera, ticks, elapsed_ns, offsets_ms):
    """Return the offset from `elapsed_ns`, among `offsets_ms`, at which `camera` renders `ticks` most like `jpeg`."""
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)

    def compute_difference(offset_ms):
        index, remainder_ns = divmod(elapsed_ns + offset_ms * 10**6, TICK_NS)
        state = interpolate_state(ticks[index].state, ticks[index + 1].state, remainder_ns / TICK_NS)
        return cv2.norm(image, camera.render_bgr(state))

    return min(offsets_ms, key=compute_difference)
