"""Factors on the standard error, for what the posterior at one lam and one sigma leaves out."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.exporting import exportable

# With this many residual degrees of freedom or more, the noise counts as known.
ENOUGH_DF = 30
# Likewise lam, with this many df beyond a line's; and how much wider a line's band is. These were
# set on the first half of benchmarks/quality.
ENOUGH_BENDS, AT_A_LINE = 3, 0.25


@exportable
class Widening(NamedTuple):
    """One factor, or one at each of some rising offsets of x, with straight lines between."""

    factor: Array
    sites: Array | None = None

    @staticmethod
    def of_default(summary: Summary, sizes: Sizes, estimated: Array | float = 1.0) -> Widening:
        """For a noise that rests on few residuals, and a lam that rests on few bends.

        The first factor is about the ratio of Student's t to the normal at 95%, which it equals at
        3 and at 8 df. The second allows for a bend that the data were too noisy to show.

        Args:
            estimated: the share of the noise's variance that comes from the residuals.
        """
        noise = 1 + 2 * estimated * jnp.maximum(
            1 / jnp.maximum(summary.residual_df, 0.5) - 1 / ENOUGH_DF, 0
        )
        doubt = jnp.maximum(1 - (summary.df - sizes.null_dimension) / ENOUGH_BENDS, 0)
        return Widening(
            noise * (1 + AT_A_LINE * doubt * (sizes.rank > sizes.null_dimension).astype(float))
        )

    def at(self, x: Array) -> Array:
        if self.sites is None:
            return self.factor
        return jnp.interp(jnp.nan_to_num(x), *map(jnp.nan_to_num, (self.sites, self.factor)))
