"""Origins: epoch times and other large offsets are taken off before float32 can round them."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.data.arrays import Host, Values, cast, is_dated
from jaxspline.data.dates import as_dates
from jaxspline.support.arrays import out_of_reach, variation
from jaxspline.support.compiling import fetch
from jaxspline.support.float64 import nearest_in
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import EitherArray, Numbers

# Values this many times further from zero than from each other get an origin.
_FAR = 8
# The same for the middle three quarters of the values, as judged from this many of them.
_VERY_FAR, _SAMPLED = 256, 31


def far_offset(least: Numbers, greatest: Numbers, xp: ModuleType = jnp) -> EitherArray:
    """The value of a range nearest to zero if the range lies far from zero, or else zero."""
    nearest = xp.minimum(xp.maximum(least, 0), greatest)
    return xp.where((abs(nearest) / _FAR > greatest - least) & xp.isfinite(nearest), nearest, 0)


class Points(Pytree):
    """Positions on their way into compiled code, where `Origin.offsets` finishes the job."""

    # Terms that add up to the positions, largest first.
    terms: tuple[Array, ...]
    # Whether the host has already subtracted the origin.
    shifted: bool = static()

    @staticmethod
    def exactly(x: Values, dtype: np.dtype) -> Points:
        """In as many terms as it takes to keep every digit."""
        first = cast(x, dtype)
        if not isinstance(x, Host) or (x.remainder is None and x.value.itemsize <= dtype.itemsize):
            return Points((first,), False)
        with np.errstate(invalid="ignore"):
            second = cast(np.nan_to_num(x.minus(first)), dtype)
            third = cast(np.nan_to_num(x.minus(first, second)), dtype)
        return Points((first, second, third), False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.terms[0].dtype


class Origin(Pytree):
    """The number `high + low`, one for each curve. It is zero unless needed, and a constant."""

    high: EitherArray
    low: EitherArray
    dated: bool = static()
    # For a curve that repeats, what rounding took off its period.
    period_error: EitherArray = None

    @staticmethod
    def zero(shape: tuple[int, ...], dtype: np.dtype) -> Origin:
        return Origin(np.zeros(shape, dtype), np.zeros(shape, dtype), False)

    @staticmethod
    def split(
        values: Values,
        dtype: np.dtype,
        used: EitherArray = True,
        *,
        periodic: bool = False,
        exact: bool = False,
    ) -> tuple[Origin, EitherArray]:
        """An origin for each row of values, set by the entries `used`, and the offsets from it.

        Args:
            exact: leave the offsets of host values in float64.
        """
        zeros = np.zeros(values.shape[:-1], dtype)
        origin = Origin(zeros, zeros, is_dated(values), zeros if periodic else None)
        if not (isinstance(values, Host) and values.needs_origin(dtype)):
            return origin, cast(values, dtype)
        kept = values.value.dtype if exact and values.value.itemsize > dtype.itemsize else dtype
        rounded = values.value if values.remainder is None else values.minus()
        with np.errstate(invalid="ignore", over="ignore"):
            least, greatest = _range_for_origin(rounded, used)
            target = far_offset(least, greatest, np)
            if target.any():
                high = target.astype(dtype)
                low = np.where(abs(target - high) > greatest - least, target - high, 0)
                origin = origin._replace(high=high, low=low.astype(dtype))
                rounded = values.minus(high[..., None], origin.low[..., None])
            if periodic:
                least, greatest = _extremes(rounded, used)
                error = (greatest - least) - (cast(greatest, dtype) - cast(least, dtype))
                origin = origin._replace(period_error=cast(np.nan_to_num(error), dtype))
        return origin, cast(rounded, kept)

    def in_precision(self, dtype: str) -> Origin:
        """The same number, with as much of it in `high` as this precision can hold."""
        high = nearest_in(self.high + self.low, dtype)
        return self._replace(high=high, low=(self.high - high) + self.low)

    def checked(self, x: Values, name: str = "x") -> Values:
        if isinstance(x, Host) and x.dated != self.dated and not np.isnan(x.value).all():
            kinds = ("dates", "plain numbers") if x.dated else ("plain numbers", "dates")
            raise TypeError(f"{name} holds {kinds[0]}, but the knots are {kinds[1]}. Use one kind.")
        return x

    def locate(
        self, x: Values, dtype: np.dtype, name: str = "x", cycle: Numbers | None = None
    ) -> Points:
        """Prepare positions for `offsets`, subtracting on the host whenever that is possible.

        Args:
            x: a batch of origins pairs with its leading axes.
            cycle: the knots of a curve that repeats. Many periods out, float32 would lose the
                phase, so x is wrapped first.
        """
        self.checked(x, name)
        batch = np.shape(self.high)
        if (
            not isinstance(x, Host)
            or out_of_reach(self, cycle)
            or (batch and batch != x.shape[:-1])
        ):
            return Points.exactly(x, dtype)
        high, low = self._host_parts(x)
        wraps = cycle is not None and dtype == np.float32
        if not (wraps or high.any()):
            return Points((cast(x, dtype),), True)
        with np.errstate(invalid="ignore", divide="ignore"):
            offsets = x.minus(high, low)
            if wraps:
                knots = np.asarray(cycle)
                period = np.float64(knots[..., -1] - knots[..., 0]) + np.asarray(self.period_error)
                period, start = period.reshape(high.shape), knots[..., 0].reshape(high.shape)
                offsets = offsets - np.where(period > 0, (offsets - start) // period * period, 0)
        return Points((cast(offsets, dtype),), True)

    def offsets(self, points: Points, cycle: Array | None = None) -> Array:
        """Positions measured from this origin, for one curve; less whole periods, with `cycle`."""
        first, *rest = points.terms
        if points.shifted:
            return first
        high, low = stop_gradient((self.high, self.low))
        if not rest:
            return (first - high) - low
        offsets = ((first - high) + (rest[0] - low)) + rest[1]
        if cycle is None:
            return offsets
        # The remainder of a float is exact, so each term is wrapped before they are added.
        period = jnp.where(cycle[-1] > cycle[0], cycle[-1] - cycle[0], 1)
        whole = stop_gradient(period)
        phase = sum(lax.rem(term, whole) for term in (*points.terms, -high, -low))
        turns = jnp.where(jnp.isfinite(offsets), (offsets - phase) / whole, 0)
        return phase - turns * (stop_gradient(self.period_error) + variation(period))

    def above(self, other: Origin) -> Array:
        """The difference of two origins, with every digit."""
        return (self.high - other.high) + (self.low - other.low)

    def add_to(self, offsets: Array) -> Array:
        """Offsets back in the user's units, rounded to their dtype. Batch axes lead."""
        trailing = (..., *[None] * (offsets.ndim - np.ndim(self.high)))
        high, low = stop_gradient((self.high, self.low))
        return (offsets + jnp.asarray(low)[trailing]) + jnp.asarray(high)[trailing]

    def restore(self, offsets: EitherArray) -> Array | np.ndarray:
        """Like `add_to`, but in NumPy float64 or dates where digits would be lost."""
        if out_of_reach(self, offsets):
            return self.add_to(offsets)
        high, low = self._host_parts(offsets)
        if self.dated:
            return as_dates(high, low + fetch(offsets))
        return self.in_float64(offsets) if high.any() else jax.device_put(offsets)

    def in_float64(self, offsets: Numbers) -> np.ndarray:
        high, low = self._host_parts(offsets)
        return high + (low + fetch(offsets))

    def shared_row(self, offsets: Numbers) -> np.ndarray:
        """The knots in float64, for a library that has one set for a whole batch."""
        rows = self.in_float64(offsets).reshape(-1, offsets.shape[-1])
        if (rows != rows[0]).any():
            raise ValueError(
                "the curves of this batch have different knots, which SciPy cannot hold. Convert "
                "one at a time: jax.tree.map(lambda leaf: leaf[i], curves).to_scipy()."
            )
        return rows[0]

    def _host_parts(self, offsets: EitherArray) -> list[np.ndarray]:
        trailing = (..., *[None] * (offsets.ndim - np.ndim(self.high)))
        return [fetch(part, np.float64)[trailing] for part in (self.high, self.low)]


def _range_for_origin(values: np.ndarray, used: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """The range of each row, or of its bulk where a few strays, such as 0 for an unknown time,
    would otherwise cost the bulk most of its digits.
    """
    whole, stride = _extremes(values, used), -(-values.shape[-1] // _SAMPLED)
    used = used if np.ndim(used) == 0 else np.broadcast_to(used, values.shape)[..., ::stride]
    ordered = np.sort(np.where(used, values[..., ::stride], np.nan), axis=-1)
    count = (~np.isnan(ordered)).sum(axis=-1, keepdims=True)
    trim = np.minimum((count + 4) // 8, ordered.shape[-1] - 1)
    low, high = (np.take_along_axis(ordered, at, -1)[..., 0] for at in (trim, count - 1 - trim))
    strays = (abs(low) > _VERY_FAR * (high - low)) & (high > low) & (far_offset(*whole, np) == 0)
    return np.where(strays, low, whole[0]), np.where(strays, high, whole[1])


def _extremes(values: np.ndarray, used: Numbers) -> tuple[np.ndarray, np.ndarray]:
    least = np.fmin.reduce(values, axis=-1, initial=np.inf, where=used)
    return least, np.fmax.reduce(values, axis=-1, initial=-np.inf, where=used)
