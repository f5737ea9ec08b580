"""Passes over many points, in chunks that stay in the cache.

Adding up chunk by chunk also keeps float32 sums accurate for any number of points.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

CHUNK = 2048


def _chunks(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """Rows of `CHUNK` points, padded with zeros."""
    return tuple(jnp.pad(a, (0, -a.size % CHUNK)).reshape(-1, CHUNK) for a in arrays)


def map_chunks(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)` for a function that treats each point by itself."""
    size, shape = arrays[0].size, arrays[0].shape
    arrays = tuple(array.ravel() for array in arrays)
    if size <= CHUNK:
        return function(*arrays).reshape(shape)
    mapped = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), _chunks(arrays))
    return mapped.ravel()[:size].reshape(shape)


def sum_chunks(function: Callable[..., Array], shared: Any, *arrays: Array) -> Array:
    """`function(shared, *arrays)` for a sum over points, to which a point of zeros adds nothing."""
    if arrays[0].size <= CHUNK:
        return function(shared, *arrays)
    return _sum_in_place(function, shared, arrays)


def _accumulate(term: Callable[[Any], Array], items: Any, like: Array) -> Array:
    term = jax.jit(term)  # so that it is traced once
    result = jax.eval_shape(term, jax.tree.map(lambda leaf: leaf[0], items))
    zero = jnp.zeros_like(like, result.dtype, shape=result.shape)
    return lax.scan(lambda total, item: (total + term(item), None), zero, items)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_in_place(function: Callable[..., Array], shared: Any, arrays: tuple[Array, ...]) -> Array:
    def term(start: Array) -> Array:
        begin = jnp.minimum(start, arrays[0].size - CHUNK)  # the last chunk overlaps the one before
        fresh = jnp.arange(CHUNK, dtype=start.dtype) >= start - begin
        chunks = (
            lax.dynamic_slice(a, [begin], [CHUNK], allow_negative_indices=False) for a in arrays
        )
        return function(shared, *(jnp.where(fresh, a, jnp.zeros_like(a)) for a in chunks))

    return _accumulate(term, jnp.arange(0, arrays[0].size, CHUNK), arrays[0])


@_sum_in_place.defjvp
def _sum_jvp(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Slices of the whole array would cost a pass over all of it for each chunk, in reverse mode.
    def sum_of_copies(shared: Any, arrays: tuple[Array, ...]) -> Array:
        term = jax.checkpoint(lambda chunk: function(shared, *chunk))
        return _accumulate(term, _chunks(arrays), arrays[0])

    return jax.jvp(sum_of_copies, primals, tangents)


def sum_per_piece(piece: Array, rows: Array, count: int) -> Array:
    """Add up the rows, one a point, that belong to each of `count` pieces."""
    # On sorted points each addition would wait for the last, so neighbours get separate totals.
    copies = 2 if piece.size >= 16 * count else 1
    slot = piece * copies + (jnp.arange(piece.size, dtype=piece.dtype) & copies - 1)
    totals = jnp.zeros((count * copies, rows.shape[1]), rows.dtype)
    totals = totals.at[slot].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)
    return totals[::2] + totals[1::2] if copies == 2 else totals


def power_columns(t: Array, exponents: Any) -> Array:
    """A column `t**e` for each exponent. XLA makes one vector loop of this, unlike `jnp.stack`."""
    exponents = np.asarray(exponents)[None, :]
    table, square = jnp.ones((t.size, exponents.size), t.dtype), t[:, None]
    for bit in range(int(exponents.max()).bit_length()):
        table *= jnp.where(exponents >> bit & 1 == 1, square, 1)
        square *= square
    return table
