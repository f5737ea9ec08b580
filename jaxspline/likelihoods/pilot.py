"""A first curve for a robust fit, which neither scattered outliers nor runs of them can capture.

A running median of any one width either follows a cluster of outliers or misses detail. So the
pilot starts as the median of all y, and is corrected over narrower and narrower windows by only
those points that lie near it. That also leaves out tall peaks, which are then told from runs of
outliers by their shape: a peak rises gradually, and a run begins and ends with a jump.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.likelihoods.spread import Extent, closeness, scale_factor
from jaxspline.likelihoods.windows import Series, quantile, windows
from jaxspline.support.arrays import nan_unless, safe_divide, safe_sqrt, take

PASSES, NARROWEST = 24, 9
# In standard deviations: the cut-off of the passes, and that of an M-estimate of scale which
# withstands half the points.
CUTOFF, SCALE_CUTOFF = 2.2, 1.547
# A point this far away has been missed. With that cut-off, weights keep this much of the variance.
FAR, FAR_VARIANCE = 3.0, 0.6
# The fewest points in a peak, and the greatest share of all points in a run of outliers.
SHORTEST_PEAK, LONGEST_RUN = 8, 0.25
# In standard deviations, the least jump that sets a run apart from a peak.
LEAST_JUMP = 7.0
# The points in a stretch over which the noise is measured.
BLOCK = 24


class Pilot(NamedTuple):
    curve: Array
    # How far a smooth fit may be from it at first, beyond the noise.
    slack: Array
    # The standard deviation of the points near it.
    scale: Array
    # The scale never falls below this, or else wherever there is little noise would make
    # outliers of all the other points.
    least: Array


def pilot(series: Series, extent: Extent, factors: Array) -> Pilot:
    """`factors` bring the residuals to one size. All arrays are in the series's order."""
    present, least = series.present, extent.negligible + 0.4 * extent.resolution
    y = jnp.where(present, series.y, extent.median)

    def improve(state: tuple[Array, Array], share: Array) -> tuple[tuple[Array, Array], None]:
        curve, scale = state
        residual = y - curve
        width = (2 * series.n) ** (1 - share) * NARROWEST**share
        trust = (closeness(factors * residual, CUTOFF * scale) * factors) ** 2
        pull, weight = series.running_sums(jnp.stack([trust * residual, trust]), width)
        curve += safe_divide(pull, jnp.maximum(weight, 0) + factors**2)
        scale *= scale_factor(factors * (y - curve), SCALE_CUTOFF * scale, present, 0.5)
        return (curve, jnp.maximum(scale, least)), None

    start = jnp.full_like(y, extent.median), 1.5 * extent.size + least
    track, scale = lax.scan(improve, start, jnp.linspace(0, 1, PASSES))[0]
    misses, kinks = abs(factors * (y - track)), factors * jnp.nan_to_num(series.pseudo_residuals())
    median = series.running_median(5)
    despiked = factors * (median - track)
    signal, run = _stretches(
        *stop_gradient((misses / scale, kinks / scale, despiked / scale)), series
    )
    curve = jnp.where(signal, jnp.nan_to_num(median), track)
    trust = jnp.where(present, closeness(misses, FAR * scale) ** 2, 0)
    scale = safe_sqrt(safe_divide((trust * misses**2).sum(), trust.sum()) / FAR_VARIANCE)
    least += _noisier_stretches(
        nan_unless(~run[None], jnp.stack([jnp.where(signal, kinks, misses), kinks])), series
    )
    bend = abs(curve - series.running_mean(curve, jnp.asarray(2.0 * NARROWEST)))
    slack = series.running_mean(0.3 * bend + abs(curve - track), jnp.asarray(1.0 * NARROWEST))
    return Pilot(*stop_gradient((curve, 2 * factors * slack)), scale, least)


def _stretches(misses: Array, kinks: Array, despiked: Array, series: Series) -> tuple[Array, Array]:
    """Of the points in long stretches that the track has missed, which are signal and which not.

    All are in units of the scale. `despiked` are the signed misses of a short running median.
    """
    far = series.present & (misses > FAR)
    place = jnp.arange(far.size, dtype=jnp.int32)
    first = jnp.minimum(lax.cummax(jnp.where(far, 0, place + 1)), place)
    last = jnp.maximum(lax.cummin(jnp.where(far, far.size - 1, place - 1), reverse=True), place)
    length = (last - first + 1).astype(float)
    # By the least of three kinks, since an outlier also spoils those of its neighbours.
    kinks = jnp.nanmin(windows(kinks, 3), axis=1)
    roughness = jnp.minimum(safe_divide(jnp.maximum(kinks - 2, 0), misses), 1)
    steps = abs(jnp.diff(despiked, prepend=jnp.nan, append=jnp.nan))
    rows = jnp.nan_to_num(jnp.stack([jnp.fmax(steps[1:], steps[:-1]), abs(despiked)], axis=1))
    stretch = jnp.where(far, first, far.size)
    jump, height = take(jnp.zeros_like(rows).at[stretch].max(rows, mode="drop"), first).T
    roughness = take(jnp.zeros_like(misses).at[stretch].add(roughness, mode="drop"), first) / length
    # The lower end's miss, by two points, since one beside a run may be far by chance.
    foot = jnp.minimum(
        jnp.maximum(take(misses, first), take(misses, jnp.minimum(first + 1, last))),
        jnp.maximum(take(misses, last), take(misses, jnp.maximum(last - 1, first))),
    )
    # These bars part simulated peaks from runs. A mean of few terms must be lower to convince.
    gradual = jnp.maximum(jump, foot) < jnp.maximum(0.55 * height, LEAST_JUMP)
    smooth = roughness < 0.3 - 0.5 / jnp.sqrt(length)
    long = far & (length >= SHORTEST_PEAK)
    signal = long & ((gradual & smooth) | (length > LONGEST_RUN * series.n))
    return signal, long & ~signal


def _noisier_stretches(measures: Array, series: Series) -> Array:
    """About half the noise's standard deviation where it is large.

    Sharp features inflate the first measure and outliers the second, so the less is taken.
    """
    room = ((0, 0), (0, -series.y.size % BLOCK))
    blocks = jnp.pad(nan_unless(series.present[None], measures), room, constant_values=jnp.nan)
    blocks = blocks.reshape(2, -1, BLOCK)
    enough = (~jnp.isnan(blocks)).sum(axis=2, dtype=float) >= jnp.minimum(BLOCK, series.n) / 2
    return jnp.nan_to_num(quantile(nan_unless(enough, quantile(blocks, 0.35)), 0.85)).min()
