"""How soon `tune` reaches its held-out loss, and what a step costs for a whole batch."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxspline as js
from benchmarks.harness import Case, Peer, SelfTimed, Work, timed

BASIS = js.BSplineBasis(js.uniform_knots(0, 1, 8))
# A search that has not reached our loss after this many evaluations stops all the same.
MOST_EVALUATIONS = 5000


def _peak(n: int, *curves: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.random(n)
    truth = np.sin(6 * x) + 2 * np.exp(-(((x - 0.6) / 0.025) ** 2))
    return x, truth + 0.1 * random.normal(size=(*curves, n))


def one_curve() -> Case:
    """SciPy searches the same compiled loss from the same start, and stops within 1% of ours."""
    x, y = _peak(500)

    def search(method: str) -> Work:
        from scipy.optimize import minimize

        @jax.jit
        def loss(point: jax.Array) -> jax.Array:
            basis = js.BSplineBasis(js.knots_from_logits(point[1:], 0, 1, min_gap=1e-4))
            return js.validation_loss(x, y, basis, lam=jnp.exp(point[0]))

        tuned = js.tune(x, y, BASIS)
        start, goal = np.r_[np.log(tuned.history.lam[0]), np.zeros(9)], 1.01 * float(tuned.loss)

        def stop(intermediate_result: Any) -> None:
            if intermediate_result.fun <= goal:
                raise StopIteration

        options = {"method": method, "callback": stop, "options": {"maxfev": MOST_EVALUATIONS}}
        return lambda: minimize(lambda point: float(loss(point)), start, **options).fun

    peers = [
        Peer(f"SciPy {method}", partial(search, method), 10, "scipy", np.asarray)
        for method in ("Nelder-Mead", "Powell", "COBYQA")
    ]
    return Case(partial(js.tune, x, y, BASIS), peers, lambda tuned: tuned.loss)


def shared_step() -> Case:
    """A step is a tenth of what ten more add, with an optimiser that never stops early."""
    x, y = _peak(200, 10_000)
    options = {"joint_lam": True, "shared_knots": True, "optimizer": optax.adam(0.05)}
    # From the knots that it found there is no second descent.
    basis = js.tune(x, y, BASIS, joint_lam=True, shared_knots=True).fit[0].spline.basis

    def step() -> SelfTimed:
        few, more = (
            timed(partial(js.tune, x, y, basis, steps=own, **options))[0] for own in (2, 12)
        )
        return SelfTimed((more - few) / 10, None)

    fit = partial(js.penalized_spline, x, y, basis, lam=1e-6)
    return Case(step, [Peer("our fit at a given lam", lambda: fit, 1 / 3)])


def shared_whole() -> Case:
    x, y = _peak(200, 10_000)
    return Case(partial(js.tune, x, y, BASIS, joint_lam=True, shared_knots=True))


CASES = {
    "tune 500 points with 8 knots": one_curve,
    "tune, a shared step for 10,000 curves": shared_step,
    "tune, all shared steps for 10,000 curves": shared_whole,
}
