"""The search for lam: a grid for the global minimum, then a root of the slope."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.fitting.criteria import score_and_slope
from jaxspline.solvers.summary import Searchable
from jaxspline.support.arrays import divide, epsilon, frozen, frozen_unless

MAX_STEPS = 40


def choose_log_lam(criterion: str, solver: Searchable, target_df: Array) -> Array:
    """The best log lam, differentiable in everything that the solver depends on."""
    log_lam, interior = _search(criterion, *frozen((solver, target_df)))
    return _stationary(criterion, log_lam, interior, solver, target_df)


def _search(criterion: str, solver: Searchable, target_df: Array) -> tuple[Array, Array]:
    """The best log lam, and whether the slope is zero there."""
    scout, sizes = solver.scout(), solver.sizes

    def evaluate(log_lam: Array) -> tuple[Array, Array]:
        score, slope = score_and_slope(criterion, scout, log_lam, target_df)
        # Only a fit too close to interpolation has no score, so the way out is up.
        known = jnp.isfinite(score) & jnp.isfinite(slope)
        return jnp.where(known, score, jnp.inf), jnp.where(known, slope, -1)

    grid = scout.grid()
    # Leave-one-out passes over the data for each lam, so it takes them in turn.
    score, slope = lax.map(evaluate, grid) if criterion == "loocv" else jax.vmap(evaluate)(grid)

    # The candidates are the low end, each step over which the slope turns upward, and the high end.
    rising = slope > 0
    turns = ~rising[:-1] & rising[1:]
    step, fraction = jnp.diff(grid), divide(slope[:-1], slope[:-1] - slope[1:])
    from_left = score[:-1] + slope[:-1] * step * fraction / 2
    from_right = score[1:] - slope[1:] * step * (1 - fraction) / 2
    depth = jnp.where(jnp.isfinite(from_left), (from_left + from_right) / 2, score[1:])
    flattest = score[-1:] - 4 * epsilon(score) * abs(score[-1:])  # wins a tie
    best = jnp.argmin(
        jnp.where(
            jnp.concatenate([rising[:1], turns, ~rising[-1:]]),
            jnp.nan_to_num(jnp.concatenate([score[:1], depth, flattest]), nan=jnp.inf),
            jnp.inf,
        )
    )
    left, right = jnp.maximum(best - 1, 0), jnp.minimum(best, len(grid) - 1)
    bracket = _Bracket(grid[left], slope[left], grid[right], slope[right])
    log_lam = _find_root(lambda log_lam: evaluate(log_lam)[1], bracket)

    line = (best == len(grid)) | (sizes.most_df <= sizes.least_df)
    if criterion == "df":
        line |= target_df <= sizes.least_df
        log_lam = jnp.where(target_df >= sizes.most_df, -jnp.inf, log_lam)
    else:
        line |= sizes.n <= sizes.least_df + 1  # every lam then has the same score
    log_lam = jnp.where(line, jnp.inf, log_lam)
    return log_lam, (left < right) & jnp.isfinite(log_lam)


class _Bracket(NamedTuple):
    """Two points with values of opposite sign."""

    older: Array
    at_older: Array
    newer: Array
    at_newer: Array

    def crossing(self) -> Array:
        share = divide(self.at_newer, self.at_newer - self.at_older)
        return self.newer + (self.older - self.newer) * share


def _find_root(function: Callable[[Array], Array], start: _Bracket) -> Array:
    """False position with the Anderson-Björck correction, which converges superlinearly."""
    tolerance = math.sqrt(epsilon(start.newer))

    def unfinished(state: tuple[Array, _Bracket]) -> Array:
        steps, bracket = state
        moving = abs(bracket.crossing() - bracket.newer) > tolerance
        return (steps < MAX_STEPS) & (moving | (steps < 2) & (bracket.older != bracket.newer))

    def narrow(state: tuple[Array, _Bracket]) -> tuple[Array, _Bracket]:
        steps, bracket = state
        point = bracket.crossing()
        value = function(point)
        crossed = (value > 0) != (bracket.at_newer > 0)
        damping = 1 - divide(value, bracket.at_newer)
        damped = bracket.at_older * jnp.where(damping > 0, damping, 0.5)
        older = jnp.where(crossed, bracket.newer, bracket.older)
        return steps + 1, _Bracket(
            older, jnp.where(crossed, bracket.at_newer, damped), point, value
        )

    return lax.while_loop(unfinished, narrow, (jnp.int32(0), start))[1].crossing()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _stationary(
    criterion: str, log_lam: Array, interior: Array, solver: Searchable, target_df: Array
) -> Array:
    """`log_lam`, with the derivatives that keep the criterion's slope at zero."""
    return log_lam


@_stationary.defjvp
def _stationary_jvp(criterion: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    log_lam = _stationary(criterion, *primals)
    interior, inputs = primals[1], primals[2:]

    def slope(log_lam: Array, solver: Searchable, target_df: Array) -> Array:
        # At an end of the search lam stays put, and the slope there may not even be finite.
        log_lam, solver, target_df = frozen_unless(interior, (log_lam, solver, target_df))
        return score_and_slope(criterion, solver, log_lam, target_df)[1]

    _, curvature = jax.jvp(lambda at: slope(at, *inputs), (log_lam,), (jnp.ones_like(log_lam),))
    _, push = jax.jvp(partial(slope, log_lam), tuple(inputs), tuple(tangents[2:]))
    moves = interior & (curvature > 0)
    return log_lam, jnp.where(moves, -push / jnp.where(moves, curvature, 1), 0)
