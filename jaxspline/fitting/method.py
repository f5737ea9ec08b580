"""The steps of a fit, which the smoothing spline and the fit on a basis each fill in."""

from typing import Any, NamedTuple

from jax import Array

from jaxspline.fitting.data import Data, Sample
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.smoothness import Smoothness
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

    def pose(self, data: Data, smoothness: Smoothness, fault: Array) -> Posed:
        """Check and clean one curve's data. `fault` is the status of the other arguments."""
        raise NotImplementedError

    def solver(self, sample: Sample) -> Any:
        raise NotImplementedError

    def scout(self, solver: Any, criterion: str) -> Scout:
        raise NotImplementedError

    def finish(
        self, posed: Posed, solver: Any, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Fit:
        raise NotImplementedError

    def for_like_curves(self, data: Data, smoothness: Smoothness, count: int) -> Shortcut | None:
        """A way to prepare the method for this many curves that differ from one only in y."""
        return None

    def fit(self, data: Data, smoothness: Smoothness, fault: Array) -> Fit:
        """Fit one curve. `fault` is the status so far."""
        posed = self.pose(data, smoothness, fault)
        solver = posed.method.solver(posed.sample)
        smoothness = frozen_unless(posed.status == 0, smoothness)
        scout = None if smoothness.given else self.scout(frozen(solver), smoothness.rule)
        log_lam = smoothness.resolve(solver, scout, posed.log_unit)
        return self.finish(posed, solver, scout, smoothness, log_lam)
