"""What a finished fit has left of its working data."""

import jax.numpy as jnp
from jax import Array

from jaxspline.data.sample import Sample
from jaxspline.fitters.fit import Fit
from jaxspline.likelihoods.objective import Cases, Objective
from jaxspline.solvers.triangle import Design


def working_residuals(
    fit: Fit, sample: Sample, design: Design, objective: Objective | None
) -> tuple[Array, Array, Array]:
    """The fitted values, residuals and weights of one curve, all zero in a row that is not used.

    The values are measured from the origin of y.
    """
    y, weights, *_ = Cases.of(sample)
    fitted = design.values(jnp.nan_to_num(fit.spline.working))
    fitted += fit.spline.level.above(sample.units.origin)
    residuals = y - fitted
    if objective:
        assert fit.statistics.weights is not None
        residuals, weights = objective.residuals(y, fitted, fit.sigma), fit.statistics.weights
    used = (weights > 0) & jnp.isfinite(residuals)
    return jnp.where(used, fitted, 0), jnp.where(used, residuals, 0), jnp.where(used, weights, 0)
