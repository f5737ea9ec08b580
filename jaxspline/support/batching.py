"""Run a function of one curve over leading axes that broadcast."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.support.devices import Argument, Shape, on_own_devices
from jaxspline.support.types import EitherArray, PyTree


def batch_shape(**shapes: Shape) -> Shape:
    """Broadcast the named batch shapes, or say which of them disagree."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"the batch shapes do not broadcast: {found}. Give each one entry per curve, or one "
            "for all curves."
        ) from None


def map_batch[Result](function: Callable[..., Result], *arguments: Argument) -> Result:
    """Map over `(tree, batch shape)` pairs. What is shared along an axis is not copied."""
    return on_own_devices(partial(vmapped, function), *arguments)


def vmapped[Result](function: Callable[..., Result], *arguments: Argument) -> Result:
    """`map_batch` on one device."""
    batch = jnp.broadcast_shapes(*(shape for _, shape in arguments))
    if not batch:
        return function(*(tree for tree, _ in arguments))
    trees, axes, inner_shapes = [], [], []
    for tree, shape in arguments:
        leads = len(shape) == len(batch)
        varies = leads and shape[0] == batch[0]
        trees.append(first_row(tree) if leads and not varies else tree)
        axes.append(0 if varies else None)
        inner_shapes.append(shape[1:] if leads else shape)

    def inner(*trees: object) -> Result:
        return vmapped(function, *zip(trees, inner_shapes, strict=True))

    return jax.vmap(inner, in_axes=axes)(*trees)


def map_alike[Result](
    function: Callable[[PyTree], Result], trees: Sequence[PyTree]
) -> list[Result]:
    """`map`, with the trees of one structure and shape side by side, so that they compile once."""
    kinds: dict[Hashable, list[int]] = {}
    for place, tree in enumerate(trees):
        leaves, structure = jax.tree.flatten(tree)
        kinds.setdefault(
            (structure, *((jnp.shape(a), jnp.result_type(a)) for a in leaves)), []
        ).append(place)
    results = {}
    for places in kinds.values():
        if len(places) == 1:
            results[places[0]] = function(trees[places[0]])
            continue
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(trees[i] for i in places))
        mapped = jax.vmap(function)(stacked)
        for row, place in enumerate(places):
            results[place] = jax.tree.map(operator.itemgetter(row), mapped)
    return [results[place] for place in range(len(trees))]


def first_row(tree: object) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def rows_are_equal(tree: object) -> Array:
    return jnp.array([(leaf == leaf[:1]).all() for leaf in jax.tree.leaves(tree)], bool).all()


def mean_over_curves(values: Array, counts: Array) -> Array:
    """Over the leading axes, of the curves that count. It is zero if none does."""
    counts, axes = jnp.expand_dims(counts, range(counts.ndim, values.ndim)), range(counts.ndim)
    return jnp.where(counts, values, 0).sum(axis=axes) / jnp.maximum(
        counts.sum(dtype=values.dtype), 1
    )


def largest_row(*arguments: Argument) -> int:
    """The most numbers that one curve has in any array."""
    sizes = (
        leaf.shape[len(shape) :] for tree, shape in arguments for leaf in jax.tree.leaves(tree)
    )
    return max(map(math.prod, sizes), default=1)


def overlapping_starts(count: int, size: int) -> EitherArray:
    """Of parts of one size, which compile once. The last part overlaps the one before."""
    return np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)


def with_queries(batch: Shape, *queries: PyTree) -> list[tuple[PyTree, Shape]]:
    """Queries as arguments of `map_batch`, beside a batch of curves."""
    return [(query, query_batch(batch, query.shape)) for query in queries]


def query_batch(batch: Shape, query: Shape, name: str = "x") -> Shape:
    """The leading axes of a query that pair up with a batch of curves."""
    if not batch or len(query) <= 1:
        return ()
    leading = query[:-1]
    pairs = zip(reversed(leading), reversed(batch), strict=False)
    if len(leading) > len(batch) or any(own not in (1, curves) for own, curves in pairs):
        raise ValueError(
            f"{name} has shape {query}, but a batch of shape {batch} takes a number, m points "
            f"for all curves, or shape {batch} + (m,) for each curve's own points."
        )
    return leading
