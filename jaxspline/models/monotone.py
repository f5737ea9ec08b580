"""A rising spline from unconstrained parameters, with its inverse and log-derivative."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.spline import Spline, assemble_spline, check_basis
from jaxspline.data.arrays import ArrayLike, cast, precision, read
from jaxspline.data.origin import Points
from jaxspline.models import grid
from jaxspline.polynomial import powers
from jaxspline.polynomial.pieces import Pieces, evaluate
from jaxspline.polynomial.spans import find_piece
from jaxspline.support.arrays import nan_unless, take
from jaxspline.support.batching import Shape, map_batch, query_batch, with_queries
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.indexing import Batched
from jaxspline.support.pytree import static

# No slope falls below this, so that the inverse always exists.
LEAST_SLOPE = 1e-4


class MonotoneSpline(Batched):
    """A strictly rising map of the real line, straight outside the knots, for any parameters.

    The derivative's B-spline coefficients are softplus functions of `params[1:]`, and `params[0]`
    shifts the curve. Zeros give the identity. The parameters are the only leaf.

    Args:
        basis: a `BSplineBasis` of degree 1 or more, with the default extrapolation.
        params: shape (..., basis.size); zeros by default. Leading axes make a batch, which is
            called like a batch of splines.
        keep_ends: map the knots' range onto itself. `params[0]` is then unused.

    >>> basis = js.BSplineBasis(js.uniform_knots(0, 1, 3))
    >>> rising = js.MonotoneSpline(basis, np.linspace(-2, 2, 7), keep_ends=True)
    >>> round(float(rising(1.0)), 4), round(float(rising.inverse(rising(0.3))), 4)
    (1.0, 0.3)
    """

    params: Array
    grid: str = static()
    keep_ends: bool = static()

    @sends_constants
    def __init__(
        self, basis: Basis, params: ArrayLike | None = None, *, keep_ends: bool = False
    ) -> None:
        plain = type(check_basis(basis)) is BSplineBasis and basis.extrapolate == "linear"
        if not plain or not basis.degree or basis.origin.dated or basis.batch_shape:
            raise ValueError(
                "basis must be a js.BSplineBasis with one set of numeric knots, degree 1 or more "
                f'and extrapolate="linear", found {basis!r}.'
            )
        values = read([0] * basis.size if params is None else params, "params")
        if values.shape[-1:] != (basis.size,):
            raise ValueError(
                f"params must have basis.size = {basis.size} entries on its last axis, found "
                f"shape {values.shape}."
            )
        params = jnp.array(cast(values, precision(basis.offsets, values)))
        self._set(params=params, grid=grid.freeze(basis, 1), keep_ends=bool(keep_ends))

    @property
    def batch_shape(self) -> Shape:
        return self.params.shape[:-1]

    @property
    def spline(self) -> Spline:
        """The same curve, with the calculus of a `Spline`."""
        return _as_spline(self)

    def __call__(self, x: ArrayLike) -> Array:
        return self._at(_value, x, "x")

    def inverse(self, y: ArrayLike) -> Array:
        """The x at which the curve equals y, with implicit derivatives."""
        return self._at(_inverse, y, "y")

    def log_derivative(self, x: ArrayLike) -> Array:
        """The logarithm of the slope at x: what a change of variables adds to a log density."""
        return self._at(_log_derivative, x, "x")

    def _at(self, function: Callable[..., Array], query: ArrayLike, name: str) -> Array:
        values = read(query, name)
        query_batch(self.batch_shape, values.shape, name)
        dtype = precision(self.params, values)
        return _map(function, self, grid.thaw(self.grid, dtype).origin.locate(values, dtype))

    def _parts(self) -> tuple[Basis, Array, Array]:
        """For one curve: the basis, the coefficients, and those of the derivative."""
        fixed = grid.thaw(self.grid, self.params.dtype)
        ends = np.pad(fixed.offsets, fixed.degree, mode="edge")[1:-1]
        runs = (ends[fixed.degree :] - ends[: -fixed.degree]) / fixed.degree
        ok = jnp.isfinite(self.params).all()
        shift, raw = jnp.split(jnp.where(ok, self.params, 0), [1])
        slopes = (1 - LEAST_SLOPE) * jax.nn.softplus(raw + math.log(math.e - 1)) + LEAST_SLOPE
        if self.keep_ends:
            shift, slopes = 0 * shift, slopes * (runs.sum() / (slopes * runs).sum())
        coef = fixed.offsets[0] + shift + jnp.pad(jnp.cumsum(slopes * runs), (1, 0))
        return jax.tree.map(jnp.asarray, fixed), *nan_unless(ok, (coef, slopes))

    def _describe(self) -> str:
        basis = grid.thaw(self.grid, self.params.dtype)
        return f"{basis!r}, params of shape {self.params.shape}, keep_ends={self.keep_ends}"


@compiled
def _as_spline(rising: MonotoneSpline) -> Spline:
    def one(rising: MonotoneSpline) -> Spline:
        basis, coef, _ = rising._parts()
        return assemble_spline(basis, coef, basis.origin)

    return map_batch(one, (rising, rising.batch_shape))


@partial(compiled, static_argnames="function")
def _map(function: Callable[..., Array], rising: MonotoneSpline, points: Points) -> Array:
    def one(rising: MonotoneSpline, points: Points) -> Array:
        parts = rising._replace(params=rising.params.astype(points.terms[0].dtype))._parts()
        return function(*parts, parts[0].origin.offsets(points))

    batch = rising.batch_shape
    return map_batch(one, (rising, batch), *with_queries(batch, points))


def _value(basis: Basis, coef: Array, slopes: Array, x: Array) -> Array:
    return basis.origin.add_to(evaluate(basis._curve(coef), x))


def _log_derivative(basis: Basis, coef: Array, slopes: Array, x: Array) -> Array:
    """A mean of positive slopes, which rounding cannot turn negative."""
    indices, values = basis._differentiate(coef)[0]._live_at(x, 0)
    valid = ~jnp.isnan(values[..., 0]) & ~jnp.isnan(slopes[0])
    terms = [jnp.where(valid[..., None], part, 1) for part in (values, take(slopes, indices))]
    return nan_unless(valid, jnp.log((terms[0] * terms[1]).sum(axis=-1)))


def _inverse(basis: Basis, coef: Array, slopes: Array, y: Array) -> Array:
    ok = ~jnp.isnan(coef[0])
    valid, pieces = (
        ok & jnp.isfinite(y),
        basis._curve(jnp.where(ok, coef, basis._power_coefficients(2)[:, 1])),
    )
    y = jnp.where(valid, y, 0)

    def solve(_: object, start: Array) -> Array:
        return _bisect(*stop_gradient((pieces, y)))

    def tangent_solve(linear: Callable[[Array], Array], change: Array) -> Array:
        return change / linear(jnp.ones_like(change))

    x = lax.custom_root(lambda x: evaluate(pieces, x) - y, y, solve, tangent_solve)
    return nan_unless(valid, basis.origin.add_to(x))


def _bisect(pieces: Pieces, y: Array) -> Array:
    piece = find_piece(lax.cummax(evaluate(pieces, pieces.knots)), y)
    coef = take(pieces.coef, piece)

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        t, step = state
        return t + jnp.where(powers.horner(coef, t) < y, step, -step), step / 2

    start = (jnp.zeros_like(y), jnp.full((), 0.5, y.dtype))
    t = lax.fori_loop(0, jnp.finfo(y.dtype).nmant + 2, halve, start)[0]
    in_tail = (piece == 0) | (piece == pieces.knots.size)
    t = jnp.where(in_tail, (y - coef[..., 0]) / coef[..., 1], t)
    return take(pieces.frame.anchor, piece) + take(pieces.frame.scale, piece) * t
