"""`smoothing_spline`: the exact cubic smoothing spline."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.arrays import ArrayLike
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.origin import Origin
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.method import Method, Posed
from jaxspline.fitting.options import fit_curves, read_objective
from jaxspline.fitting.outcome import Outcome
from jaxspline.fitting.parts import fit_in_parts
from jaxspline.fitting.response import per_exposure
from jaxspline.fitting.sites import from_sites, gaps_after, sorted_by_x, x_unit
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.polynomial.curve import PiecewisePolynomial, from_pieces
from jaxspline.polynomial.spans import find_piece
from jaxspline.solvers.scouts import Modes, Sweeping
from jaxspline.solvers.smoother import Sites, Smoother
from jaxspline.support.arrays import frozen, frozen_unless, nan_unless, take
from jaxspline.support.batching import Shape
from jaxspline.support.exporting import exportable
from jaxspline.support.groups import Shortcut
from jaxspline.support.sorting import device_order, host_order
from jaxspline.support.status import first_fault

# Finding the modes takes time n**3, which only many short curves repay.
MOST_MODES = 1024


def smoothing_spline(
    x: ArrayLike,
    y: ArrayLike,
    *,
    lam: ArrayLike | str | None = None,
    df: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    joint_lam: bool = False,
    loss: Any = "squared",
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
) -> Fit:
    """Minimise `sum(w * (y - g(x))**2) + lam * integral(g''(t)**2)` over all smooth g.

    The answer is the natural cubic spline with a knot at every distinct x. It interpolates at
    lam = 0, is the least-squares line at lam = inf and goes on in straight lines outside the
    data. Time and memory are O(n).

    Args:
        x, y, lam, df, weights, joint_lam, loss, family, offset, trials: as in `penalized_spline`.
            If epoch times are to pass through your own `jit`, see `Shift`.

    >>> fit = js.smoothing_spline([0, 1, 2], [0, 1, 0], lam=1 / 9)
    >>> [round(value, 3) for value in fit([0, 1, 2]).tolist()]
    [0.167, 0.667, 0.167]
    """
    observations = per_exposure(Observations.read(x, y, weights), family, offset, trials)
    smoothness = Smoothness.read(lam, df, observations.precision(), joint_lam)
    objective = read_objective(loss, family, smoothness)

    def fit(observations: Observations, smoothness: Smoothness, _: None) -> Fit:
        method, data = Smoothing.of(observations, objective.centring if objective else "used")
        return fit_curves(method, data, smoothness, objective)

    return fit_in_parts(fit, observations, smoothness, None, objective)


class Smoothing(Method):
    origin: Origin
    # The order of x, if it is known before compiled code runs.
    order: Any
    modes: Modes | None

    @classmethod
    def of(cls, observations: Observations, centring: Centring = "used") -> tuple[Any, Data]:
        origin, data = observations.with_own_origin(centring=centring)
        return cls(origin, host_order(data.x.terms[0]), None), data

    @property
    def batch_shape(self) -> Shape:
        return self.origin.high.shape

    def clean(self, data: Data) -> Sample:
        return clean(data, [self.origin.offsets(data.x)])

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        sample = sorted_by_x(sample, self.order)
        status = first_fault((sample.status != 0, sample.status), (fault != 0, fault))
        sample = frozen_unless(status == 0, sample)
        log_unit = 3 * jnp.log(x_unit(sample.lo, sample.hi)) + jnp.log(sample.units.weight_scale)
        return Posed(self, sample, log_unit, status)

    def for_rounds(self, sample: Sample) -> Method:
        order = device_order(sample.x, sample.present) if self.order is None else self.order
        return self._replace(order=order)

    def solver(self, sample: Sample) -> Smoother:
        gaps = gaps_after(sample.x, x_unit(sample.lo, sample.hi))
        return Smoother.of(gaps, sample.y, sample.weights)

    def scout(self, solver: Smoother, criterion: str) -> Any:
        sweeping = Sweeping(solver, criterion)
        return self.modes.scout(sweeping) if self.modes else sweeping

    def for_like_curves(self, sample: Sample, count: int, *settings: Any) -> Shortcut | None:
        size, smoothness = sample.y.size, settings[0]
        if smoothness.rule not in ("reml", "gcv") or size > min(MOST_MODES, count // 2):
            return None
        solver = self.solver(self.pose(sample, smoothness, smoothness.lam_status()).sample)
        return Shortcut(Modes.resolve(solver), lambda: self._replace(modes=Modes.of(solver)))

    def finish(
        self, posed: Posed, solver: Smoother, scout: Any, smoothness: Smoothness, log_lam: Array
    ) -> Outcome:
        sample, sizes = posed.sample, solver.sizes
        cubics, summary, _ = solver.solve(log_lam)
        status = smoothness.final_status(
            posed.status, sizes, jnp.isfinite(summary.rss + summary.df)
        )
        unit = x_unit(sample.lo, sample.hi)
        pieces = from_sites(sample.x, nan_unless(status == 0, cubics * sample.units.y_scale), unit)
        return Outcome(
            from_pieces(pieces, self.origin, sample.units.level),
            ChainPosterior(solver.sites.weights, log_lam),
            summary._replace(log_det=summary.log_det + 2 * (sizes.least_df - 1) * jnp.log(unit)),
            sizes,
            sample,
            smoothness.reported(log_lam, posed.log_unit),
            status,
        )


@exportable
class ChainPosterior(NamedTuple):
    """Enough to sweep again, which costs less than storing every message of every fit."""

    weights: Array
    log_lam: Array

    def variance(self, curve: PiecewisePolynomial, x: Array, deriv: int) -> tuple[Array, Array]:
        knots, unit = curve.pieces.knots, frozen(curve.pieces.frame.scale)
        valid = jnp.isfinite(x) & jnp.isfinite(curve.pieces.coef[0, 0])
        x = jnp.where(valid, x, frozen(knots[0]))
        piece = find_piece(knots, x)
        before = jnp.where(piece > 0, x - take(knots, jnp.maximum(piece - 1, 0)), 0)
        after = jnp.where(
            piece < knots.size, take(knots, jnp.minimum(piece, knots.size - 1)) - x, 0
        )
        sites = Sites.of(gaps_after(knots, unit), self.weights)
        variance = sites.variance(self.log_lam, piece, before / unit, after / unit, deriv)
        return nan_unless(valid, variance), unit
