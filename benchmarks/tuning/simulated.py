"""Seeded draws about known curves. The constants were set on "design"; the docs give "report"."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit, ndtri

import jaxspline as js

Function = Callable[[np.ndarray], np.ndarray]


def _peak(x: np.ndarray, at: float, width: float) -> np.ndarray:
    return np.exp(-(((x - at) / width) ** 2))


PLAIN: dict[str, dict[str, Function]] = {
    "design": {
        "sine": lambda x: np.sin(6 * x),
        "line": lambda x: 2 * x,
        "growth": lambda x: np.exp(2 * x) / 3,
        "two waves": lambda x: np.sin(11 * x),
    },
    "report": {
        "parabola": lambda x: 6 * (x - 0.4) ** 2,
        "constant": lambda x: 0 * x,
        "broad hump": lambda x: 2 * _peak(x, 0.55, 0.25),
        "wave and trend": lambda x: np.cos(8 * x) + x,
    },
}
SHARP: dict[str, dict[str, Function]] = {
    "design": {
        "peak on a sine": lambda x: np.sin(6 * x) + 2 * _peak(x, 0.6, 0.025),
        "edge": lambda x: 1.5 * np.tanh(60 * (x - 0.4)),
        "chirp": lambda x: 1.5 * np.sin(1.6 / (x + 0.12)),
    },
    "report": {
        "peak on a slope": lambda x: x - 1 + 3 / (1 + ((x - 0.3) / 0.02) ** 2),
        "plateau": lambda x: 3 * (expit(90 * (x - 0.25)) - expit(90 * (x - 0.7))) - 1.5,
        "damped wave": lambda x: 4 * np.exp(-12 * x) * np.sin(45 * x),
    },
}
DRAWS = 20


@jax.jit
def _loop(x: jax.Array, y: jax.Array, knots: jax.Array) -> jax.Array:
    """Each curve's fitted values after the plain Adam loop of docs/tuning.md."""
    optimizer = optax.adam(0.05)

    def model(point: Any) -> dict[str, Any]:
        moved = js.knots_from_logits(point[1], knots[0], knots[-1], min_gap=1e-4)
        return {"basis": js.BSplineBasis(moved), "lam": jnp.exp(point[0])}

    def one(y: jax.Array) -> jax.Array:
        def step(_: int, state: Any) -> Any:
            slope = jax.grad(lambda point: js.validation_loss(x, y, **model(point)))(state[0])
            updates, memory = optimizer.update(slope, state[1])
            return optax.apply_updates(state[0], updates), memory

        start = jnp.log(1e-6), js.knots_to_logits(knots, min_gap=1e-4)
        point = jax.lax.fori_loop(0, 100, step, (start, optimizer.init(start)))[0]
        return js.penalized_spline(x, y, **model(point))(x)

    return jax.lax.map(one, y)


def _errors(x: np.ndarray, y: np.ndarray, truth: np.ndarray, *counts: int, **options: Any) -> Any:
    """The mean squared error of `tune` over that of REML on each number of quantile knots.

    For least squares on one column it is also given over that of the plain loop.
    """

    def on(count: int) -> Any:
        bases = [js.BSplineBasis(js.quantile_knots(own, count)) for own in x.reshape(len(x), -1).T]
        return bases if x.ndim > 1 else bases[0]

    fitter = js.additive_model if x.ndim > 1 else js.penalized_spline
    ours = js.tune(x, y, on(counts[0]), **options).fit(x)
    rivals = {f"REML on {k}": fitter(x, y, on(k), lam="reml", **options)(x) for k in counts}
    if x.ndim == 1 and not options:
        rivals["the loop"] = _loop(x, y, js.quantile_knots(x, counts[0]))

    def error(curves: jax.Array) -> float:
        return float(np.mean((np.asarray(curves) - truth) ** 2))

    return {name: error(ours) / error(curves) for name, curves in rivals.items()}


def plain(half: str) -> Iterator[tuple[str, dict[str, float]]]:
    """Root mean square errors where knots do not matter. The target is 1.05."""
    for n, noise in ((25, 0.3), (100, 0.5), (400, 0.2)):
        random = np.random.default_rng(n)
        x = random.random(n)
        for name, function in PLAIN[half].items():
            y = function(x) + noise * random.normal(size=(3 * DRAWS, n))
            ratios = _errors(x, y, function(x), 6)
            yield f"{name}, {n} points", {rival: own**0.5 for rival, own in ratios.items()}


def _sharp(half: str, observe: Callable[..., Any], n: int) -> Iterator[tuple[str, Any]]:
    """Squared errors with 10 knots. The targets are 0.5 of REML on those, and 1 of REML on 40."""
    random = np.random.default_rng(n)
    for name, function in SHARP[half].items():
        x, y, truth, options = observe(function, random.random(n), random)
        yield name, _errors(x, y, truth, 10, 40, **options)


def gaussian(half: str) -> Iterator[tuple[str, dict[str, float]]]:
    def observe(function: Function, x: np.ndarray, random: np.random.Generator) -> Any:
        return x, function(x) + 0.2 * random.normal(size=(DRAWS, x.size)), function(x), {}

    return _sharp(half, observe, 500)


def binomial(half: str) -> Iterator[tuple[str, dict[str, float]]]:
    def observe(function: Function, x: np.ndarray, random: np.random.Generator) -> Any:
        y = random.binomial(20, expit(function(x)), (DRAWS // 2, x.size))
        return x, y, function(x), {"family": "binomial", "trials": 20}

    return _sharp(half, observe, 500)


def quantile(half: str) -> Iterator[tuple[str, dict[str, float]]]:
    def observe(function: Function, x: np.ndarray, random: np.random.Generator) -> Any:
        y = function(x) + 0.2 * random.normal(size=(DRAWS // 4, x.size))
        return x, y, function(x) + 0.2 * ndtri(0.8), {"loss": js.Quantile(0.8)}

    return _sharp(half, observe, 500)


def additive(half: str) -> Iterator[tuple[str, dict[str, float]]]:
    def observe(function: Function, x: np.ndarray, random: np.random.Generator) -> Any:
        X = np.c_[random.random(x.size), x]
        truth = np.sin(5 * X[:, 0]) + function(x)
        return X, truth + 0.2 * random.normal(size=(DRAWS // 2, x.size)), truth, {}

    return _sharp(half, observe, 500)


KINDS = (plain, gaussian, binomial, quantile, additive)
