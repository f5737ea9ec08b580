"""The steps of a fit on one basis or on several: the engine of all but the smoothing spline."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.data.arrays import Values
from jaxspline.data.origin import Points
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.method import Method, Posed, Solved, no_drift
from jaxspline.likelihoods.objective import Regression
from jaxspline.selection import newton, search
from jaxspline.selection.choice import Choice
from jaxspline.selection.outcome import Outcome
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.cells import Scattered
from jaxspline.solvers.penalized import Solution
from jaxspline.solvers.spans import Spans
from jaxspline.solvers.terms import Modes, Rows, TermSolver
from jaxspline.solvers.triangle import Design, Triangle
from jaxspline.support.arrays import nan_unless, stop_gradient_unless
from jaxspline.support.batching import Shape
from jaxspline.support.compiling import FEW_NUMBERS, compiled, fetch
from jaxspline.support.float64 import as_precision, nearest_in, widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.terms.model import Terms
from jaxspline.terms.smooth import Smooth

MAX_SIZE = 4096
# A fit takes about as long for any fewer points.
LEAST_LENGTH = 1000


class TermModel(Method):
    """A sum of terms. A subclass gives its bases, and the curve that their coefficients make."""

    basis: Basis
    penalty: Penalty = static()
    # Once it has been set up, and once IRLS has begun.
    terms: Terms | None = None
    design: Design | None = None
    # The lengths of the columns, if they are the axes of a grid.
    grid: Shape = static(default=())

    def _with_axes(self, axes: tuple[Basis, ...]) -> Pytree:
        """Its basis, with these in place of its `axes`."""
        raise NotImplementedError

    def _curve(
        self, solver: TermSolver, posed: Posed, log_lam: Array, solution: Solution, ok: Array
    ) -> tuple[Pytree, object]:
        """The curve and its posterior, from a solution in the user's units."""
        raise NotImplementedError

    def _solution(
        self, solver: TermSolver, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> tuple[Solution, Array]:
        """The solution under any constraints, and a status that says whether it may be used."""
        return solver.solve(log_lam), jnp.int32(Status.OK)

    @property
    def batch_shape(self) -> Shape:
        return self.basis.batch_shape

    @property
    def is_levelled(self) -> bool:
        return constants_are_free(self.axes[0], self.penalty)

    @property
    def ready(self) -> Terms:
        assert self.terms, "the model has not been set up"
        return self.terms

    def footprint(self, points: int) -> int:
        return max(points, self.basis.size**2 // 4)

    def set_up(self) -> Self:
        return (
            self
            if self.terms
            else self._replace(terms=Terms.of(self.axes, self.groups, self.penalty))
        )

    def clean(self, data: Data) -> Sample:
        # x is measured as a query will be, so that both fall on the same side of each knot.
        axes = as_precision(self.axes, self.precision)
        pairs = zip(axes, data.columns, strict=True)
        offsets = [axis.origin.offsets(x, axis._checked()[1]._cycle) for axis, x in pairs]
        return clean(data, offsets, levelled=self.is_levelled)

    def for_irls(self, sample: Sample) -> Self:
        return self._replace(design=self._design(sample))

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        smooths = self.ready.smooths
        has_penalty = jnp.stack([own.has_penalty for own in smooths]) | smoothness.unpenalized()
        strays = self.fault_at(sample.columns, sample.present)
        status = first_fault(
            (sample.status != 0, sample.status),
            (~jnp.stack([own.in_order for own in smooths]).all(), Status.BAD_KNOTS),
            (~has_penalty.all(), Status.REPEATED_KNOTS),
            (strays != 0, strays),
            (fault != 0, fault),
        )
        log_unit = self.log_unit(sample)
        safe, sample = stop_gradient_unless(status == 0, (self, sample))
        return Posed(safe, sample, sample.totals(), log_unit, status)

    def log_unit(self, sample: Sample) -> Array:
        """The user's log lam less the solver's."""
        log_unit = self.ready.measures().log_unit + jnp.log(sample.units.weight_scale)
        return log_unit if self._has_several_lams else log_unit[0]

    def rows(self, sample: Sample) -> Rows:
        return Rows(self.design or self._design(sample), sample.response)

    def solver(self, sample: Sample) -> TermSolver:
        rows = self.rows(sample)
        return self._solver(rows.reduce(sample.given.like), sample.n).on_rows(rows, self.ready)

    def profiler(self, solver: TermSolver, criterion: str) -> Modes:
        return solver.modes()

    def choose(
        self, solver: TermSolver, posed: Posed, smoothness: Smoothness
    ) -> tuple[TermSolver, Choice]:
        modes, criterion = None, stop_gradient(smoothness.criterion(posed.totals.units))
        before = smoothness.before(posed.log_unit)
        if self._has_several_lams:
            choice = newton.choose(criterion, solver.system, before and before.log_lam)
        else:
            modes = self.profiler(solver, smoothness.rule)
            choice = search.choose(modes, criterion, criterion.noise is not None, before)
        choice = smoothness.unless_held(choice, posed.log_unit)
        return solver.at(choice.log_lam, modes), choice

    def finish(
        self, solver: TermSolver, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> Solved:
        solution, fault = self._solution(solver, posed, smoothness, log_lam)
        summary, units = solution.summary, posed.totals.units
        coef = solution.coef * units.y_scale
        finite = (abs(coef) <= float(np.finfo(self.precision).max)).all()
        status = first_fault((posed.status != 0, posed.status), (fault != 0, fault))
        status = smoothness.final_status(status, solver.sizes, finite)
        shown = solution._replace(coef=nan_unless(status == 0, coef))
        # REML takes the free curves to be plain powers of x.
        is_free = (solver.system.stiffness == 0).all(axis=0) & ~solver.system.aliased
        in_powers = 2 * jnp.where(is_free, self.ready.log_sizes(), 0).sum()
        outcome = Outcome(
            *self._curve(solver, posed, log_lam, shown, status == 0),
            summary._replace(log_det=summary.log_det + in_powers),
            solver.sizes,
            posed.totals,
            smoothness.reported(log_lam, posed.log_unit),
            status,
        )

        def at_observations() -> Regression:
            best = solver.solve(log_lam)  # lam is chosen as if there were no constraint
            assert solver.rows
            assert best.summary.by_lam
            design, weights = solver.rows.design, solver.rows.response.scaled()[1]

            def drift(bend: Array) -> Array:
                pull = jnp.where(weights > 0, weights * bend, 0) * units.y_scale
                pull *= design.variance(best.covariance_root)
                moves = jax.vmap(design.values, 1)(best.motion)
                return (moves * pull[None, :]).sum(axis=1).reshape(log_lam.shape)

            fitted = units.level.add_to(design.values(coef))
            own = drift if smoothness.needs_drift else no_drift
            return Regression(fitted, summary.df, best.summary.by_lam[1], own)

        return outcome, at_observations

    def with_knots(self, knots: Sequence[Array]) -> Self:
        """They are rounded as a result's are, but stay in float64, where no gradient overflows."""

        def moved(axis: Basis, offsets: Array) -> Basis:
            origin = jax.tree.map(lambda a: jnp.broadcast_to(a, offsets.shape[:-1]), axis.origin)
            offsets = nearest_in(widened(offsets), self.precision)
            return widened(axis._replace(offsets=offsets, origin=origin))

        axes = tuple(map(moved, self.axes, knots, strict=True))
        return self._replace(basis=self._with_axes(axes), terms=None)

    def locate(self, columns: Sequence[Values], dtype: np.dtype) -> tuple[Points, ...]:
        pairs = zip(self.axes, columns, strict=True)
        return tuple(axis._points(x, dtype, "x_val") for axis, x in pairs)

    def offsets(self, columns: Sequence[Points]) -> tuple[Array, ...]:
        pairs = zip(widened(self.axes), columns, strict=True)
        return tuple(axis.origin.offsets(x, axis._cycle) for axis, x in pairs)

    def fault_at(self, columns: Sequence[Array], present: Array) -> Array:
        pairs = zip(self.ready.smooths, columns, strict=True)
        return first_fault(*(_strays(smooth, x, present) for smooth, x in pairs))

    def values(self, outcome: Outcome, columns: Sequence[Array]) -> Array:
        return self.ready.lookups().values(outcome.curve.working, columns)

    def log_lam_range(self, posed: Posed) -> Array:
        """About the balance, at which data and penalty weigh the same on a typical coefficient."""
        in_term = np.repeat(self.ready.lookups().sizes, self.groups).astype(float)
        balance = jnp.log(posed.sample.weights.astype(float).sum() / in_term)
        balance -= self.ready.measures().log_typical
        smoothest = 2 * self.penalty.order * np.log([axis.size for axis in self.axes])
        return jnp.stack([balance - 10, balance + smoothest + 6])

    def fit_in_stages(self, data: Data, smoothness: Smoothness) -> Fit | None:
        """The last stage does not see the rows, so it is compiled once for any number of them."""
        if smoothness.rule == "loocv" or not self.is_linear:
            return None
        conclude = _optimised if smoothness.given or self._has_several_lams else _brief
        fit = conclude(self, *_reduce(self, data, smoothness.as_given()), smoothness)
        # Without the rows that status is only a suspicion.
        return None if fetch(fit.code) == Status.SWINGS_TOO_WIDE else fit

    @property
    def _has_several_lams(self) -> bool:
        """If not, lam is a plain number."""
        return len(self.axes) > 1

    def _design(self, sample: Sample) -> Design:
        if not self._has_several_lams:
            return Spans.of(self.ready.smooths[0].lookup, sample.given.columns[0], sample.present)
        return Scattered.of(self.ready.lookups(), sample.columns, sample.along_axes(self.grid))

    def _solver(self, triangle: Triangle, n: Array) -> TermSolver:
        return TermSolver.of(triangle, self.ready, n, self.precision)


def constants_are_free(basis: Basis | None, penalty: Penalty) -> bool:
    """Whether adding a constant to y only adds it to the curve."""
    vanishes = basis is not None and basis.extrapolate == "zero"
    return penalty.order > 0 and not vanishes


def _strays(smooth: Smooth, x: Array, present: Array) -> tuple[Array | bool, Status]:
    """Whether any x lies where the basis is undefined."""
    if smooth.basis.extrapolate != "nan":
        return False, Status.OK
    fault = Status.UNKNOWN_CATEGORY if smooth.basis._only_at_knots else Status.OUTSIDE_KNOTS
    return (present & ~smooth.lookup.at(x, 0)[2]).any(), fault


@compiled
def _reduce(model: TermModel, data: Data, smoothness: Smoothness) -> tuple[Triangle, Posed]:
    posed = model.pose(model.clean(data), widened(smoothness), smoothness.lam_status())
    return model.rows(posed.sample).reduce(), posed._replace(method=None, sample=None)  # type: ignore[arg-type]


def _conclude(model: TermModel, triangle: Triangle, posed: Posed, smoothness: Smoothness) -> Fit:
    solver = model._solver(triangle, posed.totals.n)
    return model.result(model.conclude(solver, posed, widened(smoothness))[0])


_optimised = compiled(_conclude)
# In the search for one lam the decomposition takes most of the time, so optimising gains little.
_brief = compiled(_conclude, brief_up_to=16 * FEW_NUMBERS)
