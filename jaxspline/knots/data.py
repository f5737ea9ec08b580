"""The data of one or more curves, made unit-free for the search for knots."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.knots import count_distinct, quantiles, widen
from jaxspline.data.sample import Sample
from jaxspline.knots.descent import Curves
from jaxspline.knots.insertion import BINS
from jaxspline.solvers.summary import noise_floor
from jaxspline.support.arrays import log_geometric_mean, safe_divide


class Ground(NamedTuple):
    """The data as the search sees them, with x running from 0 to 1 between `lo` and `hi`."""

    curves: Curves
    # Rising quantiles of x.
    sites: Array
    lo: Array
    hi: Array
    n: Array
    # Of the x, over all curves.
    distinct: Array
    # A residual sum that rounding may cause, and the same with the least stiffness.
    rounding: Array
    floor: Array
    degree: int

    @staticmethod
    def of(samples: Sample, degree: int, ends: tuple[Array, Array] | None = None) -> Ground:
        """From a row for each curve. Points beyond the ends are left out."""
        present = samples.present & (samples.status == 0)[:, None]
        lo, hi = ends or (
            jnp.where(present, samples.x, jnp.inf).min(),
            jnp.where(present, samples.x, -jnp.inf).max(),
        )
        lo, hi = widen(*(jnp.where(present.any(), end, 0) for end in (lo, hi)))
        present &= (samples.x >= lo) & (samples.x <= hi)
        x = jnp.where(present, safe_divide(samples.x - lo, hi - lo), 0).clip(0, 1)
        pooled = jnp.where(present, x, jnp.nan).ravel()
        sites = jnp.nan_to_num(quantiles(pooled, BINS + 1)).clip(0, 1).at[0].set(0).at[-1].set(1)
        # Each curve was scaled by itself, but the sum is to be in the user's units.
        log_scale = 2 * jnp.log(samples.units.y_scale) + jnp.log(samples.units.weight_scale)
        log_scale = jnp.where((present & (samples.y != 0)).any(axis=1), log_scale, -jnp.inf)
        scale = jnp.exp(jnp.nan_to_num(log_scale - log_scale.max()))[:, None]
        weights = jnp.where(present, samples.weights.astype(x.dtype) * scale, 0)
        n = present.sum(dtype=x.dtype)
        typical = jnp.exp(log_geometric_mean(weights)) + jnp.zeros_like(log_scale)
        curves = Curves(
            x, samples.y, weights, typical * float(np.finfo(samples.precision).eps) ** 1.25
        )
        rounding = n * typical[0] * noise_floor(samples.precision) ** 2
        floor = 100 * curves.stiffness.sum() + rounding
        return Ground(curves, sites, lo, hi, n, count_distinct(pooled), rounding, floor, degree)

    def quantile_knots(self, count: Array, room: int) -> Array:
        fractions = jnp.arange(1, room + 1, dtype=count.dtype) / (count + 1)
        knots = jnp.interp(fractions, jnp.linspace(0, 1, BINS + 1, dtype=count.dtype), self.sites)
        # Ties in x must not make knots coincide.
        return jnp.where(fractions < 1, knots + 1e-12 * (fractions - knots), 1)

    def with_noise(self, variance: Array) -> Ground:
        """With a prior that neighbouring coefficients differ by about the range of y."""
        extents = extent(self.curves.y, self.curves.weights > 0)
        stiffness = jnp.fmax(self.curves.stiffness, safe_divide(variance, extents**2))
        return self._replace(curves=self.curves._replace(stiffness=stiffness))


def extent(y: Array, present: Array) -> Array:
    """The range of each row's present values, or zero."""
    return jnp.maximum(
        y.max(-1, initial=-jnp.inf, where=present) - y.min(-1, initial=jnp.inf, where=present), 0
    )
