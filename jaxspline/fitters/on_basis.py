"""A curve on one basis: the model of a single term, which may also have a shape."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline, check_basis
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.sample import Data, Sample
from jaxspline.fitters.method import Posed
from jaxspline.fitters.term_model import MAX_SIZE, TermModel, constants_are_free
from jaxspline.polynomial.powers import differentiate
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers import shapes
from jaxspline.solvers.penalized import Solution, log_smallest
from jaxspline.solvers.terms import TermSolver
from jaxspline.solvers.variance import variance_at
from jaxspline.support.arrays import matmul, nan_unless, only_if, take
from jaxspline.support.exporting import exportable
from jaxspline.support.float64 import as_precision
from jaxspline.support.pytree import static
from jaxspline.support.status import Status, first_fault


def read_penalty(penalty: str, order: int, basis: Basis | None, lam: object) -> Penalty:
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


@exportable
class CoefficientPosterior(NamedTuple):
    """The covariance of a curve's coefficients is `covariance_root @ covariance_root.T`."""

    covariance_root: Array
    # A variance above this is infinite.
    limit: Array

    @staticmethod
    def of(root: Array, solver: TermSolver, log_lam: Array, precision: str) -> CoefficientPosterior:
        """Near lam = 0, what the data leave free has a variance that is all but infinite.

        It is shrunk until its rounding error cannot swamp the variance at the data.
        """
        system, rounding = solver.system, float(np.finfo(precision).eps)
        factor, log_lam = solver.triangle.factor, stop_gradient(log_lam)
        log_small = system.log_balance[0] + log_smallest(precision)
        small = (log_lam < log_small) & (system.sizes.rank < factor.shape[1])
        unseen = small & ((matmul(factor, root) ** 2).sum(axis=0) < rounding)
        shrunk = jnp.exp((jnp.log(system.lams(log_lam)[0]) - log_small) / 2)
        limit = jnp.where(small, jnp.exp(-system.log_weight) / rounding, jnp.inf)
        return CoefficientPosterior(root * jnp.where(unseen, shrunk, 1)[None, :], limit)

    def variance(self, curve: Spline, x: Array, deriv: int) -> tuple[Array, Array]:
        lookup, ok = curve.basis._lookup(), jnp.isfinite(self.covariance_root).all()
        piece, t, valid = lookup.place(x, deriv)
        lookup = lookup._replace(polynomials=differentiate(lookup.polynomials, deriv))
        variance = variance_at(lookup.combine(jnp.where(ok, self.covariance_root, 0)), piece, t)
        variance = jnp.where(variance > self.limit, jnp.inf, variance)
        return nan_unless(valid & ok, variance), take(lookup.frame.scale, piece)


class OnBasis(TermModel):
    """The model of `penalized_spline` and `regression_spline`."""

    shape: str | None = static(default=None)

    @property
    def is_linear(self) -> bool:
        return self.shape is None

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        if self.shape:
            allowed = shapes.can_take(self.ready.smooths[0].basis, self.shape)
            fault = first_fault((~allowed, Status.KNOTS_FORBID_SHAPE), (fault != 0, fault))
        return super().pose(sample, smoothness, fault)

    @property
    def axes(self) -> Sequence[Basis]:
        return (self.basis,)

    @property
    def groups(self) -> tuple[int, ...]:
        return (1,)

    def _with_axes(self, axes: tuple[Basis, ...]) -> Basis:
        return axes[0]

    def _curve(
        self, solver: TermSolver, posed: Posed, log_lam: Array, solution: Solution, ok: Array
    ) -> tuple[Spline, object]:
        root = nan_unless(ok, solution.covariance_root)
        posterior = CoefficientPosterior.of(root, solver, log_lam, self.precision)
        return assemble_spline(self.basis, solution.coef, posed.totals.units.level), posterior

    def _solution(
        self, solver: TermSolver, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> tuple[Solution, Array]:
        solution, converged = solver.solve(log_lam), jnp.asarray(True)
        if self.shape:
            free = solution.covariance_root
            solution, converged = self._shaped(solver, posed, log_lam, solution)
            # Which constraints bind is itself chance, so the default's covariance is midway
            # between those with all of them and with none.
            both = jnp.c_[solution.covariance_root, free] * 0.5**0.5
            solution = solution._replace(covariance_root=both if smoothness.guarded else free)
        # No criterion chooses a curve that is swamped.
        swamped = smoothness.given and self._is_swamped(*stop_gradient((posed, solution)))
        return solution, first_fault(
            (~converged, Status.NOT_CONVERGED), (swamped, Status.SWINGS_TOO_WIDE)
        )

    def _shaped(
        self, solver: TermSolver, posed: Posed, log_lam: Array, best: Solution
    ) -> tuple[Solution, Array]:
        """A curve that the shape keeps from the best retains the REML score of the best."""
        assert self.shape
        (smooth,), shape, units = self.ready.smooths, self.shape, posed.totals.units
        level = (units.level.high + units.level.low) / units.y_scale

        def constrained() -> tuple[Solution, Array]:
            coef, root, rss, df, converged = shapes.impose(smooth, shape, solver, log_lam, level)
            old, n = best.summary, posed.totals.n
            penalty = old.rss + old.penalty - rss
            summary = old._replace(rss=rss, penalty=penalty, df=df, residual_df=n - df)
            return best._replace(coef=coef, covariance_root=root, summary=summary), converged

        broken = ~shapes.holds(
            stop_gradient(smooth.basis), shape, *stop_gradient((best.coef, level))
        )
        return only_if(broken, constrained, (best, jnp.asarray(True)))

    def _is_swamped(self, posed: Posed, solution: Solution) -> Array:
        """Whether the curve swings so wide that rounding leaves it far from what its rss says."""
        sample, coef = posed.sample, solution.coef
        wide = abs(coef).max() > min(1e-3 / float(np.finfo(self.precision).eps), 1e7)
        if sample is None:  # in `fit_in_stages`, which then asks again with the rows
            return wide

        def measured() -> Array:
            narrow = as_precision((stop_gradient(self.basis), coef, sample.x), self.precision)
            fitted = assemble_spline(*narrow[:2])._at(narrow[2], 0).astype(float)
            y, weights = sample.response.scaled()
            rss = jnp.where(weights > 0, weights * (y - fitted) ** 2, 0).sum()
            return rss > 1.05 * solution.summary.rss + 1e-4 * weights.sum()

        return only_if(wide, measured, jnp.asarray(False))
