"""Which columns count as constant."""

import numpy as np
import pytest

from clapboard.common.names import STATE
from clapboard.dataset.constant_columns import iter_constant_columns
from clapboard.dataset.model import Column, DatasetSpec
from clapboard.dataset.statistics import build_feature_stats, compute_row_statistics

WAVE = np.sin(np.linspace(0, 20, 300))
POSITION = dict.fromkeys("xyz", WAVE)


@pytest.mark.parametrize(
    ("columns", "expected_names"),
    [
        ({"elbow": 180 * WAVE, "gripper": 0.15 + 0.15 * WAVE}, []),
        ({"elbow": 2048 * WAVE, "width": 0.02 + 0.02 * WAVE}, []),
        ({"dx": 5e-4 * WAVE, "gripper": np.sign(WAVE)}, []),
        ({"force.z": 40 * WAVE, "torque.z": 0.02 * WAVE}, []),
        (POSITION | {"wx": 0 * WAVE, "wy": 0 * WAVE, "wz": WAVE}, []),
        (POSITION | {"wx": 0 * WAVE, "wy": 0 * WAVE, "wz": 0 * WAVE}, ["wx", "wy", "wz"]),
        ({"elbow": 180 * WAVE, "wrist": 90 + 0.05 * WAVE}, ["wrist"]),
        ({"elbow": WAVE, "gripper": 1e-4 * WAVE}, ["gripper"]),
    ],
)
def test_constant_columns_in_mixed_units_are_only_those_without_motion(columns, expected_names):
    spec = DatasetSpec(30, None, {STATE: Column(tuple(columns))}, {})
    stats = build_feature_stats(compute_row_statistics(np.column_stack(list(columns.values()))), len(WAVE))
    assert [name for result in iter_constant_columns(spec, {STATE: stats}) for name in result.names] == expected_names
