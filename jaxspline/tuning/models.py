"""What is tuned: a penalized fit on a basis, or the smoothing spline.

Each can be fitted without the held-out observations and then predict them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.data.arrays import Values
from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Sample
from jaxspline.fitters.on_basis import OnBasis
from jaxspline.fitters.sites import from_sites, x_unit
from jaxspline.fitters.smoothing import Smoothing
from jaxspline.polynomial.pieces import evaluate
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.solvers.spans import Folds, Spans
from jaxspline.solvers.terms import Rows, TermSolver, motion_of
from jaxspline.solvers.triangle import Moments, Triangle
from jaxspline.support.float64 import as_precision, widened
from jaxspline.tuning.held_out import HeldOut


class Trial(NamedTuple):
    """All the work that does not depend on lam, done once."""

    # From the solver's log lam to a prediction of each held-out observation.
    predict: Callable[[Array], Array]
    # The range of log lam over which the curve changes.
    lowest: Array
    highest: Array


class TunedBasis(OnBasis):
    @property
    def origin(self) -> Origin:
        return self.basis.origin

    @property
    def knots(self) -> Array:
        return self.ready.smooths[0].basis.offsets

    def points(self, x: Values, dtype: np.dtype) -> Points:
        return self.basis._points(x, dtype, "x_val")

    def place(self, points: Points) -> Array:
        basis = self.ready.smooths[0].basis
        return basis.origin.offsets(points, basis._cycle)

    def with_knots(self, offsets: Array) -> TunedBasis:
        basis = as_precision(self.basis._replace(offsets=offsets), self.precision)
        return self._replace(basis=basis, terms=None)

    def undefined_at(self, x: Array) -> Array | bool:
        outside = (x < self.knots[0]) | (x > self.knots[-1])
        return self.basis.extrapolate == "nan" and outside.any()

    def trial(self, sample: Sample, held_out: HeldOut, count: int) -> Trial:
        terms = self.set_up().ready
        lookup, size = terms.smooths[0].lookup, self.basis.size
        design = Spans.of(lookup, sample.given.columns[0], sample.present)
        folds = None if held_out.fold is None else Folds(held_out.fold, count)
        rows, moved = Rows(design, sample.response), motion_of(terms)

        def solver_of(triangle: Triangle, change: Moments) -> TermSolver:
            return TermSolver.of(triangle, terms, sample.n, self.precision)._replace(change=change)

        def curve(solver: TermSolver, log_lam: Array) -> Array:
            return lookup.combine(solver._replace(moved=moved).solve(log_lam).coef)

        reduced = rows.reduce(sample.given.like, folds), rows.change(size, folds)
        solvers = (jax.vmap(solver_of) if folds else solver_of)(*reduced)

        def predict(log_lam: Array) -> Array:
            if folds is None:
                at = Spans.of(lookup, held_out.x, held_out.weights.astype(bool)).place()
                return horner_by_piece(curve(solvers, log_lam), *at)
            curves, (piece, t) = jax.vmap(curve, (0, None))(solvers, log_lam), design.place()
            own_curve = piece + curves.shape[1] * folds.fold
            return horner_by_piece(curves.reshape(-1, curves.shape[-1]), own_curve, t)

        log_balance = solvers.system.log_balance.mean()
        smoothest = 2 * self.penalty.order * math.log(size)
        return Trial(predict, log_balance - 10, log_balance + smoothest + 8)


class TunedSmoothing(Smoothing):
    @property
    def knots(self) -> Array:
        """None of them are learned."""
        return jnp.zeros(0)

    def points(self, x: Values, dtype: np.dtype) -> Points:
        return self.origin.locate(x, dtype, "x_val")

    def place(self, points: Points) -> Array:
        return widened(self.origin).offsets(points)

    def with_knots(self, offsets: Array) -> TunedSmoothing:
        return self

    def undefined_at(self, x: Array) -> bool:
        return False

    def trial(self, sample: Sample, held_out: HeldOut, count: int) -> Trial:
        solver = self.solver(sample)

        def predict(log_lam: Array) -> Array:
            def without(fold: Array) -> Array:
                weights = jnp.where(
                    held_out.fold == fold, jnp.zeros_like(sample.weights), sample.weights
                )
                rest = solver._replace(sites=solver.sites._replace(weights=weights))
                return jnp.where(held_out.fold == fold, rest.solve(log_lam).cubics[:, 0], 0)

            if held_out.fold is None:
                unit = x_unit(sample.lo, sample.hi)
                pieces = from_sites(sample.x, solver.solve(log_lam).cubics, unit)
                return evaluate(pieces.expanded(), held_out.x)
            return lax.map(without, jnp.arange(count, dtype=jnp.int32)).sum(axis=0)

        return Trial(predict, solver.log_roughest, solver.log_flattest())


Model = TunedBasis | TunedSmoothing
