"""Many curves of 200 points. R is timed on the first few, and its time scaled to the batch."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js
from benchmarks.data import AT, interpax_p, noisy_sine
from benchmarks.harness import Case, Peer, SelfTimed, Work, in_r

CURVES, POINTS, COMPARED = 10_000, 200, 100
KNOTS = js.uniform_knots(0, 1, 26)


def batch(shared: bool = False, missing: float = 0.0, curves: int = CURVES) -> tuple[Any, Any]:
    random = np.random.default_rng(2)
    x = np.linspace(0, 1, POINTS)
    if not shared:  # the peers go wrong at gaps as small as purely random x has
        x = 0.1 * x + 0.9 * noisy_sine((curves, POINTS))[0]
    y = np.sin(12 * x) + 0.3 * random.normal(size=(curves, POINTS))
    return x, np.where(random.random(y.shape) < missing, np.nan, y)


def _first_values(curves: Any) -> Any:
    return curves(AT)[:COMPARED]


def loop_in_r(call: str, predict: str, x: Any, y: Any, curves: int) -> Work:
    """`call` fits the complete rows a and b, and `predict` evaluates that fit f."""

    def work() -> SelfTimed:
        rows = f"i <- (j - 1) * {POINTS} + 1:{POINTS}; i <- i[!is.na(y[i])]; a <- x[i]; b <- y[i]"
        loop = f"lapply(1:{curves}, function(j) {{{rows}; {call}}})"
        answer = f"sapply(fit[1:{COMPARED}], function(f) {predict})"
        vectors = {"x": np.broadcast_to(x, y.shape)[:curves].copy(), "y": y[:curves], "at": AT}
        run = in_r(loop, answer, setup="loadNamespace('mgcv')" * ("mgcv" in call), **vectors)
        return SelfTimed(run.seconds * len(y) / curves, run.values.reshape(COMPARED, -1))

    return work


def chosen(target: float, criterion: str = "reml", mapped: bool = False, **kind: Any) -> Case:
    """R chooses by GCV. By default it also thins its knots, which makes it another smoother."""
    x, y = batch(**kind)
    smooth: Any = partial(js.smoothing_spline, lam=criterion)
    peers = [
        Peer(
            f"R smooth.spline, {name}",
            partial(loop_in_r, f"smooth.spline(a, b{option})", "predict(f, at)$y", x, y, 1000),
            goal,
            "Rscript",
            np.asarray if criterion == "gcv" else None,
        )
        for name, option, goal in [("all knots", ", all.knots=TRUE", target), ("thinned", "", None)]
    ]
    return Case(
        partial(jax.jit(jax.vmap(smooth)) if mapped else smooth, x, y), peers, _first_values
    )


def shared_and_given() -> Case:
    x, y = batch(shared=True)

    def scipy() -> Work:
        from scipy.interpolate import make_smoothing_spline

        return lambda: make_smoothing_spline(x, y, lam=1e-4, axis=1)(x)

    peer = Peer("SciPy make_smoothing_spline", scipy, 3, "scipy", np.asarray)
    return Case(lambda: js.smoothing_spline(x, y, lam=1e-4)(x), [peer])


def own_and_given() -> Case:
    x, y = map(jnp.asarray, batch())

    def interpax() -> Work:
        from interpax import CubicSmoothingSpline

        def smooth(x: Any, y: Any) -> Any:
            return CubicSmoothingSpline(x, y, p=interpax_p(x, 1e-4), check=False)(AT)

        return partial(jax.jit(jax.vmap(smooth)), x, y)

    peer = Peer("interpax under vmap", interpax, 10, "interpax", np.asarray)
    return Case(lambda: js.smoothing_spline(x, y, lam=1e-4)(AT), [peer])


def penalized() -> Case:
    x, y = batch()
    step = KNOTS[1]
    knots = f"list(a=seq({-3 * step}, {1 + 3 * step}, length.out=34))"
    call = f"mgcv::gam(b ~ s(a, bs='bs', k=30), knots={knots}, method='REML')"
    loop = partial(loop_in_r, call, "predict(f, list(a=at))", x, y, COMPARED)
    peer = Peer("mgcv gam", loop, 300, "Rscript", np.asarray)
    ours = partial(js.penalized_spline, x, y, js.BSplineBasis(KNOTS), lam="reml")
    return Case(ours, [peer], _first_values)


def million() -> Case:
    """The input is 3.2 GB and the output 8.3 GB in float64. Only df is kept between calls."""
    x, y = (np.tile(part, (100, 1)) for part in batch())
    return Case(lambda: js.smoothing_spline(x, y, lam="reml").df)


CASES = {
    "batch, own x, REML": partial(chosen, 12),
    "batch, own x, REML, 20% missing": partial(chosen, 12, missing=0.2),
    "batch, own x, REML, through vmap": partial(chosen, 6, mapped=True),
    "batch, own x, GCV": partial(chosen, 12, "gcv"),
    "batch, shared x, REML": partial(chosen, 40, shared=True),
    "batch, shared x, GCV": partial(chosen, 40, "gcv", shared=True),
    "batch, shared x, given lam, fit and evaluate": shared_and_given,
    "batch, own x, given lam, fit and evaluate": own_and_given,
    "batch, own x, REML on 30 coefficients": penalized,
}
# Too large for some machines, so run only when named.
LARGE_CASES = {"million curves, own x, REML": million}
