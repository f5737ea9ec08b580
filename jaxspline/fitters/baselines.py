"""Asymmetric fits on a basis, which users run on thousands of spectra with the same x."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline
from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Data, Sample, binade
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.method import Posed, Solved
from jaxspline.fitters.on_basis import CoefficientPosterior, OnBasis
from jaxspline.likelihoods.fixed_point import Iteration, Tolerance, fixed_point
from jaxspline.likelihoods.objective import Cases, Objective, Regression
from jaxspline.selection.outcome import Outcome
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.band import Band
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.solvers.terms import TermSolver
from jaxspline.support.arrays import nan_unless
from jaxspline.support.float64 import EPSILON, in_float64, widened
from jaxspline.support.groups import Shortcut
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import PyTree


class RefitPosterior(Pytree):
    """Enough to solve again, which for many curves costs less than a covariance for each."""

    x: Array
    weights: Array
    log_lam: Array
    penalty: str = static()
    order: int = static()

    def variance(self, curve: Spline, x: Array, deriv: int) -> tuple[Array, Array]:
        return in_float64(_covariance, self, curve.basis).variance(curve, x, deriv)


def _covariance(band: RefitPosterior, basis: Basis) -> CoefficientPosterior:
    dtype, y = band.x.dtype, jnp.zeros_like(band.x)
    model = OnBasis(dtype.name, basis, Penalty(band.penalty, band.order))
    data = Data((Points((band.x,), True),), y, Origin.zero((), dtype), band.weights, dtype.name)
    return model.fit(model.clean(data), widened(Smoothness("log_lam", band.log_lam))).posterior


class Baselines(OnBasis):
    """The model of an asymmetric loss, with a solver for many curves at once."""

    # Present if the curves share it, and it is exact enough.
    band: Band | None = None

    def can_share(self, smoothness: Smoothness, objective: Objective | None) -> bool:
        banded = not self.basis.periodic and self.penalty.order <= self.basis.degree
        return banded and self.shape is None and smoothness.given

    def footprint(self, points: int) -> int:
        """Less than it takes, for the sake of longer vectors in the band solver."""
        return super().footprint(points) // 5

    def finish(
        self, solver: TermSolver, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> Solved:
        outcome, found = super().finish(solver, posed, smoothness, log_lam)
        return outcome._replace(posterior=self._posterior(posed.sample, outcome.log_lam)), found

    def _posterior(self, sample: Sample, log_lam: Array) -> RefitPosterior:
        weights = sample.weights * sample.units.weight_scale
        return RefitPosterior(sample.x, weights, log_lam, *self.penalty)

    def for_like_curves(
        self, sample: Sample, count: int, smoothness: Smoothness, *others: Any
    ) -> Shortcut | None:
        (objective,), (smooth,) = others, self.ready.smooths
        _, sample, _, log_unit, status = self.pose(sample, smoothness, smoothness.lam_status())
        band = Band.of(
            smooth.lookup, sample.x, self.penalty.for_fit(smooth.basis, smooth.lookup)[0]
        )
        least = jnp.minimum(objective.level, 1 - objective.level)
        lightest = least * sample.weights.astype(least.dtype)
        exact = band.is_exact(lightest, jnp.exp(smoothness.given_to_solver(log_unit)))
        return Shortcut(exact & (status == 0), lambda: self._replace(band=band))

    def fit(
        self, sample: Sample, smoothness: Smoothness, objective: Objective | None = None
    ) -> Fit:
        if self.band is None:
            return super().fit(sample, smoothness, objective)
        _, sample, totals, log_unit, _ = self.pose(sample, smoothness, smoothness.lam_status())
        root_lam = jnp.exp(smoothness.given_to_solver(log_unit) / 2)
        shared = (self.band, objective, sample.weights.astype(log_unit.dtype), sample.n, root_lam)
        coef, weights, rss, df, change = _for_curves(shared, sample.y)
        log_lam, unknown = smoothness.given_log_lam(), jnp.full_like(df, jnp.nan)
        posterior = self._posterior(sample._replace(weights=weights), log_lam)
        outcome = Outcome(
            assemble_spline(self.basis, coef * sample.units.y_scale, sample.units.level),
            posterior,
            Summary(rss, unknown, df, sample.n - df, unknown),
            Sizes(sample.n, unknown, jnp.full_like(df, self.basis.size), unknown),
            totals,
            log_lam,
            first_fault((~(change < EPSILON**0.45), Status.NOT_CONVERGED)),
        )
        scores = outcome.scores()._replace(
            weights=nan_unless(sample.present, posterior.weights),
            weight_scale=binade(posterior.weights.max()),
        )
        return self.result(outcome, scores)


def _step(now: Iteration, inputs: PyTree) -> tuple[PyTree, None, Array, PyTree]:
    band, objective, cases, root_lam = inputs
    working = objective.working(cases, now.point, now.memory)
    coef = band.solve(working.y, working.weights, root_lam)
    found = Regression(band.evaluate(coef), cases.n, cases.n, jnp.zeros_like)
    return *objective.update(cases, now.point, now.memory, found), coef


def _in_lanes(shared: PyTree, y: Array) -> tuple[Array, ...]:
    """To IRLS, the curves in the columns of y are one curve."""
    band, objective, weights, n, root_lam = shared
    cases = Cases(y, jnp.broadcast_to(weights[:, None], y.shape), n)
    point, memory = objective.start(cases, ())
    start = Iteration(point, memory, jnp.zeros_like(n))
    last, _, coef = fixed_point(
        _step, Tolerance(EPSILON, objective.digits), start, (band, objective, cases, root_lam)
    )
    fitted, weights = band.evaluate(coef), objective.working(cases, *last[:2]).weights
    crossed = (y > fitted) != (y > last.point.fitted)
    change = jnp.where(crossed & cases.present, abs(y - fitted), 0).max(axis=0)
    rss = (weights * (y - fitted) ** 2).sum(axis=0)
    return coef, weights, rss, band.df(weights, root_lam), change


@jax.custom_batching.custom_vmap
def _for_curves(shared: PyTree, y: Array) -> tuple[Array, ...]:
    return tuple(part[..., 0] for part in _in_lanes(shared, y[:, None]))


@_for_curves.def_vmap
def _for_batch(
    size: int, batched: PyTree, shared: PyTree, y: Array
) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    assert not any(jax.tree.leaves(batched[0]))
    return tuple(part.T for part in _in_lanes(shared, y.T)), (True,) * 5
