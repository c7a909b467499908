"""Conversion between NumPy and Arrow arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from clapboard.dataset import arrow


@pytest.mark.parametrize(
    ("build_array", "shape"), [(arrow.build_nested_array, (5, 2, 3)), (arrow.build_vector_array, (5, 6))]
)
@given(st.sampled_from(["bool", "int64", "uint8", "float32"]).flatmap(lambda dtype: arrays(dtype, (5, 2, 3))))
def test_convert_to_numpy_of_sliced_table_returns_original_values(build_array, shape, values):
    table = arrow.build_table({"column": build_array(values)})
    np.testing.assert_array_equal(arrow.convert_to_numpy(table.slice(1, 3)["column"]), values.reshape(shape)[1:4])
