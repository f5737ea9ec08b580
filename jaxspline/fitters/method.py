r"""The steps of every fit. The smoothing spline and the model of terms each fill them in.

set up -> clean -> pose -> reduce to a solver -> choose lam -> solve -> Fit
                     \________ IRLS repeats these on working data _______/
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.data.arrays import Values
from jaxspline.data.origin import Points
from jaxspline.data.sample import Data, Sample, Totals
from jaxspline.fitters.fit import Fit
from jaxspline.likelihoods.irls import irls
from jaxspline.likelihoods.objective import Objective, Regression
from jaxspline.selection import search
from jaxspline.selection.choice import Choice
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.smoothness import Smoothness
from jaxspline.selection.widening import Widening
from jaxspline.solvers.summary import Profiler
from jaxspline.support.arrays import stop_gradient_unless
from jaxspline.support.batching import Shape
from jaxspline.support.groups import Shortcut
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault

# Each method has a kind of solver of its own.
OwnSolver = Any
# An outcome, and a way to find what an IRLS step needs of it.
Solved = tuple[Outcome, Callable[[], Regression]]


class Posed(NamedTuple):
    """One curve's inputs, safe to compute with even if the status is not OK."""

    method: Any
    sample: Sample
    totals: Totals
    # The user's log lam less the solver's.
    log_unit: Array
    status: Array


