"""Fits that reweight: spectral baselines, outliers, quantiles and counts."""

from functools import partial
from typing import Any

import numpy as np

import jaxspline as js
from benchmarks.data import noisy_sine
from benchmarks.harness import Case, Peer, Work


def baselines() -> Case:
    """pybaselines' defaults. It stops within 0.1% of the weights, and uses numba if it can.

    Its knots run on past the ends, where differences are the integral that we take but for 1e-3.
    """
    random, x = np.random.default_rng(0), np.linspace(0, 1, 1000)
    centres, heights = random.random((2, 1000, 8, 1))
    peaks = (5 * heights * np.exp(-(((x - centres) / 0.008) ** 2))).sum(axis=1)
    y = np.sin(3 * x) + peaks + 0.05 * random.normal(size=peaks.shape)
    basis = js.BSplineBasis(js.uniform_knots(0, 1, 98))

    def ours() -> Any:
        loss = js.Asymmetric(0.01)
        return js.penalized_spline(x, y, basis, lam=1e3 / 99**3, loss=loss)(x)

    def loop() -> Work:
        from pybaselines import Baseline

        fitter = Baseline(x)
        return lambda: np.stack([fitter.pspline_asls(row)[0] for row in y])

    return Case(ours, [Peer("pybaselines pspline_asls", loop, 3, "pybaselines", np.asarray)])


def ragged(fitter: Any, **options: Any) -> Case:
    """200 curves of 1,000 points, each with its own x and a tenth missing."""
    x, y = noisy_sine((200, 1000))
    random = np.random.default_rng(1)
    y = random.poisson(np.exp(y)) if "family" in options else y
    return Case(partial(fitter, x, np.where(random.random(y.shape) < 0.1, np.nan, y), **options))


def one_curve(fitter: Any, n: int, **options: Any) -> Case:
    x, y = noisy_sine(n)
    if "family" in options:
        y = np.random.default_rng(1).poisson(np.exp(y))
    return Case(partial(fitter, x, y, **options))


KINDS: dict[str, dict[str, Any]] = {
    "robust": {"loss": "robust"},
    "quantile": {"loss": js.Quantile(0.9)},
    "counts": {"family": "poisson"},
}
CASES = {
    "reweighted, baselines of 1000 spectra": baselines,
    "reweighted, own x and gaps, baselines": partial(
        ragged,
        js.penalized_spline,
        basis=js.BSplineBasis(js.uniform_knots(0, 1, 98)),
        lam=1e3 / 99**3,
        loss=js.Asymmetric(0.01),
    ),
    "reweighted, own x and gaps, counts": partial(ragged, js.smoothing_spline, family="poisson"),
    **{
        f"reweighted, {kind}, {fitter.__name__}, 1e4 points": partial(
            one_curve, fitter, 10**4, **options
        )
        for kind, options in KINDS.items()
        for fitter in (js.penalized_spline, js.smoothing_spline)
    },
    "reweighted, increasing, 1e4 points": partial(
        one_curve, js.penalized_spline, 10**4, shape="increasing"
    ),
}
