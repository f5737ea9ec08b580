"""Data in compiled code: as they arrive, and cleaned."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.data.origin import Origin, Points, far_offset
from jaxspline.data.rows import by_row, row_faults, usable_rows
from jaxspline.support.arrays import flushed
from jaxspline.support.batching import Shape
from jaxspline.support.devices import Argument
from jaxspline.support.float64 import widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault

# The least and the greatest value of a column.
Range = tuple[Array, Array]


class Data(Pytree):
    """The observations, with y measured from `level`. Host values may be in float64."""

    columns: tuple[Points, ...]
    y: Array
    level: Origin
    weights: Array | None
    # The dtype of the results.
    precision: str = static()
    # The lengths of the columns, if they are the axes of a grid.
    grid: Shape = static(default=())
    # Whether y is absent in the same rows for every curve, if the host could see.
    gaps_alike: bool | None = static(default=None)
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

    def curve(
        self, columns: tuple[Points, ...], y: Array, level: Origin, weights: Array | None
    ) -> Data:
        """The data of one curve, from its share of the `arguments`."""
        return Data(columns, y, level, weights, self.precision, self.grid)


class Units(NamedTuple):
    """The user's y is `origin + centre + y_scale * y`, and their weights `weight_scale * weights`.

    The origin holds what float64 could not. The rest puts the solver's numbers near one.
    """

    origin: Origin
    centre: Array
    y_scale: Array
    weight_scale: Array

    @staticmethod
    def of(origin: Origin, y_range: Range, heaviest: Array, levelled: bool) -> Units:
        least, greatest = y_range
        centre = far_offset(least, greatest) if levelled else jnp.zeros_like(least)
        y_scale = binade(jnp.maximum(greatest - centre, centre - least))
        return Units(origin, centre, y_scale, binade(heaviest))

    @property
    def level(self) -> Origin:
        return self.origin._replace(low=self.origin.low + self.centre)


class Response(NamedTuple):
    """y and the weights, for a pass that masks them as it goes and so needs no copy of them.

    An absent row has weight zero, and any y. Equal weights are booleans.
    """

    y: Array
    weights: Array
    # The solver's y is `(y - centre) / scale`.
    centre: Array
    scale: Array

    def scaled(self) -> tuple[Array, Array]:
        """The solver's y, which is zero in absent rows, and the weights as numbers."""
        y, weights = (part.astype(self.scale.dtype) for part in self[:2])
        return jnp.where(weights > 0, y - self.centre, 0) * (1 / self.scale), weights

    def without_y(self, like: Array) -> Response:
        """Zeros in place of y, which `vmap` batches only as it does `like` and the weights."""
        zero = np.zeros((), self.scale.dtype)
        return Response(
            jnp.zeros_like(like), self.weights, jnp.asarray(zero), jnp.asarray(zero + 1)
        )


class Given(NamedTuple):
    """The offsets of x and of y in the dtypes that they came in, with anything in absent rows."""

    columns: tuple[Array, ...]
    y: Array
    like: Array | None


class Totals(NamedTuple):
    """What the statistics of a fit need of its sample, in the same shape for any n."""

    n: Array
    units: Units
    log_weight_sum: Array


class Sample(Pytree):
    """One curve's data in float64, finite and of size one. An absent row has weight zero."""

    # An absent row holds each column's least value.
    columns: tuple[Array, ...]
    y: Array
    # Booleans if the user gave none.
    weights: Array
    ranges: tuple[Range, ...]
    n: Array
    units: Units
    status: Array
    # The rows as they came, which sorting leaves so.
    given: Given
    # Whether a constant may be taken off y, as it may if constants fit for free.
    levelled: bool = static()
    # The dtype of the results.
    precision: str = static()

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

    @property
    def response(self) -> Response:
        return Response(self.given.y, self.weights, self.units.centre, self.units.y_scale)

    def along_axes(self, grid: Shape) -> list[Array]:
        """If the rows are the cells of a grid of this shape, the x along each of its axes."""
        cells = enumerate(x.astype(float).reshape(grid) for x in self.given.columns[: len(grid)])
        return [jnp.moveaxis(x, i, 0).reshape(grid[i], -1)[:, 0] for i, x in cells]

    def totals(self) -> Totals:
        if self.weights.dtype == bool:
            return Totals(self.n, self.units, jnp.zeros_like(self.n))
        return Totals(self.n, self.units, jnp.log(jnp.where(self.present, self.weights, 1)).sum())

    def reweighted(self, y: Array, weights: Array) -> Sample:
        """The same clean x with a working response and weights, in units that suit those."""
        used = weights > 0
        fault = first_fault((used & ~(jnp.isfinite(y) & jnp.isfinite(weights)), Status.NOT_FINITE))
        used &= fault == 0
        heaviest, (y_range,), n, status = _ranges(used, weights, [y], fault)
        units = Units.of(Origin.zero((), y.dtype), y_range, heaviest, self.levelled)
        scaled, weights = _in_units(units, used, y, weights)
        given = Given(self.columns, y, None)
        return self._replace(
            y=scaled, weights=weights, n=n, units=units, status=status, given=given
        )


