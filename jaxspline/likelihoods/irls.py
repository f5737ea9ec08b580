"""Penalized iteratively reweighted least squares (IRLS): the one loop for any loss or family.

Each step turns the curve into a working response and weights, and fits those by penalized least
squares with a lam of its own choice (Green and Silverman 1994, chapter 5; Gu 1992). The loop ends
when the curve, the scale and lam all stand still.
"""

import math
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.sample import Sample
from jaxspline.likelihoods.fixed_point import FixedPoint, Iteration, Tolerance, fixed_point
from jaxspline.likelihoods.objective import Cases, Iterate, Memory, Objective, Regression
from jaxspline.selection.choice import Previous
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import either, nan_unless, stop_gradient_unless
from jaxspline.support.status import Status, first_fault

# From this step on lam stays as it is, in case it is jumping between two minima.
LAST_CHOICE = 80


class Regressor(Protocol):
    def regress(
        self, sample: Sample, smoothness: Smoothness, fault: Array
    ) -> tuple[Outcome, Regression]:
        """Fit by least squares, and say what that finds at the observations."""


class _Inputs(NamedTuple):
    regressor: Regressor
    objective: Objective
    smoothness: Smoothness
    sample: Sample
    cases: Cases
    fault: Array


def irls(
    regressor: Regressor, objective: Objective, sample: Sample, smoothness: Smoothness
) -> tuple[Outcome, Scores]:
    """Fit one curve. If the status is not OK, the curve need not be NaN yet."""
    cases = Cases.of(sample)
    faults = (sample.status, objective.fault(cases), smoothness.lam_status())
    fault = first_fault(*((own != 0, own) for own in faults))
    objective, sample, cases, smoothness = stop_gradient_unless(
        fault == 0, (objective, sample, cases, smoothness)
    )
    objective, cases = objective.prepare(sample, cases)
    log_factor = math.log(objective.lam_factor)
    inputs = _Inputs(regressor, objective, smoothness.times(-log_factor), sample, cases, fault)
    lams = smoothness.value.shape
    point, memory = stop_gradient(objective).start(stop_gradient(cases), lams)
    no, far = jnp.asarray(False), jnp.full((), jnp.inf, float)
    previous = None if smoothness.given else Previous(jnp.full(lams, jnp.nan), no, far, no)
    last, converged, (outcome, weights) = _iterate(inputs, point, memory, previous)
    scores = outcome.scores()._replace(weights=weights)
    scores = objective.scores(cases, last.point, last.memory[0], outcome, scores)

    point, df = stop_gradient((last.point, outcome.summary.df))
    if exact := objective.exact_stage(stop_gradient(cases), point, last.memory[0], df):
        chosen = Smoothness("log_lam", outcome.log_lam)
        inputs = inputs._replace(objective=exact.objective, smoothness=chosen)
        _, finished, (final, _) = _iterate(inputs, point, stop_gradient(exact.memory))
        kept = exact.keep_smooth & smoothness.guarded
        outcome = outcome._replace(curve=either(kept, outcome.curve, final.curve))
        converged &= finished | kept

    # The data are known to be sound, so a step that finds fault with them had wild weights.
    found = outcome.status
    wild = (found == Status.NO_DATA) | (found == Status.NOT_FINITE)
    status = first_fault(
        (fault != 0, fault), ((found != 0) & ~wild, found), (~converged, Status.NOT_CONVERGED)
    )
    origin, level = sample.units.origin, outcome.curve.level
    outcome = outcome._replace(
        curve=outcome.curve._replace(level=origin._replace(low=origin.low + level.low)),
        totals=outcome.totals._replace(n=cases.n),
        log_lam=outcome.log_lam + log_factor,
        status=status,
    )
    return outcome, scores._replace(weights=nan_unless(cases.present, scores.weights))


def _iterate(
    inputs: _Inputs, point: Iterate, memory: Memory, previous: Previous | None = None
) -> FixedPoint:
    rounding = float(np.finfo(inputs.sample.precision).eps)
    start = Iteration(point, (memory, previous), jnp.zeros_like(inputs.cases.n))
    return fixed_point(_step, Tolerance(rounding, inputs.objective.digits), start, inputs)


def _step(now: Iteration, inputs: _Inputs) -> tuple[Iterate, Memory, Array, tuple[Outcome, Array]]:
    regressor, objective, smoothness, sample, cases, fault = inputs
    point, (memory, previous) = now.point, now.memory
    y, weights, noise = objective.working(cases, point, memory)
    weights = jnp.where(cases.present, weights, 0)
    smoothness = smoothness.in_step(noise, previous)
    outcome, found = regressor.regress(sample.reweighted(y, weights), smoothness, fault)
    found = found._replace(fitted=jnp.where(cases.present, found.fitted, point.fitted))
    following, own, change = objective.update(cases, point, memory, found)
    if previous and (choice := outcome.choice):
        moves = jnp.where(choice.interior, abs(outcome.log_lam - previous.log_lam), jnp.inf)
        moved, stays = jnp.maximum(moves.max(), change), now.number + 1 >= LAST_CHOICE
        previous = Previous(outcome.log_lam, jnp.asarray(choice.predictive), moved, stays)
    change = jnp.where(outcome.status == 0, change, jnp.nan)
    return following, (own, previous), change, (outcome, weights)
