"""Ways to place knots. Knots are breakpoints, both ends included.

Given host values these helpers compute in NumPy float64, or in dates, so no digit is lost.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Host, cast, is_dated, precision, read
from jaxspline.data.dates import as_dates
from jaxspline.data.origin import Origin
from jaxspline.polynomial.spans import in_order, read_knots
from jaxspline.support.arrays import with_value
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.sorting import sort
from jaxspline.support.status import Status
from jaxspline.support.types import EitherArray, Numbers

# A number of knots, or several: then each gets a row, padded with copies of the last knot.
Count = int | tuple[int, ...]
# Stretching leaves every gap at least this fraction of what it was.
LEAST_GAP = 1e-3


def uniform_knots(lo: ArrayLike, hi: ArrayLike, n_interior: int) -> Numbers:
    """`n_interior` evenly spaced knots between `lo` and `hi`, and those two ends.

    >>> js.uniform_knots(0, 1, 3)
    array([0.  , 0.25, 0.5 , 0.75, 1.  ])
    """
    count = whole_number(n_interior, "n_interior") + 2
    return _between(lo, hi, Host(np.linspace(0, 1, count)), lambda fractions, xp: fractions)


def quantile_knots(x: ArrayLike, n_interior: int) -> Numbers:
    """Distinct knots at evenly spaced quantiles of x, from its least value to its greatest.

    Where ties would make two knots coincide, the quantiles are those of the distinct values.
    Missing values are ignored, and each row of a batch gets its own knots.

    >>> js.quantile_knots([0, 0, 0, 0, 0, 0, 1, 2, 10], 2)
    array([ 0.,  1.,  2., 10.])
    """
    count = whole_number(n_interior, "n_interior") + 2
    values = read(x, "x", dates=True)
    if not values.ndim or not values.shape[-1]:
        raise ValueError(f"x must have points on its last axis, found shape {values.shape}.")
    if values.ndim > 1 and values.shape[-1] == 1:
        raise ValueError(f"x has shape {values.shape}, a column. Flatten it with x.ravel().")
    if not isinstance(values, Host):
        return quantiles(cast(values, precision(values)), count)
    if values.ndim == 1 and np.isinf(values.value).any():
        raise ValueError(Status.INFINITE_DATA.message)
    if values.ndim == 1 and np.isnan(values.value).all():
        raise ValueError("x has no values to place knots at: all of them are missing.")
    if not values.dated:
        return host_quantiles(values.minus(), count)
    origin, offsets = Origin.split(values, np.dtype(np.float64))
    return origin.restore(host_quantiles(offsets, count))


def knots_from_logits(
    logits: ArrayLike, lo: ArrayLike, hi: ArrayLike, *, min_gap: float = 0.0
) -> Numbers:
    """Ordered knots from any reals: k + 1 logits give k interior knots, and the two ends.

    The gaps, as fractions of the range, are `min_gap + (1 - (k + 1) * min_gap) * softmax(logits)`.

    >>> js.knots_from_logits([0.0, 0.0], 0, 10)
    array([ 0.,  5., 10.])
    """
    values = read(logits, "logits")
    if not values.ndim or not values.shape[-1]:
        raise ValueError(f"logits needs one entry for each gap, found shape {values.shape}.")
    free = _free_fraction(min_gap, values.shape[-1])

    if isinstance(values, Host) and values.ndim == 1 and not np.isfinite(values.value.max()):
        raise ValueError(f"logits must not hold NaN or inf, found {values.value}.")

    def fractions(logits: Numbers, xp: ModuleType) -> Numbers:
        ok = xp.isfinite(logits.max(axis=-1, keepdims=True))
        logits = xp.where(ok, logits, 0)
        shares = xp.exp(logits - _constant(logits.max(axis=-1, keepdims=True), xp))
        running = xp.cumsum(min_gap + free * shares / shares.sum(axis=-1, keepdims=True), axis=-1)
        return xp.where(ok, xp.concatenate([0 * running[..., :1], running], axis=-1), np.nan)

    return _between(lo, hi, values, fractions)


@sends_constants
def knots_to_logits(knots: ArrayLike, *, min_gap: float = 0.0) -> Numbers:
    """Logits, with mean zero, that `knots_from_logits` turns back into these knots.

    A gap of `min_gap` or less, as at a repeated knot, gets a very negative finite logit.

    >>> js.knots_to_logits([0, 5, 10])
    array([0., 0.])
    """
    values = read_knots(knots)
    _free_fraction(min_gap, values.shape[-1] - 1)
    xp: ModuleType
    if isinstance(values, Host):
        xp, offsets = np, Origin.split(values, np.dtype(np.float64))[1]
    else:
        xp, offsets = jnp, cast(values, precision(values))
    ok = in_order(offsets, xp)[..., None]
    offsets = xp.where(ok, offsets, xp.cumsum(xp.ones_like(offsets), axis=-1))
    shares = xp.diff(offsets) / (offsets[..., -1:] - offsets[..., :1]) - min_gap
    logits = xp.log(xp.maximum(shares, float(xp.finfo(shares.dtype).eps) ** 2))
    centred = logits - logits.mean(axis=-1, keepdims=True)
    return xp.where(ok, centred, np.nan)


def spread(lo: Numbers, hi: Numbers, fractions: Numbers, xp: ModuleType = jnp) -> EitherArray:
    """Knots at rising fractions of the range, with exact ends and in order despite rounding."""
    lo, hi, fractions = xp.broadcast_arrays(*_align(lo[..., None], hi[..., None], fractions))
    ok = (hi > lo) & xp.isfinite(hi - lo + fractions).all(axis=-1, keepdims=True)
    lo, hi, fractions = (xp.where(ok, part, 0) for part in (lo, hi, fractions))
    knots = xp.concatenate([(lo + (hi - lo) * fractions)[..., :-1], hi[..., -1:]], axis=-1)
    if xp is np:
        return np.where(ok, np.minimum(np.maximum.accumulate(knots, axis=-1), hi), np.nan)
    ordered = jnp.minimum(lax.cummax(stop_gradient(knots), axis=knots.ndim - 1), hi)
    return jnp.where(ok, with_value(ordered, knots), jnp.nan)


def stretch_gaps(knots: Array, moves: Array) -> Array:
    """Stretch each gap by `exp(move)`, within the same ends."""
    gaps = jnp.diff(knots) / (knots[-1] - knots[0])
    shares = (1 - LEAST_GAP) * jax.nn.softmax(
        jnp.log(gaps) + jnp.nan_to_num(moves)
    ) + LEAST_GAP * gaps
    moved = spread(knots[0], knots[-1], jnp.pad(jnp.cumsum(shares), (1, 0)))
    # Each knot copies the first of its repeats, which rounding might otherwise part.
    moved = moved[jnp.searchsorted(knots, knots, method="compare_all")]
    return jnp.where(knots == knots[-1], knots, moved)


def _align(*arrays: Numbers) -> list[Numbers]:
    rank = max(array.ndim for array in arrays)
    return [array[(None,) * (rank - array.ndim)] for array in arrays]


@sends_constants
def _between(lo: ArrayLike, hi: ArrayLike, source: Any, fractions: Callable[..., Any]) -> Any:
    """Spread `fractions(source, xp)` over the range, on the host if everything is there."""
    start, stop = read(lo, "lo", dates=True), read(hi, "hi", dates=True)
    if is_dated(start) != is_dated(stop):
        raise TypeError("lo and hi must both be dates or both be numbers.")
    if not (isinstance(start, Host) and isinstance(stop, Host) and isinstance(source, Host)):
        if is_dated(start):
            raise TypeError("lo and hi are dates, which JAX arrays cannot hold. Give NumPy logits.")
        dtype = precision(start, stop, source)
        low, high, source = (jnp.asarray(cast(values, dtype)) for values in (start, stop, source))
        return spread(low, high, fractions(source, jnp))
    days = start.value if start.dated else 0.0
    first, last = start.minus(days), stop.minus(days)
    if not first.ndim and not last.ndim and not -np.inf < first < last < np.inf:
        raise ValueError(f"lo must be less than hi and both finite, found lo={lo} and hi={hi}.")
    knots = spread(first, last, fractions(source.minus(), np), np)
    return as_dates(np.asarray(days)[..., None], knots) if start.dated else knots


def _free_fraction(min_gap: float, gaps: int) -> float:
    if isinstance(min_gap, int | float) and not 0 <= min_gap * gaps < 1:
        raise ValueError(
            f"min_gap is a fraction of the range: with {gaps} gaps it must be at least 0 and "
            f"below {1 / gaps:.3g}, found {min_gap}."
        )
    return 1 - gaps * min_gap


def _constant(value: Numbers, xp: ModuleType) -> Numbers:
    return value if xp is np else stop_gradient(value)


def widen(lo: Any, hi: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The same range, or one with room for knots if it is a single point."""
    margin = xp.where(hi > lo, 0, _constant(xp.maximum(abs(lo) / 64, 0.5), xp))
    return lo - margin, hi + margin