def clean(data: Data, offsets: Sequence[Array], *, levelled: bool = True) -> Sample:
    """Mask what is absent or bad, so that it has no effect on any value or gradient.

    Args:
        offsets: each column, measured from its origin.
    """
    given = Given(tuple(by_row(offsets, data.grid)), data.y, data.like)
    (columns, y, like), weights, origin = widened((given, flushed(data.weights), data.level))
    pattern = y if like is None else like
    limit = float(np.finfo(data.precision).max)
    usable = usable_rows(columns, pattern, weights, limit=limit)
    fault = row_faults(columns, pattern, weights, usable)
    w = jnp.ones_like(pattern) if weights is None else weights
    heaviest, (y_range, *ranges), n, status = _ranges(usable, w, [pattern, *columns], fault)
    if like is not None:  # apart, so that all the rest is shared by a batch
        (y_range,) = _ranges(usable, w, [y], fault)[1]
    units = Units.of(origin, y_range, heaviest, levelled)
    masked = tuple(jnp.where(usable, x, lo) for x, (lo, _) in zip(columns, ranges, strict=True))
    scaled = _in_units(units, usable, y, weights)
    return Sample(masked, *scaled, tuple(ranges), n, units, status, given, levelled, data.precision)


def _in_units(units: Units, used: Array, y: Array, weights: Array | None) -> tuple[Array, Array]:
    weights = used if weights is None else jnp.where(used, weights, 0) * (1 / units.weight_scale)
    return Response(y, weights, units.centre, units.y_scale).scaled()[0], weights


def _ranges(
    used: Array, weights: Array, columns: Sequence[Array], fault: Array
) -> tuple[Array, list[Range], Array, Array]:
    """Over the rows in use: the heaviest weight, each column's range, their count and a status."""
    signed = stop_gradient([weights, *(part for values in columns for part in (-values, values))])
    masked = [jnp.where(used, values, -jnp.inf) for values in signed]
    heaviest, *ends, worst, n = _maxima_and_count([*masked, fault.astype(weights.dtype)], used)
    ends = [jnp.where(heaviest > 0, end, 0) for end in ends]
    ranges = [(-minus_lo, hi) for minus_lo, hi in zip(ends[::2], ends[1::2], strict=True)]
    status = first_fault((worst != 0, worst), (~(heaviest > 0), Status.NO_DATA))
    return heaviest, ranges, n.astype(weights.dtype), status


def _maxima_and_count(arrays: list[Array], counted: Array) -> tuple[Array, ...]:
    """The greatest entry of each array, then a count, in one pass that stores nothing."""

    def combine(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
        pairs = zip(left[:-1], right[:-1], strict=True)
        return *(jnp.where(a > b, a, b) for a, b in pairs), left[-1] + right[-1]

    start = (*[np.array(-np.inf, arrays[0].dtype)] * len(arrays), np.int32(0))
    return lax.reduce((*arrays, counted.astype(jnp.int32)), start, combine, (0,))


def binade(size: Array) -> Array:
    """The power of two at or below `size`, by which division is exact; 1 if there is no size."""
    kind, integer = jnp.finfo(size.dtype), f"int{8 * size.dtype.itemsize}"
    size = jnp.clip(jnp.where(size > 0, stop_gradient(size), 1), kind.tiny, kind.max / 4)
    exponent = lax.bitcast_convert_type(size, integer) & -(2**kind.nmant)
    return lax.bitcast_convert_type(exponent, size.dtype)
