"""The one intake. Every fitter reads its x, y and weights here, with one column of x or many.

Observations  as the user gave them, with every digit and with their shapes checked
Data          the same as plain arrays, on their way into compiled code
Sample        one curve's, with absent rows masked and any fault found
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.data.arrays import ArrayLike, Host, Values, precision, read, unrounded
from jaxspline.data.origin import Origin, Points
from jaxspline.data.rows import along_axis, usable_rows
from jaxspline.data.sample import Data
from jaxspline.data.tables import check_alike
from jaxspline.support.arrays import near_host
from jaxspline.support.batching import Shape, batch_shape
from jaxspline.support.pytree import static
from jaxspline.support.types import EitherArray, Numbers

# What sets the origin of a y that has more digits than float64: the rows in use, only the typical
# ones among them, or nothing.
Centring = Literal["used", "typical", "zero"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observations:
    """The columns of x, y and any weights, each on the host or on a device as it came."""

    columns: tuple[Values, ...]
    y: Values
    weights: Values | None
    # Whether the columns are the axes of a grid. The rows are then its cells, the last fastest.
    on_grid: bool = static(default=False)

    @classmethod
    def read(cls, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, suffix: str = "") -> Self:
        """From one column of x. Messages add the suffix to each argument's name."""
        return cls.of([read(x, "x" + suffix, dates=True)], y, weights, suffix=suffix)

    @classmethod
    def of(
        cls,
        columns: Sequence[Values],
        y: ArrayLike,
        weights: ArrayLike | None,
        *,
        on_grid: bool = False,
        suffix: str = "",
    ) -> Self:
        """From columns of x that have been read."""
        grid = tuple(column.shape[-1] for column in columns) if on_grid else ()
        if not on_grid:
            check_alike(columns)
        shapes = {"x" + suffix: (math.prod(grid),) if on_grid else columns[0].shape}
        y = _by_row(y, "y" + suffix, grid)
        shapes["y" + suffix] = y.shape
        if weights is not None:
            weights = _by_row(weights, "weights" + suffix, grid)
            shapes["weights" + suffix] = weights.shape
        _check_shapes(shapes)
        return cls(tuple(columns), y, weights, on_grid)

    def read_beside(self, values: ArrayLike, name: str) -> Values:
        """A further argument that has one number for all rows, or one for each."""
        values = _by_row(values, name, self.grid)
        if values.shape:
            _check_shapes({"y": (*self.batch_shape, self.length), name: values.shape})
        return values

    @property
    def x(self) -> Values:
        """The only column."""
        (x,) = self.columns
        return x

    @property
    def grid(self) -> Shape:
        return tuple(column.shape[-1] for column in self.columns) if self.on_grid else ()

    @property
    def length(self) -> int:
        return self.y.shape[-1]

    @property
    def parts(self) -> tuple[Values, ...]:
        return *self.columns, self.y, *(() if self.weights is None else (self.weights,))

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(*(part.shape[:-1] for part in self.parts))

    @property
    def on_host(self) -> bool:
        return all(isinstance(part, Host) for part in self.parts)

    def precision(self, *others: object) -> np.dtype:
        return precision(*self.parts, *others)

    def map(self, function: Callable[[Values], Values]) -> Self:
        """With a function applied to each column, to y and to the weights."""
        return jax.tree.map(function, self, is_leaf=lambda part: isinstance(part, Host))

    @functools.cached_property
    def _usable(self) -> EitherArray:
        """The rows that are not absent or bad, as far as the host can see. True for all."""

        def seen(part: Values) -> EitherArray:
            if isinstance(part, Host):
                return part.value
            return np.asarray(part) if near_host(part) else np.ones(part.shape[-1], np.float32)

        weights = None if self.weights is None else seen(self.weights)
        usable = usable_rows(list(map(seen, self.columns)), seen(self.y), weights, self.grid, np)
        return np.True_ if usable.all() else usable

    def used(self, column: int | None = None) -> EitherArray:
        """Which entries of a column, or by default of y, any curve uses. True for all."""
        used, shape = self._usable, (self.y if column is None else self.columns[column]).shape
        if not used.ndim:
            return used
        used = used if column is None else along_axis(used, self.grid, column)
        used = np.broadcast_to(used, np.broadcast_shapes(used.shape, shape))
        own = (1,) * (used.ndim - len(shape)) + shape
        return used.any(axis=tuple(np.flatnonzero(np.equal(own, 1)))).reshape(shape)

    def own_origin(
        self, column: int, dtype: np.dtype, *, periodic: bool = False, exact: bool = False
    ) -> tuple[Origin, Points]:
        """An origin that the rows in use set for a column, and its points measured from there."""
        typical = not (periodic or self._seen)
        origin, offsets = self._split(column, dtype, typical, periodic=periodic, exact=exact)
        return origin, Points((offsets,), True)

    def with_own_origin(
        self, *, centring: Centring = "used", periodic: bool = False, exact: bool = False
    ) -> tuple[Origin, Data]:
        """For one column, where each curve is to have its own knots.

        Args:
            exact: keep every digit of x. Otherwise it is rounded as knots and queries are.
        """
        dtype = self.precision()
        origin, x = self.own_origin(0, dtype, periodic=periodic, exact=exact)
        return origin, self.to_data([x], dtype, centring)

    def with_one_origin(self) -> tuple[Origin, Data]:
        """For one column, where the curves are to share their knots."""
        shape, dtype = (*self.batch_shape, self.length), self.precision()

        def flat(leaf: Numbers) -> Numbers:
            return (np if isinstance(leaf, np.ndarray) else jnp).broadcast_to(leaf, shape).ravel()

        origin = jax.tree.map(flat, self).own_origin(0, dtype)[0]
        return origin, self.to_data([origin.locate(self.x, dtype)], dtype)

    def to_data(
        self, columns: Sequence[Points], dtype: np.dtype, centring: Centring = "used"
    ) -> Data:
        """With the columns as placed against their knots, and y less any origin that it needs."""
        for name, values in (("y", self.y), ("weights", self.weights)):
            if isinstance(values, Host) and values.value.itemsize > dtype.itemsize:
                size = np.fmax.reduce(abs(values.value), axis=None)
                if 0 < size < 1e-30:
                    raise ValueError(
                        f"{name} is at most {size:.2g}, too small for float32. Rescale it."
                    )
        beyond_float64 = isinstance(self.y, Host) and self.y.remainder is not None
        if beyond_float64 and centring != "zero":
            origin, y = self._split(
                None, dtype, centring == "typical" or not self._seen, exact=True
            )
        else:
            origin, y = Origin.zero(self.y.shape[:-1], dtype), unrounded(self.y, dtype)
        weights = None if self.weights is None else unrounded(self.weights, dtype)
        return Data(tuple(columns), y, origin, weights, dtype.name, self.grid, self._gaps_alike())

    def _gaps_alike(self) -> bool | None:
        """Whether y is absent in the same rows for every curve, for many curves with the same x.

        It is None for any other batch, or if the host cannot see.
        """
        shared = all(part.ndim == 1 for part in self.parts if part is not self.y)
        if not (shared and math.prod(self.y.shape[:-1]) >= 100 and near_host(self.y)):
            return None
        y = self.y.value if isinstance(self.y, Host) else np.asarray(self.y)
        finite = np.isfinite(y).reshape(-1, self.length)
        return bool(finite.all() or ((finite == finite[:1]).all() and not np.isinf(y).any()))

    @property
    def _seen(self) -> bool:
        """Whether the host knows every absent row. If not, it takes far values to be absent."""
        return all(map(near_host, self.parts))

    def _split(
        self, column: int | None, dtype: np.dtype, only_typical: bool, **options: bool
    ) -> tuple[Origin, EitherArray]:
        values, used = self.y if column is None else self.columns[column], np.True_
        if isinstance(values, Host) and values.needs_origin(dtype):
            used = self.used(column)
            if only_typical:
                used = _typical(np.where(used, values.minus(), np.nan))
        return Origin.split(values, dtype, used, **options)


