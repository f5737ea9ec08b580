"""Levenberg-Marquardt descent in the knots, with the coefficients solved exactly at each step.

Here x runs from 0 to 1. There is room for a fixed number of interior knots, and those not in use
wait at 1. Knots may pass through each other, so they meet at a kink without slowing down.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import scatter_rows
from jaxspline.bases.tables import Lookup
from jaxspline.data.origin import Origin
from jaxspline.data.sample import Response
from jaxspline.knots.adaptive import Estimate
from jaxspline.solvers.spans import Spans, on_functions
from jaxspline.support import dense
from jaxspline.support.arrays import epsilon, matmul, safe_divide
from jaxspline.support.batching import first_row
from jaxspline.support.types import PyTree
from jaxspline.terms.default_basis import bsplines_on


class Curves(NamedTuple):
    """The data that share one set of knots, with a row for each curve."""

    x: Array
    y: Array
    weights: Array
    # The weight of each squared difference of coefficients, which tames spans with few points.
    stiffness: Array

    def rows(self, basis: Basis) -> tuple[Spans, Response]:
        """One curve's observations on this basis."""
        one = jnp.ones_like(self.stiffness)
        design = Spans.of(basis._lookup(), self.x, self.weights > 0)
        return design, Response(self.y, self.weights, 0 * one, one)

    def ridge(self, size: int) -> Array:
        # The faint first row keeps a curve without data from being singular.
        steps = np.r_[1e-3 * np.eye(1, size), np.diff(np.eye(size), axis=0)]
        return jnp.sqrt(self.stiffness) * jnp.asarray(steps, self.x.dtype)


class Landscape(NamedTuple):
    """The least residual sum at some knots, and how it changes with them."""

    rss: Array
    # Half the gradient, and the Gauss-Newton approximation to half the Hessian.
    slope: Array
    curvature: Array
    # How much it rises without each knot.
    worth: Array
    # Of a single curve.
    estimate: Estimate


def unit_basis(knots: Array, degree: int) -> Basis:
    offsets = jnp.pad(knots, 1, constant_values=(0, 1))
    return bsplines_on(Origin.zero((), knots.dtype), offsets, degree)._replace(
        extrapolate="polynomial"
    )


def unknown(knots: Array, degree: int) -> Landscape:
    zeros, coef = jnp.zeros_like(knots), jnp.zeros_like(knots, shape=knots.size + degree + 1)
    estimate = Estimate(coef, jnp.diag(coef), zeros[0], zeros[0])
    return Landscape(zeros[0] + jnp.inf, zeros, jnp.diag(zeros), zeros, estimate)


def landscape(curves: Curves, knots: Array, degree: int) -> Landscape:
    basis = unit_basis(knots, degree)
    if len(curves.x) == 1:
        return _landscape_of_one(basis, first_row(curves))
    each: PyTree = jax.vmap(_landscape_of_one, (None, 0))(basis, curves)
    totals = jax.tree.map(lambda part: part.sum(axis=0), each._replace(estimate=None))
    return totals._replace(estimate=first_row(each.estimate))


def _landscape_of_one(basis: Basis, curve: Curves) -> Landscape:
    spans, observed = curve.rows(basis)
    live, triangles = spans.lookup, spans.by_piece(observed)
    at_data, indices, size = partial(on_functions, triangles), live.indices, basis.size
    design = scatter_rows(indices[:, None], at_data(live.polynomials), size).reshape(-1, size)
    q, triangle = dense.orthogonalise(jnp.concatenate([design, curve.ridge(size)]))
    inverse, response = (
        dense.invert_triangle(triangle),
        jnp.pad(triangles[:, :-1, -1].ravel(), (0, size)),
    )
    projected = matmul(response, q)
    coef, residual = matmul(inverse, projected), response - matmul(q, projected)
    rss = (triangles[:, -1, -1] ** 2).sum() + (residual**2).sum()

    # A piece depends on only 2 * degree knots, so as many derivatives give the whole Jacobian.
    reach, knot = 2 * basis.degree, np.arange(1, basis.offsets.size - 1)

    def moved(colour: Array) -> Array:
        def curve_on(offsets: Array) -> Array:
            return basis._replace(offsets=offsets)._live(live.frame).combine(coef)

        return jax.jvp(curve_on, (basis.offsets,), (jnp.pad(colour, 1),))[1]

    colours = jnp.asarray(knot % reach == np.arange(reach)[:, None], coef.dtype)
    changes = at_data(jax.vmap(moved, out_axes=1)(colours))[:, :, knot % reach]
    near = abs(2 * (knot - np.arange(len(changes))[:, None]) + 1) < reach
    # A row for each knot, since XLA is slow to multiply by a transpose from the left.
    jacobian = jnp.where(near.T[..., None], jnp.moveaxis(changes, 2, 0), 0).reshape(knot.size, -1)
    jacobian = jnp.pad(jacobian, ((0, 0), (0, size)))
    jacobian -= matmul(matmul(jacobian, q), q.T)

    # Dropping a knot forbids the jump in the highest derivative there.
    jumps = matmul(jumps_at_knots(live), inverse)
    worth = safe_divide(matmul(jumps, projected) ** 2, (jumps**2).sum(axis=1))
    df, ridged = (q[: len(design)] ** 2).sum(), (residual[len(design) :] ** 2).sum()
    slope, curvature = -matmul(jacobian, residual), matmul(jacobian, jacobian.T)
    return Landscape(rss, slope, curvature, worth, Estimate(coef, inverse, df, rss - ridged))


