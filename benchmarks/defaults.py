"""The default lam beside `lam="reml"`, whose time it may exceed by 30%."""

from collections.abc import Callable
from functools import partial

import numpy as np

import jaxspline as js
from benchmarks.data import noisy_sine
from benchmarks.harness import Case, Peer


def beside_reml(fitter: Callable[..., js.Fit], shape: tuple[int, ...], shared: bool) -> Case:
    x, y = noisy_sine(shape)
    if shared:
        x, y = x[0], y - np.sin(12 * x) + np.sin(12 * x[0])
    work = partial(fitter, x, y)
    return Case(work, [Peer("our REML", lambda: partial(work, lam="reml"), 1 / 1.3)])


def additive(x: np.ndarray, y: np.ndarray, **options: str) -> js.Fit:
    return js.additive_model(np.stack([x, 97 * x % 1, 1009 * x % 1], axis=-1), y, **options)


_SIZES = {"200 points": (200,), "2,000 points": (2000,), "1e6 points": (10**6,)}
_FITTERS = {"smoothing": js.smoothing_spline, "penalized": js.penalized_spline}
CASES = {
    **{
        f"default, {name}, {size}": partial(beside_reml, fitter, shape, False)
        for name, fitter in (_FITTERS | {"additive": additive}).items()
        for size, shape in _SIZES.items()
    },
    **{
        f"default, {name}, 2,000 curves, {own} x": partial(beside_reml, fitter, (2000, 200), shared)
        for name, fitter in _FITTERS.items()
        for own, shared in (("own", False), ("shared", True))
    },
}
