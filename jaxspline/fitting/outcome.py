"""From a solver's numbers to a `Fit` in the user's units."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Sample
from jaxspline.fitting import criteria
from jaxspline.fitting.fit import Fit, Posterior
from jaxspline.fitting.statistics import Statistics
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.arrays import (
    divide,
    epsilon,
    nan_unless,
    root,
)
from jaxspline.support.status import Status


class Outcome(NamedTuple):
    """One least-squares fit, with its numbers still in the solver's units."""

    # NaN already, if it failed.
    curve: Any
    posterior: Posterior
    summary: Summary
    sizes: Sizes
    sample: Sample
    log_lam: Array
    status: Array

    def fit(self) -> Fit:
        curve, posterior, summary, sizes, sample, log_lam, status = self
        ok, units = status == Status.OK, sample.units
        unit = units.y_scale * jnp.sqrt(units.weight_scale)
        spare = summary.residual_df >= 16 * epsilon(unit) * sizes.n
        noise = {
            "sigma": unit * root(divide(summary.rss, summary.residual_df)),
            "gcv": unit * criteria.gcv(summary, sizes) * unit,
        }
        reml = (
            criteria.reml(summary, sizes)
            + (sizes.n - sizes.least_df) * jnp.log(units.y_scale)
            - sample.log_weight_sum() / 2
        )
        return Fit(
            spline=curve,
            log_lam=nan_unless(ok, log_lam),
            df=nan_unless(ok, summary.df),
            statistics=Statistics.of(
                reml=nan_unless(ok, reml),
                **nan_unless(ok & (spare | (sizes.n != sizes.most_df)), noise),
            ),
            posterior=posterior,
            weight_scale=units.weight_scale,
            count=sizes.n,
            selection=None,
            code=status.astype(unit.dtype),
        )
