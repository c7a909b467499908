from functools import partial

import pytest

from tests.support.bags import BagBuilder, make_noise_image, make_sample_times


@pytest.fixture(scope="module")
def bag():
    """Half a second of /joints, and of /raw images that are large enough to be indexed without being read."""
    bag = BagBuilder()
    bag.add_images("/raw", make_sample_times(0.5, 10), partial(make_noise_image, width=40, height=40), raw=True)
    times_s = make_sample_times(0.5, 50)
    return bag.add_joint_states("/joints", times_s, ["a", "b"], lambda time_s: [time_s + 1 / 3, time_s - 1 / 7])
