"""What all families share: Newton's method on the penalized deviance, and Laplace REML.

A family is for a y that is not negative. It is a rate or a proportion, and the weights include the
exposure or the trials. That leaves the likelihood as it was.
"""

import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.observations import Centring
from jaxspline.likelihoods.objective import (
    Cases,
    Iterate,
    Memory,
    Objective,
    Regression,
    WorkingData,
)
from jaxspline.selection.criteria import Noise
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.selection.widening import Widening
from jaxspline.support.arrays import safe_divide
from jaxspline.support.batching import Shape
from jaxspline.support.float64 import EPSILON
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray


class Family(Objective):
    """A likelihood, up to its dispersion. A subclass sets `family` and gives the next four methods.

    Laplace REML (Wood 2011) differs from REML on the working data only in that the weights move
    with lam. That acts like a factor on the noise variance: the iterate's scale.
    """

    # The greatest value that y may have.
    most: ClassVar[float] = math.inf
    # The argument that gives each row's exposure, if there is one: "offset" or "trials".
    exposure: ClassVar[str | None] = None
    centring: ClassVar[Centring] = "zero"
    # The variance over the one that the family assumes, or None if it is to be estimated.
    dispersion: EitherArray | None = None

    def link(self, mean: Array) -> Array:
        """The curve's value at which y has this mean."""
        raise NotImplementedError

    def inverse_link(self, curve: Array) -> Array:
        """The mean of y where the curve has this value."""
        raise NotImplementedError

    def half_deviance(self, y: Array, curve: Array) -> Array:
        """Minus the log-likelihood of each y, less its least value, which is at a mean of y."""
        raise NotImplementedError

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        """With D the half deviance as a function of the curve: -D', D'' and D''' / D''.

        D'' must be positive. On a canonical link the first two are y - mean and y's variance.
        """
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f'family="{self.family}"'

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.dispersion)  # type: ignore[arg-type]

    def fault(self, cases: Cases) -> Array:
        mean, given = cases.mean(cases.y), self._noise(cases, jnp.ones(())).least
        return first_fault(
            (~((given > 0) & (given < jnp.inf)), Status.BAD_DISPERSION),
            (((cases.y < 0) | (cases.y > self.most)).any(), Status.BAD_COUNTS),
            ((mean <= 0) | (mean >= self.most * (1 - 100 * EPSILON)), Status.NO_EVENTS),
        )

    def start(self, cases: Cases, lams: Shape) -> tuple[Iterate, Memory]:
        mean = cases.mean(cases.y)
        near = self.link((cases.y + mean) / 2)
        # Weights that follow y make overdispersion look like signal, so then the start is level.
        curve = jnp.where(self._noise(cases, mean).free, self.link(mean), near)
        return Iterate(curve, jnp.ones(lams, curve.dtype)), near.max()

    def working(self, cases: Cases, point: Iterate, memory: Memory) -> WorkingData:
        residual, variance, _ = self.derivatives(cases.y, point.fitted)
        # A floor on the weights changes the steps, but not where they lead.
        tiny = EPSILON
        least = stop_gradient(tiny**0.5 * abs(residual) + tiny**1.5 * cases.largest(variance))
        variance = jnp.where(variance > least, variance, least)
        step = safe_divide(residual, variance)
        return WorkingData(
            point.fitted + step, cases.weights * variance, self._noise(cases, point.scale)
        )

    def _noise(self, cases: Cases, correction: Array) -> Noise:
        if self.dispersion is not None:
            return Noise(self.dispersion, jnp.asarray(False), correction)
        # If each y is at one bound or the other, as for single trials, its mean fixes its variance.
        return Noise(jnp.ones(()), ((cases.y > 0) & (cases.y < self.most)).any(), correction)

    def update(
        self, cases: Cases, point: Iterate, highest: Array, found: Regression
    ) -> tuple[Iterate, Memory, Array]:
        _, variance, bend = self.derivatives(cases.y, point.fitted)
        # Newton's method overshoots a mean with no bound, and takes long to come back.
        ceiling = stop_gradient(jnp.maximum(point.fitted, highest) + 2)
        step = (
            jnp.minimum(found.fitted, ceiling if math.isinf(self.most) else jnp.inf) - point.fitted
        )
        reach = stop_gradient(abs(step) / (1 + abs(point.fitted)))
        fitted = point.fitted + step / jnp.maximum(cases.largest(reach) / 2, 1)
        # Next to a line the ratio is rounding error, and lam hardly matters.
        bent = found.penalized_df > EPSILON**0.4
        scale = 1 - found.drift(bend) / jnp.where(bent, found.penalized_df, 1)
        # Far from the fixed point the drift means little, and must not throw lam far.
        before = stop_gradient(point.scale)
        scale = jnp.clip(scale, jnp.maximum(before / 1.5, 0.1), jnp.minimum(before * 1.5, 10))
        scale = jnp.where(bent, scale, before)
        # Where the mean has all but reached a bound, the curve may go on falling for ever.
        matters = jnp.minimum(1e3 * variance / cases.mean(variance), 1)
        change = cases.largest(reach * matters)
        change += (abs(scale - point.scale) * jnp.minimum(found.penalized_df, 1)).sum() / 100
        mean = cases.mean(cases.y)
        saturated = cases.mean(variance) < EPSILON * self.derivatives(mean, self.link(mean))[1]
        return Iterate(fitted, scale), highest, jnp.where(saturated, jnp.nan, change)

    def loss(self, y: Array, fitted: Array, scale: Array) -> Array:
        return 2 * self.half_deviance(y, fitted)

    def residuals(self, y: Array, fitted: Array, sigma: Array) -> Array:
        return safe_divide(*self.derivatives(y, fitted)[:2])

    def scores(
        self, cases: Cases, point: Iterate, memory: Memory, last: Outcome, plain: Scores
    ) -> Scores:
        deviance = 2 * (cases.weights * self.half_deviance(cases.y, point.fitted)).sum()
        summary, units = last.summary, last.totals.units
        penalty = units.weight_scale * units.y_scale**2 * summary.penalty
        # The residuals of the working data are Pearson's.
        noise = self._noise(cases, point.scale)
        dispersion = noise.variance(jnp.nan_to_num(plain.sigma) ** 2)
        free = last.sizes.null_dimension * jnp.log(units.weight_scale / (2 * math.pi * dispersion))
        # This is the extended quasi-likelihood of Nelder and Pregibon (1987).
        misfit = (deviance + penalty) / dispersion + cases.n * jnp.log(dispersion)
        if plain.widening:  # the noise is in doubt only as far as it was estimated
            estimated = 1 - noise.least / dispersion
            plain = plain._replace(widening=Widening.of_default(summary, last.sizes, estimated))
        return plain._replace(
            sigma=jnp.sqrt(dispersion),
            gcv=safe_divide(cases.n * deviance, (cases.n - summary.df) ** 2),
            reml=(misfit + summary.log_det + free) / 2,
        )


def log_ratio(y: Array, log_mean: Array) -> Array:
    """y log(y / mean), which is zero at y = 0."""
    return y * (jnp.log(jnp.where(y > 0, y, 1)) - log_mean)
