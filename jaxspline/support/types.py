"""Types that several folders share."""

import numpy as np
from jax import Array

# An array on a device or on the host.
Numbers = Array | np.ndarray
