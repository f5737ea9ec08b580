"""The way from the host into compiled code."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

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
