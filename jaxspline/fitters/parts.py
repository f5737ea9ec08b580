"""A huge batch on the host goes to the device in parts, so that it is never copied whole."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxspline.data.lengths import padded
from jaxspline.data.observations import Observations
from jaxspline.likelihoods.objective import Objective
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import is_traced
from jaxspline.support.batching import Shape, batch_shape, overlapping_starts
from jaxspline.support.compiling import compiled
from jaxspline.support.indexing import Batched
from jaxspline.support.types import PyTree

PART_POINTS = 2**23


def fit_in_parts[OwnBasis: Batched | None, Result](
    fit: Callable[[Observations, Smoothness, OwnBasis], Result],
    observations: Observations,
    smoothness: Smoothness,
    basis: OwnBasis,
    objective: Objective | None = None,
    *,
    whole: bool = False,
    least: int | None = 0,
) -> Result:
    """`fit(observations, smoothness, basis)`, once the shapes are checked.

    Args:
        objective: what `fit` closes over. If that is a batch, the data stay in one piece.
        whole: whether the batch must stay in one piece for any other reason.
        least: the least length to pad one curve to, or None if it must keep its own.
    """
    basis_rows, losses = (() if own is None else own.batch_shape for own in (basis, objective))
    rows, length = observations.batch_shape, observations.length
    batch = batch_shape(data=rows, basis=basis_rows, loss=losses, **smoothness.shapes())
    large = batch and math.prod(rows) * length > 2 * PART_POINTS and observations.on_host
    if whole or losses or smoothness.joint or not large or is_traced(smoothness, basis):
        if least is not None and not batch:
            observations = padded(observations, smoothness, basis, least=least)
        return fit(observations, smoothness, basis)
    axis = int(np.argmax(batch))
    size = max(PART_POINTS * batch[axis] // (math.prod(batch) * length), 1)

    def part(tree: object, shape: Shape, start: int) -> PyTree:
        own = axis - len(batch) + len(shape)
        if own < 0 or shape[own] == 1:
            return tree
        index = (slice(None),) * own + (slice(start, start + size),)
        return jax.tree.map(lambda leaf: leaf[index], tree)

    results: PyTree = None
    for start in overlapping_starts(batch[axis], size):
        own = fit(
            observations.map(lambda own, start=start: part(own, own.shape[:-1], start)),  # type: ignore[misc]
            part(smoothness, smoothness.shape, start),
            part(basis, basis_rows, start),
        )
        if results is None:
            results = jax.tree.map(lambda a: jnp.zeros(batch + a.shape[len(batch) :], a.dtype), own)
        results = jax.block_until_ready(_place(results, own, start, axis))
    return results


@partial(compiled, static_argnames="axis", donate_argnames="results")
def _place[Result](results: Result, part: Result, start: int, axis: int) -> Result:
    place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
    return jax.tree.map(place, results, part)