class Method(Pytree):
    """A space of curves and its penalty."""

    # The dtype of the results.
    precision: str = static()
    result_type: ClassVar[type[Fit]] = Fit

    @property
    def batch_shape(self) -> Shape:
        raise NotImplementedError

    def footprint(self, points: int) -> int:
        """The working memory of one fit, in points."""
        return points

    def set_up(self) -> Self:
        """Do the work that depends on no data, unless it has been done."""
        return self

    @property
    def axes(self) -> Sequence[Basis]:
        """The basis of each column. The smoothing spline has none."""
        return ()

    @property
    def groups(self) -> tuple[int, ...]:
        """The number of those columns in each term."""
        return ()

    @property
    def is_linear(self) -> bool:
        """Whether the curve at a given lam is linear in y."""
        return True

    @property
    def is_levelled(self) -> bool:
        """Whether adding a constant to y only adds it to the curve."""
        return True

    def clean(self, data: Data) -> Sample:
        """One curve's data, cleaned and in their own order."""
        raise NotImplementedError

    def for_irls(self, sample: Sample) -> Self:
        """Do the work that depends on x alone, so that IRLS does not repeat it."""
        raise NotImplementedError

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        """Check the data against the method. `fault` is the status of the other arguments."""
        raise NotImplementedError

    def solver(self, sample: Sample) -> OwnSolver:
        """Reduce the posed sample to a solver."""
        raise NotImplementedError

    def profiler(self, solver: OwnSolver, criterion: str) -> Profiler:
        """A form of the solver in which this criterion can try many values of one lam."""
        raise NotImplementedError

    def choose(
        self, solver: OwnSolver, posed: Posed, smoothness: Smoothness
    ) -> tuple[OwnSolver, Choice]:
        """Search for lam. The solver that is returned may be good at that lam only."""
        profiler = self.profiler(stop_gradient(solver), smoothness.rule)
        criterion = stop_gradient(smoothness.criterion(posed.totals.units))
        # Leaving out takes as much memory again as the fit, which very long data cannot spare.
        short = posed.sample is not None and posed.sample.y.size <= 2**20
        choice = search.choose(profiler, criterion, short, smoothness.before(posed.log_unit))
        return solver, smoothness.unless_held(choice, posed.log_unit)

    def finish(
        self, solver: OwnSolver, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> Solved:
        """Solve at this lam, and make the curve and its posterior."""
        raise NotImplementedError

    def result(
        self, outcome: Outcome, scores: Scores | None = None, family: str = "gaussian"
    ) -> Fit:
        """The fit that users get."""
        return self.result_type._of(outcome, self.precision, scores, family)

    # The steps above, in order.

    def conclude(self, solver: OwnSolver, posed: Posed, smoothness: Smoothness) -> Solved:
        """Choose lam if it is not given, and solve."""
        smoothness = stop_gradient_unless(posed.status == 0, smoothness)
        choice = None
        if smoothness.given:
            log_lam = smoothness.given_to_solver(posed.log_unit)
        else:
            solver, choice = self.choose(solver, posed, smoothness)
            log_lam = choice.with_derivatives(smoothness.criterion(posed.totals.units), solver)
            faults = (posed.status != 0, posed.status), (~choice.converged, Status.NOT_CONVERGED)
            posed = posed._replace(status=first_fault(*faults))
        outcome, at_observations = self.finish(solver, posed, smoothness, log_lam)
        if smoothness.guarded:
            outcome = outcome._replace(widening=Widening.of_default(outcome.summary, outcome.sizes))
        return outcome._replace(choice=choice), at_observations

    def solve(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Solved:
        """Fit one curve by least squares. `fault` is the status so far."""
        posed = self.set_up().pose(sample, smoothness, fault)
        return posed.method.conclude(posed.method.solver(posed.sample), posed, smoothness)

    def regress(
        self, sample: Sample, smoothness: Smoothness, fault: Array
    ) -> tuple[Outcome, Regression]:
        """Take one IRLS step, on the working response and weights in `sample`."""
        outcome, at_observations = self.solve(sample, smoothness, fault)
        return outcome, at_observations()

    def least_squares(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Fit:
        return self.result(self.solve(sample, smoothness, fault)[0])

    def fit(
        self, sample: Sample, smoothness: Smoothness, objective: Objective | None = None
    ) -> Fit:
        """Fit one curve, by IRLS if there is an objective."""
        if objective is None:
            return self.least_squares(sample, smoothness, smoothness.lam_status())
        found = irls(self.set_up().for_irls(sample), objective, sample, smoothness)
        return self.result(*found, objective.family)

    # What tuning needs besides.

    def with_knots(self, knots: Sequence[Array]) -> Self:
        """The same model with these offsets, perhaps a batch, for the knots of its `axes`."""
        return self

    def for_refits(self, sample: Sample) -> Self:
        """Prepare to fit parts of this sample, and to predict the rest with every digit."""
        return self

    def locate(self, columns: Sequence[Values], dtype: np.dtype) -> tuple[Points, ...]:
        """On the host, prepare the x of a validation set for `offsets`."""
        raise NotImplementedError

    def offsets(self, columns: Sequence[Points]) -> tuple[Array, ...]:
        """Further points of one curve, measured as its data are."""
        raise NotImplementedError

    def fault_at(self, columns: Sequence[Array], present: Array) -> Array:
        """A status that says whether its curves are defined at these offsets."""
        return first_fault()

    def values(self, outcome: Outcome, columns: Sequence[Array]) -> Array:
        """The curve of an outcome at these offsets, without its level."""
        raise NotImplementedError

    def left_out(self, solver: OwnSolver, log_lam: Array) -> Array:
        """The prediction of each row from all the others, in the solver's units."""
        return solver.left_out(log_lam)

    def log_lam_range(self, posed: Posed) -> Array:
        """For each lam, in two rows, the solver's logs between which the fit changes."""
        raise NotImplementedError

    # Quicker ways to the same fit.

    def fit_in_stages(self, data: Data, smoothness: Smoothness) -> Fit | None:
        """One least-squares fit by stages that compile apart, or None if it needs one program."""
        return None

    def can_share(self, smoothness: Smoothness, objective: Objective | None) -> bool:
        """Whether curves that differ only in y can share any work. In IRLS their weights differ."""
        return objective is None

    def for_like_curves(
        self, sample: Sample, count: int, smoothness: Smoothness, *others: object
    ) -> Shortcut | None:
        """A way to prepare the method for this many curves that differ from one only in y."""
        return None


def no_drift(bend: Array) -> Array:
    """The drift of a step that does not choose lam by Laplace REML."""
    return jnp.zeros(())
