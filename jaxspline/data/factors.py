"""Columns of categories: text, booleans, and whatever a table has marked as categorical."""

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
lazy import narwhals.stable.v2 as nw

from jaxspline.data.arrays import ArrayLike, Host, as_numpy, as_scalar, as_series, is_missing
from jaxspline.data.dates import as_dates, as_days

# What a level is, whatever type or library held it. Durations count in days, and dates are text.
Level = int | float | str


class Factor(NamedTuple):
    """A column as its distinct levels, and the position of each entry among them."""

    # In the order that the table declared, or else sorted.
    levels: list[Level]
    # -1 where the entry is missing.
    codes: NDArray[np.intp]

    def recoded(self, values: Sequence[Level]) -> Host:
        """The column with one of these numbers for each level, and NaN where it is missing."""
        return Host(np.asarray(np.array([*values, np.nan], np.float64)[self.codes]))


def is_factor(values: ArrayLike) -> bool:
    """Whether a column holds categories by its very type."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))
    if on_device or isinstance(values, Host):
        return False
    if (series := as_series(values)) is not None and series.dtype not in (nw.String, nw.Object):
        return series.dtype in (nw.Categorical, nw.Enum, nw.Boolean)
    array = np.ma.compressed(as_numpy(values, "X"))
    if array.dtype.kind != "O":
        return array.dtype.kind in "bUT"
    items = [item for item in set(array.tolist()) if not is_missing(item)]
    return any(all(isinstance(item, kind) for item in items) for kind in (str, bool | np.bool_))


def read_factor(values: ArrayLike, name: str) -> Factor:
    """Any column as categories."""
    array = _entries(values) if isinstance(values, Host) else as_numpy(values, name)
    present = ~np.ma.getmaskarray(array)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        array = np.array(values, object)  # NumPy made text of any NaN or number beside the text
    distinct, inverse = _distinct(np.ma.getdata(array)[present])
    found = [None if is_missing(item) else _level(item) for item in distinct]
    if np.inf in found or -np.inf in found:
        raise ValueError(f"{name} holds an infinite value. Mark a missing level with NaN.")
    declared = getattr(getattr(as_series(values), "dtype", None), "categories", ())
    ranks = {_level(item): rank for rank, item in enumerate(declared)}
    levels = sorted(
        {level for level in found if level is not None},
        key=lambda level: (ranks.get(level, 0), isinstance(level, str), level),
    )
    positions: dict[Level | None, int] = {level: place for place, level in enumerate(levels)}
    codes = np.full(array.shape, -1)
    codes[present] = np.array([positions.get(level, -1) for level in found], int)[inverse]
    return Factor(levels, codes)


def _distinct(entries: np.ndarray) -> tuple[Iterable[object], Sequence[int] | np.ndarray]:
    """The distinct entries, and the position of each entry among them."""
    if entries.dtype.kind != "O":
        distinct = np.unique(entries)
        return distinct, np.searchsorted(distinct, entries)
    positions: dict[Hashable, int] = {}  # objects need not be sortable
    return positions, [positions.setdefault(item, len(positions)) for item in entries.tolist()]


def _level(item: Any) -> Level:
    item = as_scalar(item)
    if isinstance(item, np.datetime64):
        return str(np.datetime_as_string(item, "auto"))
    if isinstance(item, np.timedelta64):
        item = float(sum(as_days(np.asarray(item))))
    if hasattr(item, "closed_left"):  # pandas turns an interval's ends into floats at times
        return f"{str(item)[0]}{_level(item.left)}, {_level(item.right)}{str(item)[-1]}"
    if not isinstance(item, numbers.Real | np.bool_):
        return str(item)
    return int(item) if float(item).is_integer() else float(item)  # type: ignore[arg-type]


def _entries(host: Host) -> np.ndarray:
    """A column of an array that was read as numbers, with every digit."""
    if host.dated:
        return as_dates(host.value, host.remainder)
    if host.remainder is None or ((parts := np.nan_to_num([host.value, host.remainder])) % 1).any():
        return host.minus()
    return np.ma.array(parts.astype(np.int64).sum(axis=0), mask=np.isnan(host.value))
