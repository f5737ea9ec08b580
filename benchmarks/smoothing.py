"""The smoothing spline. The peers always get sorted x."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxspline as js
from benchmarks.data import AT, interpax_p, noisy_sine
from benchmarks.harness import Case, Peer, Work, in_r


def _values(curve: Any) -> Any:
    return curve(AT)


def fixed(n: int, ordered: bool = True) -> Case:
    """At a lam small enough for the peers to be right: their time does not depend on it."""
    (x, y), lam = noisy_sine(n, ordered=ordered), 1e-3 / n**2

    def sorted_data() -> tuple[Any, Any]:
        order = np.argsort(x)
        return x[order], y[order]

    def csaps() -> Work:
        from csaps import CubicSmoothingSpline

        return partial(CubicSmoothingSpline, *sorted_data(), smooth=1 / (1 + lam))

    def scipy() -> Work:
        from scipy.interpolate import make_smoothing_spline

        return partial(make_smoothing_spline, *sorted_data(), lam=lam)

    peers = [
        Peer("csaps", csaps, 10 if ordered else None, "csaps", _values),
        Peer("SciPy make_smoothing_spline", scipy, 25 if ordered else None, "scipy", _values),
    ]
    return Case(partial(js.smoothing_spline, x, y, lam=lam), peers if n <= 10**6 else [], _values)


def gradient(n: int) -> Case:
    x, y = map(jnp.asarray, noisy_sine(n))

    def slope_of(smooth: Any) -> Work:
        return partial(
            jax.jit(jax.grad(lambda *inputs: (smooth(*inputs)(AT) ** 2).sum())), 1e-3 / n**2, x, y
        )

    def interpax() -> Work:
        from interpax import CubicSmoothingSpline

        return slope_of(
            lambda lam, x, y: CubicSmoothingSpline(x, y, p=interpax_p(x, lam), check=False)
        )

    ours = slope_of(lambda lam, x, y: js.smoothing_spline(x, y, lam=lam))
    return Case(ours, [Peer("interpax CubicSmoothingSpline", interpax, 6, "interpax", np.asarray)])


def chosen(n: int, criterion: str) -> Case:
    """The peers choose by GCV, so only then are the answers compared."""
    small, same = n <= 2500, criterion == "gcv"
    x, y = noisy_sine(n)
    if small:  # SciPy's search raises an error on gaps as small as random x has
        x = 0.9 * x + 0.1 * np.linspace(0, 1, n)

    def r() -> Work:
        call = "smooth.spline(x, y, all.knots=TRUE)"
        return partial(in_r, call, "predict(fit, at)$y", 100 if small else 1, x=x, y=y, at=AT)

    def scipy() -> Work:
        from scipy.interpolate import make_smoothing_spline

        return partial(make_smoothing_spline, x, y)

    peers = [Peer("R smooth.spline", r, 4, "Rscript", np.asarray if same else None)]
    if small:
        peers.append(
            Peer("SciPy make_smoothing_spline", scipy, 200, "scipy", _values if same else None)
        )
    return Case(partial(js.smoothing_spline, x, y, lam=criterion), peers, _values)


def many_lengths() -> Case:
    """Nearly all of it is compilation, so the first call is the figure."""
    series = [noisy_sine(n) for n in range(10, 2001, 10)]
    return Case(lambda: [js.smoothing_spline(x, y)(x) for x, y in series])


CASES = {
    "loop over 200 series of different lengths": many_lengths,
    "smooth 1e5 points, fixed lam": partial(fixed, 10**5),
    "smooth 1e6 points, fixed lam": partial(fixed, 10**6),
    "smooth 1e6 unsorted points, fixed lam": partial(fixed, 10**6, False),
    "smooth 1e7 points, fixed lam": partial(fixed, 10**7),
    "smooth 1e5 points, gradient in lam": partial(gradient, 10**5),
    "smooth 2500 points by REML": partial(chosen, 2500, "reml"),
    "smooth 2500 points by GCV": partial(chosen, 2500, "gcv"),
    "smooth 1e6 points by REML": partial(chosen, 10**6, "reml"),
    "smooth 1e6 points by GCV": partial(chosen, 10**6, "gcv"),
}
