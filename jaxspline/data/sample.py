"""Data in compiled code: as they arrive, and cleaned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.data.origin import Origin, Points, far_offset
from jaxspline.data.rows import by_row, row_faults, usable_rows
from jaxspline.support.arrays import frozen
from jaxspline.support.batching import Shape
from jaxspline.support.devices import Argument
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault

# The least and the greatest value of a column.
Range = tuple[Array, Array]


class Data(Pytree):
    """The observations in the working precision, with y measured from `level`."""

    columns: tuple[Points, ...]
    y: Array
    level: Origin
    weights: Array | None
    # The lengths of the columns, if they are the axes of a grid.
    grid: Shape = static(default=())
    # Another curve's y, absent in the same rows. Curves that share it share all other work.
    like: Array | None = None

    @property
    def x(self) -> Points:
        """The only column."""
        (x,) = self.columns
        return x

    def arguments(self) -> list[Argument]:
        """The first four fields with their batch shapes, for `map_batch`."""
        rows = self.y.shape[:-1]
        return [
            (self.columns, self.columns[0].shape[:-1]),
            (self.y, rows),
            (self.level, rows),
            (self.weights, () if self.weights is None else self.weights.shape[:-1]),
        ]


class Units(NamedTuple):
    """The user's y is `origin + centre + y_scale * y`, and their weights `weight_scale * weights`.

    The origin holds what the working precision could not. The rest puts the solver's numbers
    near one.
    """

    origin: Origin
    centre: Array
    y_scale: Array
    weight_scale: Array

    @staticmethod
    def of(origin: Origin, y_range: Range, heaviest: Array, levelled: bool) -> "Units":
        least, greatest = y_range
        centre = far_offset(least, greatest) if levelled else jnp.zeros_like(least)
        y_scale = binade(jnp.maximum(greatest - centre, centre - least))
        return Units(origin, centre, y_scale, binade(heaviest))

    def scaled(self, used: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
        """y and the weights in these units, and zero in the other rows."""
        y = jnp.where(used, y - self.centre, 0) * (1 / self.y_scale)
        return y, used if weights is None else jnp.where(used, weights, 0) * (1 / self.weight_scale)

    @property
    def level(self) -> Origin:
        return self.origin._replace(high=self.origin.high + self.centre)


class Given(NamedTuple):
    """The offsets of x and of y, with anything at all in the absent rows."""

    columns: tuple[Array, ...]
    y: Array
    like: Array | None


class Sample(Pytree):
    """One curve's data, finite and of size one. An absent row has weight zero."""

    # An absent row holds each column's least value.
    columns: tuple[Array, ...]
    y: Array
    # Booleans if the user gave none.
    weights: Array
    ranges: tuple[Range, ...]
    n: Array
    units: Units
    status: Array
    # The rows as they came, for a solver that masks them as it goes. Sorting drops them.
    given: Any
    # Whether a constant may be taken off y, as it may if constants fit for free.
    levelled: bool = static()

    @property
    def x(self) -> Array:
        """The only column."""
        (x,) = self.columns
        return x

    @property
    def lo(self) -> Array:
        return self.ranges[0][0]

    @property
    def hi(self) -> Array:
        return self.ranges[0][1]

    @property
    def present(self) -> Array:
        return self.weights.astype(bool)

    def log_weight_sum(self) -> Array:
        if self.weights.dtype == bool:
            return jnp.zeros_like(self.n)
        return jnp.log(jnp.where(self.present, self.weights, 1)).sum()

    def reweighted(self, y: Array, weights: Array) -> "Sample":
        """The same clean x with a working response and weights, in units that suit those."""
        used = weights > 0
        fault = first_fault((used & ~(jnp.isfinite(y) & jnp.isfinite(weights)), Status.NOT_FINITE))
        used &= fault == 0
        heaviest, (y_range,), n, status = _survey(used, weights, [y], fault)
        units = Units.of(Origin.zero((), y.dtype), y_range, heaviest, self.levelled)
        scaled = units.scaled(used, y, weights)
        given = Given(self.columns, y, None)
        return self._replace(
            y=scaled[0], weights=scaled[1], n=n, units=units, status=status, given=given
        )


def clean(data: Data, offsets: Sequence[Array], *, levelled: bool = True) -> Sample:
    """Mask what is absent or bad, so that it has no effect on any value or gradient.

    Args:
        offsets: each column, measured from its origin.
    """
    columns, y, weights = by_row(offsets, data.grid), data.y, data.weights
    pattern = y if data.like is None else data.like
    usable = usable_rows(columns, pattern, weights)
    fault = row_faults(columns, pattern, weights, usable)
    w = jnp.ones_like(pattern) if weights is None else weights
    heaviest, (y_range, *ranges), n, status = _survey(usable, w, [pattern, *columns], fault)
    if data.like is not None:  # apart, so that all the rest is shared by a batch
        (y_range,) = _survey(usable, w, [y], fault)[1]
    units = Units.of(data.level, y_range, heaviest, levelled)
    scaled_y, scaled_weights = units.scaled(usable, y, weights)
    return Sample(
        columns=tuple(jnp.where(usable, x, lo) for x, (lo, _) in zip(columns, ranges, strict=True)),
        y=scaled_y,
        weights=scaled_weights,
        ranges=tuple(ranges),
        n=n,
        units=units,
        status=status,
        given=Given(tuple(columns), y, data.like),
        levelled=levelled,
    )


def _survey(
    used: Array, weights: Array, columns: Sequence[Array], fault: Array
) -> tuple[Array, list[Range], Array, Array]:
    """Over the rows in use: the heaviest weight, each column's range, their count and a status."""
    signed = frozen([weights, *(part for values in columns for part in (-values, values))])
    masked = [jnp.where(used, values, -jnp.inf) for values in signed]
    heaviest, *ends, worst, n = _maxima_and_count([*masked, fault.astype(weights.dtype)], used)
    ends = [jnp.where(heaviest > 0, end, 0) for end in ends]
    ranges = [(-minus_lo, hi) for minus_lo, hi in zip(ends[::2], ends[1::2], strict=True)]
    status = first_fault((worst != 0, worst), (~(heaviest > 0), Status.NO_DATA))
    return heaviest, ranges, n.astype(weights.dtype), status


def _maxima_and_count(arrays: list[Array], counted: Array) -> tuple[Array, ...]:
    """The greatest entry of each array, then a count, in one pass that stores nothing."""

    def combine(left: Any, right: Any) -> tuple[Array, ...]:
        pairs = zip(left[:-1], right[:-1], strict=True)
        return *(jnp.where(a > b, a, b) for a, b in pairs), left[-1] + right[-1]

    start = (*[np.array(-np.inf, arrays[0].dtype)] * len(arrays), np.int32(0))
    return lax.reduce((*arrays, counted.astype(jnp.int32)), start, combine, (0,))


def binade(size: Array) -> Array:
    """The power of two at or below `size`, by which division is exact; 1 if there is no size."""
    limit = jnp.finfo(size.dtype).maxexp - 2
    exponent = jnp.frexp(jnp.where(size > 0, size, 1))[1] - 1
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(exponent, -limit, limit))
