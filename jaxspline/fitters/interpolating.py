"""`interpolating_spline`: the curve through every point."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, cast, read
from jaxspline.data.lengths import padded
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Origin, far_offset
from jaxspline.data.sample import Data, clean
from jaxspline.fitters.fit import raise_if_failed
from jaxspline.fitters.sites import from_sites, gaps_after, x_unit
from jaxspline.polynomial.curve import PiecewisePolynomial, from_pieces
from jaxspline.solvers.interpolation import curvatures
from jaxspline.support.arrays import (
    common_precision,
    nan_unless,
    only_if,
    safe_divide,
    take,
)
from jaxspline.support.batching import batch_shape
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.compiling import compiled
from jaxspline.support.float64 import as_precision, in_float64
from jaxspline.support.groups import map_in_groups
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.sorting import device_order, host_order
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import PyTree

ENDS = ("natural", "not-a-knot", "clamped", "periodic")


def interpolating_spline(
    x: ArrayLike,
    y: ArrayLike,
    *,
    degree: int = 3,
    bc: str = "natural",
    slopes: tuple[ArrayLike, ArrayLike] = (0.0, 0.0),
) -> PiecewisePolynomial:
    """The linear or cubic spline through the points. Outside them it goes straight on, or repeats.

    Args:
        x, y: points on the last axis, in any order. Leading axes make a batch of curves. A NaN
            marks its row as absent. An x may be repeated, but only with the same y.
        degree: 1 or 3.
        bc: the condition at the ends. "natural": no curvature. "not-a-knot": the two outer spans
            share one cubic. "clamped": the given slopes. "periodic": the curve repeats, so the
            first and last y must be equal.
        slopes: at the left and the right end, for "clamped"; each a number or one for each curve.

    >>> curve = js.interpolating_spline([0, 1, 2, 3], [0, 1, 8, 27], bc="not-a-knot")
    >>> round(float(curve(1.5)), 3)
    3.375
    """
    if whole_number(degree, "degree") not in (1, 3):
        raise ValueError(
            f"degree must be 1 or 3, found {degree}. For another, give js.regression_spline a "
            "basis with as many functions as there are points."
        )
    if one_of(bc, "bc", ENDS) == "clamped" and degree == 1:
        raise ValueError('bc="clamped" needs degree=3: straight pieces have no slope to choose.')
    if not hasattr(slopes, "__len__") or len(slopes) != 2:
        raise ValueError(f"slopes must be a pair (left, right), found {slopes!r}.")
    observations = padded(Observations.read(x, y, None), slopes)
    origin, data = observations.with_own_origin(periodic=bc == "periodic", exact=True)
    left, right = (cast(read(slope, "slopes"), np.dtype(data.precision)) for slope in slopes)
    if bc != "clamped" and not all(
        isinstance(end, np.ndarray) and not end.any() for end in (left, right)
    ):
        raise ValueError(f'slopes are for bc="clamped", found bc={bc!r}.')
    batch_shape(data=observations.batch_shape, left_slope=left.shape, right_slope=right.shape)
    order = host_order(data.x.terms[0])
    arguments = (_Ends(degree, bc, left, right), origin, order, data)
    # Differences of neighbours need the digits that the caller has, and no more.
    finer = any(part.dtype != data.precision for part in (data.x, data.y))
    curve, status = (
        in_float64(_interpolate_batch, *arguments) if finer else _interpolate_batch(*arguments)
    )
    raise_if_failed(status, observations.on_host)
    return curve


class _Ends(Pytree):
    """The degree, the condition at the ends, and the slopes there."""

    degree: int = static()
    condition: str = static()
    left: Array
    right: Array


@compiled
def _interpolate_batch(
    ends: _Ends, origin: Origin, order: Array | None, data: Data
) -> tuple[PiecewisePolynomial, Array]:
    def one(
        origin: Origin, order: Array | None, left: Array, right: Array, *fields: PyTree
    ) -> tuple[PiecewisePolynomial, Array]:
        own, slopes = common_precision((data.curve(*fields), jnp.stack([left, right])))
        curve, status = _interpolate(origin, order, own, slopes, ends.degree, ends.condition)
        if data.x.dtype != data.precision:
            curve = curve._on_rounded_knots(data.precision)
        return as_precision(curve, data.precision), status

    rows = data.x.shape[:-1]
    own = [(origin, rows), (order, rows), *((end, end.shape) for end in (ends.left, ends.right))]
    return map_in_groups(one, data.y.shape[-1], *own, *data.arguments())


def _distinct_rows(origin: Origin, order: Array | None, data: Data) -> tuple[Array, Array, Array]:
    """A row for each distinct x, in order and padded with the last; that one's place; a status."""
    sample = clean(data, [origin.offsets(data.x)])
    order = device_order(sample.x, sample.present) if order is None else order
    x, y, present = (take(column, order) for column in (sample.x, data.y, sample.present))
    x = x.astype(y.dtype)
    before = jnp.pad(
        lax.cummax(jnp.where(present, x, -jnp.inf))[:-1], (1, 0), constant_values=-jnp.inf
    )
    new = present & (x > before)
    source = jnp.nonzero(new, size=x.size)[0].astype(jnp.int32)
    run = jnp.maximum(jnp.cumsum(new, dtype=jnp.int32) - 1, 0)
    agree = (_same(take(y, take(source, run)), y, abs(y), data.precision) | ~present).all()
    status = first_fault((sample.status != 0, sample.status), (~agree, Status.CONFLICTING_DATA))
    padded = take(source, jnp.minimum(jnp.arange(x.size, dtype=jnp.int32), run[-1]))
    return take(order, padded), run[-1], status


