"""Array types and time units used throughout."""

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Pixels = NDArray[np.uint8]

NS_PER_S = 1_000_000_000
NS_PER_MS = 1_000_000
