"""Data intake: shapes and origins on the host, absent rows and units in compiled code."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.solvers.local_fits import Observations
from jaxspline.support.arrays import frozen, near_host
from jaxspline.support.batching import Shape, batch_shape
from jaxspline.support.host import ArrayLike, Host, Values, cast, precision, read
from jaxspline.support.origin import Origin, Points, far_offset
from jaxspline.support.status import Status, first_fault


class Columns(NamedTuple):
    """x, y and weights as the user gave them, with their shapes checked."""

    x: Values
    y: Values
    weights: Values | None

    @staticmethod
    def read(x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, suffix: str = "") -> "Columns":
        given = {
            "x" + suffix: read(x, "x" + suffix, dates=True),
            "y" + suffix: read(y, "y" + suffix),
        }
        if weights is not None:
            given["weights" + suffix] = read(weights, "weights" + suffix)
        _check_shapes({name: values.shape for name, values in given.items()})
        return Columns(*[*given.values(), None][:3])  # type: ignore[arg-type]

    def check_beside(self, name: str, values: Values) -> None:
        _check_shapes({"y": (*self.batch_shape, self.y.shape[-1]), name: values.shape})

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(*(part.shape[:-1] for part in self if part is not None))

    @property
    def on_host(self) -> bool:
        return all(part is None or isinstance(part, Host) for part in self)

    def split(self, values: Values, dtype: np.dtype, periodic: bool = False) -> tuple[Origin, Any]:
        """An origin for x or y, and the offsets from it. Absent rows have no say in it."""
        if not isinstance(values, Host) or (values.remainder is None and dtype == np.float64):
            return Origin.split(values, dtype, periodic=periodic)
        used: Any = np.True_
        for part in self:
            if part is None or part is values:
                continue
            if not near_host(part):
                used = used & (periodic or typical(values.minus()))
                continue
            other = part.value if isinstance(part, Host) else np.asarray(part)
            present = other > 0 if part is self.weights else ~np.isnan(other)
            used = used if present.all() else used & present
        if not used.ndim:
            return Origin.split(values, dtype, periodic=periodic)
        # A row that is shared along a batch axis counts if any curve there uses it.
        used = np.broadcast_to(used, np.broadcast_shapes(used.shape, values.shape))
        own = (1,) * (used.ndim - values.ndim) + values.shape
        shared = tuple(axis for axis, size in enumerate(own) if size == 1)
        return Origin.split(
            values, dtype, used.any(axis=shared).reshape(values.shape), periodic=periodic
        )

    def precision(self, *others: Any) -> np.dtype:
        return precision(*self, *others)

    def with_own_origin(
        self, *, levelled: bool = True, periodic: bool = False
    ) -> tuple[Origin, "Data"]:
        dtype = self.precision()
        origin, x = self.split(self.x, dtype, periodic)
        return origin, self.to_data(Points((x,), True), dtype, levelled=levelled)

    def with_one_origin(self) -> tuple[Origin, "Data"]:
        """For curves that are to share their knots."""
        shape, dtype = (*self.batch_shape, self.y.shape[-1]), self.precision()

        def flat(leaf: Any) -> Any:
            xp = np if isinstance(leaf, np.ndarray) else jnp
            return xp.broadcast_to(leaf, shape).ravel() if np.ndim(leaf) else leaf

        pooled = jax.tree.map(flat, self)
        origin = pooled.split(pooled.x, dtype)[0]
        return origin, self.to_data(origin.locate(self.x, dtype), dtype)

    def to_data(self, x: Points, dtype: np.dtype, *, levelled: bool = True) -> "Data":
        for name, values in (("y", self.y), ("weights", self.weights)):
            if isinstance(values, Host) and values.value.itemsize > dtype.itemsize:
                size = np.fmax.reduce(abs(values.value), axis=None)
                if 0 < size < 1e-30:
                    raise ValueError(
                        f"{name} is at most {size:.2g}, too small for float32. Rescale it."
                    )
        level, y = Origin.zero(self.y.shape[:-1], dtype), self.y
        level, y = self.split(y, dtype) if levelled else (level, cast(y, dtype))
        return Data(x, y, level, None if self.weights is None else cast(self.weights, dtype))


def typical(values: Any) -> Any:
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


class Data(NamedTuple):
    """The columns as compiled code takes them."""

    x: Points
    y: Array
    level: Origin
    weights: Array | None
    # Another curve's y, absent in the same rows. Curves that share it share all other work.
    like: Array | None = None

    def arguments(self) -> list[tuple[Any, Shape]]:
        """The fields with their batch shapes, for `map_batch`."""
        rows = self.y.shape[:-1]
        weights = (self.weights, () if self.weights is None else self.weights.shape[:-1])
        return [(self.x, self.x.shape[:-1]), (self.y, rows), (self.level, rows), weights]


class Units(NamedTuple):
    """The user's y is `level + y_scale * y`, and their weights are `weight_scale * weights`."""

    level: Origin
    y_scale: Array
    weight_scale: Array


