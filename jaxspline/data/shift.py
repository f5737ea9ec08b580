"""`Shift`: take a large offset off before values enter the user's own `jit`."""

import numpy as np

from jaxspline.data.arrays import ArrayLike, Host, read
from jaxspline.data.dates import as_dates
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import Numbers


class Shift(Pytree):
    """Measures times, or any values far from zero, from the least of those given here.

    The fitters do this themselves for NumPy and pandas values. But an argument of your own `jit`,
    or a JAX array, is rounded first: in float32, epoch seconds to two minutes. So shift data and
    queries alike before they go in. Units stay as they are, and dates count in days.

    >>> seconds = 1_700_000_000 + np.arange(3)
    >>> shift = js.Shift(seconds)
    >>> jax.jit(lambda t: t)(shift(seconds)).tolist(), shift.undo(2.5).tolist()
    ([0.0, 1.0, 2.0], 1700000002.5)
    """

    high: float = static()
    low: float = static()
    dated: bool = static()

    def __init__(self, values: ArrayLike) -> None:
        host = _on_host(values)
        if not np.isfinite(host.value).any():
            raise ValueError("values has nothing to measure from: all of them are missing.")
        high = float(host.value[np.isfinite(host.value)].min())
        rest = host.minus(high)
        self._set(high=high, low=float(rest[np.isfinite(rest)].min()), dated=host.dated)

    def __call__(self, values: ArrayLike) -> np.ndarray:
        """The distances from the origin, in NumPy float64, with NaN for what is missing."""
        host = _on_host(values)
        if host.dated != self.dated:
            raise TypeError(
                f"values must be {'dates' if self.dated else 'plain numbers'} here too."
            )
        return host.minus(self.high, self.low)

    def undo(self, distances: ArrayLike) -> Numbers:
        """Back to NumPy float64, or to dates."""
        rest = self.low + np.asarray(distances, np.float64)
        return as_dates(np.float64(self.high), rest) if self.dated else self.high + rest

    def _describe(self) -> str:
        return f"from {self.undo(0)}"


def _on_host(values: ArrayLike) -> Host:
    host = read(values, "values", dates=True)
    if not isinstance(host, Host):
        raise TypeError(
            "values is a JAX array, which has lost its digits already. Shift the NumPy or pandas "
            "values that it came from."
        )
    return host
