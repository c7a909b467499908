"""Converts between NumPy and Arrow arrays through their buffers.

`pyarrow.array` and `Array.to_numpy` would be shorter, but both import pandas if it is installed, as it is beside
LeRobot. That import takes about 0.3 s, which is longer than a whole export from cached video.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray


def build_scalar_array(values: ArrayLike, dtype: str | None = None) -> pa.Array:
    """Return all numbers in `values` as one flat Arrow array, converted to the NumPy `dtype` if that is given."""
    flat_values = np.ascontiguousarray(values, dtype).reshape(-1)
    data = np.packbits(flat_values, bitorder="little") if flat_values.dtype == np.bool_ else flat_values
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat_values.dtype), len(flat_values), [None, pa.py_buffer(data)])


def build_vector_array(values: NDArray[Any]) -> pa.Array:
    """Return [rows, width] `values` as fixed-size lists, or as scalars if the width is 1, as LeRobot stores them."""
    width, scalars = values[0].size, build_scalar_array(values)
    return scalars if width == 1 else pa.FixedSizeListArray.from_arrays(scalars, width)


def build_list_array(items: pa.Array, lengths: ArrayLike) -> pa.Array:
    """Return `items` grouped into consecutive lists with the given `lengths`."""
    return pa.ListArray.from_arrays(build_scalar_array(_compute_offsets(lengths)), items)


def build_nested_array(values: NDArray[Any]) -> pa.Array:
    """Return one row per index of the first axis of `values`, with one level of lists for each further axis."""
    array = build_scalar_array(values)
    for size in reversed(values.shape[1:]):
        array = build_list_array(array, np.full(len(array) // size, size))
    return array


def build_string_array(texts: Sequence[str]) -> pa.Array:
    """Return `texts` as an Arrow array of UTF-8 strings."""
    encoded_texts = [text.encode() for text in texts]
    offsets = _compute_offsets([len(text) for text in encoded_texts])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded_texts))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _compute_offsets(lengths: ArrayLike) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def build_table(columns: Mapping[str, pa.Array]) -> pa.Table:
    """Return a table of `columns`, which are keyed by name."""
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def write_table(path: Path, columns: Mapping[str, pa.Array], metadata: Mapping[str, Any] | None = None) -> None:
    """Write `columns` to a Parquet file at `path`. Each value of `metadata` is stored in the schema as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = build_table(columns)
    if metadata:
        table = table.replace_schema_metadata({key: json.dumps(value) for key, value in metadata.items()})
    with path.open("wb") as file:
        pq.write_table(table, file)


def convert_to_numpy(column: pa.ChunkedArray) -> NDArray[Any]:
    """Return a numeric `column` as an array with one axis for the rows and one for each level of lists.

    Null floats become NaN. Raises ValueError for any other null, lists of unequal lengths, or non-numeric data.
    """
    array = pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    shape = [len(array)]
    while hasattr(array.type, "value_type"):
        if array.null_count:
            raise ValueError("some rows have no value")
        if pa.types.is_fixed_size_list(array.type):
            first_item, list_size = array.offset * array.type.list_size, array.type.list_size
        else:
            offsets = _convert_flat_array(array.offsets)
            sizes = np.diff(offsets)
            if len(sizes) and sizes.min() != sizes.max():
                raise ValueError(f"rows hold from {sizes.min()} to {sizes.max()} values")
            first_item, list_size = int(offsets[0]), int(sizes[0]) if len(sizes) else 0
        shape.append(list_size)
        array = array.values.slice(first_item, len(array) * list_size)
    return _convert_flat_array(array).reshape(shape)


def _convert_flat_array(array: pa.Array) -> NDArray[Any]:
    """Return an Arrow array of floats, integers or booleans as a one-dimensional NumPy array."""
    arrow_type = array.type
    if not (pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)):
        raise ValueError(f"it holds {arrow_type}, not numbers")
    validity, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values: NDArray[Any]
    if pa.types.is_boolean(arrow_type):
        values = _unpack_bits(data or b"")[rows]
    else:
        kind = "f" if pa.types.is_floating(arrow_type) else "i" if pa.types.is_signed_integer(arrow_type) else "u"
        values = np.frombuffer(data or b"", f"{kind}{arrow_type.bit_width // 8}", rows.stop)[rows]
    if not array.null_count:
        return values
    if values.dtype.kind != "f":
        raise ValueError("some rows have no value")
    return np.where(_unpack_bits(validity)[rows], values, np.nan).astype(values.dtype)


def _unpack_bits(buffer: Any) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little").view(np.bool_)
