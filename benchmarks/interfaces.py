"""Each public function by plain call, jit, vmap and grad, at three sizes, in milliseconds.

It shows gaps between the interfaces, and growth. `python -m benchmarks.interfaces [words]`
"""

import sys
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxspline as js
from benchmarks.data import noisy_sine
from benchmarks.harness import median_seconds

SIZES, CURVES = (30, 2000, 20_000), 16
BASIS = js.BSplineBasis(js.uniform_knots(0, 1, 16))
SPLINE = js.Spline(BASIS, np.cos(np.arange(20.0)))
LAYER = js.SplineLayer(BASIS, 10, 10, key=jax.random.key(0))
MONOTONE = js.MonotoneSpline(BASIS, np.cos(np.arange(20.0)))


def _fitter(fit: Any, **options: Any) -> Any:
    return lambda x, y: fit(x, y, **options)(0.5)


def _of_two_columns(fit: Any) -> Any:
    return lambda x, y: fit(np.c_[x, 97 * x % 1], y)([0.5, 0.5])


# Functions of x, which is fixed, and of y, which is mapped over and differentiated.
WORK = {
    "evaluate": lambda x, y: SPLINE(y),
    "integrate": lambda x, y: SPLINE.integrate(0, y),
    "design": lambda x, y: BASIS(y),
    "layer": lambda x, y: LAYER(y.reshape(-1, 10)),
    "monotone inverse": lambda x, y: MONOTONE.inverse(y),
    "interpolating_spline": _fitter(js.interpolating_spline),
    "smoothing_spline": _fitter(js.smoothing_spline),
    "penalized_spline": _fitter(js.penalized_spline),
    "regression_spline": _fitter(js.regression_spline, basis=BASIS),
    "standard errors": lambda x, y: js.smoothing_spline(x, y, lam=1e-3).se(x),
    "validation_loss": lambda x, y: js.validation_loss(x, y, BASIS, lam=1e-3),
    "robust": _fitter(js.smoothing_spline, loss="robust"),
    "quantile": _fitter(js.smoothing_spline, loss=js.Quantile(0.9)),
    "poisson": lambda x, y: js.penalized_spline(x, y * y, BASIS, family="poisson")(0.5),
    "shape": _fitter(js.penalized_spline, basis=BASIS, shape="increasing"),
    "additive_model": _of_two_columns(js.additive_model),
    "surface_spline": _of_two_columns(js.surface_spline),
}
SEARCHES = {
    "free_knot_spline": _fitter(js.free_knot_spline, n_interior=4),
    "tune": lambda x, y: js.tune(x, y, BASIS, learn="lam").loss,
}


def times(work: Any, n: int, differentiable: bool) -> list[float]:
    """The time under vmap is for each of 16 curves."""
    x, y = noisy_sine(n)
    x = 0.9 * x + np.linspace(0, 0.1, n)  # without ties in float32, for the interpolant
    one, batch = partial(work, x), y + np.random.default_rng(0).normal(size=(CURVES, n)) / 10
    calls = [(one, y, 1), (jax.jit(one), y, 1), (jax.jit(jax.vmap(one)), batch, CURVES)]
    calls += [(jax.jit(jax.grad(lambda y: one(y).sum())), y, 1)] * differentiable
    for call, argument, _ in calls:
        jax.block_until_ready(call(argument))
    return [median_seconds(partial(call, a), 0.2)[0] * 1e3 / count for call, a, count in calls]


def main() -> None:
    print("| plain, jit, vmap, grad |", " | ".join(f"n = {n:,}" for n in SIZES), "|")
    for name, work in (WORK | SEARCHES).items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            cells = [
                ", ".join(f"{float(f'{t:.2g}'):g}" for t in times(work, n, name in WORK))
                for n in SIZES
            ]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
