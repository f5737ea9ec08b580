"""The free-knot curve of unknown size: an average of good knot sets and adaptive smoothers.

Free knots win at jumps, kinks and fast changes of scale, but pay for finding their places. On a
smooth curve a penalty pays less. Each fit is weighted by its residuals and its size, and the
constants were set by simulation on functions of both kinds.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.projection import refinement
from jaxspline.knots.adaptive import Estimate, adapt
from jaxspline.knots.data import Ground, extent
from jaxspline.knots.descent import unit_basis
from jaxspline.knots.search import Goal, Visits, explore
from jaxspline.support.arrays import einsum, safe_divide
from jaxspline.support.batching import first_row
from jaxspline.support.types import EitherArray

# On the scale of n log(RSS): the charges for a smoother's degree of freedom and for searching
# for knots at all, and the difference that makes a weight e times smaller.
PER_DF, FOR_SEARCHING, TEMPERATURE = 4.0, 24.0, 6.0
# The charge for each factor of e by which a smoother's range exceeds twice that of y.
PER_SWING = 10.0
KNOT_SETS = 3


class Average(NamedTuple):
    # The interior knots of all the fits.
    knots: Array
    # Its variance is the mean of theirs, and its residual sum is unknown.
    estimate: Estimate
    best: Visits
    # The weight of the free-knot fits.
    share: Array
    # The part of df that is for the places of their knots.
    for_knots: Array


def average(ground: Ground, room: int, most_knots: Array) -> Average:
    """For one curve."""
    curve, degree = first_row(ground.curves), ground.degree
    even = ground.quantile_knots(
        _smoother_knots(ground.n, jnp), int(_smoother_knots(curve.x.size, np))
    )
    # Penalizing the second derivative suits kinks and lines, and the third suits waves.
    orders = sorted({min(2, degree), min(3, degree)})
    basis = unit_basis(even, degree)
    design, response = curve.rows(basis)
    triangle = design.reduce(response)
    triangle = triangle._replace(unexplained=triangle.unexplained + ground.rounding)
    smooth = adapt(basis, triangle, ground.n, orders)
    ground = ground.with_noise((smooth.rss / jnp.maximum(ground.n - smooth.df, 1)).min())
    visits, goal = explore(ground, room, most_knots)
    sets = _best_distinct(visits, goal)

    of_smooth, of_sets = _weigh(smooth, sets, goal, ground)
    knots = jnp.sort(jnp.concatenate([even, sets.knots.ravel()]))

    def on_all_knots(own: Array) -> Array:
        return refinement(unit_basis(own, degree), unit_basis(knots, degree))

    changes = jnp.stack([on_all_knots(even)] * len(orders)), jax.vmap(on_all_knots)(sets.knots)
    parts = map(_weighted, changes, (smooth, sets.estimate), (of_smooth, of_sets), strict=True)
    coef, roots, df = zip(*parts, strict=True)
    estimate = Estimate(coef[0] + coef[1], jnp.hstack(roots), df[0] + df[1], jnp.nan * df[0])
    for_knots = (of_sets * sets.n_interior.astype(even.dtype)).sum()
    return Average(knots, estimate, first_row(sets), of_sets.sum(), for_knots)


def _smoother_knots(n: EitherArray, xp: ModuleType) -> EitherArray:
    return xp.clip(n // 5, 36, 200)


def _weighted(changes: Array, fits: Estimate, weights: Array) -> tuple[Array, Array, Array]:
    """What these fits add to the coefficients, the covariance's root and the df."""
    coef, roots, df, _ = jax.vmap(
        lambda fit, weight: jax.tree.map(lambda leaf: jnp.where(weight > 0, leaf, 0), fit)
    )(fits, weights)
    roots = einsum("mij,mjk->imk", changes, jnp.sqrt(weights)[:, None, None] * roots)
    coef = einsum("mij,mj->i", changes, weights[:, None] * coef)
    return coef, roots.reshape(len(coef), -1), (weights * df).sum()


def _best_distinct(visits: Visits, goal: Goal) -> Visits:
    """The best knot sets, best first. Visits with the same count and score are the same set."""
    scores = goal.score(visits)
    order = jnp.argsort(scores)
    scores, counts = scores[order], visits.n_interior[order]
    same = (abs(scores[:, None] - scores[None, :]) < 0.1) & (counts[:, None] == counts[None, :])
    spare = jnp.tril(same, -1).any(axis=1) | ~jnp.isfinite(scores)
    places = jnp.nonzero(~spare, size=KNOT_SETS, fill_value=0)[0]
    sets = jax.tree.map(lambda leaf: leaf[order[places]], visits)
    filler = (places == 0) & (jnp.arange(KNOT_SETS) > 0)
    return sets._replace(rss=jnp.where(filler, jnp.inf, sets.rss))


def _weigh(smooth: Estimate, sets: Visits, goal: Goal, ground: Ground) -> tuple[Array, Array]:
    """A weight for each smoother and for each knot set. The sets compete as one."""
    curve, of_sets = first_row(ground.curves), jnp.nan_to_num(goal.score(sets))
    # Across a wide gap in x a smoother may swing far out, at no cost in its residuals.
    swing = safe_divide(jnp.ptp(smooth.coef, axis=1), 2 * extent(curve.y, curve.weights > 0))
    charge = PER_DF * smooth.df * goal.crowding(smooth.df) + PER_SWING * jnp.log(
        jnp.maximum(swing, 1)
    )
    polynomial = jnp.full_like(goal.n, ground.degree + 1)
    searching = jnp.where(
        ground.distinct > polynomial, FOR_SEARCHING * goal.crowding(polynomial), jnp.inf
    )
    scores = jnp.append(goal.n * jnp.log(smooth.rss + goal.floor) + charge, of_sets[0] + searching)
    weights = jax.nn.softmax(-jnp.nan_to_num(scores, nan=jnp.inf) / TEMPERATURE)
    return weights[:-1], weights[-1] * jax.nn.softmax(-of_sets / TEMPERATURE)
