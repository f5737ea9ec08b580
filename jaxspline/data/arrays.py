"""Read one array of numbers or dates, keeping every digit of those that are still on the host."""

import dataclasses
import datetime
import decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy import narwhals.stable.v2 as nw
lazy from narwhals.stable.v2 import Series

from jaxspline.data.dates import as_days
from jaxspline.support.compiling import aligned_empty
from jaxspline.support.pytree import static
from jaxspline.support.types import EitherArray, Numbers

# Anything that NumPy or JAX can turn into an array: lists, masked arrays, columns, dates.
ArrayLike = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Host:
    """Host numbers as `value + remainder`, with NaN for what is missing. Dates count in days.

    `value` may be the user's own buffer, so it reaches JAX only by way of `cast`.
    """

    value: np.ndarray
    remainder: np.ndarray | None = None
    dated: bool = static(default=False)
    # Like JAX's Python scalars and integers, these take the precision of whatever they meet.
    weak: bool = static(default=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def needs_origin(self, dtype: np.dtype) -> bool:
        """Whether a large offset would cost these numbers digits in this precision."""
        return self.remainder is not None or dtype != np.float64

    def minus(self, high: Numbers | float = 0.0, low: Numbers | float = 0.0) -> np.ndarray:
        """The float64 difference from `high + low`, taken before any digit is dropped."""
        difference = (self.value.astype(np.float64, copy=False) - high) - low
        return np.asarray(difference if self.remainder is None else difference + self.remainder)


Values = Host | Array
# These need no narwhals, which is imported only for the others so that nobody else waits for it.
_PLAIN = np.ndarray | np.generic | Array | Host | list | tuple | int | float


def read(values: ArrayLike, name: str, *, dates: bool = False) -> Values:
    """Real numbers (or dates, if allowed) from anything array-like."""
    if not isinstance(values, jax.Array):
        try:
            host = values if isinstance(values, Host) else _read_host(values, name)
        except jax.errors.TracerArrayConversionError:  # a list with traced entries
            return read(jnp.asarray(values), name)
        if host.dated and not dates:
            raise TypeError(f"{name} must hold numbers, found dates.")
        return host
    if jnp.iscomplexobj(values):
        raise _not_real(name, values.dtype)
    return values


def as_series(values: ArrayLike) -> Series[Any] | None:
    """A column of pandas, polars or pyarrow, or None for anything else."""
    if isinstance(values, _PLAIN):
        return None
    series = nw.from_native(values, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def as_numpy(values: ArrayLike, name: str) -> np.ndarray:
    """A NumPy array of any dtype, masked wherever the values were masked or null."""
    if (series := as_series(values)) is not None:
        if not series.null_count():
            return series.to_numpy()
        present = ~series.is_null().to_numpy()
        known = series.drop_nulls().to_numpy()  # with nulls, integers would come as floats
        array = np.zeros_like(known, shape=present.shape)
        array[present] = known
        return np.ma.array(array, mask=~present)
    if getattr(getattr(values, "dtype", None), "tz", None) is not None:  # an index with a zone
        return np.asarray(values, dtype=f"datetime64[{values.dtype.unit}]")
    try:
        if _holds_masks(values):
            return np.ma.stack([as_numpy(row, name) for row in values])
        array = np.asanyarray(values)
    except ValueError:
        raise ValueError(
            f"{name} is ragged. Pad the shorter rows with NaN, which marks a point as absent."
        ) from None
    if _was_rounded(values, array):
        return np.array(values.tolist() if hasattr(values, "tolist") else values, object)
    if array.ndim == 2 and array.dtype.kind in "iuf" and _is_table_with_times(values):
        raise TypeError(f"{name} holds both dates and plain numbers. Use one kind.")
    return array if isinstance(array, np.ma.MaskedArray) else np.asarray(array)


def _was_rounded(values: ArrayLike, array: np.ndarray) -> bool:
    """Whether NumPy may have lost digits in finding one dtype for all these items."""
    if isinstance(values, np.ndarray | np.generic | Array) or array.ndim != 1:
        return False
    if array.dtype.kind == "M" and isinstance(values, list | tuple):  # far dates overflow in ns
        return len({item.dtype for item in values}) > 1
    return array.dtype == np.float64 and bool((abs(array) >= 2**53).any())  # integers beside NaN


def _is_table_with_times(values: ArrayLike) -> bool:
    """Beside numbers, polars would give NumPy the raw ticks of such columns."""
    if isinstance(values, _PLAIN):
        return False
    is_polars = nw.dependencies.is_polars_dataframe(values)
    return is_polars and any(own.is_temporal() for own in nw.from_native(values).schema.dtypes())


def _holds_masks(values: ArrayLike) -> bool:
    """Whether this is a list with a masked array at any depth, whose mask NumPy would drop."""
    if not isinstance(values, list | tuple):
        return False
    kinds = set(map(type, values))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return any(issubclass(kind, list | tuple) for kind in kinds) and any(map(_holds_masks, values))


def _read_host(values: ArrayLike, name: str) -> Host:
    array = as_numpy(values, name)
    if array.dtype.kind == "O":
        return _read_objects(np.where(np.ma.getmask(array), None, array), name)  # type: ignore[call-overload]
    if isinstance(array, np.ma.MaskedArray):
        host = _read_host(array.data, name)
        return dataclasses.replace(host, value=np.where(array.mask, np.nan, host.value))
    if array.dtype.kind in "Mm":
        if array.dtype.kind == "m" and np.datetime_data(array.dtype)[0] in ("Y", "M"):
            raise _not_real(name, "months or years, which have no fixed length")
        return Host(*as_days(array), dated=array.dtype.kind == "M")
    if array.dtype.kind in "iub":
        return _read_integers(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise _not_real(name, array.dtype)
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float32 if array.itemsize < 4 else np.float64)
    return Host(array, weak=type(values) is float)


def _read_integers(array: np.ndarray) -> Host:
    if array.itemsize < 8 or not array.size or max(-int(array.min()), int(array.max())) < 2**53:
        return Host(array.astype(np.float64))
    remainder = array % 4096
    return Host((array - remainder).astype(np.float64), remainder.astype(np.float64))


def _read_objects(array: np.ndarray, name: str) -> Host:
    """Each kind of item is read by itself, since no one dtype need hold them all exactly."""
    items = array.ravel().tolist()
    places: dict[object, list[int]] = {}
    for place, item in enumerate(items):
        if not is_missing(item):
            items[place] = item = as_scalar(item)
            places.setdefault(getattr(item, "dtype", type(item)), []).append(place)
    parts = [_read_alike([items[place] for place in own], name) for own in places.values()]
    if len({part.dated for part in parts}) > 1:
        raise TypeError(f"{name} holds both dates and plain numbers. Use one kind.")
    value, remainder = np.full(array.shape, np.nan), np.zeros(array.shape)
    for own, part in zip(places.values(), parts, strict=True):
        value.flat[own] = part.value
        remainder.flat[own] = 0 if part.remainder is None else part.remainder
    if all(part.remainder is None for part in parts):
        return Host(value, weak=False)
    return Host(value, remainder, dated=parts[0].dated)


def _read_alike(items: list[ArrayLike], name: str) -> Host:
    array = np.array(items)
    try:
        array = array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise _not_real(name, f"other objects ({error})") from None
    if array.ndim > 1:
        raise _not_real(name, "an array in each entry")
    return _read_host(array, name)


def is_missing(item: object) -> bool:
    """Whether one Python object is None, NaN, NaT or pandas's NA."""
    unequal = item != item  # true of NaN and NaT; NA answers with itself
    if isinstance(unequal, bool | np.bool_):
        return item is None or bool(unequal)
    return unequal is item


def as_scalar(item: object) -> object:
    """A date, a duration or a decimal in a type that NumPy knows, with times in UTC."""
    if isinstance(item, decimal.Decimal):
        return int(item) if item.is_finite() and item == int(item) else float(item)
    if not isinstance(item, datetime.date | datetime.timedelta):
        return item
    if hasattr(item, "to_numpy"):  # pandas's have nanoseconds, which `datetime` cannot show
        return item.to_numpy()
    if isinstance(item, datetime.datetime) and item.tzinfo:
        item = item.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.timedelta64(item) if isinstance(item, datetime.timedelta) else np.datetime64(item)


def _not_real(name: str, found: object) -> TypeError:
    kind = "text" if getattr(found, "kind", None) in ("U", "S", "T") else found
    return TypeError(f"{name} must hold real numbers, found {kind}. Convert it to floats first.")


def is_dated(values: Values) -> bool:
    return isinstance(values, Host) and values.dated


def precision(*inputs: Any) -> np.dtype:
    """The float dtype that JAX's rules give these inputs, and at least float32."""
    sizes = []
    for values in inputs:
        if isinstance(values, Host):
            sizes += [] if values.weak else [values.value.itemsize]
        elif values is not None and jnp.issubdtype(values.dtype, jnp.floating):
            sizes += [] if getattr(values, "weak_type", False) else [values.dtype.itemsize]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def unrounded(values: Values, dtype: np.dtype) -> EitherArray:
    """`cast`, except that host values in float64 stay so, for `in_float64`."""
    wide = isinstance(values, Host) and values.value.dtype == np.float64
    return cast(values, np.dtype(np.float64) if wide else dtype)


def cast(values: Values | np.ndarray, dtype: np.dtype) -> EitherArray:
    """An array of this dtype, on the host or device where the values are.

    Host values are always copied. JAX may read an array long after the call that gave it has
    returned, and by then the user may have refilled theirs.
    """
    if isinstance(values, Host):
        values = values.value if values.remainder is None else values.minus()
    if isinstance(values, jax.Array):
        return values if values.dtype == dtype and not values.weak_type else values.astype(dtype)
    with np.errstate(over="ignore"):  # the fitters report infinities themselves
        if values.size < 10_000:
            return np.array(values, dtype)
        copy = aligned_empty(values.shape, dtype)  # so that JAX need not copy it again
        copy[...] = values
        return copy
