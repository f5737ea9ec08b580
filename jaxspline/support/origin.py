"""Origins: epoch times and other large offsets are taken off before float32 can round them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxspline.support.arrays import frozen, is_traced
from jaxspline.support.host import Host, Values, as_dates, cast, is_dated
from jaxspline.support.pytree import Pytree, static

# Values this many times further from zero than from each other get an origin.
_FAR = 8


def far_offset(least: Any, greatest: Any, xp: Any = jnp) -> Any:
    """The value of a range nearest to zero if the range lies far from zero, or else zero."""
    nearest = xp.minimum(xp.maximum(least, 0), greatest)
    return xp.where((abs(nearest) / _FAR > greatest - least) & xp.isfinite(nearest), nearest, 0)


class Points(Pytree):
    """Positions on their way into compiled code, where `Origin.offsets` finishes the job."""

    # Terms that add up to the positions, largest first.
    terms: tuple[Any, ...]
    # Whether the host has already subtracted the origin.
    shifted: bool = static()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[0].shape


class Origin(Pytree):
    """The number `high + low`, one for each curve. It is zero unless needed, and a constant."""

    high: Any
    low: Any
    dated: bool = static()

    @staticmethod
    def zero(shape: tuple[int, ...], dtype: np.dtype, dated: bool = False) -> "Origin":
        return Origin(np.zeros(shape, dtype), np.zeros(shape, dtype), dated)

    @staticmethod
    def split(values: Values, dtype: np.dtype, used: Any = True) -> tuple["Origin", Any]:
        """An origin for each row of values, set by the entries `used`, and the offsets from it."""
        zero = Origin.zero(values.shape[:-1], dtype, is_dated(values))
        if not isinstance(values, Host) or (values.remainder is None and dtype == np.float64):
            return zero, cast(values, dtype)
        rounded = values.value if values.remainder is None else values.minus()
        least = np.fmin.reduce(rounded, axis=-1, initial=np.inf, where=used)
        greatest = np.fmax.reduce(rounded, axis=-1, initial=-np.inf, where=used)
        with np.errstate(invalid="ignore", over="ignore"):
            target = far_offset(least, greatest, np)
            if not target.any():
                return zero, cast(rounded, dtype)
            high = target.astype(dtype)
            low = np.where(abs(target - high) > greatest - least, target - high, 0).astype(dtype)
            offsets = values.minus(high[..., None], low[..., None])
        return Origin(high, low, zero.dated), cast(offsets, dtype)

    def locate(self, x: Values, dtype: np.dtype, name: str = "x") -> Points:
        """Prepare positions for `offsets`, subtracting on the host whenever that is possible."""
        if is_dated(x) and not self.dated:
            raise TypeError(f"{name} holds dates, but the knots are plain numbers. Use one kind.")
        if not isinstance(x, Host):
            return Points((cast(x, dtype),), False)
        if not is_traced(self.high, self.low) and np.size(self.high):
            high, low = np.asarray(self.high), np.asarray(self.low)
            if not (high.any() or low.any()):
                return Points((cast(x, dtype),), True)
            if (high == high.flat[0]).all() and (low == low.flat[0]).all():
                return Points((cast(x.minus(high.flat[0], low.flat[0]), dtype),), True)
        first = cast(x, dtype)
        if x.remainder is None and x.value.itemsize <= dtype.itemsize:
            return Points((first,), False)
        with np.errstate(invalid="ignore"):
            second = cast(np.nan_to_num(x.minus(first)), dtype)
            third = cast(np.nan_to_num(x.minus(first, second)), dtype)
        return Points((first, second, third), False)

    def offsets(self, points: Points) -> Array:
        """Positions measured from this origin, for one curve."""
        first, *rest = points.terms
        if points.shifted:
            return first
        high, low = frozen((self.high, self.low))
        if not rest:
            return (first - high) - low
        return ((first - high) + (rest[0] - low)) + rest[1]

    def add_to(self, offsets: Array) -> Array:
        """Offsets back in the user's units, rounded to their dtype. Batch axes lead."""
        trailing = (..., *[None] * (offsets.ndim - np.ndim(self.high)))
        high, low = frozen((self.high, self.low))
        return (offsets + jnp.asarray(low)[trailing]) + jnp.asarray(high)[trailing]

    def restore(self, offsets: Any) -> Array | NDArray[Any]:
        """Like `add_to`, but in NumPy float64 or dates where digits would be lost."""
        if is_traced(self, offsets):
            return self.add_to(offsets)
        high, low = self._host_parts(offsets)
        if self.dated:
            return as_dates(high, low + np.asarray(offsets))
        return self.in_float64(offsets) if high.any() else jnp.asarray(offsets)

    def in_float64(self, offsets: Any) -> NDArray[Any]:
        high, low = self._host_parts(offsets)
        return high + (low + np.asarray(offsets))

    def shared_row(self, offsets: Any) -> NDArray[Any]:
        """The knots in float64, for a library that has one set for a whole batch."""
        rows = self.in_float64(offsets).reshape(-1, offsets.shape[-1])
        if (rows != rows[0]).any():
            raise ValueError(
                "the curves of this batch have different knots, which SciPy cannot hold. Convert "
                "one at a time: jax.tree.map(lambda leaf: leaf[i], curves).to_scipy()."
            )
        return rows[0]

    def zeroed(self) -> "Origin":
        return jax.tree.map(np.zeros_like, self)

    def _host_parts(self, offsets: Any) -> list[NDArray[Any]]:
        trailing = (..., *[None] * (offsets.ndim - np.ndim(self.high)))
        return [np.asarray(part, np.float64)[trailing] for part in (self.high, self.low)]
