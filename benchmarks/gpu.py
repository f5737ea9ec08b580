"""Sizes for a GPU, on data that is already there. Goals are for an H100 in float32."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

import jaxspline as js
from benchmarks.data import uneven_knots
from benchmarks.harness import Case


def _data(*shape: int) -> tuple[Array, Array]:
    """At most a million points on a CPU, where this only shows that the case runs."""
    if jax.default_backend() == "cpu":
        shape = (min(shape[0], 10**6 // (shape[1:] or (1,))[0]), *shape[1:])
    jitter, noise = jax.random.split(jax.random.key(0))
    x = jnp.arange(shape[-1]) + jax.random.uniform(jitter, shape, maxval=0.9)
    x = jnp.sort(x / shape[-1])
    return x, jnp.sin(12 * x) + 0.3 * jax.random.normal(noise, shape)


def _basis(size: int) -> js.Basis:
    return js.BSplineBasis(uneven_knots(size))


def _case(
    work: Callable[[Array, Array], object], *shape: int, goal: float | None = None
) -> Callable[[], Case]:
    return lambda: Case(partial(work, *_data(*shape)), goal=goal)


def evaluate() -> Case:
    spline = js.Spline(_basis(32), jnp.cos(jnp.arange(32.0)))
    return Case(partial(jax.device_put(spline), _data(10**8)[0]), goal=2e-3)


def on_basis(size: int, **options: str) -> Callable[[Array, Array], js.Fit]:
    return partial(js.penalized_spline, basis=_basis(size), **options)


def additive(x: Array, y: Array) -> js.Fit:
    return js.additive_model(jnp.stack([x, 97 * x % 1, 1009 * x % 1], axis=-1), y)


@jax.jit
def gradient(x: Array, y: Array) -> Array:
    return jax.grad(lambda y: (js.smoothing_spline(x, y)(x) ** 2).sum())(y)


_CASES = {
    "1e8 evaluations": evaluate,
    "smooth 1,000 points": _case(js.smoothing_spline, 1000),
    "smooth 1e6 points": _case(js.smoothing_spline, 10**6),
    "smooth 1e7 points, given lam": _case(partial(js.smoothing_spline, lam=1.0), 10**7, goal=0.05),
    "smooth 10,000 curves of 200 points": _case(js.smoothing_spline, 10**4, 200),
    "the same with shared x": _case(lambda x, y: js.smoothing_spline(x[0], y), 10**4, 200),
    "the same, robust": _case(partial(js.smoothing_spline, loss="robust"), 10**4, 200),
    "smooth 1e6 curves of 200 points": _case(js.smoothing_spline, 10**6, 200, goal=1),
    "gradient of 5,000 curves of 2,000 points": _case(gradient, 5000, 2000),
    "fit 1,000 points on 40 coefficients": _case(on_basis(40), 1000),
    "fit 1e7 points on 64 coefficients": _case(on_basis(64), 10**7),
    "fit 10,000 curves of 200 points on 40 coefficients": _case(on_basis(40), 10**4, 200),
    "additive model of 1e6 points": _case(additive, 10**6),
    "tune 200 points": _case(partial(js.tune, basis=_basis(10)), 200),
}
LARGE_CASES = {f"gpu, {name}": case for name, case in _CASES.items()}
