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
from jaxspline.fitting.on_basis import OnBasis
from jaxspline.fitting.sites import from_sites, x_unit
from jaxspline.fitting.smoothing import Smoothing
from jaxspline.polynomial.pieces import evaluate
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.polynomial.spans import coordinate
from jaxspline.solvers.local_fits import RowStream
from jaxspline.solvers.on_basis import Layout
from jaxspline.solvers.penalized import solve
from jaxspline.support.arrays import frozen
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
        return self.basis.offsets

    def points(self, x: Values, dtype: np.dtype) -> Points:
        return self.basis._points(x, dtype, "x_val")

    def place(self, points: Points) -> Array:
        return self.origin.offsets(points, self.basis._cycle)

    def with_knots(self, offsets: Array) -> "TunedBasis":
        return self._replace(basis=self.basis._replace(offsets=offsets))

    def undefined_at(self, x: Array) -> Array | bool:
        outside = (x < self.knots[0]) | (x > self.knots[-1])
        return self.basis.extrapolate == "nan" and outside.any()

    def trial(self, sample: Sample, held_out: HeldOut, folds: int) -> Trial:
        basis, fold = self.basis, held_out.fold
        layout = Layout.of(basis, RowStream.of(sample)._replace(fold=fold), folds)
        systems = layout.systems(basis, self.penalty)[0]

        def predict(log_lam: Array) -> Array:
            if fold is None:
                return evaluate(basis._curve(solve(systems, log_lam).coef), held_out.x)
            curves = jax.vmap(lambda one: layout.live.combine(solve(one, log_lam).coef))(systems)
            piece = layout.data.piece.astype(jnp.int32)
            t = coordinate(layout.centres.frame, piece, layout.data.x)
            t = jnp.where(sample.present, t, 0)
            own_curve = piece + curves.shape[1] * fold
            return horner_by_piece(curves.reshape(-1, curves.shape[-1]), own_curve, t)

        log_balance = frozen(jnp.mean(systems.log_balance))
        smoothest = 2 * self.penalty.order * math.log(basis.size)
        return Trial(predict, log_balance - 10, log_balance + smoothest + 8)


class TunedSmoothing(Smoothing):
    @property
    def knots(self) -> Array:
        """None of them are learned."""
        return jnp.zeros(0, self.origin.high.dtype)

    def points(self, x: Values, dtype: np.dtype) -> Points:
        return self.origin.locate(x, dtype, "x_val")

    def place(self, points: Points) -> Array:
        return self.origin.offsets(points)

    def with_knots(self, offsets: Array) -> "TunedSmoothing":
        return self

    def undefined_at(self, x: Array) -> bool:
        return False

    def trial(self, sample: Sample, held_out: HeldOut, folds: int) -> Trial:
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
            return lax.map(without, jnp.arange(folds, dtype=jnp.int32)).sum(axis=0)

        return Trial(predict, solver.log_roughest, solver.log_flattest())


Model = TunedBasis | TunedSmoothing
