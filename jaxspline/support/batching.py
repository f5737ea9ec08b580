"""Run a function of one curve over leading axes that broadcast."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

Shape = tuple[int, ...]
Result = TypeVar("Result")
GROUP_POINTS = 65536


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


def map_batch(function: Callable[..., Result], *arguments: tuple[Any, Shape]) -> Result:
    """Map over `(tree, batch shape)` pairs. What is shared along an axis is not copied."""
    batch = np.broadcast_shapes(*(shape for _, shape in arguments))
    if not batch:
        return function(*(tree for tree, _ in arguments))
    trees, axes, inner_shapes = [], [], []
    for tree, shape in arguments:
        leads = len(shape) == len(batch)
        varies = leads and shape[0] == batch[0]
        trees.append(jax.tree.map(lambda leaf: leaf[0], tree) if leads and not varies else tree)
        axes.append(0 if varies else None)
        inner_shapes.append(shape[1:] if leads else shape)

    def inner(*trees: Any) -> Result:
        return map_batch(function, *zip(trees, inner_shapes, strict=True))

    return jax.vmap(inner, in_axes=axes)(*trees)


def map_batch_in_groups(
    function: Callable[..., Result], points: int, *arguments: tuple[Any, Shape]
) -> Result:
    """`map_batch` for curves of this many points, a cache-sized group at a time."""
    batch = np.broadcast_shapes(*(shape for _, shape in arguments))
    most = max(GROUP_POINTS // max(points * math.prod(batch[1:]), 1), 1)
    if not batch or batch[0] <= 2 * most:
        return map_batch(function, *arguments)
    varies = [len(shape) == len(batch) and shape[0] == batch[0] for _, shape in arguments]

    def one_row(own: list[Any]) -> Result:
        rows = zip(own, varies, arguments, strict=True)
        return map_batch(
            function,
            *(
                (row, pair[1][1:]) if v else _without_axis(*pair, len(batch))
                for row, v, pair in rows
            ),
        )

    # A remainder is compiled separately, so an even split is worth a smaller group.
    size = next((size for size in range(most, most // 2, -1) if batch[0] % size == 0), most)
    own = [tree if v else None for (tree, _), v in zip(arguments, varies, strict=True)]
    return lax.map(one_row, own, batch_size=size)


def _without_axis(tree: Any, shape: Shape, rank: int) -> tuple[Any, Shape]:
    """An argument that is shared along the batch's first axis, as each row sees it."""
    return (
        (jax.tree.map(lambda leaf: leaf[0], tree), shape[1:])
        if len(shape) == rank
        else (tree, shape)
    )


def with_queries(batch: Shape, *queries: Any) -> list[tuple[Any, Shape]]:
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
