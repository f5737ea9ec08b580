"""One penalized least-squares fit, and its statistics in the user's units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Totals
from jaxspline.selection import criteria
from jaxspline.selection.choice import Choice
from jaxspline.selection.widening import Widening
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.arrays import nan_unless, safe_divide, safe_sqrt
from jaxspline.support.float64 import EPSILON


class Scores(NamedTuple):
    """The statistics that a loss or a family may define in a way of its own."""

    sigma: Array
    gcv: Array
    reml: Array
    # The weight that the posterior counts as one.
    weight_scale: Array
    # Of each row, in the last IRLS step.
    weights: Array | None = None
    widening: Widening | None = None


class Outcome(NamedTuple):
    """The one result of every solver. Its summary is still in the solver's units."""

    # These two are NaN already, if it failed.
    curve: Any
    posterior: Any
    summary: Summary
    sizes: Sizes
    totals: Totals
    # In the user's units.
    log_lam: Array
    status: Array
    widening: Widening | None = None
    # How the search for lam ended, if there was one.
    choice: Choice | None = None

    def scores(self) -> Scores:
        """Those of least squares. A curve that interpolates has no sigma and no GCV score."""
        summary, sizes, units = self.summary, self.sizes, self.totals.units
        unit = units.y_scale * jnp.sqrt(units.weight_scale)
        spare = (summary.residual_df >= 1e4 * EPSILON * sizes.n) | (sizes.n != sizes.rank)
        sigma = unit * safe_sqrt(safe_divide(summary.rss, summary.residual_df))
        sigma, gcv = nan_unless(spare, (sigma, unit * criteria.reported_gcv(summary, sizes) * unit))
        reml = (
            criteria.reported_reml(summary, sizes)
            + (sizes.n - sizes.null_dimension) * jnp.log(units.y_scale)
            - self.totals.log_weight_sum / 2
        )
        return Scores(sigma, gcv, reml, units.weight_scale, None, self.widening)
