"""Which piece a point lies in.

With k knots there are k + 1 pieces: the left tail, the k - 1 spans and the right tail. A span
includes its left end, and the last span that has any width includes its right end too.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Host, read
from jaxspline.polynomial.sums import CHUNK
from jaxspline.support.arrays import exceeds, stored, take, with_value
from jaxspline.support.exporting import exportable
from jaxspline.support.status import Status
from jaxspline.support.types import EitherArray, Numbers


@exportable
class Frame(NamedTuple):
    """Each piece's own coordinate, `t = (x - anchor) / scale`."""

    anchor: EitherArray
    scale: Array


def read_knots(knots: ArrayLike) -> Any:
    """Knots of the right shape. One row on the host must also be in order."""
    values = read(knots, "knots", dates=True)
    if not values.ndim or values.shape[-1] < 2:
        raise ValueError(
            f"knots must list at least the two ends on its last axis, found shape {values.shape}. "
            "For a number of knots use js.uniform_knots or js.quantile_knots."
        )
    if isinstance(values, Host) and values.ndim == 1:
        with np.errstate(invalid="ignore"):
            if not in_order(values.minus(values.value[0]), np):
                raise ValueError(Status.BAD_KNOTS.message)
    return values


def in_order(knots: Numbers, xp: ModuleType = jnp) -> Array:
    width = knots[..., -1] - knots[..., 0]
    return (xp.diff(knots) >= 0).all(axis=-1) & (width > 0) & xp.isfinite(width)


def tabulated[Tables](tables: Tables, x: Array) -> Tables:
    """Tables that many points are to look up. XLA would compute an entry anew for each of them."""
    return jax.tree.map(stored, tables) if exceeds(x.size, 8 * CHUNK) else tables


def find_piece(knots: Array, x: Array) -> Array:
    return find_piece_compactly(knots, x).astype(jnp.int32)


def find_piece_compactly(knots: Array, x: Array) -> Array:
    """Binary search, unrolled into one pass over x, in the narrowest integers that will do."""
    knots, x = stop_gradient((knots, x))
    last = knots[-1]
    past_last = jnp.maximum(jnp.nextafter(last, jnp.inf), last + jnp.finfo(last.dtype).tiny)
    levels = knots.size.bit_length()
    edges = jnp.where(knots == last, past_last, knots)
    # NaN compares false with everything, so the search never steps into the padding.
    edges = tabulated(jnp.pad(edges, (0, 2**levels - knots.size), constant_values=jnp.nan), x)
    # The top two levels are quicker as three comparisons, which need no gather.
    piece, below = jnp.zeros_like(x, jnp.int32), max(levels - 2, 0)
    for rank in range(1, 2 ** (levels - below)):
        piece = jnp.where(edges[rank * 2**below - 1] <= x, rank, piece)
    # A select here would compile to a branch, which is mispredicted half the time.
    for level in reversed(range(below)):
        middles = edges[2**level - 1 :: 2 ** (level + 1)]
        piece = 2 * piece + (take(middles, piece) <= x).astype(jnp.int32)
    return stored(piece.astype(np.min_scalar_type(-(2**levels) - 1)))


def coordinate(frame: Frame, piece: Array, x: Array) -> Array:
    """Each point's t in its piece."""
    return (x - take(frame.anchor, piece)) * take(1 / frame.scale, piece)


def wrap(knots: Array, x: Array) -> Array:
    """Move x by whole periods into the knots' range."""
    period = knots[-1] - knots[0]
    turns = stop_gradient(jnp.where(period > 0, jnp.floor((x - knots[0]) / period), 0))
    wrapped = x - turns * period
    return with_value(jnp.clip(wrapped, knots[0], knots[-1]), wrapped)  # despite rounding


def inwards(knots: Array) -> Array:
    """End knots moved in by the least step, which leaves the ends themselves in the tails."""
    tiny = jnp.finfo(knots.dtype).tiny
    up = jnp.maximum(jnp.nextafter(knots, jnp.inf), knots + tiny)
    return jnp.where(
        knots == knots[0], up, jnp.minimum(jnp.nextafter(knots, -jnp.inf), knots - 2 * tiny)
    )


def local_frame(knots: Array, degree: int) -> Frame:
    """Coordinates that run from -1 to 1 over each span and start from 0 at each tail.

    Those of a wide span start at its end next to the narrow ones. The data are there, and an
    expansion about the far centre would cancel.
    """
    half, whole = jnp.diff(knots) / 2, knots[-1:] - knots[:1]
    nearest, wide = wide_spans(knots, degree)
    return Frame(
        jnp.concatenate([knots[:1], jnp.where(wide, nearest, knots[:-1] + half), knots[-1:]]),
        jnp.concatenate([whole, jnp.where(half > 0, half, whole), whole]),
    )


def wide_spans(knots: Array, degree: int) -> tuple[Array, Array]:
    """Each span's end next to the narrow spans, and whether the span reaches far out from there.

    A stray x makes such a span. Past degree 5, powers about an end lose more than they gain.
    """
    widths = jnp.diff(knots)
    narrow = widths <= 32 * jnp.where(widths > 0, widths, jnp.inf).min()
    # Of several clusters, the one nearest to zero has the most digits to lose.
    bulk = take(knots, jnp.where(narrow & (widths > 0), abs(knots[:-1]), jnp.inf).argmin())
    nearest = jnp.clip(bulk, knots[:-1], knots[1:])
    return nearest, ~narrow & (widths > 4 * abs(nearest - bulk)) & (degree <= 5)
