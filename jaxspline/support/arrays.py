"""Small array tools: exact products, and control over where derivatives flow."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

from jaxspline.support.devices import varying_like
from jaxspline.support.types import Numbers, PyTree

# Some leaves of a tree, by their positions.
Leaves = dict[int, Array]

# Without HIGHEST, recent NVIDIA cards round float32 products to ten bits.
matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def variation(value: Array) -> Array:
    """Zero, with the derivatives of `value`. The compiler sees that it need not find the value."""
    return jnp.where(False, value, 0)


variation.defjvp(lambda values, changes: (variation(*values), changes[0]))


def with_value(exact: Array, differentiable: Array) -> Array:
    """The value of `exact`, with the derivatives of a formula that equals it but for rounding."""
    return stop_gradient(exact) + variation(differentiable)


def with_derivatives[Tree](value: Tree, formula: Callable[..., Tree], *inputs: object) -> Tree:
    """`value`, with the derivatives of `formula(*inputs)`, which is traced only if they are taken.

    The formula must not close over traced values.
    """

    @jax.custom_jvp
    def attach(value: Tree, inputs: tuple[object, ...]) -> Tree:
        return batched_like(value, inputs)

    def differentiate(primals: PyTree, tangents: PyTree) -> tuple[Tree, Tree]:
        value, inputs = primals
        found, change = jvp_of_moving(lambda inputs: formula(*inputs), inputs, tangents[1])
        return batched_like((jax.tree.map(with_value, value, found), change), primals)

    attach.defjvp(differentiate, symbolic_zeros=True)
    return attach(stop_gradient(value), inputs)


def jvp_of_moving[Inputs, Tree](
    function: Callable[[Inputs], Tree], inputs: Inputs, tangents: Inputs
) -> tuple[Tree, Tree]:
    """`jax.jvp` in only those leaves whose tangents are not symbolic zeros."""
    moving, changes, rebuild = split_moving(inputs, tangents)
    return jax.jvp(lambda moving: function(rebuild(moving)), (moving,), (changes,))


def split_moving[Inputs](
    inputs: Inputs, tangents: Inputs
) -> tuple[Leaves, Leaves, Callable[[Leaves], Inputs]]:
    """The leaves that have tangents, those tangents, and a function that puts such leaves back."""
    structure: jax.tree_util.PyTreeDef
    leaves, structure = jax.tree.flatten(inputs)
    changes = dict(enumerate(structure.flatten_up_to(tangents)))
    changes = {i: change for i, change in changes.items() if not isinstance(change, SymbolicZero)}

    def rebuild(moving: Leaves) -> Inputs:
        return structure.unflatten(moving.get(i, leaf) for i, leaf in enumerate(leaves))

    return {i: leaves[i] for i in changes}, changes, rebuild


def batched_like[Tree](tree: Tree, others: object) -> Tree:
    """The same values, batched by `vmap` if any of the others is.

    A function and its derivative rule must have the same results batched.
    """
    never = _never(jax.tree.leaves(stop_gradient(others)))
    return jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), tree)


@jax.custom_batching.custom_vmap
def _never(leaves: list[Array]) -> Array:
    return jnp.bool_(False)


_never.def_vmap(lambda size, batched, leaves: (lax.broadcast(_never(leaves), (size,)), True))


def stop_gradient_unless[Tree](ok: Array, tree: Tree) -> Tree:
    """Cut derivatives where `ok` is false, so that no NaN flows back from a failed curve."""

    def gate(leaf: Array) -> Array:
        return jnp.where(ok, leaf, stop_gradient(leaf)) if is_float(leaf) else leaf

    return jax.tree.map(gate, tree)


def nan_unless[Tree](ok: Array, tree: Tree) -> Tree:
    """NaN in every leaf where `ok` is false; such entries take no cotangent."""
    return jax.tree.map(lambda leaf: jnp.where(ok, leaf, jnp.nan), tree)


def either[Tree](condition: Array, first: Tree, second: Tree) -> Tree:
    """`jnp.where`, for each leaf."""
    return jax.tree.map(partial(jnp.where, condition), first, second)


def safe_divide(top: Array | float, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is zero, in derivatives too."""
    nonzero = bottom != 0
    return jnp.where(nonzero, top / jnp.where(nonzero, bottom, 1), 0)


def safe_sqrt(square: Array) -> Array:
    """The square root, with value and derivatives zero where `square` is not positive."""
    positive = square > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)


def flushed[Tree](tree: Tree) -> Tree:
    """With zero for each subnormal number. A CPU takes those for zero, but a GPU keeps them."""
    return jax.tree.map(lambda a: jnp.where(abs(a) < jnp.finfo(a.dtype).tiny, 0, a), tree)


def log_geometric_mean(values: Array) -> Array:
    """The log of the geometric mean of the positive values."""
    positive = values > 0
    logs = jnp.log(jnp.where(positive, values, 1))
    return logs.sum() / jnp.maximum(positive.sum(dtype=logs.dtype), 1)


def take(table: Array, index: Array) -> Array:
    """`table[index]` for indices known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_batching.custom_vmap
def _for_any_curve(flag: Array) -> Array:
    return flag


_for_any_curve.def_vmap(lambda size, batched, flags: (_for_any_curve(flags.any(axis=0)), False))


def only_if[Tree](needed: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` where needed, for work that is rare.

    Under `vmap` a plain `cond` always runs both branches. This runs only if a curve needs it.
    """

    otherwise = varying_like(otherwise, needed)

    def where_needed() -> Tree:
        return either(needed, compute(), otherwise)

    return lax.cond(_for_any_curve(needed), where_needed, lambda: otherwise)


def stored(array: Array) -> Array:
    """Make the CPU compute this array, of floats or indices, once.

    XLA would fuse its computation into each consumer, compile and repeat it there, and lose
    vectorisation.
    """
    return _computed_once(array, False) if exceeds(array.size, 0) else array


def pinned(array: Array) -> Array:
    """Make every consumer see the same rounding errors, on any platform."""
    return _computed_once(array, True)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)  # so that it is traced once for each shape
def _computed_once(array: Array, everywhere: bool) -> Array:
    """The CPU fuses across `optimization_barrier`, but not across a loop that never runs."""

    def through_loop(array: Array) -> Array:
        never = lax.optimization_barrier(jnp.bool_(False))
        return lax.while_loop(
            lambda own: own[0], lambda own: (~own[0], own[1] + 1), (never, array)
        )[1]

    elsewhere = lax.optimization_barrier if everywhere else lambda array: array
    return lax.platform_dependent(array, cpu=through_loop, default=elsewhere)


_computed_once.defjvp(lambda own, value, change: (_computed_once(*value, own), change[0]))


def exceeds(size: int, limit: int) -> bool:
    """False for a symbolic size, as in `jax.export`, which then takes the plain way."""
    return not jax.export.is_symbolic_dim(size) and size > limit


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def is_float(array: Numbers) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def out_of_reach(*trees: object) -> bool:
    """Whether NumPy cannot see these values: they are traced, or partly on other machines."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    return is_traced(arrays) or not all(
        array.is_fully_addressable or array.is_fully_replicated for array in arrays
    )


def near_host(values: object) -> bool:
    """Whether NumPy can see these values without a transfer."""
    if not isinstance(values, jax.Array):
        return True
    return not is_traced(values) and [device.platform for device in values.devices()] == ["cpu"]


def common_precision[Tree](tree: Tree) -> Tree:
    """Cast the floating leaves to the widest precision among them."""
    floats = [leaf.dtype for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    dtype = max(floats, key=lambda dtype: dtype.itemsize)
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)
