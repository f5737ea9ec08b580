"""Evaluating, fitting and tuning curves on a basis."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js
from benchmarks.data import AT, clamped, noisy_sine, uneven_knots
from benchmarks.harness import Case, Peer, Work

MILLION = 10**6


def _curve(size: int) -> tuple[Any, Any, Any]:
    x = noisy_sine(MILLION, ordered=False)[0]
    return uneven_knots(size), np.random.default_rng(2).normal(size=size), x


def _interpax_inputs(knots: Any, coef: Any, x: Any) -> tuple[Any, tuple[Any, ...]]:
    import interpax
    from scipy.interpolate import BSpline, PPoly

    def evaluate(pieces: Any, knots: Any, x: Any) -> Any:
        return interpax.PPoly(pieces, knots, check=False)(x)

    pieces = PPoly.from_spline(BSpline(clamped(knots), coef, 3)).c[:, 3:-3]
    return evaluate, tuple(map(jnp.asarray, (pieces, knots, x)))


def evaluate(size: int) -> Case:
    knots, coef, x = _curve(size)

    def interpax() -> Work:
        function, inputs = _interpax_inputs(knots, coef, x)
        return partial(jax.jit(function), *inputs)

    def scipy() -> Work:
        from scipy.interpolate import BSpline

        return partial(BSpline(clamped(knots), coef, 3), x)

    ours = partial(js.Spline(js.BSplineBasis(knots), coef), jnp.asarray(x))
    return Case(
        ours,
        [
            Peer("interpax PPoly", interpax, 4, "interpax", np.asarray),
            Peer("SciPy BSpline", scipy, 8, "scipy", np.asarray),
        ],
    )


def evaluate_gradient(size: int) -> Case:
    """Each side differentiates in its own coefficients, so only the values can be compared."""
    knots, coef, x = _curve(size)

    def gradient(function: Any) -> Any:
        return jax.jit(jax.value_and_grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1)))

    def interpax() -> Work:
        function, inputs = _interpax_inputs(knots, coef, x)
        return partial(gradient(function), *inputs)

    def value(result: Any) -> Any:
        return result[0]

    ours = gradient(lambda coef, knots, x: js.Spline(js.BSplineBasis(knots), coef)(x))
    peers = [Peer("interpax PPoly", interpax, 3, "interpax", value)]
    return Case(partial(ours, *map(jnp.asarray, (coef, knots, x))), peers, value)


def fit(n: int, ordered: bool) -> Case:
    (x, y), knots = noisy_sine(n, ordered=ordered), uneven_knots(64)

    def scipy() -> Work:
        from scipy.interpolate import make_lsq_spline

        order = np.argsort(x)
        return partial(make_lsq_spline, x[order], y[order], clamped(knots), method="norm-eq")

    def values(curve: Any) -> Any:
        return curve(AT)

    peer = Peer(
        "SciPy make_lsq_spline, sorted x", scipy, 3 if n == MILLION else None, "scipy", values
    )
    return Case(partial(js.penalized_spline, x, y, js.BSplineBasis(knots), lam=0.0), [peer], values)


def small_fit() -> Case:
    (x, y), knots = noisy_sine(1000), uneven_knots(32)
    basis = js.BSplineBasis(knots)

    def scipy() -> Work:
        from scipy.interpolate import make_lsq_spline

        return lambda: make_lsq_spline(x, y, clamped(knots), method="norm-eq")(x)

    peer = Peer("SciPy make_lsq_spline", scipy, 1, "scipy", np.asarray)
    return Case(lambda: js.penalized_spline(x, y, basis, lam=0.0)(x), [peer])


def fit_by_reml() -> Case:
    work = partial(js.penalized_spline, *noisy_sine(MILLION), js.BSplineBasis(uneven_knots(64)))
    return Case(
        partial(work, lam="reml"), [Peer("our fixed lam", lambda: partial(work, lam=1.0), 1 / 1.5)]
    )


def validation_gradient(n: int, folds: bool) -> Case:
    knots = jnp.asarray(uneven_knots(64))
    x, y = noisy_sine((2, n), ordered=folds)
    data = tuple(map(jnp.asarray, (x[0], y[0], x[1], y[1])))

    def loss(lam: Any, knots: Any, x: Any, y: Any, *held_out: Any) -> Any:
        validation = 5 if folds else held_out
        return js.validation_loss(x, y, js.BSplineBasis(knots), lam=lam, validation=validation)

    def fit_and_predict() -> Any:
        return js.penalized_spline(*data[:2], js.BSplineBasis(knots), lam=0.01)(data[2])

    ours = partial(jax.jit(jax.grad(loss, (0, 1))), 0.01, knots, *data)
    return Case(ours, [Peer("our fit and predict", lambda: fit_and_predict, 1 / 4)])


CASES = {
    "evaluate 1e6 points, 32 coefficients": partial(evaluate, 32),
    "evaluate 1e6 points, 1024 coefficients": partial(evaluate, 1024),
    "evaluate with gradient, 32 coefficients": partial(evaluate_gradient, 32),
    "evaluate with gradient, 1024 coefficients": partial(evaluate_gradient, 1024),
    "fit 1e6 sorted points, 64 coefficients": partial(fit, MILLION, True),
    "fit 1e6 unsorted points, 64 coefficients": partial(fit, MILLION, False),
    "fit 1e7 sorted points, 64 coefficients": partial(fit, 10 * MILLION, True),
    "fit and evaluate 1e3 points, 32 coefficients": small_fit,
    "fit 1e6 points by REML": fit_by_reml,
    "validation gradient, 1e6 + 1e6 points": partial(validation_gradient, MILLION, False),
    "validation gradient, 1e6 points in 5 folds": partial(validation_gradient, MILLION, True),
    "validation gradient, 1e3 + 1e3 points": partial(validation_gradient, 1000, False),
    "fit 1000 curves of 200 points by REML": lambda: Case(
        partial(js.penalized_spline, *noisy_sine((1000, 200)), lam="reml")
    ),
}
