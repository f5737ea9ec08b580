"""The criteria that choose lam, written once for every solver."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.summary import Profile, Profiler, Sizes, Solver, Summary
from jaxspline.support.arrays import epsilon, safe_divide
from jaxspline.support.types import Result

CRITERIA = ("reml", "gcv", "loocv")


def reml(summary: Summary, sizes: Sizes) -> Array:
    """Minus the restricted log-likelihood with the variance profiled out, at unit weights."""
    contrasts = sizes.n - sizes.null_dimension
    variance = _objective(summary, sizes) / jnp.maximum(contrasts, 1)
    return (contrasts * (1 + math.log(2 * math.pi) + jnp.log(variance)) + summary.log_det) / 2


def laplace(summary: Summary, variance: Array | float) -> Array:
    """The same where the variance is known, less a constant."""
    return ((summary.rss + summary.penalty) / variance + summary.log_det) / 2


def gcv(summary: Summary, sizes: Sizes) -> Array:
    return safe_divide(sizes.n * summary.rss, summary.residual_df**2)


def _objective(summary: Summary, sizes: Sizes) -> Array:
    # Counting rounding error in keeps the score finite when there is no noise.
    return summary.rss + summary.penalty + sizes.rounding


def log_gcv(summary: Summary, sizes: Sizes) -> Array:
    return jnp.log(summary.rss + sizes.rounding) - 2 * jnp.log(summary.residual_df)


def _log_loocv(solver: Solver, log_lam: Array) -> Array:
    return jnp.log(solver.leave_one_out(log_lam) + solver.sizes.rounding)


def _df_margins(summary: Summary, sizes: Sizes, target: Array) -> list[Array]:
    """How far the target, and then df, lie above the least df and below the most."""
    below_most = summary.residual_df - (sizes.n - sizes.rank)
    wanted = [target - sizes.null_dimension, sizes.rank - target]
    return [*wanted, summary.df - sizes.null_dimension, below_most]


def scores_on_grid(criterion: str, profiler: Profiler, profile: Profile, known: Array) -> Array:
    """The score to minimise, on the profile's grid.

    Args:
        known: the df that "df" is to reach, or the variance for "laplace".
    """
    grid, summary = profile
    if criterion == "loocv":  # each lam is a pass over the data, so they go in turn
        return lax.map(partial(_log_loocv, profiler), grid)
    if criterion == "df":  # the score whose slope is the shortfall
        shortfall = slope(criterion, _df_margins(summary, profiler.sizes, known))
        return (jnp.cumsum(shortfall) - shortfall / 2) * (grid[1] - grid[0])
    if criterion == "laplace":
        return laplace(summary, known)
    return (reml if criterion == "reml" else log_gcv)(summary, profiler.sizes)


def say(criterion: str, sizes: Sizes) -> Array:
    """The weight of a curve's score among others, which makes it like a log-likelihood."""
    return jnp.ones_like(sizes.n) if criterion in ("reml", "df") else sizes.n


def pulls(criterion: str, solver: Solver, log_lam: Array, known: Array) -> list[Array]:
    """The terms of the score's derivative in log lam. Those of several curves add up."""
    sizes = solver.sizes
    if criterion == "loocv":
        return [_with_rates(partial(_log_loocv, solver), log_lam)[1]]
    if criterion == "gcv":
        summary, rate = _with_rates(solver.summary, log_lam)
        shrinking = -jnp.where(summary.df < summary.residual_df, rate.df, -rate.residual_df)
        return [rate.rss / (summary.rss + sizes.rounding), 2 * shrinking / summary.residual_df]
    summary = solver.summary(log_lam)
    if criterion == "df":
        return _df_margins(summary, sizes, known)
    penalty, penalized_df = summary.by_lam or (summary.penalty, summary.df - sizes.null_dimension)
    if criterion == "laplace":
        return [penalty / known, penalized_df]
    return [(sizes.n - sizes.null_dimension) * penalty / _objective(summary, sizes), penalized_df]


def _with_rates(function: Callable[[Array], Result], log_lam: Array) -> tuple[Result, Result]:
    """The value, and its derivative in each log lam on a last axis if there are several."""
    if not log_lam.ndim:
        return jax.jvp(function, (log_lam,), (jnp.ones_like(log_lam),))
    rates, value = jax.jacfwd(lambda at: (function(at),) * 2, has_aux=True)(log_lam)
    return value, rates


def slope(criterion: str, pulls: list[Array]) -> Array:
    """Rises through zero at the score's minimum, which is too flat to find exactly by value.

    For REML and GCV it is the log ratio of the two pulls, which is far straighter than their
    difference. So are the log odds of df, which approaches each limit as a power of lam.
    """
    if criterion == "loocv":
        return pulls[0]
    if criterion == "df":
        logs = [jnp.log(jnp.maximum(margin, epsilon(margin))) for margin in pulls]
        return (logs[0] - logs[1]) - (logs[2] - logs[3])
    # Among several lam, one at an end of its range may have no ratio.
    return pulls[0] - pulls[1] if pulls[0].ndim else jnp.log(pulls[0] / pulls[1])
