"""Counts as rates or proportions, with their exposure or trials in the weights."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Host, Values, cast, precision
from jaxspline.data.observations import Observations
from jaxspline.likelihoods.families import FAMILIES
from jaxspline.support.compiling import compiled
from jaxspline.support.types import EitherArray


def per_exposure(
    observations: Observations, family: str, offset: ArrayLike | None, trials: ArrayLike | None
) -> Observations:
    """Divide y by each row's exposure or trials, and multiply the weights by it."""
    for name, given in (("offset", offset), ("trials", trials)):
        takers = [key for key, own in FAMILIES.items() if own and own.exposure == name]
        if given is not None and family not in takers:
            needs = " or ".join(f'"{key}"' for key in takers)
            raise ValueError(f"{name} is for family={needs}, found family={family!r}.")
    if offset is None and trials is None:
        return observations
    logged = offset is not None
    size = observations.read_beside(*((offset, "offset") if logged else (trials, "trials")))
    weights = Host(np.ones(())) if observations.weights is None else observations.weights
    parts, dtype = (observations.y, weights, size), observations.precision(size)
    y: Values
    if all(isinstance(part, Host) for part in parts):
        with np.errstate(all="ignore"):  # the fit reports bad rows
            rates = _rates(
                np.broadcast_arrays(*(cast(own, np.dtype(float)) for own in parts)), logged, np
            )
            # In x64 mode, float64 rates would make the results of float32 data float64 too.
            kept = dtype if dtype != precision() else np.float64
            y, weights = (Host(part.astype(kept), weak=False) for part in rates)
    else:
        y, weights = _rates_on_device([cast(part, dtype) for part in parts], logged)
    return dataclasses.replace(observations, y=y, weights=weights)


def _rates(
    parts: Sequence[EitherArray], logged: bool, xp: ModuleType
) -> tuple[EitherArray, EitherArray]:
    y, weights, size = parts
    exposure = xp.exp(size) if logged else size
    # With no exposure a count of zero is an absent row, and any other is an infinite rate.
    empty, impossible = (exposure == 0) & (y == 0), (exposure == 0) & (y != 0)
    return y / xp.where(empty, 1, exposure), weights * xp.where(impossible, 1, exposure)


@partial(compiled, static_argnames="logged")
def _rates_on_device(parts: Sequence[Array], logged: bool) -> list[Array]:
    """An absent or a bad row must not put NaN into the gradient of a shared one."""
    parts = jnp.broadcast_arrays(*parts)
    rates = _rates(stop_gradient(parts), logged, jnp)
    sound = jnp.isfinite(rates[0]) & jnp.isfinite(rates[1])
    safe = _rates([jnp.where(sound, part, 1) for part in parts], logged, jnp)
    return [jnp.where(sound, *pair) for pair in zip(safe, rates, strict=True)]
