"""Asymmetric fits on a basis, which users run on thousands of spectra with the same x."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline
from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Data, Sample, binade
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.method import Posed
from jaxspline.fitting.on_basis import OnBasis
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.objective import Cases, Found, Objective
from jaxspline.solvers.band import Band
from jaxspline.solvers.fixed_point import Round, settle
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.arrays import epsilon, nan_unless
from jaxspline.support.groups import Shortcut
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault


class RefitPosterior(Pytree):
    """Enough to solve again, which for many curves costs less than a covariance for each."""

    x: Array
    weights: Array
    log_lam: Array
    penalty: str = static()
    order: int = static()

    def variance(self, curve: Spline, x: Array, deriv: int) -> tuple[Array, Array]:
        method, zeros = (
            OnBasis(curve.basis, Penalty(self.penalty, self.order)),
            jnp.zeros_like(self.x),
        )
        data = Data((Points((self.x,), True),), zeros, Origin.zero((), x.dtype), self.weights)
        again = method.solve(method.clean(data), Smoothness("log_lam", self.log_lam), first_fault())
        return again.posterior.variance(curve, x, deriv)


class Baselines(OnBasis):
    # Present if the curves share it, and it is exact enough.
    band: Band | None = None

    @property
    def shares_rounds(self) -> bool:
        banded = not self.basis.periodic and self.penalty.order <= self.basis.degree
        return banded and self.shape is None

    def footprint(self, points: int) -> int:
        """Less than it takes, for the sake of longer vectors in the band solver."""
        return super().footprint(points) // 5

    def finish(
        self, posed: Posed, solver: Any, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Outcome:
        outcome = super().finish(posed, solver, scout, smoothness, log_lam)
        return outcome._replace(posterior=self._posterior(outcome.sample, outcome.log_lam))

    def _posterior(self, sample: Sample, log_lam: Array) -> RefitPosterior:
        weights = sample.weights * sample.units.weight_scale
        return RefitPosterior(sample.x, weights, log_lam, *self.penalty)

    def for_like_curves(self, sample: Sample, count: int, *settings: Any) -> Shortcut | None:
        (smoothness, objective), basis = settings, self.basis
        _, sample, log_unit, status = self.pose(sample, smoothness, smoothness.lam_status())
        band = Band.of(basis._lookup(), sample.x, self.penalty.for_fit(basis)[0])
        least = jnp.minimum(objective.level, 1 - objective.level)
        lightest = least * sample.weights.astype(least.dtype)
        exact = band.is_exact(lightest, jnp.exp(smoothness.given_to_solver(log_unit)))
        return Shortcut(exact & (status == 0), lambda: self._replace(band=band))

    def quickly(self, sample: Sample, smoothness: Smoothness, objective: Objective) -> Fit | None:
        if self.band is None:
            return None
        _, sample, log_unit, status = self.pose(sample, smoothness, smoothness.lam_status())
        root_lam = jnp.exp(smoothness.given_to_solver(log_unit) / 2)
        shared = (self.band, objective, sample.weights.astype(log_unit.dtype), sample.n, root_lam)
        coef, weights, rss, df, change = _for_curves(shared, sample.y)
        status = first_fault((~(change < epsilon(df) ** 0.45), Status.NOT_CONVERGED))
        sample, log_lam = sample._replace(weights=weights), smoothness.given_log_lam()
        unknown = jnp.full_like(df, jnp.nan)
        coef = nan_unless(status == 0, coef * sample.units.y_scale)
        fit = Outcome(
            assemble_spline(self.basis, coef, sample.units.level),
            self._posterior(sample, log_lam),
            Summary(rss, unknown, df, sample.n - df, unknown),
            Sizes(sample.n, unknown, jnp.full_like(df, self.basis.size), unknown),
            sample,
            log_lam,
            status,
        ).fit()
        weights = fit.posterior.weights
        return fit._with(
            weights=nan_unless((status == 0) & sample.present, weights),
            weight_scale=binade(weights.max()),
            reml=unknown,
        )


def _step(now: Round, inputs: Any) -> tuple[Any, Any, Array, Any]:
    band, objective, cases, root_lam = inputs
    working = objective.working(cases, now.point, now.memory)
    coef = band.solve(working.y, working.weights, root_lam)
    found = Found(band.evaluate(coef), cases.n, cases.n, jnp.zeros_like)
    return *objective.advance(cases, now.point, now.memory, found), coef


def _in_lanes(shared: Any, y: Array) -> tuple[Array, ...]:
    """To the rounds, the curves in the columns of y are one curve."""
    band, objective, weights, n, root_lam = shared
    cases = Cases(y, jnp.broadcast_to(weights[:, None], y.shape), n)
    guess, memory = objective.start(cases, ())
    start = Round(guess, memory, jnp.zeros_like(n))
    last, _, coef = settle(_step, start, (band, objective, cases, root_lam))
    fitted, weights = band.evaluate(coef), objective.working(cases, *last[:2]).weights
    crossed = (y > fitted) != (y > last.point.fitted)
    change = jnp.where(crossed & cases.present, abs(y - fitted), 0).max(axis=0)
    rss = (weights * (y - fitted) ** 2).sum(axis=0)
    return coef, weights, rss, band.df(weights, root_lam), change


@jax.custom_batching.custom_vmap
def _for_curves(shared: Any, y: Array) -> tuple[Array, ...]:
    return tuple(part[..., 0] for part in _in_lanes(shared, y[:, None]))


@_for_curves.def_vmap
def _for_batch(size: int, batched: Any, shared: Any, y: Array) -> Any:
    assert not any(jax.tree.leaves(batched[0]))
    return tuple(part.T for part in _in_lanes(shared, y.T)), (True,) * 5
