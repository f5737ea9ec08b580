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

    @property
    def level(self) -> Origin:
        return self.origin._replace(high=self.origin.high + self.centre)


class Sample(Pytree):
    """One curve's data, finite and of size one. An absent row has weight zero."""

    # An absent row holds each column's least value.
    columns: tuple[Array, ...]
    y: Array
    # Booleans if the user gave none.
    weights: Array
    # The least and the greatest value in each column.
    ranges: tuple[tuple[Array, Array], ...]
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
        """The same rows with a working response and working weights, in units that suit those."""
        working = Given(self.columns, y, None)
        return _in_units(working, weights, Origin.zero((), y.dtype), (), self.levelled)


class Given(NamedTuple):
    """The offsets of x and of y, with anything at all in the absent rows."""

    columns: tuple[Array, ...]
    y: Array
    like: Array | None


def clean(data: Data, offsets: Sequence[Array], *, levelled: bool = True) -> Sample:
    """Mask what is absent or bad, so that it has no effect on any value or gradient.

    Args:
        offsets: each column, measured from its origin.
    """
    given = Given(tuple(by_row(offsets, data.grid)), data.y, data.like)
    return _in_units(given, data.weights, data.level, given.columns, levelled)


def _in_units(
    given: Given, weights: Array | None, origin: Origin, unchecked: Sequence[Array], levelled: bool
) -> Sample:
    """Find the rows in use, their extremes and any fault in one pass over the data.

    Args:
        unchecked: the columns that may still hold absent or bad values.
    """
    columns, y, like = given
    pattern = y if like is None else like
    usable = usable_rows(unchecked, pattern, weights)
    w = jnp.ones_like(pattern) if weights is None else weights
    fault = row_faults(unchecked, pattern, weights).astype(y.dtype)

    def extremes(*arrays: Array) -> tuple[Array, ...]:
        masked = [jnp.where(usable, values, -jnp.inf) for values in frozen(arrays)]
        return _maxima_and_count([*masked, fault], usable)

    signed = [part for values in (pattern, *columns) for part in (-values, values)]
    heaviest, *ends, worst, n = extremes(w, *signed)
    if like is not None:
        ends[:2] = extremes(-y, y)[:2]

    any_data = heaviest > 0
    ends = [jnp.where(any_data, end, 0) for end in ends]
    (least, greatest), *ranges = zip([-end for end in ends[::2]], ends[1::2], strict=True)
    centre = far_offset(least, greatest) if levelled else jnp.zeros_like(least)
    y_scale = binade(jnp.maximum(greatest - centre, centre - least))
    weight_scale = binade(heaviest)
    return Sample(
        columns=tuple(jnp.where(usable, x, lo) for x, (lo, _) in zip(columns, ranges, strict=True)),
        y=jnp.where(usable, y - centre, 0) * (1 / y_scale),
        weights=usable if weights is None else jnp.where(usable, w, 0) * (1 / weight_scale),
        ranges=tuple(ranges),
        n=n.astype(y.dtype),
        units=Units(origin, centre, y_scale, weight_scale),
        status=first_fault((worst != 0, worst), (~any_data, Status.NO_DATA)),
        given=given,
        levelled=levelled,
    )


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
