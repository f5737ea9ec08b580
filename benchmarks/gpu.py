"""Sizes for a GPU, on data that is already there. Goals are for an H100 in float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxspline as js
from benchmarks.data import uneven_knots
from benchmarks.harness import Case


def _data(*shape: int) -> tuple[Any, Any]:
    """A hundredth of the size on a CPU, where this only shows that the case runs."""
    if jax.default_backend() == "cpu":
        shape = (shape[0] // 100, *shape[1:])
    jitter, noise = jax.random.split(jax.random.key(0))
    x = jnp.arange(shape[-1]) + jax.random.uniform(jitter, shape, maxval=0.9)
    x = jnp.sort(x / shape[-1])
    return x, jnp.sin(12 * x) + 0.3 * jax.random.normal(noise, shape)


def evaluate() -> Case:
    spline = js.Spline(js.BSplineBasis(uneven_knots(32)), jnp.cos(jnp.arange(32.0)))
    return Case(partial(jax.device_put(spline), _data(10**8)[0]), goal=2e-3)


def fit_on_basis() -> Case:
    return Case(partial(js.penalized_spline, *_data(10**7), js.BSplineBasis(uneven_knots(64))))


LARGE_CASES = {
    "gpu, 1e6 curves of 200 points by REML": lambda: Case(
        partial(js.smoothing_spline, *_data(10**6, 200)), goal=1
    ),
    "gpu, smooth 1e7 points, fixed lam": lambda: Case(
        partial(js.smoothing_spline, *_data(10**7), lam=1.0), goal=0.05
    ),
    "gpu, 1e8 evaluations": evaluate,
    "gpu, fit 1e7 points on 64 coefficients by REML": fit_on_basis,
}