def _quantiles(ordered: Numbers, counts: Count, xp: ModuleType) -> EitherArray:
    """Knots from sorted rows with NaN last."""
    rises = ordered[..., 1:] > ordered[..., :-1]
    rank = xp.cumsum(xp.concatenate([xp.zeros_like(ordered[..., :1], bool), rises], axis=-1), -1)
    rank, count = rank.astype(np.int32), np.array(counts, np.int32)[..., None]
    if isinstance(counts, tuple):
        ordered, rank = ordered[..., None, :], rank[..., None, :]
    count = count[(None,) * (ordered.ndim - count.ndim)]
    steps = np.minimum(np.arange(count.max(), dtype=np.int32), count - 1)

    def interpolate(size: Numbers, value_at: Callable[[Numbers], Numbers]) -> Numbers:
        # The position steps * (size - 1) / (count - 1), in integers that do not overflow.
        last = xp.maximum(size - 1, 0)
        whole, part = xp.divmod(last, count - 1)
        carry, rest = xp.divmod(steps * part, count - 1)
        below = steps * whole + carry
        left, right = value_at(below), value_at(xp.minimum(below + 1, last))
        return left + (right - left) * (
            rest.astype(ordered.dtype) / (count - 1).astype(ordered.dtype)
        )

    def at(index: Numbers) -> Numbers:
        return xp.take_along_axis(ordered, index, axis=-1)

    def at_distinct(index: Numbers) -> Numbers:
        search = xp.vectorize(xp.searchsorted, signature="(n),(k)->(k)")
        return at(search(rank, index))

    plain = interpolate((~xp.isnan(ordered)).sum(axis=-1, keepdims=True, dtype=np.int32), at)
    apart = ((xp.diff(plain) > 0) | (np.diff(steps) == 0)).all(axis=-1, keepdims=True)
    if xp is np and apart.all():  # as usual, and the rest takes most of a small fit's time
        return plain
    knots = xp.where(apart, plain, interpolate(rank[..., -1:] + 1, at_distinct))
    lo, hi = widen(knots[..., :1], knots[..., -1:], xp)
    even = lo + (hi - lo) * (steps / (count - 1)).astype(ordered.dtype)
    return xp.where(rank[..., -1:] > 0, knots, even)


def count_distinct(x: Array) -> Array:
    """Of one row, with NaN for what is absent."""
    ordered = sort(x)
    return (jnp.diff(ordered, prepend=-jnp.inf) > 0).sum(dtype=x.dtype)


def host_quantiles(x: Numbers, count: Count) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return _quantiles(np.sort(x, axis=-1), count, np)


@partial(compiled, static_argnames="count")
def quantiles(x: Array, count: Count) -> Array:
    return _quantiles(sort(x), count, jnp)
