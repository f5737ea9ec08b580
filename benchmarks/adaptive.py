"""`free_knot_spline`'s error against the true function, beside R's two smoothers.

Each figure is the median over 20 draws of the mean squared error at x.
"""

import sys

import jax
import numpy as np
from numpy import exp, log, pi, sign, sin, sqrt

import jaxspline as js
from benchmarks.harness import in_r, installed

JUMPS = {0.1: 4, 0.23: -5, 0.4: 3, 0.44: -4, 0.65: 5, 0.81: -4}

# The function, its range, n, the noise, and the sizes k and m for mgcv.
KNOWN = {
    "bump": (lambda x: sin(x) + 2 * exp(-30 * x**2), -2, 2, 101, 0.3, 40, 5),
    "rational": (lambda x: 40 * x / (1 + 100 * x**2) + 4, -2, 2, 500, 0.2, 80, 8),
    "doppler": (
        lambda x: 5 * sqrt(x * (1 - x)) * sin(2.1 * pi / (x + 0.05)),
        0,
        0.9975,
        400,
        0.2,
        160,
        8,
    ),
    "heavisine": (
        lambda x: 4 * sin(4 * pi * x) - sign(x - 0.3) - sign(0.72 - x),
        0,
        1,
        512,
        0.3,
        100,
        8,
    ),
}
# These were made up later, and three constants were then adjusted.
LATER = {
    "plain sine": (sin, 0, 10, 300, 0.3, 40, 5),
    "fast sine": (lambda x: sin(40 * pi * x), 0, 1, 600, 0.3, 120, 5),
    "parabola": (lambda x: x**2, -1, 1, 120, 0.2, 40, 5),
    "logarithm": (log, 0.02, 3, 250, 0.2, 40, 5),
    "damped wave": (lambda x: exp(-x) * sin(5 * x), 0, 6, 400, 0.05, 60, 5),
    "Lorentz peak": (lambda x: 1 / (1 + (x / 0.04) ** 2), -1, 0.7, 350, 0.08, 60, 5),
    "ramp": (lambda x: np.clip(4 * x - 1.5, 0, 1), 0, 1, 200, 0.1, 40, 5),
    "steps": (lambda x: sum(h * (x > at) for at, h in JUMPS.items()), 0, 1, 600, 0.5, 100, 8),
    "two waves": (lambda x: sin(3 * x) + 0.3 * sin(17 * x), 0, 2, 500, 0.25, 40, 5),
    "few points": (lambda x: sin(4 * x), 0, 1, 50, 0.2, 20, 3),
}
# These had no part in setting any constant.
FRESH = {
    "sine, 1.5 waves": (lambda x: sin(x + 1), 0, 3 * pi, 250, 0.4, 40, 5),
    "sinc": (np.sinc, -4, 5, 300, 0.06, 40, 5),
    "growth": (lambda x: exp(-4 * exp(-x)), 0, 10, 150, 0.05, 40, 5),
    "cusp": (lambda x: sqrt(abs(x - 0.55)), 0, 1, 400, 0.05, 60, 5),
    "sawtooth": (lambda x: (2.6 * x) % 1, 0, 1, 450, 0.12, 80, 8),
    "burst": (lambda x: exp(-(x**2)) * sin(9 * x), -4, 3, 500, 0.15, 80, 8),
}


def draws(problem: tuple) -> tuple:
    function, lo, hi, n, noise, *_ = problem
    x = np.linspace(lo, hi, n)
    return x, function(x), function(x) + noise * np.random.RandomState(0).randn(20, n)


def errors_in_r(problem: tuple) -> list[float]:
    (x, truth, y), (k, m) = draws(problem), problem[-2:]
    fits = [
        "smooth.spline(x, b, all.knots=TRUE)",
        f"mgcv::gam(b ~ s(x, bs='ad', k={k}, m={m}), method='REML')",
    ]
    loop = "apply(matrix(y, ncol=20), 2, function(b) mean((fitted({}) - truth)^2))"
    return [in_r(loop.format(fit), "median(fit)", x=x, y=y, truth=truth).values[0] for fit in fits]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    if not installed("Rscript"):
        sys.exit("skipped, Rscript is not installed")
    print(f"{'':16}{'ours':>10}{'smooth.spline':>15}{'mgcv':>10}{'ratio':>7}")
    for name, problem in {**KNOWN, **LATER, **FRESH}.items():
        (x, truth, y), theirs = draws(problem), errors_in_r(problem)
        ours = np.median(np.mean((np.asarray(js.free_knot_spline(x, y)(x)) - truth) ** 2, axis=1))
        print(
            f"{name:16}{ours:10.3g}{theirs[0]:15.3g}{theirs[1]:10.3g}{ours / min(theirs):7.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
