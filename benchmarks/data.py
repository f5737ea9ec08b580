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
