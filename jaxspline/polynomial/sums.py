"""Passes over many points, in chunks that stay in the cache.

Adding up chunk by chunk also keeps float32 sums accurate for any number of points.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.support.arrays import exceeds
from jaxspline.support.devices import varying_like
from jaxspline.support.types import PyTree

CHUNK = 2048
# A GPU takes this many chunks at once.
ABREAST = 64


def _chunks(arrays: tuple[Array, ...], length: int) -> tuple[Array, ...]:
    """Rows of `length` points, padded with zeros."""
    return tuple(jnp.pad(a, (0, -a.size % length)).reshape(-1, length) for a in arrays)


def _per_platform(run: Callable[..., Array], function: Callable[..., Array], size: int) -> Array:
    """`run(function, length)` on single chunks for a CPU, and on several abreast for a GPU."""
    abreast = min(size // CHUNK, ABREAST)

    def side_by_side(shared: PyTree, *arrays: Array) -> Array:
        return jax.vmap(partial(function, shared))(*(a.reshape(abreast, CHUNK) for a in arrays))

    return lax.platform_dependent(
        cpu=lambda: run(lambda *inputs: jax.tree.map(lambda a: a[None], function(*inputs)), CHUNK),
        default=lambda: run(side_by_side, abreast * CHUNK),
    )


def map_chunks(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)` for a function that treats each point by itself."""
    size, shape = arrays[0].size, arrays[0].shape
    arrays = tuple(array.ravel() for array in arrays)
    if not exceeds(size, CHUNK):
        return function(*arrays).reshape(shape)

    def run(on_chunks: Callable[..., Array], length: int) -> Array:
        mapped = lax.map(jax.checkpoint(lambda row: on_chunks(None, *row)), _chunks(arrays, length))
        return mapped.ravel()[:size].reshape(shape)

    return _per_platform(run, jax.jit(lambda _, *chunk: function(*chunk)), size)


def sum_chunks(function: Callable[..., PyTree], shared: PyTree, *arrays: Array) -> PyTree:
    """`function(shared, *arrays)` for a sum over points, to which a point of zeros adds nothing."""
    if arrays[0].size <= CHUNK:
        return function(shared, *arrays)

    def run(on_chunks: Callable[..., Array], length: int) -> Array:
        totals = _sum_in_place(on_chunks, length, shared, arrays)
        return jax.tree.map(lambda total: total.sum(axis=0), totals)

    return _per_platform(run, jax.jit(function), arrays[0].size)


def fold_chunks(step: Callable[..., Array], start: Array, length: int, *arrays: Array) -> Array:
    """Repeat `state = step(state, *chunk)` over chunks of at least this length.

    A point of zeros must leave the state as it is.
    """
    size = arrays[0].size

    def run(length: int) -> Array:
        def advance(state: Array, begin: Array) -> tuple[Array, None]:
            return step(state, *_chunk_at(arrays, begin, length)), None

        return lax.scan(advance, varying_like(start, arrays), jnp.arange(0, size, length))[0]

    cpu, gpu = (partial(run, min(max(length, own), size)) for own in (CHUNK, ABREAST * CHUNK))
    return lax.platform_dependent(cpu=cpu, default=gpu)


def _chunk_at(arrays: tuple[Array, ...], start: Array, length: int) -> list[Array]:
    """The last chunk overlaps the one before, with zeros for the points that it has seen."""
    begin = jnp.minimum(start, arrays[0].size - length)
    fresh = jnp.arange(length, dtype=start.dtype) >= start - begin
    chunks = (lax.dynamic_slice(a, [begin], [length], allow_negative_indices=False) for a in arrays)
    return [jnp.where(fresh, a, jnp.zeros_like(a)) for a in chunks]


def _accumulate(term: Callable[[PyTree], Array], items: PyTree, like: Array) -> Array:
    term = jax.jit(term)  # so that it is traced once
    result = jax.eval_shape(term, jax.tree.map(lambda leaf: leaf[0], items))
    zero = jax.tree.map(lambda part: jnp.zeros_like(like, part.dtype, shape=part.shape), result)
    return lax.scan(
        lambda total, item: (jax.tree.map(jnp.add, total, term(item)), None), zero, items
    )[0]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_in_place(
    function: Callable[..., Array], length: int, shared: PyTree, arrays: tuple[Array, ...]
) -> Array:
    def term(start: Array) -> Array:
        return function(shared, *_chunk_at(arrays, start, length))

    return _accumulate(term, jnp.arange(0, arrays[0].size, length), arrays[0])


@_sum_in_place.defjvp
def _sum_jvp(
    function: Callable[..., Array], length: int, primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    # Slices of the whole array would cost a pass over all of it for each chunk, in reverse mode.
    def sum_of_copies(shared: PyTree, arrays: tuple[Array, ...]) -> Array:
        term = jax.checkpoint(lambda chunk: function(shared, *chunk))
        return _accumulate(term, _chunks(arrays, length), arrays[0])

    return jax.jvp(sum_of_copies, primals, tangents)


def sum_per_piece(piece: Array, rows: Array, count: int) -> Array:
    """Add up the rows, one a point, that belong to each of `count` pieces.

    Each chunk has totals of its own, so on a GPU few threads wait for the same slot.
    """
    # On sorted points each addition would wait for the last, so neighbours get separate totals.
    copies = 2 if piece.size >= 16 * count else 1
    slot = piece * copies + (jnp.arange(piece.size, dtype=piece.dtype) & copies - 1)
    totals = jnp.zeros_like(rows, shape=(count * copies, rows.shape[1]))
    totals = totals.at[slot].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)
    return totals[::2] + totals[1::2] if copies == 2 else totals


def power_columns(t: Array, exponents: Sequence[int] | np.ndarray) -> Array:
    """A column `t**e` for each exponent. XLA makes one vector loop of this, unlike `jnp.stack`."""
    exponents = np.asarray(exponents)[None, :]
    table, square = jnp.ones((t.size, exponents.size), t.dtype), t[:, None]
    for bit in range(int(exponents.max()).bit_length()):
        table *= jnp.where(exponents >> bit & 1 == 1, square, 1)
        square *= square
    return table
