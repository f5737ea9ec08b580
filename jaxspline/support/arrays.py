"""Small array tools: exact products, and control over where derivatives flow."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.support.devices import varying_like

Tree = TypeVar("Tree")

# Without HIGHEST, recent NVIDIA cards round float32 products to ten bits.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def frozen(tree: Tree) -> Tree:
    """The same values, as constants to every derivative."""
    return lax.stop_gradient(tree)


def variation(value: Array) -> Array:
    """Zero, with the derivatives of `value`."""
    return value - frozen(value)


def with_value(exact: Array, differentiable: Array) -> Array:
    """The value of `exact`, with the derivatives of a formula that equals it but for rounding."""
    return frozen(exact) + variation(differentiable)


@jax.custom_jvp
def known_value(exact: Array, differentiable: Array) -> Array:
    """`with_value`, but the formula is not even compiled unless a derivative is taken."""
    return exact + jnp.sum(differentiable, where=False)  # so that `vmap` batches it as the formula


known_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[1]))


def frozen_unless(ok: Array, tree: Tree) -> Tree:
    """Cut derivatives where `ok` is false, so that no NaN flows back from a failed curve."""

    def gate(leaf: Array) -> Array:
        return jnp.where(ok, leaf, frozen(leaf)) if is_float(leaf) else leaf

    return jax.tree.map(gate, tree)


def nan_unless(ok: Array, tree: Tree) -> Tree:
    """NaN in every leaf where `ok` is false; such entries take no cotangent."""
    return jax.tree.map(lambda leaf: jnp.where(ok, leaf, jnp.nan), tree)


def divide(top: Array | float, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is zero, in derivatives too."""
    nonzero = bottom != 0
    return jnp.where(nonzero, top / jnp.where(nonzero, bottom, 1), 0)


def root(square: Array) -> Array:
    """The square root, with value and derivatives zero where `square` is not positive."""
    positive = square > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)


def take(table: Array, index: Array) -> Array:
    """`table[index]` for indices known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_batching.custom_vmap
def _for_any_curve(flag: Array) -> Array:
    return flag


_for_any_curve.def_vmap(lambda size, batched, flags: (_for_any_curve(flags.any(axis=0)), False))


def only_if(needed: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` where needed, for work that is rare.

    Under `vmap` a plain `cond` always runs both branches. This runs only if a curve needs it.
    """

    otherwise = varying_like(otherwise, needed)

    def where_needed() -> Tree:
        return jax.tree.map(partial(jnp.where, needed), compute(), otherwise)

    return lax.cond(_for_any_curve(needed), where_needed, lambda: otherwise)


def stored(array: Array) -> Array:
    """Make the CPU compute this array, of floats or indices, once, if it is large.

    XLA would fuse its computation into each consumer, repeat it there and lose vectorisation.
    """
    return _computed_once(array, False) if exceeds(array.size, 2047) else array


def pinned(array: Array) -> Array:
    """Make every consumer see the same rounding errors, on any platform."""
    return _computed_once(array, True)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _computed_once(array: Array, everywhere: bool) -> Array:
    """JAX 0.10's CPU fuses across `optimization_barrier`, but not across a loop that never runs."""

    def through_loop(array: Array) -> Array:
        def never(array: Array) -> Array:
            first = array.ravel()[0]
            return first + 1 < first if is_float(array) else first < 0

        return lax.while_loop(never, lambda array: array + 1, array)

    elsewhere = lax.optimization_barrier if everywhere else lambda array: array
    return lax.platform_dependent(array, cpu=through_loop, default=elsewhere)


@_computed_once.defjvp
def _computed_once_jvp(everywhere: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _computed_once(primals[0], everywhere), tangents[0]


def exceeds(size: Any, limit: int) -> bool:
    """False for a symbolic size, as in `jax.export`, which then takes the plain way."""
    return not jax.export.is_symbolic_dim(size) and size > limit


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def out_of_reach(*trees: Any) -> bool:
    """Whether NumPy cannot see these values: they are traced, or partly on other machines."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    return is_traced(arrays) or not all(
        array.is_fully_addressable or array.is_fully_replicated for array in arrays
    )


def near_host(values: Any) -> bool:
    """Whether NumPy can see these values without a transfer."""
    if not isinstance(values, jax.Array):
        return True
    return not is_traced(values) and [device.platform for device in values.devices()] == ["cpu"]


def common_precision(tree: Tree) -> Tree:
    """Cast the floating leaves to the widest precision among them."""
    floats = [leaf.dtype for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    dtype = max(floats, key=lambda dtype: dtype.itemsize)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)
