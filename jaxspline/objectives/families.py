"""Counts and proportions, by Newton's method on the canonical link.

Here y is a rate or a proportion, and the weights include the exposure or the trials. That leaves
the likelihood as it was.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.data.observations import Centring
from jaxspline.objectives.objective import Cases, Found, Guess, Last, Objective, Working
from jaxspline.support.arrays import divide, epsilon, frozen
from jaxspline.support.batching import Shape
from jaxspline.support.status import Status, first_fault

# From the curve to the mean of the data.
LINKS: dict[str, Callable[[Array], Array]] = {
    "gaussian": lambda curve: curve,
    "poisson": jnp.exp,
    "binomial": jax.nn.sigmoid,
}


class Family(Objective):
    """Laplace REML differs from REML on the working data, at unit noise, only in that the weights
    move with lam. That acts like a noise variance of another size, which is the guess's scale.
    """

    most: ClassVar[float]
    centring: ClassVar[Centring] = "zero"

    @property
    def name(self) -> str:
        return f'family="{self.family}"'

    def link(self, mean: Array) -> Array:
        raise NotImplementedError

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        """y less its mean, its variance, and the derivative of that variance's logarithm."""
        raise NotImplementedError

    def half_deviance(self, y: Array, curve: Array) -> Array:
        raise NotImplementedError

    def fault(self, cases: Cases) -> Array:
        mean = cases.mean(cases.y)
        return first_fault(
            (((cases.y < 0) | (cases.y > self.most)).any(), Status.BAD_COUNTS),
            ((mean <= 0) | (mean >= self.most * (1 - 100 * epsilon(mean))), Status.NO_EVENTS),
        )

    def start(self, cases: Cases, lams: Shape) -> tuple[Guess, Any]:
        curve = self.link((cases.y + cases.mean(cases.y)) / 2)
        return Guess(curve, jnp.ones(lams, curve.dtype)), curve.max()

    def working(self, cases: Cases, guess: Guess, memory: Any) -> Working:
        residual, variance, _ = self.derivatives(cases.y, guess.fitted)
        # A floor on the weights changes the steps, but not where they lead.
        tiny = epsilon(variance)
        least = frozen(tiny**0.5 * abs(residual) + tiny**1.5 * cases.largest(variance))
        variance = jnp.where(variance > least, variance, least)
        step = divide(residual, variance)
        return Working(guess.fitted + step, cases.weights * variance, jnp.sqrt(guess.scale))

    def advance(
        self, cases: Cases, guess: Guess, highest: Array, found: Found
    ) -> tuple[Guess, Any, Array]:
        _, variance, bend = self.derivatives(cases.y, guess.fitted)
        # Newton's method overshoots an exponential, and takes long to come back.
        ceiling = frozen(jnp.maximum(guess.fitted, highest) + 2)
        step = jnp.minimum(found.fitted, ceiling if self.most > 1 else jnp.inf) - guess.fitted
        reach = frozen(abs(step) / (1 + abs(guess.fitted)))
        fitted = guess.fitted + step / jnp.maximum(cases.largest(reach) / 2, 1)
        # Next to a line the ratio is rounding error, and lam hardly matters.
        bent = found.penalized_df > epsilon(step) ** 0.4
        scale = 1 - found.drift(bend) / jnp.where(bent, found.penalized_df, 1)
        scale = jnp.where(bent, jnp.clip(scale, 0.1, 10), frozen(guess.scale))
        # Where the mean has all but reached a bound, the curve may go on falling for ever.
        matters = jnp.minimum(1e3 * variance / cases.mean(variance), 1)
        change = cases.largest(reach * matters)
        change += (abs(scale - guess.scale) * jnp.minimum(found.penalized_df, 1)).sum() / 100
        saturated = cases.mean(variance) < epsilon(step) * cases.mean(cases.y)
        return Guess(fitted, scale), highest, jnp.where(saturated, jnp.nan, change)

    def statistics(self, cases: Cases, guess: Guess, memory: Any, last: Last) -> dict[str, Array]:
        deviance = 2 * (cases.weights * self.half_deviance(cases.y, guess.fitted)).sum()
        free = last.sizes.least_df * jnp.log(last.fit.weight_scale / (2 * math.pi))
        return {
            "sigma": jnp.ones_like(deviance),
            "gcv": divide(cases.n * deviance, (cases.n - last.fit.df) ** 2),
            "reml": (deviance + last.unit * last.summary.penalty + last.summary.log_det + free) / 2,
        }


def _log_ratio(y: Array, log_mean: Array) -> Array:
    """y log(y / mean), which is zero at y = 0."""
    return y * (jnp.log(jnp.where(y > 0, y, 1)) - log_mean)


class Poisson(Family):
    family: ClassVar[str] = "poisson"
    most: ClassVar[float] = math.inf

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        mean = jnp.exp(curve)
        return y - mean, mean, jnp.ones_like(mean)

    def half_deviance(self, y: Array, curve: Array) -> Array:
        return _log_ratio(y, curve) - (y - jnp.exp(curve))


class Binomial(Family):
    family: ClassVar[str] = "binomial"
    most: ClassVar[float] = 1.0

    def link(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        yes, no = jax.nn.sigmoid(curve), jax.nn.sigmoid(-curve)
        return y * no - (1 - y) * yes, yes * no, no - yes

    def half_deviance(self, y: Array, curve: Array) -> Array:
        log_yes, log_no = jax.nn.log_sigmoid(curve), jax.nn.log_sigmoid(-curve)
        return _log_ratio(y, log_yes) + _log_ratio(1 - y, log_no)


FAMILIES = {"gaussian": None, "poisson": Poisson(), "binomial": Binomial()}
