"""The way from the host into compiled code, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def sends_constants(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a function take knots, origins, lam and indices past the user's transfer guard.

    They go to the device on purpose, as do any NumPy data that the user gave. `jax.device_put`
    would say the same, but for so many small arrays it takes longer than a small fit.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.transfer_guard_host_to_device("allow"):
            return function(*arguments, **keywords)

    return call


def compiled(function: Callable[Arguments, Result], **options: Any) -> Callable[Arguments, Result]:
    """`jax.jit`, for a function that is called from the host with our own NumPy constants."""
    return sends_constants(jax.jit(function, **options))


def fetch(values: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Bring an array to the host on purpose, as `jax.device_get` does in ten times as long."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(values, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> NDArray[Any]:
    """Room that JAX's CPU back end reads in place. It copies any array not on a 64-byte line."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)
