"""A model of several columns: an intercept, and terms that are centred over the data."""

from collections.abc import Sequence
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.lookups import by_term
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import AdditiveBasis
from jaxspline.data.sample import Sample
from jaxspline.fitters.additive_fit import AdditiveFit, TermPosterior
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.method import Posed
from jaxspline.fitters.term_model import TermModel
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.solvers.penalized import Solution
from jaxspline.solvers.terms import TermSolver
from jaxspline.solvers.triangle import Triangle
from jaxspline.support.arrays import matmul, nan_unless, safe_divide


class Additive(TermModel):
    """The model of `additive_model`, `surface_spline` and `grid_spline`."""

    basis: AdditiveBasis  # type: ignore[assignment]
    # In IRLS these stay as the user's own weights make them: the mean of each function over the
    # data, and the unknowns that are aliased.
    means: Array | None = None
    aliased: Array | None = None
    result_type: ClassVar[type[Fit]] = AdditiveFit

    def footprint(self, points: int) -> int:
        return max(points, self.basis.size**2)

    def for_irls(self, sample: Sample) -> Self:
        ready = super().for_irls(sample)
        solver = ready.solver(sample)
        return ready._replace(means=self._means(solver), aliased=solver.system.aliased)

    def result(
        self, outcome: Outcome, scores: Scores | None = None, family: str = "gaussian"
    ) -> Fit:
        smooth = np.array([axis._takes_penalty for axis in self.basis.axes])
        log_lam = jnp.where(smooth, outcome.log_lam.reshape(-1), jnp.inf)
        return super().result(outcome._replace(log_lam=log_lam), scores, family)

    @property
    def axes(self) -> Sequence[Basis]:
        return self.basis.axes

    @property
    def groups(self) -> tuple[int, ...]:
        return self.basis.groups

    def _with_axes(self, axes: tuple[Basis, ...]) -> AdditiveBasis:
        return self.basis._replace(axes=axes)

    def _solver(self, triangle: Triangle, n: Array) -> TermSolver:
        return TermSolver.of(triangle, self.ready, n, self.precision, self.aliased)

    def _means(self, solver: TermSolver) -> Array:
        """The first term's functions add up to one, so the Gram matrix holds every mean."""
        factor, first = solver.triangle.factor, self.basis._term_sizes()[0]
        totals = matmul(factor[:, :first].sum(axis=1), factor)
        if solver.change:
            totals += solver.change.gram[:, :first].sum(axis=1)
        return safe_divide(totals, totals[:first].sum())

    def _curve(
        self, solver: TermSolver, posed: Posed, log_lam: Array, solution: Solution, ok: Array
    ) -> tuple[Surface, TermPosterior]:
        sizes, means = self.basis._term_sizes(), self.means
        means = self._means(solver) if means is None else means
        term_df = jnp.stack([own.sum() for own in by_term(sizes, solution.unknown_df)])
        term_df -= jnp.eye(len(sizes))[0]  # the intercept belongs to no term
        # Nothing is known of a level that no observation has.
        terms = by_term(self.basis.groups, self.basis.axes)
        unknown = (means == 0) & np.repeat([axes[0]._only_at_knots for axes in terms], sizes)
        coef, level = nan_unless(~unknown, solution.coef), posed.totals.units.level
        surface = Surface._assemble(basis=self.basis, working=coef, level=level)
        return surface, TermPosterior(*nan_unless(ok, (solution.covariance_root, term_df)), means)
