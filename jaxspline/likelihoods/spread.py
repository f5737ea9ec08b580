"""The size of a curve and of its noise, in measures that outliers and ties cannot spoil."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.likelihoods.windows import Series, of_sorted, quantile
from jaxspline.support.arrays import log_geometric_mean, nan_unless, safe_divide, take
from jaxspline.support.float64 import EPSILON
from jaxspline.support.sorting import sort

# A bend counts from this many times the mean one, and the allowance is this many times the rest.
# Both were set on steep exponentials and narrow peaks.
USUAL_BEND, PER_BEND = 1.5, 40


def closeness(residual: Array, cutoff: Array) -> Array:
    """`1 - (residual / cutoff)**2`, and zero beyond the cut-off. Its square is Tukey's biweight."""
    return 1 - (jnp.where(abs(residual) < cutoff, residual, cutoff) / cutoff) ** 2


def scale_factor(residual: Array, cutoff: Array, present: Array, breakdown: float) -> Array:
    """A step towards the M-estimate of scale that withstands this share of outliers.

    At that scale the mean of Tukey's loss is the share (Rousseeuw and Yohai 1984).
    """
    loss = jnp.where(present, 1 - closeness(residual, cutoff) ** 3, 0)
    return jnp.maximum(loss.sum() / present.sum(dtype=float) / breakdown, 0.5)


def bend_allowance(series: Series, fitted: Array) -> Array:
    """How far a good point may lie from the curve where that bends much more than on the whole.

    One lam suits the usual bend, so at a sharper one the curve is off by more than the noise. To
    reject a point there would flatten the curve, and then cost the next point its weight too.
    """
    curve = series._replace(y=nan_unless(series.present, take(fitted, series.order)))
    bend = series.running_mean(jnp.nan_to_num(curve.pseudo_residuals()), jnp.asarray(5.0))
    usual = jnp.where(series.present, bend, 0).sum() / series.n
    return series.restored(PER_BEND * jnp.maximum(bend - USUAL_BEND * usual, 0))


class Extent(NamedTuple):
    """The scales of y itself, before any curve is fitted."""

    median: Array
    # A typical distance from the median, which is never zero.
    size: Array
    # The step to which y was rounded, or about zero.
    resolution: Array
    # A residual this small is of no account, so a scale need never be less.
    negligible: Array

    @staticmethod
    def of(series: Series) -> Extent:
        y, ordered = series.y, sort(series.y)
        median, gaps = of_sorted(ordered, 0.5), jnp.diff(ordered, append=jnp.nan)
        distances = abs(y - median)
        size, step = quantile(jnp.stack([distances, nan_unless(gaps > 0, gaps)]), 0.5)
        # A repeated row is no sign of rounding.
        repeats = ((jnp.diff(series.x) == 0) & (jnp.diff(y) == 0)).sum(dtype=float)
        tied = ((gaps == 0).sum(dtype=float) - repeats) / (series.n - repeats)
        # Beside a value that nearly all rows have, the others are outliers and not the next steps.
        same = (distances == 0).sum(dtype=float) / series.n
        resolution = stop_gradient(jnp.where(same < 0.75, step * jnp.minimum(2 * tied, 1), 0))
        least = jnp.where(distances > 0, distances, jnp.inf).min()
        for otherwise in (least / 10, abs(median), 1):
            size = jnp.where((size > 0) & (size < jnp.inf), size, otherwise)
        # Data without noise have rounding errors, which the steps must not take for progress.
        rounding = EPSILON * abs(median)
        return Extent(median, size + 1e3 * rounding, resolution, 1e-4 * size + 8 * rounding)


def local_spread(series: Series, extent: Extent) -> Array:
    """How large the noise is about each point, from a running mean of the kinks in y.

    The first pass takes logarithms, which far points hardly move. Each later one corrects it by
    the running mean of the kinks' ratios to it, and so follows a trend right up to the ends.
    """
    kinks, least = series.pseudo_residuals(), extent.negligible + extent.resolution / 4
    known, kinks = ~jnp.isnan(kinks), jnp.where(kinks > 1e-3 * extent.negligible, kinks, 0)
    least += 0.02 * jnp.where((kinks > 0).any(), jnp.exp(log_geometric_mean(kinks)), 0)

    def improve(log_spread: Array, first: Array) -> tuple[Array, None]:
        ratios = (kinks + least) * jnp.exp(-log_spread)
        terms = jnp.where(first, jnp.log(ratios), jnp.minimum(ratios, 4))
        rows = jnp.stack([jnp.where(known, terms, 0), known.astype(float)])
        total, count = series.running_sums(rows, width(series))
        mean = safe_divide(total, count)
        return log_spread + jnp.where(
            first, mean, jnp.log(jnp.where(first | (mean <= 0), 1, mean))
        ), None

    start = jnp.full_like(kinks, jnp.log(extent.size))
    return jnp.exp(lax.scan(improve, start, jnp.arange(3) == 0)[0])


def width(series: Series) -> Array:
    """The points over which the noise is taken to change little. It grows slower than n."""
    return jnp.maximum(1.5 * series.n**0.65, 30)
