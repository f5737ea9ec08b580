"""Columns of categories: text, booleans, and whatever a table has marked as categorical."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxspline.data.arrays import ArrayLike, Host, as_numpy, as_scalar, as_series, is_missing
from jaxspline.data.dates import as_dates


class Factor(NamedTuple):
    """A column as its distinct values, and the position of each entry among them."""

    # In the order that the table declared, or else sorted.
    levels: NDArray[Any]
    # -1 where the entry is missing.
    codes: NDArray[np.intp]

    def recoded(self, values: NDArray[Any]) -> Host:
        """The column with one of these numbers for each level, and NaN where it is missing."""
        return Host(np.asarray(np.append(values, np.nan)[self.codes]))


def is_factor(values: ArrayLike) -> bool:
    """Whether a column holds categories by its very type."""
    if isinstance(values, Host | jax.Array):
        return False
    if (series := as_series(values)) is not None:
        import narwhals.stable.v2 as nw

        if series.dtype not in (nw.String, nw.Object):
            return series.dtype in (nw.Categorical, nw.Enum, nw.Boolean)
    array = np.ma.compressed(as_numpy(values, "X"))
    if array.dtype.kind != "O":
        return array.dtype.kind in "bUT"
    items = [item for item in set(array.tolist()) if not is_missing(item)]
    return any(all(isinstance(item, kind) for item in items) for kind in (str, bool | np.bool_))


def read_factor(values: ArrayLike, name: str) -> Factor:
    """Any column as categories."""
    array = _items(values) if isinstance(values, Host) else as_numpy(values, name)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        array = np.array(values, object)  # or else NumPy would make text of a NaN
    present, codes = ~np.ma.getmaskarray(array), np.full(array.shape, -1)
    entries = np.ma.getdata(array)[present]
    if entries.dtype.kind in "OUT":
        items = entries.tolist()
        levels = np.array(sorted({i for i in set(items) if not is_missing(i)}, key=_rank), object)
        positions = {item: position for position, item in enumerate(levels)}
        codes[present] = [positions.get(item, -1) for item in items]
    else:
        known = entries == entries  # false of NaN and NaT
        levels = np.unique(entries[known])
        codes[present] = np.where(known, np.searchsorted(levels, entries), -1)
    return _in_declared_order(Factor(levels, codes), values)


def label(level: Any) -> str:
    """A level as text, which is the same whatever type or library held it."""
    level = as_scalar(level)
    if isinstance(level, np.datetime64):
        return str(np.datetime_as_string(level, "auto"))
    whole = is_number(level) and float(level).is_integer()
    return str(int(level) if whole else level)


def is_number(level: object) -> bool:
    return isinstance(level, numbers.Real | np.bool_) and not isinstance(level, np.timedelta64)


def _rank(level: Any) -> tuple[bool, Any]:
    """Numbers sort by size, and before anything else."""
    return (False, level) if is_number(level) else (True, label(level))


def _items(host: Host) -> NDArray[Any]:
    """A column of an array that was read as numbers, with every digit."""
    if host.dated:
        return as_dates(host.value, host.remainder)
    if host.remainder is None or not np.all(np.nan_to_num(host.remainder) % 1 == 0):
        return host.minus()
    parts = (np.nan_to_num(part).astype(np.int64) for part in (host.value, host.remainder))
    return np.ma.array(sum(parts), mask=np.isnan(host.value))


def _in_declared_order(factor: Factor, values: ArrayLike) -> Factor:
    declared = getattr(getattr(as_series(values), "dtype", None), "categories", None)
    if declared is None:
        return factor
    ranks = {label(level): rank for rank, level in enumerate(declared)}
    order = np.argsort([ranks[label(level)] for level in factor.levels])
    return Factor(factor.levels[order], np.append(np.argsort(order), -1)[factor.codes])
