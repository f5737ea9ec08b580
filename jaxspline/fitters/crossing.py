"""Quantile curves of the same data are put in order where they would cross.

Sorting their values at each x can only bring them closer to the true quantiles (Chernozhukov,
Fernández-Val and Galichon 2010). A curve is a weighted mean of its coefficients in B-splines or in
Bernstein's polynomials, so it is enough to sort those, and each curve stays a spline.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.spline import Spline
from jaxspline.fitters.fit import Fit
from jaxspline.likelihoods.objective import Objective
from jaxspline.likelihoods.quantile import Quantile
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import einsum, nan_unless, safe_divide, take
from jaxspline.support.batching import Shape, vmapped
from jaxspline.support.compiling import compiled
from jaxspline.support.float64 import in_float64, widened
from jaxspline.support.sorting import sort

# From the powers of a cubic on [0, 1] to its Bernstein coefficients.
_BERNSTEIN = np.array([[math.comb(i, j) / math.comb(3, j) for j in range(4)] for i in range(4)])


def uncrossed(
    fit: Fit,
    objective: Objective | None,
    smoothness: Smoothness,
    rows: Shape,
    shape: str | None = None,
) -> Fit:
    """The same fit, unless it has several quantiles of one curve at the default lam.

    Args:
        rows: the batch shape of the data and the basis.
    """
    if not (isinstance(objective, Quantile) and smoothness.guarded):
        return fit
    batch = fit.batch_shape
    rows = (1,) * (len(batch) - len(rows)) + rows
    axes = tuple(axis for axis, count in enumerate(batch) if count > rows[axis])
    if not axes:
        return fit
    curves = in_float64(_uncrossed, fit.spline, objective.level, fit.ok, axes=axes, shape=shape)
    return fit._replace(spline=curves)


Curves = Spline | PiecewisePolynomial


@partial(compiled, static_argnames=("axes", "shape"))
def _uncrossed(
    curves: Curves, levels: Array, ok: Array, axes: tuple[int, ...], shape: str | None
) -> Curves:
    last = tuple(range(ok.ndim - len(axes), ok.ndim))
    moved = jnp.moveaxis(ok, axes, last).shape
    outer = moved[: last[0]]

    def gathered(leaf: Array) -> Array:
        return jnp.moveaxis(leaf, axes, last).reshape(
            *outer, math.prod(moved[last[0] :]), *leaf.shape[ok.ndim :]
        )

    arguments = jax.tree.map(gathered, (curves, jnp.broadcast_to(levels, ok.shape), ok))
    coef = vmapped(partial(_of_one_curve, shape), *((own, outer) for own in arguments))
    coef = jnp.moveaxis(coef.reshape(moved + coef.shape[len(outer) + 1 :]), last, axes)
    if isinstance(curves, Spline):
        return curves._replace(working=coef.astype(curves.working.dtype))
    return curves._replace(pieces=curves.pieces._replace(coef=coef.astype(curves.dtype)))


def _of_one_curve(shape: str | None, curves: Curves, levels: Array, ok: Array) -> Array:
    """The new coefficients of one curve's quantiles, which are on the first axis."""
    curves, rank = widened(curves), jnp.argsort(jnp.argsort(nan_unless(ok, levels)))
    high, low = curves.level.high, curves.level.low
    lift = jnp.where(ok, (high - high[ok.argmax()]) + (low - low[ok.argmax()]), 0)[:, None]
    if isinstance(curves, PiecewisePolynomial):
        return _sorted_cubics(curves, lift, rank)
    coef = curves.working + lift
    if shape in ("convex", "concave"):  # a maximum stays convex, where a minimum need not
        lower, sign = rank[None, :] <= rank[:, None], 1 if shape == "convex" else -1
        rivals = (lower if shape == "convex" else lower.T) & ok[None, :]
        best = sign * jnp.where(rivals[..., None], sign * coef[None], -jnp.inf).max(axis=1)
    else:
        best = take(sort(coef.T).T, rank)
    if isinstance(curves.basis, NaturalBasis):
        # Each end's value is no mean of its coefficients, so a curve that is still too low rises.
        full = jax.vmap(lambda basis, own: basis._in_bsplines(own)[1])(curves.basis, best)
        gaps = jnp.diff(take(full, jnp.argsort(rank)), axis=0).min(axis=1)
        best += take(jnp.cumsum(jnp.pad(jnp.where(gaps < 0, -gaps, 0), (1, 0))), rank)[:, None]
    return nan_unless(ok[:, None], jnp.where(best == coef, curves.working, best - lift))


def _sorted_cubics(curves: PiecewisePolynomial, lift: Array, rank: Array) -> Array:
    """Each piece goes whole to the curve of its rank, and is then mended if another crosses it."""
    knots, (_, unit), coef, _ = curves.pieces
    coef = coef.at[..., 0].add(lift)
    widths = jnp.pad(jnp.diff(knots[rank.argmin()]), 1) / unit[rank.argmin()]
    powers = jnp.stack([widths**power for power in range(4)], axis=-1)[None]
    control = einsum("ij,qpj->qpi", _BERNSTEIN, jnp.nan_to_num(coef) * powers)
    control = nan_unless(jnp.isfinite(coef), control)
    order = jnp.argsort(control.sum(axis=2), axis=0)[..., None]
    mends = jnp.nan_to_num(sort(control.T).T - jnp.take_along_axis(control, order, axis=0))
    mends = safe_divide(einsum("ji,qpi->qpj", np.linalg.inv(_BERNSTEIN), mends), powers)
    return take(jnp.take_along_axis(coef, order, axis=0) + mends, rank).at[..., 0].add(-lift)
