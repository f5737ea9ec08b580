"""The criteria that choose lam, written once for every solver.

Each has a score, which a grid compares, and *pulls*: the terms of the score's derivative in log
lam, which balance at its minimum. Scores are on the scale of a deviance, and those of several
curves add up, as do their pulls.

The default takes the smoother of the choices of REML and GCV. REML is the steadier, but on very
smooth curves it is too rough. Where its prior is badly wrong, as for a fast cycle or for x over
decades, it is far too smooth; so a rougher choice of GCV stands if it predicts clearly better.
"""

import math
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.summary import Profile, Profiler, Sizes, Solver, Summary
from jaxspline.support.arrays import epsilon, safe_divide
from jaxspline.support.pytree import Pytree, static

CRITERIA = ("reml", "gcv", "loocv")
# These were set on the first half of benchmarks/quality. The default's pull away from
# interpolation, in degrees of freedom, for REML and for GCV.
REML_GUARD, GCV_GUARD = 0.7, 0.3
# The gain in n log(GCV) that is clearly more than chance.
CLEAR_GAIN = 10.0


class Noise(NamedTuple):
    """What a likelihood knows of the variance of its working data."""

    least: Array
    # Whether it may be greater, and is then estimated.
    free: Array
    # For each lam, Laplace REML's factor on the variance, which holds only near the present lam.
    correction: Array | None = None

    def variance(self, estimate: Array) -> Array:
        return jnp.where(self.free & (estimate > self.least), estimate, self.least)


class Criterion(Pytree):
    """A way to choose lam, with all that it is told in the solver's units."""

    # "default", "df" or one of CRITERIA.
    name: str = static()
    # The df that "df" is to reach.
    target: Array
    noise: Noise | None = None
    # Whether the default has found that GCV predicts clearly better than REML.
    predictive: Array | bool = False

    def decided(self, predictive: Array | bool) -> Self:
        return self._replace(predictive=predictive)

    @property
    def is_laplace(self) -> bool:
        return self.noise is not None and self.noise.correction is not None

    @property
    def correction(self) -> Array | float:
        return 1.0 if self.noise is None or self.noise.correction is None else self.noise.correction

    def _variance(self, estimate: Array) -> Array:
        return self.noise.variance(estimate) if self.noise else estimate

    def reml(self, summary: Summary, sizes: Sizes) -> Array:
        """Minus twice the restricted log-likelihood at the best variance, less a constant."""
        contrasts, objective = _contrasts(sizes), _objective(summary, sizes)
        variance = self._variance(objective / contrasts)
        return objective / variance + contrasts * jnp.log(variance) + summary.log_det

    def gcv(self, summary: Summary, sizes: Sizes) -> Array:
        """n log of the estimated error of prediction. At a known variance it is Mallows's Cp."""
        rss = summary.rss + sizes.rounding
        error = rss * (sizes.n / summary.residual_df) ** 2
        if self.noise:
            cp = rss + 2 * self.noise.least * summary.df
            error = jnp.where(self.noise.free & (error > cp), error, cp)
        return sizes.n * jnp.log(error)

    def scores_on_grid(self, profiler: Profiler, profile: Profile) -> Array:
        """The score. The default has three rows: REML, GCV and the gain that is clear."""
        (grid, summary), sizes = profile, profiler.sizes
        step = grid[1] - grid[0]

        def integral(pull: Array) -> Array:
            return (jnp.cumsum(pull) - pull / 2) * step

        if self.name == "loocv":  # each lam is a pass over the data, so they go in turn
            return lax.map(partial(_loocv, profiler), grid)
        if self.name == "df":
            return integral(self.slope(_df_margins(summary, sizes, self.target)))
        if self.name != "default":
            return (self.reml if self.name == "reml" else self.gcv)(summary, sizes)
        barrier = -integral(jnp.nan_to_num(guard(summary.df, sizes)))
        reml, gcv = self.reml(summary, sizes), self.gcv(summary, sizes)
        clear = _clear_gain(summary.residual_df, sizes.n, step)
        if self.noise:  # a gain counts against the known noise, even if the residuals are less
            clear *= jnp.maximum(sizes.n * self.noise.least * jnp.exp(-gcv / sizes.n), 1)
        return jnp.stack([reml + REML_GUARD * barrier, gcv + GCV_GUARD * barrier, clear])

    def pulls(self, solver: Solver, log_lam: Array) -> list[Array]:
        sizes = solver.sizes
        if self.name == "loocv":
            return [jax.jvp(partial(_loocv, solver), (log_lam,), (jnp.ones_like(log_lam),))[1]]
        if self.name == "df":
            return _df_margins(solver.summary(log_lam), sizes, self.target)
        if self.name == "reml":
            return self._reml_pulls(solver.summary(log_lam), sizes)
        summary, (growth, shrinking) = solver.summary_and_rates(log_lam)
        factor = sizes.n / summary.residual_df
        variance = self._variance((summary.rss + sizes.rounding) / summary.residual_df)
        gcv = [factor * growth / variance, 2 * factor * shrinking]
        if self.name == "gcv":
            return gcv
        rougher, smoother = self._reml_pulls(summary, sizes)
        push = guard(summary.df, sizes)
        if summary.by_lam and log_lam.ndim:
            push *= safe_divide(summary.by_lam[1], summary.df - sizes.null_dimension)
        # On a fast cycle GCV is level up to interpolation, so there its guard grows with n.
        more = 1 if log_lam.ndim else 1 + jnp.where(self.predictive, sizes.n * push**3, 0)
        return [rougher, smoother + REML_GUARD * push, gcv[0], gcv[1] + GCV_GUARD * push * more]

    def _reml_pulls(self, summary: Summary, sizes: Sizes) -> list[Array]:
        penalty, penalized = summary.by_lam or (summary.penalty, summary.df - sizes.null_dimension)
        variance = self._variance(_objective(summary, sizes) / _contrasts(sizes))
        return [penalty / variance, penalized * self.correction]

    def slope(self, pulls: list[Array]) -> Array:
        """Rises through zero at the score's minimum, which is too flat to find exactly by value.

        For REML and GCV it is the log ratio of the two pulls, which is far straighter than their
        difference. So are the log odds of df, which approaches each limit as a power of lam.
        """
        if self.name == "loocv":
            return pulls[0]
        if self.name == "df":
            logs = [jnp.log(jnp.maximum(margin, epsilon(margin))) for margin in pulls]
            return (logs[0] - logs[1]) - (logs[2] - logs[3])
        several = pulls[0].ndim > 0
        if self.name == "default":
            # In a family GCV heeds the heavy rows, and would smooth the rest of the curve too much.
            smoother = (
                not (several or self.is_laplace) and pulls[2] * pulls[1] < pulls[0] * pulls[3]
            )
            pulls = [jnp.where(self.predictive | smoother, pulls[i + 2], pulls[i]) for i in (0, 1)]
        # Among several lam, one at an end of its range may have no ratio.
        return pulls[0] - pulls[1] if several else jnp.log(pulls[0] / pulls[1])


