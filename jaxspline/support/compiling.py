"""The way from the host into compiled code, and back."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from numpy.typing import DTypeLike

from jaxspline.support.types import Numbers

# A pass over this many numbers takes less time, even unoptimised, than the call that starts it.
FEW_NUMBERS = 1000


def sends_constants[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Let a function take knots, origins, lam and indices past the user's transfer guard.

    They go to the device on purpose, as do any NumPy data that the user gave. `jax.device_put`
    would say the same, but for so many small arrays it takes longer than a small fit.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.transfer_guard_host_to_device("allow"):
            return function(*arguments, **keywords)

    return call


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result], *, brief_up_to: int = 0, **options: Any
) -> Callable[Arguments, Result]:
    """`jax.jit`, for a function that is called from the host with our own NumPy constants.

    A plain call compiles it with quicker options, which JAX allows on an outermost `jit` only.

    Args:
        brief_up_to: with fewer numbers than this in its arguments, the function runs so briefly
            that it is not worth optimising.
    """
    nested = jax.jit(function, **options)

    @functools.cache
    def outermost(brief: bool, small: bool) -> Callable[Arguments, Result]:
        return jax.jit(function, compiler_options=_quick_options(brief, small), **options)

    @sends_constants
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if under_trace():
            return nested(*arguments, **keywords)
        size = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(arguments))
        return outermost(size < brief_up_to, size < 20 * FEW_NUMBERS)(*arguments, **keywords)

    return call


def _quick_options(brief: bool, small: bool) -> dict[str, int | bool | str]:
    """Options that shorten compilation on a CPU. Any that the user has set stay theirs."""
    options: dict[str, int | bool | str] = {"xla_backend_optimization_level": 0 if brief else 1}
    if small:  # this pass makes three kernels of each sum, which only long ones repay
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    users, on_cpu = os.environ.get("XLA_FLAGS", ""), jax.default_backend() == "cpu"
    return {name: value for name, value in options.items() if on_cpu and name not in users}


def under_trace() -> bool:
    """Whether any of JAX's transformations is in progress."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def fetch(values: Numbers, dtype: DTypeLike | None = None) -> np.ndarray:
    """Bring an array to the host on purpose, as `jax.device_get` does in ten times as long."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(values, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Room that JAX's CPU back end reads in place. It copies any array not on a 64-byte line."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)
