"""Successes out of trials, with the logit link."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.likelihoods.family import Family, log_ratio


class Binomial(Family):
    """y is a proportion with mean `sigmoid(curve)`."""

    family: ClassVar[str] = "binomial"
    most: ClassVar[float] = 1.0
    exposure: ClassVar[str | None] = "trials"

    def link(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def inverse_link(self, curve: Array) -> Array:
        return jax.nn.sigmoid(curve)

    def half_deviance(self, y: Array, curve: Array) -> Array:
        log_yes, log_no = jax.nn.log_sigmoid(curve), jax.nn.log_sigmoid(-curve)
        return log_ratio(y, log_yes) + log_ratio(1 - y, log_no)

    def derivatives(self, y: Array, curve: Array) -> tuple[Array, Array, Array]:
        yes, no = jax.nn.sigmoid(curve), jax.nn.sigmoid(-curve)
        return y * no - (1 - y) * yes, yes * no, no - yes
