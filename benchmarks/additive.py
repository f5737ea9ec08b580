"""Additive models of three or four terms with 20 coefficients each, and surfaces."""

from functools import partial
from typing import Any

import numpy as np

import jaxspline as js
from benchmarks.harness import Case, Peer, Work, in_gamrs, in_r

AT = np.random.default_rng(1).uniform(0.05, 0.95, (50, 4))


def _data(n: int) -> tuple[Any, Any]:
    """Gu and Wahba's four functions, of which the last is zero."""
    random = np.random.default_rng(0)
    X = random.random((n, 4))
    a, b, c, _ = X.T
    peaks = 0.2 * c**11 * (10 * (1 - c)) ** 6 + 10 * (10 * c) ** 3 * (1 - c) ** 10
    return X, 2 * np.sin(np.pi * a) + np.exp(2 * b) + peaks + 2 * random.normal(size=n)


def additive(n: int, count: int, target: float) -> Case:
    """Each library places its own knots. The peers' are natural splines, so answers differ."""
    X, y = _data(n)
    X, at = X[:, :count].copy(), AT[:, :count].copy()

    def bam() -> Work:
        terms = " + ".join(f"s(X{i}, bs='cr', k=20)" for i in range(1, count + 1))
        call = f"mgcv::bam(y ~ {terms}, discrete=TRUE)"
        answer = f"predict(fit, data.frame(matrix(at, ncol={count}, byrow=TRUE)), discrete=FALSE)"
        columns = {f"X{i + 1}": X[:, i].copy() for i in range(count)}
        setup = "loadNamespace('mgcv')"
        return partial(in_r, call, answer, 1 if n > 1e5 else 10, setup, y=y, at=at, **columns)

    def gamrs() -> Work:
        return partial(in_gamrs, 20, X, y, at, 1 if n > 1e5 else 9)

    def ours() -> js.Fit:
        """On bases of a fixed size, as the peers' are."""
        bases = [js.BSplineBasis(js.quantile_knots(x, 16)) for x in X.T]
        return js.additive_model(X, y, bases, lam="reml")

    peers = [
        Peer("mgcv bam, discrete", bam, min(target, 8), "Rscript", np.asarray),
        Peer("gamrs", gamrs, target, "gamrs", np.asarray),
        Peer("our default, which checks its bases", lambda: partial(js.additive_model, X, y)),
    ]
    return Case(ours, peers, lambda fit: fit(at))


def counts(n: int) -> Case:
    X, y = _data(n)
    y = np.random.default_rng(2).poisson(np.exp(y / 8))
    return Case(partial(js.additive_model, X, y, family="poisson"))


def surface(on_grid: bool) -> Case:
    a = np.linspace(0, 1, 1000)
    y = np.sin(6 * np.outer(a, a)) + np.random.default_rng(0).normal(size=(1000, 1000))
    X = np.stack(np.meshgrid(a, a, indexing="ij"), axis=-1).reshape(-1, 2)
    return Case(
        partial(js.grid_spline, (a, a), y) if on_grid else partial(js.surface_spline, X, y.ravel())
    )


CASES = {
    "additive, three terms, 400 points": partial(additive, 400, 3, 1),
    "additive, three terms, 2e5 points": partial(additive, 200_000, 3, 40),
    "additive, four terms, 1e4 points": partial(additive, 10**4, 4, 2),
    "additive, four terms, 1e6 points": partial(additive, 10**6, 4, 8),
    "additive, 1e5 counts": partial(counts, 10**5),
    "surface, 1e6 scattered points": partial(surface, False),
    "surface, 1000 by 1000 grid": partial(surface, True),
}