class Sample(NamedTuple):
    """One curve's data, finite and of size one. An absent row has weight zero."""

    x: Array
    y: Array
    # Booleans if the user gave none.
    weights: Array
    lo: Array
    hi: Array
    n: Array
    units: Units
    status: Array
    # The rows as they came, for a solver that cleans them as it goes. Sorting drops them.
    raw: Any

    @property
    def present(self) -> Array:
        return self.weights.astype(bool)

    def log_weight_sum(self) -> Array:
        if self.weights.dtype == bool:
            return jnp.zeros_like(self.lo)
        return jnp.log(jnp.where(self.present, self.weights, 1)).sum()


def usable_rows(x: Any, y: Any, weights: Any, xp: Any = jnp) -> Any:
    conditions = [xp.isfinite(x), xp.isfinite(y)]
    conditions += [] if weights is None else [(weights > 0) & (weights < np.inf)]
    return functools.reduce(xp.logical_and, xp.broadcast_arrays(*conditions))


def row_faults(x: Array, y: Array, weights: Array | None) -> Array:
    """The status of each row. An absent row is OK whatever else it holds."""
    w = jnp.ones_like(x) if weights is None else weights
    fine = usable_rows(x, y, weights) | jnp.isnan(x) | jnp.isnan(y) | jnp.isnan(w) | (w == 0)
    return first_fault(
        (fine, Status.OK), (w < 0, Status.NEGATIVE_WEIGHT), (~fine, Status.INFINITE_DATA)
    )


def clean(data: Data, origin: Origin, *, levelled: bool = True, cycle: Any = None) -> Sample:
    """Mask what is absent or bad, so that it has no effect on any value or gradient.

    Args:
        levelled: whether a constant may be taken off y, as it may if constants fit for free.
        cycle: the knots of a periodic basis.
    """
    x, y, weights = origin.offsets(data.x, cycle), data.y, data.weights
    pattern = y if data.like is None else data.like
    usable = usable_rows(x, pattern, weights)
    w = jnp.ones_like(x) if weights is None else weights
    fault = row_faults(x, pattern, weights).astype(x.dtype)

    def extremes(*columns: Array) -> tuple[Array, ...]:
        masked = [jnp.where(usable, values, -jnp.inf) for values in frozen(columns)]
        return _maxima_and_count([*masked, fault], usable)

    minus_lo, hi, heaviest, minus_least, greatest, worst, n = extremes(-x, x, w, -pattern, pattern)
    if data.like is not None:
        minus_least, greatest, *_ = extremes(-y, y)

    any_data = heaviest > 0
    status = first_fault((worst != 0, worst), (~any_data, Status.NO_DATA))
    lo, hi, least, greatest = (
        jnp.where(any_data, end, 0) for end in (-minus_lo, hi, -minus_least, greatest)
    )
    centre = far_offset(least, greatest) if levelled else jnp.zeros_like(least)
    y_scale, weight_scale = (
        binade(jnp.maximum(greatest - centre, centre - least)),
        binade(heaviest),
    )
    level = data.level._replace(high=data.level.high + centre)
    scaled = usable if weights is None else jnp.where(usable, w, 0) * (1 / weight_scale)
    return Sample(
        x=jnp.where(usable, x, lo),
        y=jnp.where(usable, y - centre, 0) * (1 / y_scale),
        weights=scaled,
        lo=lo,
        hi=hi,
        n=n.astype(x.dtype),
        units=Units(level, y_scale, weight_scale),
        status=status,
        raw=Observations(x, y, scaled, centre, y_scale, like=data.like),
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
