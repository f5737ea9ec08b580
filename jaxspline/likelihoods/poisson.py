"""Counts, with the log link."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxspline.likelihoods.family import Family, log_ratio


class Poisson(Family):
    """y is a rate with mean `exp(curve)`, and half its deviance is y log(y / mean) - (y - mean)."""

    family: ClassVar[str] = "poisson"
    most: ClassVar[float] = math.inf
    exposure: ClassVar[str | None] = "offset"

    def link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def inverse_link(self, curve: Array) -> Array:
        return jnp.exp(curve)

    def half_deviance(self, y: Array, curve: Array) -> Array:
        return log_ratio(y, curve) - (y - jnp.exp(curve))

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        mean = jnp.exp(curve)
        return y - mean, mean, jnp.ones_like(mean)
