"""A first curve and a size of the residuals, neither of which outliers can spoil."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.likelihoods.objective import Cases, Iterate, Regression
from jaxspline.support.arrays import nan_unless, safe_divide, take
from jaxspline.support.float64 import EPSILON
from jaxspline.support.sorting import device_order, sort

# The points in a running median. A run of over half as many outliers passes for signal.
WINDOW = 15
# The share of outliers that the scale withstands, and the cut-off that then makes it the
# standard deviation of normal noise.
BREAKDOWN, SCALE_CUTOFF = 0.35, 2.251


class Spread(NamedTuple):
    curve: Array
    # Of the curve and the noise together.
    size: Array
    # The scale never falls below this, or else wherever there is little noise would make
    # outliers of all the other points.
    least: Array

    def first_iterate(self) -> Iterate:
        """With the whole curve's scale, so that sharp features are fitted before it shrinks."""
        return Iterate(self.curve, self.size + self.least)


def closeness(residual: Array, cutoff: Array) -> Array:
    """`1 - (residual / cutoff)**2`, and zero beyond the cut-off."""
    return 1 - (jnp.where(abs(residual) < cutoff, residual, cutoff) / cutoff) ** 2


def _quantile(values: Array, level: float) -> Array:
    """Of the last axis, without its NaN."""
    count = (~jnp.isnan(values)).sum(axis=-1, keepdims=True, dtype=jnp.int32)
    place = ((count - 1).astype(values.dtype) * level).astype(jnp.int32)
    return jnp.take_along_axis(sort(values), place, axis=-1)[..., 0]


def _windows(values: Array, width: int) -> Array:
    padded = jnp.pad(values, width // 2, constant_values=jnp.nan)
    return jnp.stack([padded[start : start + values.size] for start in range(width)], axis=-1)


def _running(values: Array, level: float) -> Array:
    return jnp.where(jnp.isnan(values), jnp.nan, _quantile(_windows(values, WINDOW), level))


def _kinks(x: Array, y: Array) -> Array:
    """How far each point lies off the line through its neighbours."""
    known, y = ~jnp.isnan(y[:-2] + y[1:-1] + y[2:]), jnp.nan_to_num(y)
    along = safe_divide(x[1:-1] - x[:-2], x[2:] - x[:-2])
    kinks = abs(y[1:-1] - y[:-2] - along * (y[2:] - y[:-2]))
    return jnp.pad(nan_unless(known, kinks), 1, constant_values=jnp.nan)[: y.size]


def measure(x: Array, cases: Cases, factors: Array) -> Spread:
    """`factors` bring the residuals to one size."""
    order = device_order(jnp.where(cases.present, x, jnp.inf), jnp.ones_like(cases.present))
    x, y, factors = (take(part, order) for part in (x, nan_unless(cases.present, cases.y), factors))
    middle, present = _quantile(y, 0.5), ~jnp.isnan(y)
    # Averaged, so that an outlier which is its own window's median still stands out.
    curve = nan_unless(present, jnp.nanmean(_windows(_running(y, 0.5), 5), axis=-1))

    def scaled(values: Array) -> Array:
        return nan_unless(~jnp.isnan(values), factors * jnp.nan_to_num(values))

    misses = scaled(abs(y - curve))
    noise, typical = _quantile(jnp.stack([misses, abs(y - middle)]), 1 - BREAKDOWN)
    size = jnp.nanmean(abs(curve - middle)) + noise
    for otherwise in (jnp.nanmean(misses), abs(middle), 1):
        size = jnp.where(size > 0, size, otherwise)
    # Of the noisier stretches. Sharp features inflate the first measure, and outliers the second.
    local = jnp.stack([_running(misses, 0.5), _running(scaled(_kinks(x, y)), 0.6)])
    least = 0.6 * jnp.nan_to_num(_quantile(local, 0.85)).min()
    # Data without noise have rounding errors, which the steps must not take for progress.
    size += 1e3 * EPSILON * abs(middle)
    least += 1e-4 * jnp.where(typical > 0, typical, size) + 8 * EPSILON * abs(middle)
    curve = jnp.zeros_like(y).at[order].set(jnp.where(present, curve, middle), unique_indices=True)
    return Spread(*stop_gradient((curve, size)), least)


def rescale(
    cases: Cases, point: Iterate, found: Regression, residual: Array
) -> tuple[Array, Array]:
    """A step towards the M-estimate of scale, and the size of that step and the curve's."""
    spread = cases.spread
    shrinkage = jnp.sqrt(jnp.maximum(cases.n - found.df, 1) / cases.n)
    far = 1 - closeness(residual, SCALE_CUTOFF * shrinkage * point.scale) ** 3
    ratio = jnp.where(cases.present, far, 0).sum() / (BREAKDOWN * cases.n)
    scale = jnp.maximum(point.scale * jnp.maximum(ratio, 0.5), spread.least)
    change = cases.largest(found.fitted - point.fitted) + abs(scale - point.scale)
    return scale, change / (spread.size + point.scale)
