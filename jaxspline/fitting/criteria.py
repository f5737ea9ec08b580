"""The criteria that choose lam, written once for every solver."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.solvers.summary import Sizes, Solver, Summary
from jaxspline.support.arrays import divide

CRITERIA = ("reml", "gcv", "loocv")


def reml(summary: Summary, sizes: Sizes) -> Array:
    """Minus the restricted log-likelihood with the variance profiled out, at unit weights."""
    contrasts = sizes.n - sizes.least_df
    variance = _objective(summary, sizes) / jnp.maximum(contrasts, 1)
    return (contrasts * (1 + math.log(2 * math.pi) + jnp.log(variance)) + summary.log_det) / 2


def gcv(summary: Summary, sizes: Sizes) -> Array:
    return divide(sizes.n * summary.rss, summary.residual_df**2)


def _objective(summary: Summary, sizes: Sizes) -> Array:
    # Counting rounding error in makes data on an exact line choose that line, not noise.
    return summary.rss + summary.penalty + sizes.rounding


def score_and_slope(
    criterion: str, solver: Solver, log_lam: Array, target_df: Array
) -> tuple[Array, Array]:
    """A score to minimise, and a slope that rises through zero at its minima.

    The search settles on the zero of the slope: a minimum is too flat to find by its value in
    float32.
    """
    sizes = solver.sizes

    def with_slope(score: Callable[[Array], Array]) -> tuple[Array, Array]:
        return jax.jvp(score, (log_lam,), (jnp.ones_like(log_lam),))

    def log_gcv(log_lam: Array) -> Array:
        summary = solver.summary(log_lam)
        return jnp.log(summary.rss + sizes.rounding) - 2 * jnp.log(summary.residual_df)

    if criterion == "gcv":
        return with_slope(log_gcv)
    if criterion == "loocv":
        return with_slope(lambda log_lam: jnp.log(solver.leave_one_out(log_lam) + sizes.rounding))
    summary = solver.summary(log_lam)
    if criterion == "df":
        return abs(target_df - summary.df), target_df - summary.df
    share = (sizes.n - sizes.least_df) * summary.penalty / _objective(summary, sizes)
    return reml(summary, sizes), (share - (summary.df - sizes.least_df)) / 2
