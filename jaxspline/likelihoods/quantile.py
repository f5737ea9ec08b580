"""Quantile curves, in two stages.

The check loss has a corner, and so no curvature from which to choose lam or find standard errors.
Those come from the loss with its corner rounded. An interior-point method then finds the exact
minimum at that lam.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from jaxspline.data.arrays import ArrayLike
from jaxspline.data.sample import Sample
from jaxspline.likelihoods.losses import Tilted
from jaxspline.likelihoods.objective import (
    Cases,
    ExactStage,
    Iterate,
    Memory,
    Objective,
    Regression,
    WorkingData,
)
from jaxspline.likelihoods.spread import (
    Extent,
    bend_allowance,
    closeness,
    local_spread,
    scale_factor,
    width,
)
from jaxspline.likelihoods.windows import Series, windows
from jaxspline.selection.criteria import Noise
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.widening import Widening
from jaxspline.support.arrays import safe_divide, take
from jaxspline.support.batching import Shape
from jaxspline.support.float64 import EPSILON

# The corner's width, in units of the residuals' scale times sqrt(q (1 - q)).
ROUNDING = 0.6
# A residual of this many times the scale has next to no say in lam.
CUTOFF = 12
# The share of outliers that the scale withstands, and the cut-off that then makes it the standard
# deviation of normal noise.
BREAKDOWN, SCALE_CUTOFF = 0.35, 2.251
# The least scale, over the local spread and over the step to which y was rounded.
LEAST_SCALE, TIE_SCALE = 0.6, 1.6
# With g the geometric mean of u, the typical u is g * mean((g / u)**POWER)**(-BEYOND / POWER).
BEYOND, POWER = 1.6, 4
# The places at which a band's width is set.
SITES = 33
# The most steps at the median, and the steps from there to the level.
AT_MEDIAN, ON_THE_WAY = 16, 4
# The most that the residuals' density counts for, over that of normal noise of their scale.
PEAK = 1.3
# A bound on q (1 - q) over the density, in local spreads. Normal noise has 0.63 at the median.
MOST_NOISE = 0.8
# The fewest points that the first stage leaves on either side of its curve: in all, and for each
# degree of freedom of the median.
FEWEST_BEYOND, BEYOND_PER_DF = 4, 0.5


class _Measured(NamedTuple):
    """What is measured of the data before any fit. Each row's values come first."""

    # A running median.
    curve: Array
    # Of the noise, and of the user's weights.
    local: Array
    weights: Array
    extent: Extent
    series: Series
    # Rows at even steps in the order of x, and their x.
    marks: Array
    sites: Array

    @staticmethod
    def of(series: Series, weights: Array) -> _Measured:
        extent, weights = Extent.of(series), take(weights, series.order)
        # Averaged, so that an outlier which is its own window's median still stands out.
        curve = stop_gradient(jnp.nanmean(windows(series.running_median(15), 5), axis=-1))
        # Weights that vary from point to point add variance, as if they were all heavier.
        logs = jnp.log(jnp.where(series.present, weights, 1))
        trend = jnp.exp(series.running_mean(logs, width(series) / 4))
        first, second = series.running_sums(
            jnp.stack([weights / trend, (weights / trend) ** 2]), width(series)
        )
        rows = curve, local_spread(series, extent), trend * safe_divide(second, first)
        ranks = jnp.round(jnp.linspace(0, 1, SITES) * jnp.maximum(series.n - 1, 0)).astype(
            jnp.int32
        )
        restored = (series.restored(jnp.where(series.present, own, 1)) for own in rows)
        return _Measured(
            next(restored),
            next(restored),
            next(restored),
            extent,
            series,
            take(series.order, ranks),
            take(series.x, ranks),
        )


class _Progress(NamedTuple):
    """The first stage's memory."""

    steps: Array
    # Rounded up, so that what follows from it has no derivative.
    median_df: Array


def _mean(cases: Cases, values: Array) -> Array:
    """Without the weights."""
    return jnp.where(cases.present, values, 0).sum() / cases.n


def _within(residual: Array, limit: Array) -> Array:
    return jnp.where(abs(residual) < limit, residual, stop_gradient(jnp.sign(residual) * limit))


