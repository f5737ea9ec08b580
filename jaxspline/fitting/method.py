"""The steps of a fit, which the smoothing spline and the fit on a basis each fill in."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Data, Sample
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.objectives.objective import Found, Objective
from jaxspline.polynomial.pieces import evaluate
from jaxspline.solvers.summary import Scout
from jaxspline.support.arrays import frozen, frozen_unless
from jaxspline.support.batching import Shape
from jaxspline.support.groups import Shortcut
from jaxspline.support.pytree import Pytree


class Posed(NamedTuple):
    """One curve's inputs, safe to compute with even if the status is not OK."""

    method: Any
    sample: Sample
    # The user's log lam less the solver's.
    log_unit: Array
    status: Array


class Method(Pytree):
    """A kind of curve, with all that is known of it before y."""

    @property
    def batch_shape(self) -> Shape:
        raise NotImplementedError

    def footprint(self, points: int) -> int:
        """The working memory of one fit, in points."""
        return points

    def clean(self, data: Data) -> Sample:
        """One curve's data, cleaned and in their own order."""
        raise NotImplementedError

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        """Check the data against the method. `fault` is the status of the other arguments."""
        raise NotImplementedError

    def solver(self, sample: Sample) -> Any:
        raise NotImplementedError

    def scout(self, solver: Any, criterion: str) -> Scout:
        raise NotImplementedError

    def finish(
        self, posed: Posed, solver: Any, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Outcome:
        raise NotImplementedError

    def for_like_curves(self, sample: Sample, count: int, *settings: Any) -> Shortcut | None:
        """A way to prepare the method for this many curves that differ from one only in y.

        Args:
            settings: the smoothness, and the objective if there is one.
        """
        return None

    def quickly(self, sample: Sample, smoothness: Smoothness, objective: Objective) -> Fit | None:
        """The reweighted fit, if `for_like_curves` has prepared a way of its own to find it."""
        return None

    def for_rounds(self, sample: Sample) -> "Method":
        """The method, made ready to fit these x many times."""
        return self

    def solve(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Outcome:
        posed = self.pose(sample, smoothness, fault)
        solver = posed.method.solver(posed.sample)
        smoothness = frozen_unless(posed.status == 0, smoothness)
        criterion = "reml" if smoothness.rule == "laplace" else smoothness.rule
        scout = None if smoothness.given else self.scout(frozen(solver), criterion)
        log_lam = smoothness.resolve(solver, scout, posed.log_unit, posed.sample.units)
        return self.finish(posed, solver, scout, smoothness, log_lam)

    def fit(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Fit:
        """Fit one curve. `fault` is the status so far."""
        return self.solve(sample, smoothness, fault).fit()

    def regress(
        self, sample: Sample, smoothness: Smoothness, fault: Array
    ) -> tuple[Outcome, Found]:
        """One round of reweighting, on the working response and weights in `sample`."""
        (x,), y, _ = sample.given

        def values(outcome: Outcome) -> Array:
            return outcome.curve.level.add_to(evaluate(outcome.curve._pieces(), x))

        outcome = self.solve(sample, smoothness, fault)
        fitted, df = values(outcome), outcome.summary.df

        def drift(bend: Array) -> Array:
            if smoothness.rule != "laplace" or not self.is_linear:
                return jnp.zeros_like(df)
            # As log lam rises, the curve moves by the smoother of its own residuals.
            given = Smoothness("log_lam", outcome.log_lam)
            residuals = sample.reweighted(fitted - y, sample.weights * sample.units.weight_scale)
            motion = values(self.solve(residuals, given, fault))
            variance = outcome.posterior.variance(outcome.curve, x, 0)[0]
            return jnp.where(sample.present, sample.weights * variance * bend * motion, 0).sum()

        return outcome, Found(fitted, df, df - outcome.sizes.least_df, drift)

    @property
    def shares_rounds(self) -> bool:
        """Whether curves with the same x can share work although their weights come to differ."""
        return False

    @property
    def is_linear(self) -> bool:
        """Whether the curve at a given lam is linear in y."""
        return True