def guard(df: Array, sizes: Sizes) -> Array:
    """A pull towards a smoother curve: one at interpolation, and next to none at half its df.

    Near interpolation a score hardly changes, so that chance alone would often end there and leave
    nothing to estimate the noise from.
    """
    return ((df - sizes.null_dimension) / _contrasts(sizes)) ** 4


def _clear_gain(residual_df: Array, n: Array, step: Array) -> Array:
    """It is more where GCV rests on few residuals, as on one pair of close x that happen to agree.

    With H the identity less the smoother, they count as tr(H)**2 / tr(H**2) (Satterthwaite 1946),
    and tr(H**2) follows from how fast tr(H) grows with lam. If the noise is uneven those few may
    also be the quiet ones, which is a bias that grows with n.
    """
    growth = jnp.gradient(jnp.log(residual_df)) / step  # type: ignore[operator]
    scarcity = jnp.maximum(n * (1.05 - jnp.minimum(growth, 1)) / residual_df, 1)
    return CLEAR_GAIN * scarcity**0.7 + 0.5 * n * jnp.maximum(scarcity - 1.5, 0)


def reported_reml(summary: Summary, sizes: Sizes) -> Array:
    """Minus the restricted log-likelihood with the variance profiled out, at unit weights."""
    variance = _objective(summary, sizes) / _contrasts(sizes)
    contrasts = sizes.n - sizes.null_dimension
    return (contrasts * (1 + math.log(2 * math.pi) + jnp.log(variance)) + summary.log_det) / 2


def reported_gcv(summary: Summary, sizes: Sizes) -> Array:
    return safe_divide(sizes.n * summary.rss, summary.residual_df**2)


def _contrasts(sizes: Sizes) -> Array:
    return jnp.maximum(sizes.n - sizes.null_dimension, 1)


def _objective(summary: Summary, sizes: Sizes) -> Array:
    # Counting rounding error in keeps the score finite when there is no noise.
    return summary.rss + summary.penalty + sizes.rounding


def _loocv(solver: Solver, log_lam: Array) -> Array:
    return solver.sizes.n * jnp.log(solver.leave_one_out(log_lam).sum() + solver.sizes.rounding)


def _df_margins(summary: Summary, sizes: Sizes, target: Array) -> list[Array]:
    """How far the target, and then df, lie above the least df and below the most."""
    below_most = summary.residual_df - (sizes.n - sizes.rank)
    wanted = [target - sizes.null_dimension, sizes.rank - target]
    return [*wanted, summary.df - sizes.null_dimension, below_most]
