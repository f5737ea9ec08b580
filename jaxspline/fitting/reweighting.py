"""The one reweighting loop: any loss or family, as a run of weighted least-squares fits."""

import math
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Data, Sample
from jaxspline.fitting.batches import map_curves
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.method import Method
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.objective import Cases, Found, Guess, Last, Objective
from jaxspline.solvers.fixed_point import Round, Settled, settle
from jaxspline.support.arrays import common_precision, frozen, frozen_unless, nan_unless
from jaxspline.support.compiling import compiled
from jaxspline.support.status import Status, first_fault

# From this round on lam stays as it is, in case it is jumping between two minima.
LAST_CHOICE = 80


class Regressor(Protocol):
    def regress(
        self, sample: Sample, smoothness: Smoothness, fault: Array
    ) -> tuple[Outcome, Found]:
        """A least-squares fit, and what it finds at the observations."""


class _Inputs(NamedTuple):
    regressor: Any
    objective: Objective
    smoothness: Smoothness
    sample: Sample
    cases: Cases
    fault: Array


@compiled
def reweight_batch(method: Method, data: Data, smoothness: Smoothness, objective: Objective) -> Fit:
    def one(sample: Sample, method: Method, smoothness: Smoothness, objective: Objective) -> Fit:
        if fit := method.quickly(sample, smoothness, objective):
            return fit
        regressor = method.for_rounds(sample)
        return reweight(regressor, objective, sample, smoothness, smoothness.lam_status())

    method, data, smoothness, objective = common_precision((method, data, smoothness, objective))
    own, share = (objective, objective.batch_shape), method.shares_rounds and smoothness.given
    return map_curves(one, method, data, smoothness, own, share=share and not objective.batch_shape)


def reweight(
    regressor: Regressor,
    objective: Objective,
    sample: Sample,
    smoothness: Smoothness,
    fault: Array,
) -> Fit:
    """Fit one curve."""
    weights = sample.weights.astype(sample.y.dtype) * sample.units.weight_scale
    cases = Cases(jnp.where(sample.present, sample.given.y, 0), weights, sample.n)
    own = objective.fault(cases)
    fault = first_fault((sample.status != 0, sample.status), (own != 0, own), (fault != 0, fault))
    objective, sample, cases, smoothness = frozen_unless(
        fault == 0, (objective, sample, cases, smoothness)
    )
    objective, cases = objective.prepare(sample, cases)
    log_factor = math.log(objective.lam_factor)
    inputs = _Inputs(regressor, objective, smoothness.times(-log_factor), sample, cases, fault)
    guess, memory = frozen(objective).start(frozen(cases), smoothness.shape)
    settled = _settle(inputs, guess, memory, jnp.full(smoothness.shape, jnp.nan, weights.dtype))
    fit, converged = settled.result, settled.converged

    guess = frozen(settled.last.point)
    if sequel := frozen(objective).sequel(frozen(cases), guess, frozen(fit.df)):
        exact = sequel[0]._replace(**vars(inputs.objective))
        chosen = Smoothness("log_lam", fit.log_lam)
        settled = _settle(inputs._replace(objective=exact, smoothness=chosen), guess, sequel[1])
        fit, converged = fit._replace(spline=settled.result.spline), converged & settled.converged

    # The data are known to be sound, so a round that finds fault with them had wild weights.
    found = fit.status
    wild = (found <= Status.NEGATIVE_WEIGHT) | (found == Status.NOT_FINITE)
    status = first_fault((fault != 0, fault), (~wild, found), (~converged, Status.NOT_CONVERGED))
    ok, level = status == 0, fit.spline.level
    origin = sample.units.origin
    level = level._replace(high=origin.high, low=origin.low + level.high)
    return fit._with(
        spline=fit.spline._nan_unless(ok)._replace(level=level),
        count=cases.n,
        code=status.astype(weights.dtype),
        family=objective.family,
        weights=nan_unless(ok & cases.present, fit.weights),
        **nan_unless(ok, {"log_lam": fit.log_lam + log_factor, "df": fit.df}),
        **nan_unless(ok, {"sigma": fit.sigma, "gcv": fit.gcv, "reml": fit.reml}),
    )


def _settle(inputs: _Inputs, guess: Guess, memory: Any, log_lam: Any = None) -> Settled:
    return settle(_step, Round(guess, (memory, log_lam), jnp.zeros_like(inputs.cases.n)), inputs)


def _step(now: Round, inputs: _Inputs) -> tuple[Guess, Any, Array, Fit]:
    regressor, objective, smoothness, sample, cases, fault = inputs
    guess, (memory, log_lam) = now.point, now.memory
    y, weights, sigma = objective.working(cases, guess, memory)
    weights = jnp.where(cases.present, weights, 0)
    smoothness = smoothness.in_round(sigma, log_lam, now.number >= LAST_CHOICE)
    outcome, found = regressor.regress(sample.reweighted(y, weights), smoothness, fault)
    found = found._replace(fitted=jnp.where(cases.present, found.fitted, guess.fitted))
    following, own, change = objective.advance(cases, guess, memory, found)

    fit, units = outcome.fit()._with(weights=weights), outcome.sample.units
    last = Last(fit, outcome.summary, outcome.sizes, units.weight_scale * units.y_scale**2)
    fit = fit._with(**objective.statistics(cases, guess, memory, last))
    remembered = own, None if log_lam is None else outcome.log_lam
    return following, remembered, jnp.where(outcome.status == 0, change, jnp.nan), fit