def jumps_at_knots(live: Lookup) -> Array:
    """For each interior knot, a row that gives the jump in the highest derivative, to a factor."""
    widths, degree = live.frame.scale[1:-1, None], live.polynomials.shape[-1] - 1
    narrower = jnp.minimum(widths[:-1], widths[1:])
    tops = scatter_rows(live.indices, live.polynomials[..., -1], live.size)[1:-1]
    jumps = (narrower / widths[1:]) ** degree * tops[1:] - (
        narrower / widths[:-1]
    ) ** degree * tops[:-1]
    return safe_divide(jumps, abs(jumps).max(axis=1, keepdims=True))


def tidy(knots: Array, count: Array) -> Array:
    """In order, strictly inside the range and a few roundings apart; 1 past the first `count`."""
    place = jnp.arange(1, knots.size + 1, dtype=count.dtype)
    margins = 4 * epsilon(knots) * place.astype(knots.dtype)
    ordered = jnp.sort(jnp.where(place <= count, jnp.clip(knots, 0, 1), 2))
    apart = (
        jnp.minimum(lax.cummax(jnp.maximum(ordered - margins, 0)), 1 - 2 * margins[-1]) + margins
    )
    return jnp.where(place <= count, apart, 1)


class _Progress(NamedTuple):
    knots: Array
    here: Landscape
    trial: Array
    damping: Array
    steps_left: Array


def descend(
    curves: Curves, start: Array, count: Array, degree: int, steps: Array, tolerance: Array
) -> tuple[Array, Landscape]:
    """Stops early once a step gains less than the fraction `tolerance` of the residual sum."""
    in_use = jnp.arange(start.size, dtype=count.dtype) < count

    def step(state: _Progress) -> _Progress:
        there = landscape(curves, state.trial, degree)
        better = there.rss < state.here.rss
        settled = better & (there.rss > (1 - tolerance) * state.here.rss) & (state.damping < 1)
        knots, here = jax.tree.map(
            lambda new, old: jnp.where(better, new, old), (state.trial, there), state[:2]
        )
        damping = jnp.maximum(state.damping * jnp.where(better, 0.3, 8), 1e-5)
        trial = tidy(knots + _move(here, knots, in_use, damping), count)
        steps_left = jnp.where(settled | (damping > 1e4) | (count == 0), 0, state.steps_left - 1)
        return _Progress(knots, here, trial, damping, steps_left)

    start = tidy(start, count)
    state = _Progress(start, unknown(start, degree), start, jnp.full_like(start[0], 0.1), steps)
    return lax.while_loop(lambda state: state.steps_left > 0, step, state)[:2]


def _move(here: Landscape, knots: Array, in_use: Array, damping: Array) -> Array:
    """A damped step. A knot that the data barely hold is also kept within its neighbourhood."""
    wide = jnp.pad(knots, 2, constant_values=(0, 1))
    room = (wide[4:] - wide[:-4]) / 2
    own = jnp.diagonal(here.curvature) + safe_divide(1e-3 * here.rss, room**2)
    unit = jnp.where(in_use & (own > 0), lax.rsqrt(own), 0)
    matrix = unit[:, None] * here.curvature * unit[None, :] + jnp.diag(damping + 0 * unit)
    move = -unit * dense.solve_positive(jnp.concatenate([matrix, (unit * here.slope)[None]]))
    move = jnp.clip(jnp.nan_to_num(move), -room, room)
    return jnp.clip(move, -0.75 * knots, 0.75 * (1 - knots))
