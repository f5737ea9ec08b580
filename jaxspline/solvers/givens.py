"""Triangularise banded rows by Givens rotations."""

import jax.numpy as jnp
from jax import Array

from jaxspline.support.arrays import flushed, safe_divide, take
from jaxspline.support.loops import tight_scan


def triangularise(
    first: Array, rows: Array, response: Array, size: int
) -> tuple[Array, Array, Array]:
    """The QR factorisation of blocks of rows, of shape (blocks, rows, width).

    Block i starts at column `first[i]`, at most one past the block before. Rotations keep each
    row's own accuracy whatever its weight, and never reach outside the band. So a coefficient
    that the data cannot determine leaves a row of exact zeros.

    The rows flow through a pipeline with a stage for each open row of the triangle, so that one
    vector operation makes all the rotations of a step. An empty row follows each block; if the
    band moves on there, each stage that it passes takes over the open row of the next.

    Returns:
        The (size, size) triangle, the response rotated with it and the residual sum of squares.
    """
    _, depth, width = rows.shape
    # Empty blocks at the end push out the rows that are still open.
    moves = jnp.concatenate([jnp.diff(first) > 0, jnp.ones(width + 1, bool)])
    stream = jnp.pad(jnp.concatenate([response[..., None], rows], -1), ((0, width), (0, 1), (0, 1)))
    stream += jnp.pad(moves.astype(rows.dtype)[:, None, None], ((0, 0), (depth, 0), (width + 1, 0)))
    stream = jnp.pad(stream.reshape(-1, width + 2), ((0, width), (0, 0)))
    column = jnp.arange(width + 2)[None, :]  # the response, the entries, then the mark to move on

    def step(state: Array, arriving: Array) -> tuple[Array, Array]:
        pivots, passing = state[0], jnp.concatenate([arriving[None], state[1, :-1]])
        norm = jnp.sqrt(flushed(pivots[:, 1:2] ** 2 + passing[:, 1:2] ** 2))
        inverse = safe_divide(1.0, norm)
        cosine, sine = jnp.where(norm > 0, pivots[:, 1:2] * inverse, 1), passing[:, 1:2] * inverse
        updated = jnp.where(column <= width, cosine * pivots + sine * passing, 0)
        updated = jnp.where(passing[:, -1:] > 0, jnp.pad(updated[1:], ((0, 1), (0, 0))), updated)
        rest = cosine * passing - sine * pivots
        shifted = jnp.where(column < width, jnp.pad(rest[:, 1:], ((0, 0), (0, 1))), 0)
        rest = jnp.where((column == 0) | (column > width), rest, shifted)
        return jnp.stack([updated, rest]), jnp.where(column[0] > width, state[1, -1, 0], pivots[0])

    start = jnp.zeros_like(stream, shape=(2, width, width + 2))
    emitted = tight_scan(step, start, stream)[1]
    # Each row of the triangle was closed by the last block that starts at or before its column.
    starts = jnp.concatenate([first, first[-1] + jnp.arange(1, width + 1, dtype=first.dtype)])
    row = jnp.arange(size, dtype=first.dtype)
    block = (starts[None, :] <= row[:, None]).sum(axis=1, dtype=first.dtype) - 1
    band = take(emitted, jnp.maximum(block, 0) * (depth + 1) + depth)
    band = jnp.where(((block >= 0) & (row <= starts[-1]))[:, None], band, 0)
    # Reading rows of length size + 1 as rows of length size moves each one to its diagonal.
    skewed = jnp.pad(band[:, 1:-1], ((0, 0), (0, size + 1 - width))).ravel()
    triangle = jnp.triu(skewed[: size * size].reshape(size, size))
    return triangle, band[:, 0], (emitted[:, -1] ** 2).sum()
