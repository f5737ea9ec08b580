"""A huge batch on the host goes to the device in parts, so that it is never copied whole."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxspline.fitting.data import Columns
from jaxspline.fitting.fit import Fit, as_given
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.support.arrays import is_traced
from jaxspline.support.batching import Shape, batch_shape, overlapping_starts
from jaxspline.support.lengths import padded

PART_POINTS = 2**23


def fit_in_parts(
    fit: Callable[[Columns, Smoothness, Any], Fit],
    columns: Columns,
    smoothness: Smoothness,
    basis: Any,
    *,
    whole: bool = False,
    least: int | None = 0,
) -> Fit:
    """`fit(columns, smoothness, basis)`, once the shapes are checked.

    Args:
        whole: whether the batch must stay in one piece.
        least: the least length to pad one curve to, or None if it must keep its own.
    """
    basis_rows = () if basis is None else basis.batch_shape
    batch = batch_shape(data=columns.batch_shape, basis=basis_rows, **smoothness.shapes())
    large = batch and math.prod(columns.batch_shape) * columns.y.shape[-1] > 2 * PART_POINTS
    if whole or smoothness.joint or not (large and columns.on_host) or is_traced(smoothness, basis):
        roomy = (
            columns if least is None or batch else padded(columns, smoothness, basis, least=least)
        )
        return as_given(fit(roomy, smoothness, basis), columns.y.shape[-1], columns.on_host)
    axis = int(np.argmax(batch))
    size = max(PART_POINTS * batch[axis] // (math.prod(batch) * columns.y.shape[-1]), 1)

    def part(tree: Any, shape: Shape, start: int) -> Any:
        own = axis - len(batch) + len(shape)
        if own < 0 or shape[own] == 1:
            return tree
        index = (slice(None),) * own + (slice(start, start + size),)
        return jax.tree.map(lambda leaf: leaf[index] if np.ndim(leaf) else leaf, tree)

    results: Any = None
    for start in overlapping_starts(batch[axis], size):
        rows: Any = [None if c is None else part(c, c.shape[:-1], start) for c in columns]
        own = fit(
            Columns(*rows),
            part(smoothness, smoothness.shape, start),
            part(basis, basis_rows, start),
        )
        if results is None:
            results = jax.tree.map(lambda a: jnp.zeros(batch + a.shape[len(batch) :], a.dtype), own)
        results = jax.block_until_ready(_place(results, own, start, axis))
    return results


@partial(jax.jit, static_argnames="axis", donate_argnames="results")
def _place(results: Fit, part: Fit, start: int, axis: int) -> Fit:
    place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
    return jax.tree.map(place, results, part)
