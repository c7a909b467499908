import pytest

from tests.support.timelines import build_bag_timeline


@pytest.fixture
def build_timeline(tmp_path):
    """A function that returns the timeline of a bag, given the lines of the rig's `features` section."""

    def build_timeline(bag, *feature_lines):
        rig_text = "features:\n" + "".join(f"  {line}\n" for line in feature_lines)
        return build_bag_timeline(bag, tmp_path, rig_text)

    return build_timeline