def _same(first: Array, second: Array, size: Array, precision: str) -> Array:
    """Equal but for rounding, as sin(0) and sin(2 pi) are."""
    return abs(first - second) <= 16 * float(np.finfo(precision).eps) * size


def _interpolate(
    origin: Origin, order: Array | None, data: Data, slopes: Array, degree: int, ends: str
) -> tuple[PiecewisePolynomial, Array]:
    x, y = origin.offsets(data.x), data.y
    tidy = (
        jnp.isfinite(x) & jnp.isfinite(y) & (x > jnp.pad(x[:-1], (1, 0), constant_values=-jnp.inf))
    ).all()
    as_given = (jnp.arange(x.size, dtype=jnp.int32), jnp.int32(x.size - 1), jnp.int32(Status.OK))
    rows, last, status = only_if(
        ~tidy, partial(_distinct_rows, origin, order, stop_gradient(data)), as_given
    )
    x, y = take(x, rows), take(y, rows)
    status = first_fault(
        (status != 0, status),
        (
            ends == "periodic" and ~_same(y[0], y[-1], abs(y).max(), data.precision),
            Status.NOT_PERIODIC,
        ),
        (~jnp.isfinite(slopes).all(), Status.BAD_SLOPES),
    )
    x, y, slopes = (jnp.where(status == 0, part, 0) for part in (x, y, slopes))
    level = data.level
    if y.dtype != data.precision:  # the result keeps y's digits only with an offset taken off
        centre = far_offset(*stop_gradient((y.min(), y.max())))
        y, level = y - centre, level._replace(low=level.low + centre).in_precision(data.precision)
    unit = stop_gradient(x_unit(x[0], x[-1]))
    gaps = gaps_after(x, unit)
    per_gap = safe_divide(1.0, gaps)
    slope = jnp.pad(jnp.diff(y), (0, 1)) * per_gap
    terms, end_slope = [y, slope], slope[jnp.maximum(last - 1, 0)]
    if degree == 3:
        bend = curvatures(gaps, slope, last, ends, slopes * unit)
        change = jnp.pad(jnp.diff(bend), (0, 1))
        terms = [y, slope - gaps * (bend / 2 + change / 6), bend / 2, change * per_gap / 6]
        before = jnp.maximum(last - 1, 0)
        end_slope += gaps[before] * (bend[before] + 2 * bend[last]) / 6
    terms[1] = jnp.where(gaps > 0, terms[1], end_slope)
    table = nan_unless(status == 0, jnp.stack(terms, axis=-1))
    pieces = from_sites(x, table, unit)
    if ends == "periodic":
        pieces = pieces._replace(drift=jnp.zeros(1, y.dtype))
    return from_pieces(pieces, origin, level), status
