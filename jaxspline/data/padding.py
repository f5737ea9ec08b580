"""Curves of different lengths as one array, padded with absent points."""

from collections.abc import Iterable

import numpy as np

from jaxspline.data.arrays import ArrayLike, Host, as_numpy, read
from jaxspline.data.dates import as_dates
from jaxspline.support.types import Numbers

# Past this many entries, a batch that is nearly all padding is refused.
LARGE, MOST_PADDING = 10**8, 50
# The resolutions that dates come back in, coarsest first.
_UNITS = [np.dtype(f"datetime64[{unit}]") for unit in ("us", "ns", "ps", "fs", "as")]


def pad_curves(rows: Iterable[ArrayLike]) -> np.ndarray:
    """A NumPy array with a row for each of these arrays, padded at the end with NaN, or NaT.

    Durations become days. Integers too large for float64 come back in a masked array.

    >>> js.pad_curves([[1, 2, 3], [4]]).tolist()
    [[1.0, 2.0, 3.0], [4.0, nan, nan]]
    """
    columns = [_column(row, f"rows[{i}]") for i, row in enumerate(rows)]
    filled = [column for column in columns if column.size]
    if not filled:
        raise ValueError("there is no data: rows is empty, or each of its arrays is.")
    if len({column.dtype.kind == "M" for column in filled}) > 1:
        raise TypeError("rows holds both dates and plain numbers. Use one kind.")
    if filled[0].dtype.kind == "M":  # in the coarsest unit, which reaches furthest
        unit = min((column.dtype for column in filled), key=_UNITS.index)
        filled = [column.astype(unit) for column in filled]
    masked = any(isinstance(column, np.ma.MaskedArray) for column in filled)
    values = np.ma.concatenate(filled) if masked else np.concatenate(filled)
    return _padded(values, np.array([column.size for column in columns]))


def pad_table(ids: ArrayLike, *columns: ArrayLike) -> tuple[np.ndarray, ...]:
    """From a long table: the distinct ids in sorted order, then each column as a padded batch.

    Row i of each batch holds the entries with the i-th id, in the table's order.

    >>> names, x, y = js.pad_table(["b", "a", "b"], [1, 2, 3], [10, 20, 30])
    >>> names.tolist(), y.tolist()
    (['a', 'b'], [[20.0, nan], [10.0, 30.0]])
    """
    labels = np.asarray(ids, object if isinstance(ids, list | tuple) else None)
    values = [_column(column, f"column {i}") for i, column in enumerate(columns, 1)]
    shapes = [part.shape for part in (labels, *values)]
    if not columns or labels.ndim != 1 or not labels.size or len(set(shapes)) > 1:
        raise ValueError(f"give ids and columns with one entry a row each, found shapes {shapes}.")
    try:
        names, row, lengths = np.unique(labels, return_inverse=True, return_counts=True)
        missing = np.ma.is_masked(ids) or any(name is None or name != name for name in names)
    except TypeError:
        missing = True
    if missing:
        raise ValueError("ids has missing values, or mixes kinds. Drop or fill those rows first.")
    order = np.argsort(row, kind="stable")
    return names, *(_padded(column[order], lengths) for column in values)


def _column(values: ArrayLike, name: str) -> np.ndarray:
    """As floats, dates or masked integers, whichever keeps every digit."""
    host = read(values, name, dates=True)
    host = host if isinstance(host, Host) else Host(np.asarray(host) * 1.0)
    if host.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, found shape {host.shape}.")
    if host.remainder is None:
        return host.value
    given = as_numpy(values, name)
    if host.dated:
        finer_than_nanoseconds = given.dtype in _UNITS[2:]
        return (
            np.ma.filled(given, "NaT")
            if finer_than_nanoseconds
            else as_dates(host.value, host.remainder)
        )
    return np.ma.asarray(given) if given.dtype.kind in "iu" else host.minus()


def _padded(values: Numbers, lengths: np.ndarray) -> np.ndarray:
    shape = (len(lengths), int(lengths.max()))
    if shape[0] * shape[1] > max(LARGE, MOST_PADDING * values.size):
        raise ValueError(
            f"{values.size} points would be padded to shape {shape}. Fit the longest curves as a "
            "batch of their own."
        )
    if isinstance(values, np.ma.MaskedArray):
        batch: np.ndarray = np.ma.masked_all(shape, values.dtype)
    else:
        batch = np.full(shape, "NaT" if values.dtype.kind == "M" else np.nan, values.dtype)
    batch[np.arange(shape[1]) < lengths[:, None]] = values
    return batch
