"""Fits compute in float64, whatever precision their results have.

JAX's x64 mode is turned on for the length of the call, so that no setting is seen from outside.
"""

from collections.abc import Callable, Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxspline.support.arrays import is_float, with_value
from jaxspline.support.compiling import compiled, under_trace
from jaxspline.support.regions import Bits, Region

EPSILON = float(np.finfo(np.float64).eps)
_IN_X64_MODE = Region(scope=partial(jax.enable_x64, True), residuals=True)


def in_float64[Tree](
    function: Callable[..., Tree], *arguments: object, **options: Hashable
) -> Tree:
    """Compute `function(*arguments)` in x64 mode. NumPy arguments keep all their digits.

    Args:
        function: the same object from call to call. Its results must be in the user's precision.
        options: further arguments, of which each new value is compiled.
    """
    if jax.config.read("jax_enable_x64") or not under_trace():
        with jax.enable_x64(True):
            return function(*arguments, **options)
    return _as_region(function, tuple(options.items()), Bits.packed(arguments))


@partial(compiled, static_argnums=(0, 1))
def _as_region[Tree](
    function: Callable[..., Tree],
    options: tuple[tuple[str, Hashable], ...],
    packed: tuple[object, ...],
) -> Tree:
    def contents(packed: tuple[object, ...]) -> Tree:
        return function(*Bits.unpacked(packed), **dict(options))

    return _IN_X64_MODE.run(contents, packed)


def as_precision[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast the floating leaves."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def widened[Tree](tree: Tree) -> Tree:
    """Cast the floating leaves to float64, if x64 mode is on."""
    return as_precision(tree, jax.dtypes.canonicalize_dtype(np.float64))


def nearest_in(values: Array, precision: DTypeLike) -> Array:
    """The nearest numbers that this precision holds, in their own dtype and with derivatives."""
    kind = jnp.finfo(precision)
    if kind.dtype == values.dtype:
        return values
    # XLA may drop a cast there and back.
    return with_value(lax.reduce_precision(values, kind.nexp, kind.nmant), values)
