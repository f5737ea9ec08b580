"""Types that several folders share."""

from typing import Any

import numpy as np
from jax import Array

# An array on a device or on the host.
Numbers = Array | np.ndarray
# An index along one batch axis.
Position = int | slice | Numbers | None

# Python's types cannot describe the rest.
# A NumPy array on the host that is a JAX array in compiled code, in code that serves both.
EitherArray = Any
# Any nest of containers whose leaves are arrays.
PyTree = Any
# What `json.loads` returns.
Json = Any
# Whatever `save` takes, or the records that stand for it in a file.
Stored = Any
