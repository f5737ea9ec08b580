"""Seeded inputs."""

from typing import Any

import numpy as np

AT = np.linspace(0.01, 0.99, 99)


def noisy_sine(shape: Any, *, ordered: bool = True) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    x = random.random(shape)
    x = np.sort(x) if ordered else x
    return x, np.sin(12 * x) + 0.3 * random.normal(size=shape)


def uneven_knots(size: int) -> Any:
    """Knots on [0, 1] for this many cubic B-splines, with gaps that differ up to tenfold."""
    running = np.cumsum(np.random.default_rng(1).uniform(0.1, 1, size - 3))
    return np.r_[0, running / running[-1]]


def clamped(knots: Any) -> Any:
    """SciPy's knot vector for a cubic."""
    return np.pad(knots, 3, mode="edge")


def interpax_p(x: Any, lam: Any) -> Any:
    """interpax's smoothing parameter, which it normalises by the spacing of x."""
    n, span, gaps = len(x), x[-1] - x[0], x[1:] - x[:-1]
    unit = 80 * span**3 / n**2.5 / (1 + span**2 / (gaps**2).sum()) ** 0.5
    return unit / (unit + lam)
