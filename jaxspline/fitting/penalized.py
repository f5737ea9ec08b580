"""`penalized_spline`: least squares on a basis, with a roughness penalty."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline, check_basis
from jaxspline.fitting.data import Columns, Data, Sample, clean
from jaxspline.fitting.default_basis import default_basis
from jaxspline.fitting.fit import Fit, Outcome
from jaxspline.fitting.method import Method, Posed
from jaxspline.fitting.options import fit_curves, origin_for, per_exposure, read_objective
from jaxspline.fitting.parts import fit_in_parts
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.polynomial.pieces import place
from jaxspline.polynomial.powers import differentiate
from jaxspline.solvers import shapes
from jaxspline.solvers.on_basis import BasisSolver
from jaxspline.solvers.variance import Variance
from jaxspline.support.arrays import (
    frozen_unless,
    nan_unless,
    take,
)
from jaxspline.support.batching import Shape
from jaxspline.support.checks import one_of
from jaxspline.support.host import ArrayLike
from jaxspline.support.pytree import static
from jaxspline.support.status import Status, first_fault

MAX_SIZE = 4096


def penalized_spline(
    x: ArrayLike,
    y: ArrayLike,
    basis: Basis | None = None,
    *,
    lam: ArrayLike | str | None = None,
    df: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    penalty: str = "derivative",
    order: int = 2,
    joint_lam: bool = False,
    loss: Any = "squared",
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    shape: str | None = None,
) -> Fit:
    """Fit the curve f in a basis that minimises `sum(w * (y - f(x))**2) + lam * roughness(f)`.

    Args:
        x, y: observations on the last axis, in any order. Leading axes make a batch of curves.
            A NaN marks its row as absent.
        basis: by default, cubic B-splines with 36 interior knots, at the quantiles of x (evenly
            spaced for the difference penalty).
        lam: a number from 0 to inf in the data's own units, or the criterion that chooses it for
            each curve: "reml" (the default), "gcv" or "loocv".
        df: the effective degrees of freedom, in place of lam.
        weights: the w above, never squared. Zero marks a row as absent.
        penalty: "derivative" for the integral of the squared `order`-th derivative over the
            knots' range, or "difference" for the sum of squared differences of the coefficients.
        order: of the derivative or the differences.
        joint_lam: choose one lam for the whole batch, by the sum of the curves' criteria or by
            their mean df.
        loss: "squared"; "robust", which gives outliers less weight and far ones none;
            `js.Quantile(q)`; or `js.Asymmetric(p)`. `fit.weights` shows each point's final weight.
        family: "gaussian"; "poisson" for counts, when f is the log rate; or "binomial" for
            successes, when f is the log odds. The deviance then takes the squared error's place.
        offset: for counts, the log of each one's exposure.
        trials: for successes, the number of trials; 1 by default.
        shape: "increasing", "decreasing", "convex", "concave" or "nonnegative", which then holds
            exactly between the end knots. lam and `se` are found as if there were no shape.

    >>> x = np.linspace(0, 1, 50)
    >>> fit = js.penalized_spline(x, np.sin(6 * x), df=8)
    >>> round(float(fit.df), 2), round(float(fit(0.5)), 2)
    (8.0, 0.14)
    """
    columns = per_exposure(Columns.read(x, y, weights), family, offset, trials)
    measure = read_penalty(penalty, order, basis, lam)
    dtype = columns.precision(None if basis is None else basis.offsets)
    smoothness = Smoothness.read(lam, df, dtype, joint_lam)
    objective = read_objective(loss, family, smoothness)
    if shape is not None:
        _check_shape(one_of(shape, "shape", shapes.SHAPES), basis, family)

    def fit(columns: Columns, smoothness: Smoothness, basis: Basis | None) -> Fit:
        levelled = _constants_are_free(basis, measure, shape)
        if basis is None:
            origin, data = columns.with_own_origin(levelled=levelled)
            basis = default_basis(origin, data, measure)
        else:
            data = data_for(basis, measure, columns, shape)
        data = origin_for(objective, columns, data, levelled)
        return fit_curves(OnBasis(basis, measure, shape), data, smoothness, objective)

    return fit_in_parts(
        fit, columns, smoothness, basis, whole=bool(objective and objective.batch_shape)
    )


def _check_shape(shape: str, basis: Basis | None, family: str) -> None:
    order = shapes.SHAPES[shape][0]
    if not order and family != "gaussian":
        raise ValueError(f'shape="{shape}" cannot go with family="{family}", whose mean is so.')
    if basis is None:
        return
    if order and basis.periodic:
        raise ValueError(f'shape="{shape}" cannot go with a periodic basis.')
    if order > basis.degree + 1:
        raise ValueError(f'shape="{shape}" needs a basis of degree 1 or more.')
    if basis.size > shapes.MAX_SIZE:
        raise ValueError(
            f"basis has {basis.size} functions, and a fit with a shape takes at most "
            f"{shapes.MAX_SIZE}. Use fewer knots."
        )


def read_penalty(penalty: str, order: int, basis: Basis | None, lam: Any) -> Penalty:
    """At lam = 0 the penalty only bridges empty spans, which differences can always do."""
    measure = Penalty.checked(penalty, order, None)
    if basis is None or measure.order <= check_basis(basis).degree:
        return measure
    unpenalized = isinstance(lam, numbers.Real) and lam == 0
    return Penalty.checked("difference" if unpenalized else penalty, order, basis)


def data_for(basis: Basis, penalty: Penalty, columns: Columns, shape: str | None = None) -> Data:
    if basis.size > MAX_SIZE:
        raise ValueError(
            f"basis has {basis.size} functions, and a fit takes at most {MAX_SIZE}, since its time "
            "grows with the cube of that number. Use fewer knots, or js.smoothing_spline."
        )
    dtype = columns.precision(basis.offsets)
    x = basis._points(columns.x, dtype)
    return columns.to_data(x, dtype, levelled=_constants_are_free(basis, penalty, shape))


def _constants_are_free(basis: Basis | None, penalty: Penalty, shape: str | None) -> bool:
    vanishes = basis is not None and basis.extrapolate == "zero"
    return penalty.order > 0 and not vanishes and shape != "nonnegative"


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

    def _clean(self, data: Data) -> Sample:
        basis = self.basis._checked()[1]
        levelled = _constants_are_free(basis, self.penalty, self.shape)
        return clean(data, basis.origin, levelled=levelled, cycle=basis._cycle)

    def for_rounds(self, data: Data) -> tuple[Method, Sample]:
        return self, self._clean(data)

    def pose(self, data: Data, smoothness: Smoothness, fault: Array) -> Posed:
        penalty, (valid_knots, basis) = self.penalty, self.basis._checked()
        sample = self._clean(data)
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
        return BasisSolver.of(self.basis, self.penalty, sample.raw, sample.n)

    def scout(self, solver: BasisSolver, criterion: str) -> BasisSolver:
        return solver.scout()

    def finish(
        self, posed: Posed, solver: BasisSolver, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Outcome:
        sample, status = posed.sample, posed.status
        coef, covariance_root, summary = solver.solve_after(scout, log_lam)
        if self.shape:
            shaped = shapes.impose(posed.method.basis, self.shape, coef, covariance_root)
            coef, summary = shaped.coef, solver.summary_of(*shaped[:2], summary)
            status = first_fault((status != 0, status), (~shaped.converged, Status.NOT_CONVERGED))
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