def _typical(values: np.ndarray) -> EitherArray:
    """All but a few far values, such as outliers or the padding of absent rows."""
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan), axis=-1)
    ordered[..., 0] = np.nan_to_num(ordered[..., 0])
    rank = np.cumsum(np.diff(ordered, prepend=-np.inf) > 0, axis=-1)  # among the distinct values
    low, high = (
        np.take_along_axis(
            ordered, (rank <= np.round(share * (rank[..., -1:] - 1))).sum(-1, keepdims=True), -1
        )
        for share in (0.25, 0.75)
    )
    return (values >= low - 8 * (high - low)) & (values <= high + 8 * (high - low))


def _by_row(given: ArrayLike, name: str, grid: Shape) -> Values:
    """Numbers with the rows on their last axis, into which a grid's axes are flattened."""
    values = read(given, name)
    if not (grid and values.shape):
        return values
    if values.shape[-len(grid) :] != grid:
        raise ValueError(
            f"{name} must end with the shape of the axes, {grid}, found {values.shape}."
        )
    shape = (*values.shape[: -len(grid)], math.prod(grid))
    return jax.tree.map(lambda part: part.reshape(shape), values)


def _check_shapes(shapes: dict[str, Shape]) -> None:
    (x_name, x_shape), *_ = shapes.items()
    for name, shape in shapes.items():
        if not shape:
            raise ValueError(f"{name} must have one entry for each observation, found a scalar.")
        if len(shape) > 1 and shape[-1] == 1 and shape[-2] > 1:
            raise ValueError(
                f"{name} has shape {shape}, a column, but observations lie on the last axis. "
                f"Flatten it with {name}.ravel() or {name}[..., 0]."
            )
        if shape[-1] != x_shape[-1]:
            transposed = x_shape[-1] in shape[:-1] or shape[-1] in x_shape[:-1]
            raise ValueError(
                f"{x_name} has shape {x_shape} and {name} has shape {shape}, but observations lie "
                "on the last axis, which must have the same length in both."
                + " Transpose the batch, so that each row is one curve."
                * transposed
            )
    if not x_shape[-1]:
        raise ValueError(f"there is no data: {x_name} has shape {x_shape}.")
    batch_shape(**{name: shape[:-1] for name, shape in shapes.items()})
