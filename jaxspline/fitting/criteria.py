"""The criteria that choose lam, written once for every solver."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.summary import Scout, Sizes, Solver, Summary, Survey
from jaxspline.support.arrays import divide, epsilon

CRITERIA = ("reml", "gcv", "loocv")


def reml(summary: Summary, sizes: Sizes) -> Array:
    """Minus the restricted log-likelihood with the variance profiled out, at unit weights."""
    contrasts = sizes.n - sizes.least_df
    variance = _objective(summary, sizes) / jnp.maximum(contrasts, 1)
    return (contrasts * (1 + math.log(2 * math.pi) + jnp.log(variance)) + summary.log_det) / 2


def gcv(summary: Summary, sizes: Sizes) -> Array:
    return divide(sizes.n * summary.rss, summary.residual_df**2)


def _objective(summary: Summary, sizes: Sizes) -> Array:
    # Counting rounding error in keeps the score finite when there is no noise.
    return summary.rss + summary.penalty + sizes.rounding


def _log_gcv(summary: Summary, sizes: Sizes) -> Array:
    return jnp.log(summary.rss + sizes.rounding) - 2 * jnp.log(summary.residual_df)


def _log_loocv(solver: Solver, log_lam: Array) -> Array:
    return jnp.log(solver.leave_one_out(log_lam) + solver.sizes.rounding)


def _df_shortfall(summary: Summary, sizes: Sizes, target: Array) -> Array:
    """Nearly linear in log lam, since df approaches each of its limits as a power of lam."""

    def log_odds(df: Array, residual_df: Array) -> Array:
        tiny = epsilon(df)
        below_most = residual_df - (sizes.n - sizes.most_df)
        return jnp.log(jnp.maximum(df - sizes.least_df, tiny) / jnp.maximum(below_most, tiny))

    return log_odds(target, sizes.n - target) - log_odds(summary.df, summary.residual_df)


def scores_on_grid(criterion: str, scout: Scout, survey: Survey, target_df: Array) -> Array:
    """The score to minimise, on the survey's grid."""
    grid, summary = survey
    if criterion == "loocv":  # each lam is a pass over the data, so they go in turn
        return lax.map(partial(_log_loocv, scout), grid)
    if criterion == "df":  # the score whose slope is the shortfall
        shortfall = _df_shortfall(summary, scout.sizes, target_df)
        return (jnp.cumsum(shortfall) - shortfall / 2) * (grid[1] - grid[0])
    return (reml if criterion == "reml" else _log_gcv)(summary, scout.sizes)


def slope(criterion: str, solver: Solver, log_lam: Array, target_df: Array) -> Array:
    """Rises through zero at the score's minimum, which is too flat to find by value in float32.

    For REML and GCV it is the log ratio of the two terms of the derivative in log lam, which is
    far straighter than their difference.
    """
    sizes, direction = solver.sizes, (jnp.ones_like(log_lam),)
    if criterion == "loocv":
        return jax.jvp(partial(_log_loocv, solver), (log_lam,), direction)[1]
    if criterion == "gcv":
        summary, rate = jax.jvp(solver.summary, (log_lam,), direction)
        shrinking = -jnp.where(summary.df < summary.residual_df, rate.df, -rate.residual_df)
        growth = rate.rss / (summary.rss + sizes.rounding)
        return jnp.log(growth * summary.residual_df / (2 * shrinking))
    summary = solver.summary(log_lam)
    if criterion == "df":
        return _df_shortfall(summary, sizes, target_df)
    share = (sizes.n - sizes.least_df) * summary.penalty / _objective(summary, sizes)
    return jnp.log(share / (summary.df - sizes.least_df))
