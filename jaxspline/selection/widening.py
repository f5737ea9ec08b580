"""Factors on the standard error, for what the posterior at one lam and one sigma leaves out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.support.exporting import exportable

# With this many residual degrees of freedom or more, the noise counts as known.
ENOUGH_DF = 30


@exportable
class Widening(NamedTuple):
    """One factor, or one at each of some rising offsets of x, with straight lines between."""

    factor: Array
    sites: Array | None = None

    @staticmethod
    def for_few_residuals(residual_df: Array) -> "Widening":
        """About the ratio of Student's t to the normal at 95%, which it equals at 3 and at 8 df."""
        return Widening(1 + 2 * jnp.maximum(1 / jnp.maximum(residual_df, 0.5) - 1 / ENOUGH_DF, 0))

    def at(self, x: Array) -> Array:
        if self.sites is None:
            return self.factor
        return jnp.interp(jnp.nan_to_num(x), self.sites, self.factor)
