"""The dropout timeout, and the field descriptions from which the reference is generated."""

import pytest

from clapboard.rig.calibration import Calibration
from clapboard.rig.features import Camera, Source
from clapboard.rig.model import Rig
from clapboard.rig.sections import GapLimits


@pytest.mark.parametrize(
    ("config", "period_ms", "expected_ms"),
    [
        (Camera(topic="/t"), 0, 250),
        (Source(topic="/t"), 10, 100),
        (Source(topic="/t"), 500, 1500),
        (Source(topic="/t", max_gap_s=0.05), 500, 50),
    ],
    ids=["camera", "fast source", "slow source", "max_gap_s"],
)
def test_timeout_depends_on_stream_kind_period_and_override(config, period_ms, expected_ms):
    assert GapLimits().compute_timeout_ns(config, period_ms * 1e6) == expected_ms * 10**6


@pytest.mark.parametrize("model", [Rig, Calibration])
def test_schema_has_description_for_every_field(model):
    schema = model.model_json_schema()
    undescribed_fields = [
        f"{section['title']}.{key}"
        for section in (schema, *schema["$defs"].values())
        # A free-form value, such as a LeRobot device's `config`, has no fields.
        for key, field in section.get("properties", {}).items()
        if not field.get("description", "").endswith(".")
    ]
    assert undescribed_fields == []
