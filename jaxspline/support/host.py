"""Read users' values, keeping every digit of those that are still on the host."""

import datetime
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

# Anything that NumPy or JAX can turn into an array: lists, masked arrays, pandas columns, dates.
ArrayLike = Any

_DAY = np.timedelta64(1, "D")


class Host(NamedTuple):
    """Host numbers as `value + remainder`, with NaN for what is missing. Dates count in days."""

    value: NDArray[Any]
    remainder: NDArray[Any] | None = None
    dated: bool = False
    # Like JAX's Python scalars and integers, these take the precision of whatever they meet.
    weak: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def minus(self, high: Any = 0.0, low: Any = 0.0) -> NDArray[Any]:
        """The float64 difference from `high + low`, taken before any digit is dropped."""
        difference = (self.value.astype(np.float64, copy=False) - high) - low
        return np.asarray(difference if self.remainder is None else difference + self.remainder)


Values = Host | Array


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


def read_columns(table: ArrayLike, name: str) -> tuple[list[Values], tuple[str, ...] | None]:
    """The columns on the last axis, and their names if it is a table. Each keeps its own kind."""
    if type(table) is dict:  # JAX sorts its keys, so under jit the columns would change places
        raise TypeError(f"{name} must be an array or a DataFrame. A dict's order is not kept.")
    if isinstance(table, OrderedDict) or (hasattr(table, "columns") and hasattr(table, "items")):
        columns = [_read_column(own, f"column {key!r} of {name}") for key, own in table.items()]
        names = tuple(table) if all(isinstance(key, str) for key in table) else None
        if len({column.shape for column in columns}) > 1:
            found = [column.shape for column in columns]
            raise ValueError(f"the columns of {name} must have one shape, found {found}.")
    else:
        values, names = read(table, name, dates=True), None
        columns = [
            jax.tree.map(lambda part, i=i: part[..., i] if np.ndim(part) else part, values)
            for i in range(values.shape[-1] if values.shape else 0)
        ]
    if not columns:
        raise ValueError(f"{name} must have its columns on the last axis, found none.")
    return columns, names


def _read_column(values: ArrayLike, name: str) -> Values:
    try:
        return read(values, name, dates=True)
    except TypeError as error:
        raise TypeError(f"{error} Number any categories, as column.cat.codes does.") from None


def _read_host(values: ArrayLike, name: str) -> Host:
    if isinstance(values, np.ma.MaskedArray):
        host = _read_host(values.data, name)
        return host._replace(value=np.where(np.ma.getmaskarray(values), np.nan, host.value))
    if getattr(getattr(values, "dtype", None), "tz", None) is not None:
        values = np.asarray(values, dtype=f"datetime64[{values.dtype.unit}]")  # as UTC
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            f"{name} is ragged. Pad the shorter rows with NaN, which marks a point as absent."
        ) from None
    if array.dtype.kind == "O":
        array = _from_objects(array, name)
    if array.dtype.kind in "Mm":
        if array.dtype.kind == "m" and np.datetime_data(array.dtype)[0] in "YM":
            raise _not_real(name, "months or years, which have no fixed length")
        return _read_times(array)
    if array.dtype.kind in "iub":
        return _read_integers(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise _not_real(name, array.dtype)
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(np.float32 if array.itemsize < 4 else np.float64)
    return Host(array, weak=type(values) is float)


def _from_objects(array: NDArray[Any], name: str) -> NDArray[Any]:
    array = np.array([_plain(item) for item in array.flat], object).reshape(array.shape)
    if any(isinstance(item, datetime.date | np.datetime64) for item in array.flat):
        return array.astype("datetime64[us]")
    if any(isinstance(item, datetime.timedelta | np.timedelta64) for item in array.flat):
        return array.astype("timedelta64[us]")
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise _not_real(name, "text")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise _not_real(name, f"other objects ({error})") from None


def _plain(item: Any) -> Any:
    """None for any kind of missing value, and UTC for a time with a zone."""
    unequal = item != item  # true of NaN and NaT; pandas's NA answers with itself
    if unequal is True or (unequal is item and not isinstance(item, bool | np.bool_)):
        return None
    if isinstance(item, datetime.datetime) and item.tzinfo:
        return item.astimezone(datetime.UTC).replace(tzinfo=None)
    return item


def _read_integers(array: NDArray[Any]) -> Host:
    if array.itemsize < 8 or not array.size or max(-int(array.min()), int(array.max())) < 2**53:
        return Host(array.astype(np.float64))
    remainder = array % 4096
    return Host((array - remainder).astype(np.float64), remainder.astype(np.float64))


def _read_times(array: NDArray[Any]) -> Host:
    dated = array.dtype.kind == "M"
    days = array.astype("datetime64[D]" if dated else "timedelta64[D]")
    whole = np.where(np.isnat(array), np.nan, days.astype(np.int64))
    return Host(whole, np.asarray((array - days) / _DAY), dated)


def _not_real(name: str, found: Any) -> TypeError:
    kind = "text" if getattr(found, "kind", None) in ("U", "S", "T") else found
    return TypeError(f"{name} must hold real numbers, found {kind}. Convert it to floats first.")


def is_dated(values: Values) -> bool:
    return isinstance(values, Host) and values.dated


def as_dates(days: Any, fraction: Any) -> NDArray[Any]:
    """The dates `days + fraction` after 1970, in nanoseconds where those reach."""
    whole = np.floor(days)
    rest = (days - whole) + fraction
    unit, per_day = ("us", 864e8) if np.any(np.abs(whole + rest) > 50_000) else ("ns", 864e11)
    with np.errstate(invalid="ignore"):  # NaN becomes NaT
        return whole.astype("datetime64[D]") + np.round(rest * per_day).astype(
            f"timedelta64[{unit}]"
        )


def precision(*inputs: Any) -> np.dtype:
    """The float dtype that JAX's rules give these inputs, and at least float32."""
    sizes = []
    for values in inputs:
        if isinstance(values, Host):
            sizes += [] if values.weak else [values.value.itemsize]
        elif values is not None and jnp.issubdtype(values.dtype, jnp.floating):
            sizes += [] if getattr(values, "weak_type", False) else [values.dtype.itemsize]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def cast(values: Values | NDArray[Any], dtype: np.dtype) -> Any:
    """An array of this dtype, on the host or device where the values are."""
    if isinstance(values, Host):
        values = values.value if values.remainder is None else values.minus()
    if isinstance(values, jax.Array):
        return values if values.dtype == dtype and not values.weak_type else values.astype(dtype)
    with np.errstate(over="ignore"):  # the fitters report infinities themselves
        return np.asarray(values, dtype)