class Quantile(Tilted):
    """As `loss`, the check loss, so that a share q of the points lies below the curve.

    The objective is `sum(w * max(q * r, (q - 1) * r)) + lam * roughness`, with r = y - f(x).

    Args:
        q: between 0 and 1. An array makes a batch, such as several quantiles of the same data.

    >>> x = np.linspace(0, 1, 100)
    >>> y = x + np.random.default_rng(0).normal(size=100)
    >>> fit = js.smoothing_spline(x, y, loss=js.Quantile(0.9))
    >>> round(float(np.mean(y < np.asarray(fit(x)))), 1)
    0.9
    """

    # Squared error has twice the slope.
    lam_factor: ClassVar[float] = 0.5
    # The first stage gives only lam and the statistics.
    digits: ClassVar[float] = 0.6

    def __init__(self, q: ArrayLike) -> None:
        self._read(q, "q")

    def prepare(self, sample: Sample, cases: Cases) -> tuple[Objective, Cases]:
        # If y is constant so are all its quantiles, and there is no scale to measure error by.
        varies = cases.largest(cases.y - cases.y[cases.present.argmax()]) > 0
        measured = cases._replace(measured=_Measured.of(Series.of(sample.x, cases), cases.weights))
        return self._replace(level=jnp.where(varies, self.level, 0.5)), measured

    def start(self, cases: Cases, lams: Shape) -> tuple[Iterate, Memory]:
        """With a wide scale, so that sharp features are fitted before it shrinks."""
        zero = jnp.zeros_like(cases.n)
        return Iterate(cases.measured.curve, zero + 4), _Progress(zero, zero)

    def _levels(self, cases: Cases, progress: _Progress) -> tuple[Array, Array]:
        """The level that this step aims at, and the nearest to it that the data can support.

        The first steps fit the median, since an outer quantile alone would take a cycle for noise.
        And with too few points beyond it, a curve would either interpolate or lose its shape.
        """
        share = jnp.clip((progress.steps - AT_MEDIAN) / ON_THE_WAY, 0, 1)
        level = self.level + (1 - share) * (0.5 - self.level)
        least = jnp.maximum(
            jnp.minimum(FEWEST_BEYOND / cases.n, 0.1),
            jnp.minimum(BEYOND_PER_DF * progress.median_df / cases.n, 0.25),
        )
        supported = jnp.where(level < least, least, level)
        return level, jnp.where(supported > 1 - least, 1 - least, supported)

    def _scales(self, cases: Cases, point: Iterate) -> Array:
        """The residuals' scale about each point. The iterate's is a factor on the local spread."""
        extent, scales = cases.measured.extent, point.scale * cases.measured.local
        return jnp.hypot(scales, extent.negligible + TIE_SCALE * extent.resolution)

    def _rounded(self, cases: Cases, point: Iterate, level: Array) -> tuple[Array, Array, Array]:
        """The loss's slope, the curvature of a parabola above it, and the share that is its own."""
        scales = self._scales(cases, point)
        width = ROUNDING * jnp.sqrt(level * (1 - level)) * scales
        residual = _within(cases.y - point.fitted, CUTOFF * scales) / width
        cosine = 1 / jnp.sqrt(1 + residual**2)
        slope = level - 0.5 + residual * cosine / 2
        return slope, cosine / (2 * width), _mean(cases, cosine**3) / _mean(cases, cosine)

    def _is_coarse(self, cases: Cases, point: Iterate) -> Array:
        """Whether y is rounded to steps that are larger than about its noise."""
        return cases.measured.extent.resolution > 0.7 * _mean(
            cases, point.scale * cases.measured.local
        )

    def _unevenness(self, cases: Cases, point: Iterate) -> tuple[Array, Array]:
        """Each point's spread times its weight, over a typical one; and that typical one.

        Where the first is large, the exact curve is less smooth than this stage's. That costs less
        than the reverse, so the typical one is among the least.
        """
        logs = jnp.log(self._scales(cases, point) * cases.measured.weights)
        centre = _mean(cases, logs)
        powers = jnp.exp(POWER * jnp.where(cases.present, centre - logs, 0))
        typical = centre - BEYOND * jnp.log(_mean(cases, powers)) / POWER
        return jnp.exp(logs - typical), jnp.exp(typical)

    def working(self, cases: Cases, point: Iterate, memory: Memory) -> WorkingData:
        return self._working(cases, point, memory)[0]

    def _working(
        self, cases: Cases, point: Iterate, progress: _Progress
    ) -> tuple[WorkingData, Array]:
        """The working data, and their variance at unit weight.

        The weights are those at which that is one number, as criteria assume. On average they are
        the user's, times the density of the noise, over the unevenness.
        """
        scales, (wanted, level) = self._scales(cases, point), self._levels(cases, progress)
        # How hard a point on the far side can pull the exact curve, over its pull on this one.
        force = wanted * (1 - wanted) / (level * (1 - level))
        slope, curvature, share = self._rounded(cases, point, level)
        density, (uneven, typical) = share * curvature, self._unevenness(cases, point)
        chance = level * (1 - level)
        # A corner as wide as the steps of y leaves the slope less variance, and rounding adds some.
        coarse = _mean(cases, slope**2 + (curvature * cases.measured.extent.resolution) ** 2 / 12)
        variance = jnp.where(self._is_coarse(cases, point), jnp.minimum(coarse, chance), chance)
        # Near interpolation the residuals crowd the corner, which must not pass for little noise.
        height = jnp.minimum(_mean(cases, density * scales), PEAK * norm.pdf(ndtri(level)))
        # A far point near an end would draw the curve out, and that roughness would spoil lam.
        cutoff = jnp.hypot(CUTOFF * scales, bend_allowance(cases.measured.series, point.fitted))
        trust = 1e-3 + closeness(cases.y - point.fitted, cutoff) ** 2
        weights, noise = (
            force * cases.weights * density * trust / uneven,
            variance * typical / height,
        )
        # A curve that cuts through a cycle sees much noise, and would go on to lose the cycle. So
        # for lam the noise is at most what the local spread can account for.
        most = MOST_NOISE * self._unevenness(cases, point._replace(scale=jnp.ones(())))[1]
        bounded = Noise(force * jnp.minimum(noise, most), jnp.asarray(False))
        return WorkingData(point.fitted + slope / density, weights, bounded), force * noise

    def update(
        self, cases: Cases, point: Iterate, memory: _Progress, found: Regression
    ) -> tuple[Iterate, Memory, Array]:
        # Less than twice the step that the parabolas allow is sure to go downhill.
        share = self._rounded(cases, point, self._levels(cases, memory)[1])[2]
        gain = stop_gradient(jnp.minimum(1.8 * share, 1))
        fitted = point.fitted + gain * (found.fitted - point.fitted)
        shrinkage = jnp.sqrt(jnp.maximum(cases.n - found.df, 1) / cases.n)
        cutoff = SCALE_CUTOFF * shrinkage * point.scale * cases.measured.local
        factor = scale_factor(cases.y - fitted, cutoff, cases.present, BREAKDOWN)
        scale = jnp.maximum(point.scale * factor, LEAST_SCALE)
        change = abs(fitted - point.fitted) + abs(scale - point.scale) * cases.measured.local
        size = cases.measured.extent.size + self._scales(cases, point)
        change = cases.largest(change / size)
        steps = jnp.maximum(memory.steps + 1, jnp.where(change < 0.03, AT_MEDIAN + 1, 0))
        left = jnp.maximum(AT_MEDIAN + ON_THE_WAY - memory.steps, 0)
        median_df = jnp.where(
            memory.steps <= AT_MEDIAN, jnp.ceil(found.df - 0.01), memory.median_df
        )
        return Iterate(fitted, scale), _Progress(steps, median_df), change + left

    def scores(
        self, cases: Cases, point: Iterate, memory: Memory, last: Outcome, plain: Scores
    ) -> Scores:
        """As for a least-squares fit that is as precise, with a band that follows the noise."""
        ((_, weights, _), noise), measured = self._working(cases, point, memory), cases.measured
        density, undefined = weights.sum() / cases.weights.sum(), jnp.full_like(cases.n, jnp.nan)
        # A quarter of a cubic smoother's posterior variance stands for bias. The rest grows with
        # the fourth root of 1 / lam (Silverman 1984).
        uneven = take(self._unevenness(cases, point)[0], measured.marks)
        factor = jnp.sqrt(0.75 * uneven**0.25 + 0.25 / jnp.minimum(uneven, 1))
        if plain.widening:
            # The curve gets little further out than the level that the data support. That bias is
            # counted in standard errors, as for normal noise.
            wanted, level = self._levels(cases, memory)
            bias = (ndtri(wanted) - ndtri(level)) * norm.pdf(ndtri(level))
            variance = level * (1 - level) * last.summary.df / cases.n
            factor *= plain.widening.factor * jnp.sqrt(1 + jnp.minimum(bias**2 / variance, 4))
        sigma, weight_scale = jnp.sqrt(noise / density), plain.weight_scale / density
        return Scores(
            sigma,
            undefined,
            undefined,
            weight_scale,
            weights / density,
            Widening(factor, measured.sites),
        )

    def loss(self, y: Array, fitted: Array, scale: Array) -> Array:
        return jnp.where(y > fitted, self.level, self.level - 1) * (y - fitted)

    def residuals(self, y: Array, fitted: Array, sigma: Array) -> Array:
        return sigma * (self.level - 0.5 + jnp.tanh((y - fitted) / sigma) / 2)

    def exact_stage(self, cases: Cases, point: Iterate, memory: Memory, df: Array) -> ExactStage:
        level = stop_gradient(self.level)
        unit = self._scales(cases, point) + cases.measured.extent.size / 100
        y = jnp.clip((cases.y - point.fitted) / unit, -1e6, 1e6)
        barrier = 0.4 * level * (1 - level)
        larger = barrier + (abs(y) + jnp.sqrt(y**2 + 4 * barrier**2)) / 2
        smaller = barrier / (1 - barrier / larger)
        parts = jnp.where(y[None] > 0, jnp.stack([larger, smaller]), jnp.stack([smaller, larger]))
        start = Interior(parts, barrier / parts, barrier, unit, point.fitted, cases.n / df, 0 * df)
        keep_smooth = self._is_coarse(cases, point) & jnp.equal(*self._levels(cases, memory))
        return ExactStage(ExactQuantile(self.level), start, keep_smooth)


