"""Running summaries of one curve's rows, in order of x with the absent ones last."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.likelihoods.objective import Cases
from jaxspline.support.arrays import nan_unless, only_if, safe_divide, take
from jaxspline.support.sorting import device_order, sort


class Series(NamedTuple):
    order: Array
    x: Array
    # NaN where absent.
    y: Array
    n: Array

    @staticmethod
    def of(x: Array, cases: Cases) -> Series:
        y, key = nan_unless(cases.present, cases.y), jnp.where(cases.present, x, jnp.inf)
        order = device_order(key, jnp.ones_like(cases.present))
        tied = (jnp.diff(take(key, order)) == 0).any()
        order = only_if(tied, lambda: _with_ties_shuffled(*stop_gradient((key, y))), order)
        return Series(order, take(x, order), take(y, order), cases.n)

    @property
    def present(self) -> Array:
        return ~jnp.isnan(self.y)

    def restored(self, values: Array) -> Array:
        """In the order of the rows as they came."""
        return jnp.zeros_like(values).at[self.order].set(values, unique_indices=True)

    def running_sums(self, values: Array, width: Array) -> Array:
        """Of each row of values, under a triangle whose area is about this many points.

        That is two passes of a box. Unlike one, it never turns a wave upside down.
        """
        half = (width / 2).astype(jnp.int32)
        return lax.fori_loop(0, 2, lambda _, own: self._box(own, half), values) / (
            2 * half + 1
        ).astype(float)

    def _box(self, values: Array, half: Array) -> Array:
        totals = jnp.pad(
            jnp.cumsum(jnp.where(self.present[None], values, 0), axis=1), ((0, 0), (1, 0))
        )
        place = jnp.arange(self.y.size, dtype=jnp.int32)
        first, last = jnp.maximum(place - half, 0), jnp.minimum(place + half + 1, self.y.size)
        return (take(totals.T, last) - take(totals.T, first)).T

    def running_mean(self, values: Array, width: Array) -> Array:
        return safe_divide(*self.running_sums(jnp.stack([values, jnp.ones_like(values)]), width))

    def running_median(self, width: int) -> Array:
        return nan_unless(self.present, quantile(windows(self.y, width), 0.5))

    def pseudo_residuals(self) -> Array:
        """How far each point lies off the line through its neighbours (Gasser and others 1986).

        These *kinks* measure the noise without a fit. They are NaN at the ends.
        """
        x, y = self.x, jnp.nan_to_num(self.y)
        along = safe_divide(x[1:-1] - x[:-2], x[2:] - x[:-2])
        kinks = nan_unless(self.present[2:], abs(y[1:-1] - y[:-2] - along * (y[2:] - y[:-2])))
        return jnp.pad(kinks, 1, constant_values=jnp.nan)[: y.size]


def _with_ties_shuffled(x: Array, y: Array) -> Array:
    """An order of x in which tied rows look random, and are the same however they came.

    In a table that is sorted by y within each x, neighbours would be far too alike.
    """
    place = jnp.arange(x.size, dtype=jnp.uint32)
    x, _, order = lax.sort((x, y, place.astype(jnp.int32)), num_keys=2)
    mixed = place * jnp.uint32(0x9E3779B1)  # a multiplicative hash
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
    return lax.sort((x, mixed, order), num_keys=2)[2]


def quantile(values: Array, level: float) -> Array:
    """Of the last axis, without its NaN."""
    return of_sorted(sort(values), level)


def of_sorted(values: Array, level: float) -> Array:
    """The same of values that are in order."""
    count = (~jnp.isnan(values)).sum(axis=-1, keepdims=True, dtype=jnp.int32)
    place = ((count - 1).astype(values.dtype) * level).astype(jnp.int32)
    return jnp.take_along_axis(values, place, axis=-1)[..., 0]


def windows(values: Array, width: int) -> Array:
    """Each value and its neighbours, on a last axis."""
    padded = jnp.pad(values, width // 2, constant_values=jnp.nan)
    return jnp.stack([padded[start : start + values.size] for start in range(width)], axis=-1)
