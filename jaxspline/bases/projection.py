"""The curve in a basis that is nearest to a given curve."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import scatter_rows
from jaxspline.bases.recursion import knot_windows, power_coefficients
from jaxspline.bases.spline import Spline, assemble_spline
from jaxspline.polynomial import powers
from jaxspline.polynomial.curve import Curve, projection
from jaxspline.polynomial.pieces import evaluate
from jaxspline.polynomial.spans import find_piece
from jaxspline.support.arrays import (
    common_precision,
    epsilon,
    nan_unless,
    out_of_reach,
    safe_divide,
    safe_sqrt,
)
from jaxspline.support.batching import batch_shape
from jaxspline.support.compiling import compiled

MAX_SPANS = 10**7


@projection.register
def _nearest(basis: Basis, curve: Curve) -> Spline:
    batch_shape(curves=curve.batch_shape, basis=basis.batch_shape)
    if curve._origin.dated != basis.origin.dated:
        raise TypeError("the curve's knots and the basis's must both be dates, or both numbers.")
    periods = 0
    own = curve._repeating_knots
    if own is not None:  # under a trace the count is unknown, and more than one period gives NaN
        periods = 1
        if not out_of_reach(own, basis.offsets):
            with np.errstate(invalid="ignore", divide="ignore"):
                count = (
                    np.ptp(np.asarray(basis.offsets), -1).max() / np.ptp(np.asarray(own), -1).min()
                )
            periods = max(math.ceil(count), 1) if np.isfinite(count) else 1
        if periods * own.shape[-1] > MAX_SPANS:
            raise ValueError(f"basis covers {periods} periods, over {MAX_SPANS} spans. Narrow it.")
    return _project_batch(curve, basis, periods)


@partial(compiled, static_argnames="periods")
def _project_batch(curve: Curve, basis: Basis, periods: int) -> Spline:
    curve, basis = common_precision((curve, basis))
    return curve._map(partial(_project, periods=periods), (basis, basis.batch_shape))


def refinement(coarse: Basis, fine: Basis) -> Array:
    """The matrix that rewrites a curve on B-splines with the same knots and more.

    A coefficient is the blossom, at its function's inner knots, of any piece in its support.
    """
    degree, frame = fine.degree, coarse._frame()
    extended = jnp.pad(fine.offsets, degree, mode="edge")
    support = knot_windows(extended, jnp.arange(fine.size), degree + 2)
    widest = jnp.take_along_axis(support, jnp.diff(support).argmax(axis=1)[:, None], axis=1)[:, 0]
    piece, live = find_piece(coarse.offsets, widest), coarse._live(frame)
    inner = (support[:, 1:-1] - frame.anchor[piece, None]) / frame.scale[piece, None]
    shares = (live.polynomials[piece] * power_coefficients(inner, degree + 1)[:, None]).sum(axis=-1)
    return scatter_rows(live.indices(coarse.size)[piece], shares, coarse.size)


def _project(curve: Curve, basis: Basis, periods: int) -> Spline:
    """Least squares at Gauss nodes between the knots of both, which is the exact integral."""
    ok, safe = basis._checked()
    keeps_level = basis.extrapolate != "zero"
    pieces = curve._pieces() if keeps_level else curve._levelled_pieces()
    own, other = stop_gradient((curve._origin, basis.origin))
    shift = own.above(other)
    lo, hi, inner = safe.offsets[0], safe.offsets[-1], pieces.knots + shift
    if periods:
        period = inner[-1] - inner[0]
        turns = stop_gradient(jnp.floor((lo - inner[0]) / period)) + jnp.arange(
            periods + 1, dtype=lo.dtype
        )
        inner = (inner[None, :] + turns[:, None] * period).ravel()
        ok &= hi - lo <= periods * period * (1 + 8 * epsilon(lo))
    inner = jnp.where(
        inner > lo, jnp.where(inner < hi, inner, stop_gradient(hi)), stop_gradient(lo)
    )
    breaks = jnp.sort(jnp.concatenate([safe.offsets, inner]))
    nodes, weights = powers.gauss_rule(max(pieces.coef.shape[-1], basis.degree + 1), breaks)
    half = jnp.diff(breaks)[:, None] / 2
    x = (breaks[:-1, None] + half * (1 + nodes[None, :])).ravel()
    y = evaluate(pieces, x - shift)
    weights = jnp.where(jnp.isnan(y), 0, (half / stop_gradient(hi - lo) * weights[None, :]).ravel())
    y = jnp.where(jnp.isnan(y), 0, y)
    indices, values = safe._live_at(x, 0)
    values = jnp.where(jnp.isnan(values), 0, values)

    def gather(terms: Array) -> Array:
        return jnp.zeros(basis.size, y.dtype).at[indices].add(terms)

    # Scaled to a unit diagonal, the Gram matrix of B-splines is well conditioned on any knots.
    scale = stop_gradient(safe_divide(1.0, safe_sqrt(gather(weights[:, None] * values**2))))
    size = stop_gradient(jnp.maximum(abs(y).max(), jnp.finfo(y.dtype).tiny))

    def curve_at_nodes(unknowns: Array) -> Array:
        return (values * (scale * unknowns)[indices]).sum(axis=1)

    def moments(function: Array) -> Array:
        return scale * gather(values * (weights * function)[:, None])

    def gram(unknowns: Array) -> Array:
        return moments(curve_at_nodes(unknowns)) + jnp.where(scale > 0, 0, unknowns)

    unknowns = jnp.zeros_like(scale)
    for _ in range(2):  # the second solve refines the first
        misfit = moments(y / size - curve_at_nodes(unknowns))
        unknowns += jax.scipy.sparse.linalg.cg(gram, misfit, tol=epsilon(y), maxiter=1000)[0]
    coef = nan_unless(ok & pieces.defined[1:-1].all(), size * scale * unknowns)
    return assemble_spline(basis, coef, curve.level if keeps_level else None)