class Interior(NamedTuple):
    """Each residual is `unit * (parts[0] - parts[1])`, and the loss's slope is `q - slacks[0]`."""

    parts: Array
    slacks: Array
    # What each product of a part and its slack is to become.
    barrier: Array
    unit: Array
    start: Array
    # About how many points hold up each part of the curve.
    crowd: Array
    steps: Array


class ExactQuantile(Objective):
    """A primal-dual interior-point method. Each of its Newton steps is a least-squares fit."""

    level: Array
    lam_factor: ClassVar[float] = 0.5

    @property
    def _force(self) -> Array:
        """The size of a typical slope of the loss; one for the median."""
        return stop_gradient(4 * self.level * (1 - self.level))

    def _newton(self, cases: Cases, fitted: Array, memory: Interior) -> tuple[Array, Array]:
        """The change in the loss's slope if these were the fitted values, and its rate."""
        parts, slacks, barrier, unit, start, crowd, _ = memory
        # The weights must stay within the precision of each other. This ceiling, and the floor
        # below, shorten steps but do not change where they lead.
        ceiling = self._force * crowd * EPSILON**-0.3
        curvature = 1 / ((parts / slacks).sum(axis=0) + 1 / ceiling)
        residual = (_within(cases.y - start, 1e6 * unit) - (fitted - start)) / unit
        return (residual - barrier * (1 / slacks[0] - 1 / slacks[1])) * curvature, curvature

    def working(self, cases: Cases, point: Iterate, memory: Interior) -> WorkingData:
        change, curvature = self._newton(cases, point.fitted, memory)
        slope, travelled = self.level - memory.slacks[0], abs(point.fitted - memory.start)
        floor = (self._force / 2 + abs(slope)) / (1 + travelled / (10 * memory.unit))
        curvature += 3 * EPSILON**0.25 * stop_gradient(floor)
        step = (slope + change) / curvature
        return WorkingData(
            point.fitted + memory.unit * step, cases.weights * curvature / memory.unit
        )

    def update(
        self, cases: Cases, point: Iterate, memory: Interior, found: Regression
    ) -> tuple[Iterate, Memory, Array]:
        parts, slacks, barrier, unit, start, crowd, steps = memory
        change = self._newton(cases, stop_gradient(found.fitted), memory)[0]
        d_slacks = jnp.stack([-change, change])
        d_parts = (barrier - parts * (slacks + d_slacks)) / slacks
        # The next curve does not need this one to be feasible, so each point goes as far as it can.
        fall = jnp.maximum(-d_parts / parts, -d_slacks / slacks).max(axis=0)
        gain = jnp.where(cases.present, 1 / jnp.maximum(fall / 0.98, 1), 0)
        parts, slacks = parts + gain[None] * d_parts, slacks + gain[None] * d_slacks
        gap = cases.mean((parts * slacks).mean(axis=0))
        # A barrier below the rounding error of the fits makes the steps restless, so it rises.
        lowest = EPSILON**0.5 / crowd * 1.15 ** jnp.maximum(steps - 40, 0)
        lowest = self._force * jnp.minimum(lowest, EPSILON**0.38)
        moved = cases.largest((found.fitted - point.fitted) / (unit + abs(found.fitted - start)))
        # Where the minimum is not unique, as for an even number of ties, the curve may creep.
        moved /= 1.15 ** jnp.maximum(steps - 60, 0)
        # Points on the curve may trade slope for ever, but none may be cut short.
        unrest = jnp.maximum(gap - 2 * lowest, 0) + cases.mean((1 - gain) * abs(change)) * crowd
        memory = memory._replace(
            parts=parts, slacks=slacks, barrier=jnp.maximum(gap / 5, lowest), steps=steps + 1
        )
        return point._replace(fitted=found.fitted), memory, moved / 3 + unrest / self._force
