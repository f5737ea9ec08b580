"""Where one more knot would help most. A descent follows, so binned data are exact enough."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.penalties import scatter_rows
from jaxspline.knots.descent import Curves, unit_basis
from jaxspline.polynomial.spans import find_piece
from jaxspline.polynomial.sums import sum_chunks, sum_per_piece
from jaxspline.support import dense
from jaxspline.support.arrays import epsilon, matmul, safe_divide

BINS = 512
# The fewest places that are rated.
PLACES = 96


def binned(curves: Curves, sites: Array) -> Curves:
    """The means of each curve's points between neighbouring sites."""

    def add_up(sites: Array, x: Array, y: Array, weights: Array) -> Array:
        rows = jnp.stack([weights * x, weights * y, weights], axis=1)
        return sum_per_piece(find_piece(sites, x), rows, sites.size + 1)

    if curves.x.shape[1] <= BINS:
        return curves
    x, y, weights = jnp.unstack(
        jax.vmap(lambda *columns: sum_chunks(add_up, sites, *columns))(*curves[:3]), axis=-1
    )
    return Curves(safe_divide(x, weights), safe_divide(y, weights), weights, curves.stiffness)


def best_place(bins: Curves, sites: Array, knots: Array, count: Array, degree: int) -> Array:
    places = _places(knots, count, sites)
    gains = jax.vmap(lambda curve: _gains(curve, knots, places, degree))(bins).sum(axis=0)
    return places[jnp.nan_to_num(gains).argmax()]


def _places(knots: Array, count: Array, sites: Array) -> Array:
    """As many in each span, evenly by rank among the sites."""
    ends, size = jnp.pad(knots, 1, constant_values=(0, 1)), max(PLACES, 2 * knots.size + 2)
    ranks = jnp.linspace(0, 1, sites.size, dtype=sites.dtype)
    spans = (jnp.arange(size, dtype=knots.dtype) + 0.5) * ((count + 1).astype(knots.dtype) / size)
    at_ends = jnp.interp(ends, sites, ranks)
    return jnp.interp(
        jnp.interp(spans, jnp.arange(ends.size, dtype=knots.dtype), at_ends), ranks, sites
    )


def _new_bsplines(knots: Array, places: Array, x: Array, degree: int) -> Array:
    """For each place, in a column, a B-spline that a knot there would bring.

    Each has knots of its own, so the recursion runs on values here, not on the spans' polynomials.
    """
    span = (knots[None, :] < places[:, None]).sum(axis=1, dtype=jnp.int32)
    extended, left = jnp.pad(knots, degree + 1, constant_values=(0, 1)), (degree + 1) // 2
    old = [extended[span + degree + 1 - left + step] for step in range(degree + 1)]
    own, x = [row[None, :] for row in (*old[:left], places, *old[left:])], x[:, None]
    values = [((a < x) & (x <= b)).astype(x.dtype) for a, b in pairwise(own)]
    for level in range(1, degree + 1):
        rises = [(x - a) * safe_divide(1.0, b - a) for a, b in zip(own, own[level:], strict=False)]
        terms = pairwise(zip(rises, values, strict=True))
        values = [rise * value + (1 - fall) * after for (rise, value), (fall, after) in terms]
    return values[0]


def _gains(bins: Curves, knots: Array, places: Array, degree: int) -> Array:
    """How much the residual sum falls with one more knot at each place."""
    basis, root = unit_basis(knots, degree), jnp.sqrt(bins.weights)[:, None]
    # In rows, since XLA is slow to multiply by a transpose from the left.
    design = (root * scatter_rows(*basis._live_at(bins.x, 0), basis.size)).T
    ridge = bins.ridge(basis.size)
    gram = matmul(design, design.T) + matmul(ridge.T, ridge)
    whitener = dense.inverse_root(gram + 32 * epsilon(gram) * jnp.diag(jnp.diagonal(gram)))
    new, residual = root * _new_bsplines(knots, places, bins.x, degree), root[:, 0] * bins.y
    orthonormal = matmul(whitener.T, design)
    for _ in range(2):  # the second pass removes what the Gram matrix's rounding left
        residual -= matmul(matmul(orthonormal, residual), orthonormal)
    whole = (new**2).sum(axis=0)
    novel = whole - (matmul(orthonormal, new) ** 2).sum(axis=0)
    return safe_divide(
        matmul(residual, new) ** 2, jnp.maximum(novel, 0) + 100 * epsilon(gram) * whole
    )
