"""The steps of a fit on a basis."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline, check_basis
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitting.method import Method, Posed
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.polynomial.pieces import place
from jaxspline.polynomial.powers import differentiate
from jaxspline.solvers import shapes
from jaxspline.solvers.local_fits import RowStream
from jaxspline.solvers.on_basis import BasisSolver
from jaxspline.solvers.summary import Summary
from jaxspline.solvers.variance import Variance
from jaxspline.support.arrays import (
    frozen,
    frozen_unless,
    nan_unless,
    only_if,
    take,
)
from jaxspline.support.batching import Shape
from jaxspline.support.exporting import exportable
from jaxspline.support.pytree import static
from jaxspline.support.status import Status, first_fault

MAX_SIZE = 4096
# A fit takes about as long for any fewer points.
LEAST_LENGTH = 1000


def read_penalty(penalty: str, order: int, basis: Basis | None, lam: Any) -> Penalty:
    """At lam = 0 the penalty only bridges empty spans, which differences can always do."""
    measure = Penalty.checked(penalty, order, None)
    if basis is None or measure.order <= check_basis(basis).degree:
        return measure
    unpenalized = isinstance(lam, numbers.Real) and lam == 0
    return Penalty.checked("difference" if unpenalized else penalty, order, basis)


def data_for(basis: Basis, observations: Observations, centring: Centring) -> Data:
    if basis.size > MAX_SIZE:
        raise ValueError(
            f"basis has {basis.size} functions, and a fit takes at most {MAX_SIZE}, since its time "
            "grows with the cube of that number. Use fewer knots, or js.smoothing_spline."
        )
    dtype = observations.precision(basis.offsets)
    return observations.to_data([basis._points(observations.x, dtype)], dtype, centring)


def centring_for(basis: Basis | None, penalty: Penalty, otherwise: Centring = "used") -> Centring:
    """y may have an origin only if adding it back to the curve changes nothing."""
    return otherwise if constants_are_free(basis, penalty) else "zero"


def constants_are_free(basis: Basis | None, penalty: Penalty) -> bool:
    vanishes = basis is not None and basis.extrapolate == "zero"
    return penalty.order > 0 and not vanishes


class OnBasis(Method):
    basis: Basis
    penalty: Penalty = static()
    shape: str | None = static(default=None)

    @property
    def batch_shape(self) -> Shape:
        return self.basis.batch_shape

    def footprint(self, points: int) -> int:
        return max(points, self.basis.size**2 // 4)

    @property
    def is_linear(self) -> bool:
        return self.shape is None

    def clean(self, data: Data) -> Sample:
        basis = self.basis._checked()[1]
        x = basis.origin.offsets(data.x, basis._cycle)
        return clean(data, [x], levelled=constants_are_free(basis, self.penalty))

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        penalty, (valid_knots, basis) = self.penalty, self.basis._checked()
        outside = (sample.lo < basis.offsets[0]) | (sample.hi > basis.offsets[-1])
        status = first_fault(
            (sample.status != 0, sample.status),
            (~valid_knots, Status.BAD_KNOTS),
            (~penalty.exists(basis) & ~smoothness.unpenalized(), Status.REPEATED_KNOTS),
            (outside & (basis.extrapolate == "nan"), Status.OUTSIDE_KNOTS),
            (
                self.shape is not None and ~shapes.can_take(basis, self.shape),
                Status.KNOTS_FORBID_SHAPE,
            ),
            (fault != 0, fault),
        )
        log_unit = penalty.log_units(basis)[0] + jnp.log(sample.units.weight_scale)
        safe, sample = frozen_unless(status == 0, (self._replace(basis=basis), sample))
        return Posed(safe, sample, log_unit, status)

    def solver(self, sample: Sample) -> BasisSolver:
        return BasisSolver.of(self.basis, self.penalty, RowStream.of(sample), sample.n)

    def scout(self, solver: BasisSolver, criterion: str) -> BasisSolver:
        return solver.scout()

    def finish(
        self, posed: Posed, solver: BasisSolver, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Outcome:
        sample, status = posed.sample, posed.status
        coef, covariance_root, summary = solver.solve_after(scout, log_lam)
        if self.shape:
            coef, summary, converged = self._shaped(posed, solver, log_lam, coef, summary)
            status = first_fault((status != 0, status), (~converged, Status.NOT_CONVERGED))
        if smoothness.given:  # no criterion chooses such a curve
            swamped = solver.is_swamped(coef, summary.rss)
            status = first_fault((status != 0, status), (swamped, Status.SWINGS_TOO_WIDE))
        coef *= sample.units.y_scale
        status = smoothness.final_status(status, solver.sizes, jnp.isfinite(coef).all())
        coef, covariance_root = nan_unless(status == 0, (coef, covariance_root))
        log_scale = 2 * self.penalty.log_units(posed.method.basis)[1]
        return Outcome(
            assemble_spline(self.basis, coef, sample.units.level),
            CoefficientPosterior(covariance_root, solver.system.unbounded_variance(log_lam)),
            summary._replace(log_det=summary.log_det + log_scale),
            solver.sizes,
            sample,
            smoothness.reported(log_lam, posed.log_unit),
            status,
        )

    def _shaped(
        self, posed: Posed, solver: BasisSolver, log_lam: Array, coef: Array, summary: Summary
    ) -> tuple[Array, Summary, Array]:
        assert self.shape
        basis, shape, units = posed.method.basis, self.shape, posed.sample.units
        level = (units.level.high + units.level.low) / units.y_scale

        def constrained() -> tuple[Array, Summary, Array]:
            penalty = self.penalty.for_fit(basis)[0]
            shaped = shapes.impose(basis, shape, solver.system, penalty, log_lam, level)
            return shaped.coef, solver.summary_of(*shaped[:2], summary), shaped.converged

        broken = ~shapes.holds(*frozen((basis,)), shape, *frozen((coef, level)))
        return only_if(broken, constrained, (coef, summary, jnp.asarray(True)))


@exportable
class CoefficientPosterior(NamedTuple):
    covariance_root: Array
    # A variance above this is infinite.
    limit: Array

    def variance(self, curve: Spline, x: Array, deriv: int) -> tuple[Array, Array]:
        valid_knots, basis = curve.basis._checked()
        ok = valid_knots & jnp.isfinite(self.covariance_root).all()
        frame = basis._frame()
        piece, t, valid = place(basis.offsets, frame, ok & basis._defined(), x, basis.periodic)
        live = basis._live(frame)
        live = live._replace(polynomials=differentiate(live.polynomials, deriv))
        variance = Variance.of(live.combine(jnp.where(ok, self.covariance_root, 0)))(piece, t)
        variance = jnp.where(variance > self.limit, jnp.inf, variance)
        return nan_unless(valid, variance), take(frame.scale, piece)
