"""`smoothing_spline`: the exact cubic smoothing spline."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Values
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Data, Sample, clean
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.crossing import uncrossed
from jaxspline.fitters.fit import Fit, as_given
from jaxspline.fitters.method import Method, Posed, Solved, no_drift
from jaxspline.fitters.options import read_objective
from jaxspline.fitters.parts import fit_in_parts
from jaxspline.fitters.sites import from_sites, gaps_after, sorted_by_x, x_unit
from jaxspline.likelihoods.exposure import per_exposure
from jaxspline.likelihoods.losses import Tilted
from jaxspline.likelihoods.objective import Regression
from jaxspline.polynomial.curve import PiecewisePolynomial, from_pieces
from jaxspline.polynomial.pieces import evaluate
from jaxspline.polynomial.spans import find_piece
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.kalman.profiles import Filtering, Modes
from jaxspline.solvers.kalman.smoother import Sites, Smoother
from jaxspline.solvers.summary import Profiler
from jaxspline.support.arrays import nan_unless, stop_gradient_unless, take
from jaxspline.support.batching import Shape
from jaxspline.support.exporting import exportable
from jaxspline.support.float64 import in_float64, widened
from jaxspline.support.groups import Shortcut
from jaxspline.support.pytree import static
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
    loss: str | Tilted = "squared",
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    dispersion: ArrayLike | None = None,
) -> Fit:
    """Minimise `sum(w * (y - g(x))**2) + lam * integral(g''(t)**2)` over all smooth g.

    The answer is the natural cubic spline with a knot at every distinct x. It interpolates at
    lam = 0, is the least-squares line at lam = inf and goes on in straight lines outside the
    data. Time and memory are O(n).

    Args:
        x, y, lam, df, weights, joint_lam, loss, family, offset, trials, dispersion: as in
            `penalized_spline`. If epoch times are to pass through your own `jit`, see `Shift`.

    >>> fit = js.smoothing_spline([0, 1, 2], [0, 1, 0], lam=1 / 9)
    >>> [round(value, 3) for value in fit([0, 1, 2]).tolist()]
    [0.167, 0.667, 0.167]
    """
    observations = per_exposure(Observations.read(x, y, weights), family, offset, trials)
    smoothness = Smoothness.read(lam, df, observations.precision(), joint_lam)
    objective = read_objective(loss, family, dispersion, smoothness)

    def fit(observations: Observations, smoothness: Smoothness, _: None) -> Fit:
        method, data = Smoothing.of(observations, objective.centring if objective else "used")
        return fit_curves(method, data, smoothness, objective)

    found = fit_in_parts(fit, observations, smoothness, None, objective)
    found = uncrossed(found, objective, smoothness, observations.batch_shape)
    return as_given(found, observations.length, observations.on_host)


class Smoothing(Method):
    """The natural cubic splines with a knot at each x, fitted by a Kalman smoother."""

    origin: Origin
    # The order of x, if it is known before compiled code runs.
    order: Array | None
    # Whether x has more digits than the knots of the result can hold.
    finer: bool = static()
    modes: Modes | None = None
    # Whether its curves are IRLS iterates or fits of folds, which need more digits than a result.
    iterating: bool = static(default=False)

    @classmethod
    def of(cls, observations: Observations, centring: Centring = "used") -> tuple[Self, Data]:
        origin, data = observations.with_own_origin(centring=centring, exact=True)
        (x,) = data.x.terms
        return cls(data.precision, origin, host_order(x), x.dtype != data.precision), data

    @property
    def batch_shape(self) -> Shape:
        return self.origin.high.shape

    def footprint(self, points: int) -> int:
        """The filters store several arrays, and `tight_scan` is quick only if those are small."""
        return 4 * points

    def clean(self, data: Data) -> Sample:
        return clean(data, data.x.terms)

    def for_irls(self, sample: Sample) -> Self:
        order = device_order(sample.x, sample.present) if self.order is None else self.order
        return self._replace(order=order, iterating=True)

    def pose(self, sample: Sample, smoothness: Smoothness, fault: Array) -> Posed:
        status = first_fault((sample.status != 0, sample.status), (fault != 0, fault))
        sample = sorted_by_x(stop_gradient_unless(status == 0, sample), self.order)
        log_unit = 3 * jnp.log(x_unit(sample.lo, sample.hi)) + jnp.log(sample.units.weight_scale)
        return Posed(self, sample, sample.totals(), log_unit, status)

    def solver(self, sample: Sample) -> Smoother:
        gaps = gaps_after(sample.x, x_unit(sample.lo, sample.hi))
        return Smoother.of(gaps, sample.y, sample.weights, self.precision)

    def profiler(self, solver: Smoother, criterion: str) -> Profiler:
        filtering = Filtering(solver, criterion)
        return self.modes.profiler(filtering) if self.modes else filtering

    def for_like_curves(
        self, sample: Sample, count: int, smoothness: Smoothness, *others: object
    ) -> Shortcut | None:
        if smoothness.rule not in ("default", "reml", "gcv") or sample.y.size > min(
            MOST_MODES, count // 2
        ):
            return None
        solver = self.solver(self.pose(sample, smoothness, smoothness.lam_status()).sample)
        return Shortcut(Modes.resolve(solver), lambda: self._replace(modes=Modes.of(solver)))

    def finish(
        self, solver: Smoother, posed: Posed, smoothness: Smoothness, log_lam: Array
    ) -> Solved:
        sample, sizes, units = posed.sample, solver.sizes, posed.sample.units
        cubics, summary = solver.solve(log_lam, "float64" if self.iterating else self.precision)
        finite = jnp.isfinite(summary.rss + summary.df)
        status, unit = (
            smoothness.final_status(posed.status, sizes, finite),
            x_unit(*sample.ranges[0]),
        )
        pieces = from_sites(sample.x, cubics * units.y_scale.astype(cubics.dtype), unit)
        in_powers = 2 * (sizes.null_dimension - 1) * jnp.log(unit)
        outcome = Outcome(
            from_pieces(pieces, self.origin, units.level),
            ChainPosterior(solver.sites.weights, log_lam),
            summary._replace(log_det=summary.log_det + in_powers),
            sizes,
            posed.totals,
            smoothness.reported(log_lam, posed.log_unit),
            status,
        )

        def drift(bend: Array) -> Array:
            # As log lam rises, the curve moves by the smoother of its own residuals.
            assert self.order is not None
            residuals = solver._replace(y=cubics[:, 0] - solver.y)
            motion, leverage = residuals.smooth_with_leverage(log_lam)
            terms = leverage * take(bend, self.order) * motion
            return jnp.where(sample.present, terms, 0).sum() * units.y_scale

        def at_observations() -> Regression:
            # A row whose working weight is zero is not a site.
            fitted = units.level.add_to(evaluate(pieces.expanded(), sample.given.columns[0]))
            own = drift if smoothness.needs_drift else no_drift
            return Regression(fitted, summary.df, summary.df - sizes.null_dimension, own)

        return outcome, at_observations

    def for_refits(self, sample: Sample) -> Self:
        return self.for_irls(sample)

    def locate(self, columns: Sequence[Values], dtype: np.dtype) -> tuple[Points, ...]:
        return (self.origin.locate(columns[0], dtype, "x_val"),)

    def offsets(self, columns: Sequence[Points]) -> tuple[Array, ...]:
        return (widened(self.origin).offsets(columns[0]),)

    def values(self, outcome: Outcome, columns: Sequence[Array]) -> Array:
        return outcome.curve._at(columns[0], 0)

    def left_out(self, solver: Smoother, log_lam: Array) -> Array:
        values = solver.left_out(log_lam)
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)

    def log_lam_range(self, posed: Posed) -> Array:
        solver = self.solver(posed.sample)
        return jnp.stack([solver.log_roughest, solver.log_flattest()])[:, None]

    def result(
        self, outcome: Outcome, scores: Scores | None = None, family: str = "gaussian"
    ) -> Fit:
        if self.finer:
            outcome = outcome._replace(curve=outcome.curve._on_rounded_knots(self.precision))
        return super().result(outcome, scores, family)


@exportable
class ChainPosterior(NamedTuple):
    """Enough to filter again, which costs less than storing every state of every fit."""

    weights: Array
    log_lam: Array

    def variance(self, curve: PiecewisePolynomial, x: Array, deriv: int) -> tuple[Array, Array]:
        knots, unit = curve.pieces.knots, stop_gradient(curve.pieces.frame.scale)
        valid = jnp.isfinite(x) & jnp.isfinite(curve.pieces.coef[0, 0])
        x = jnp.where(valid, x, stop_gradient(knots[0]))
        variance = in_float64(_variance, self, knots, unit, x, deriv=deriv)
        return nan_unless(valid, variance), unit


def _variance(band: ChainPosterior, knots: Array, unit: Array, x: Array, deriv: int) -> Array:
    piece, precision = find_piece(knots, x), x.dtype
    band, knots, unit, x = widened((band, knots, unit, x))
    before = jnp.where(piece > 0, x - take(knots, jnp.maximum(piece - 1, 0)), 0)
    after = jnp.where(piece < knots.size, take(knots, jnp.minimum(piece, knots.size - 1)) - x, 0)
    sites = Sites.of(gaps_after(knots, unit), band.weights)
    return sites.variance(band.log_lam, piece, before / unit, after / unit, deriv).astype(precision)
