"""A first curve and a size of the residuals, neither of which outliers can spoil."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.objectives.objective import Cases, Found, Guess
from jaxspline.support.arrays import epsilon, take
from jaxspline.support.sorting import device_order, sort

# The points in a running median. A run of over half as many outliers passes for signal.
WINDOW = 15
# The share of outliers that the scale withstands, and the cut-off that then makes it the
# standard deviation of normal noise.
BREAKDOWN, SCALE_CUTOFF = 0.35, 2.251


class Spread(NamedTuple):
    # Of the curve and the noise together.
    size: Array
    # The scale never falls below this, so that data without noise are not all outliers.
    least: Array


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


def _running_median(x: Array, cases: Cases) -> Array:
    order = device_order(jnp.where(cases.present, x, jnp.inf), jnp.ones_like(cases.present))
    ordered = take(jnp.where(cases.present, cases.y, jnp.nan), order)
    medians = jnp.where(jnp.isnan(ordered), jnp.nan, _quantile(_windows(ordered, WINDOW), 0.5))
    # Averaged, so that an outlier which is its own window's median still stands out.
    smooth = jnp.nanmean(_windows(medians, 5), axis=-1)
    return jnp.zeros_like(smooth).at[order].set(smooth, unique_indices=True)


def first_guess(x: Array, cases: Cases, noise_share: float = 0.0) -> tuple[Guess, Spread]:
    """Its scale is that of the whole curve, so that sharp features are fitted before it shrinks.

    Args:
        noise_share: how much of the noise about the running median the scale must keep.
    """
    y = jnp.where(cases.present, cases.y, jnp.nan)
    curve, middle = jnp.where(cases.present, _running_median(x, cases), jnp.nan), _quantile(y, 0.5)
    misses = abs(y - curve)
    noise, typical = _quantile(jnp.stack([misses, abs(y - middle)]), 1 - BREAKDOWN)
    size = jnp.nanmean(abs(curve - middle)) + noise
    for otherwise in (jnp.nanmean(misses), abs(middle), 1):
        size = jnp.where(size > 0, size, otherwise)
    least = 1e-4 * jnp.where(typical > 0, typical, size) + 8 * epsilon(y) * abs(middle)
    least += noise_share * jnp.nanmean(jnp.minimum(misses, 100 * size))
    return Guess(jnp.where(cases.present, curve, middle), size + least), Spread(size, least)


def rescale(
    cases: Cases, guess: Guess, spread: Spread, found: Found, residual: Array
) -> tuple[Array, Array]:
    """A step towards the M-estimate of scale, and the size of that step and the curve's."""
    shrinkage = jnp.sqrt(jnp.maximum(cases.n - found.df, 1) / cases.n)
    far = 1 - closeness(residual, SCALE_CUTOFF * shrinkage * guess.scale) ** 3
    ratio = jnp.where(cases.present, far, 0).sum() / (BREAKDOWN * cases.n)
    scale = jnp.maximum(guess.scale * jnp.maximum(ratio, 0.5), spread.least)
    change = cases.largest(found.fitted - guess.fitted) + abs(scale - guess.scale)
    return scale, change / (spread.size + 100 * spread.least)
