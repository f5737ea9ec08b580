"""Split a table into its columns. narwhals reads those of pandas, polars and pyarrow."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import narwhals.stable.v2 as nw

from jaxspline.data.arrays import ArrayLike, Values, as_numpy, read
from jaxspline.support.compiling import sends_constants
from jaxspline.support.types import Numbers

Names = tuple[str, ...]


class Table(NamedTuple):
    """Columns that are not yet read, since what they are for decides how."""

    columns: list[ArrayLike]
    # None for an array.
    names: Names | None

    def title(self, place: int) -> str:
        """What messages call a column."""
        return f"column {self.names[place] if self.names else place!r} of X"


def split_table(X: ArrayLike) -> Table:
    """The columns of a table, or those on the last axis of an array."""
    if isinstance(X, Table):
        return X
    if type(X) is dict:  # JAX sorts its keys, so under jit the columns would change places
        raise TypeError("X must be an array or a DataFrame. A dict's order is not kept.")
    named = _named_columns(X)
    table = Table(_array_columns(X), None) if named is None else _table(named)
    if not table.columns:
        raise ValueError("X must have its columns on the last axis, found none.")
    return table


def match_table(X: ArrayLike, names: Names | None, count: int) -> Table:
    """The columns of a query, in a model's order: by name wherever both have names.

    With names, the query may also be a dict or one row of a pandas table.
    """
    table = _table(list(X.items())) if names and hasattr(X, "items") else split_table(X)
    if names and table.names and _go_by_name(names, table.names):
        table = Table([table.columns[place] for place in _places(names, table.names)], names)
    if len(table.columns) != count:
        raise ValueError(
            f"X must have {count} columns on its last axis, found {len(table.columns)}."
        )
    return table


def _table(columns: list[tuple[object, ArrayLike]]) -> Table:
    return Table([column for _, column in columns], tuple(str(key) for key, _ in columns))


def _go_by_name(wanted: Names, found: Names) -> bool:
    """Columns that are merely numbered 0, 1, ... have no names, unless the others use the same."""
    numbered = [names == tuple(map(str, range(len(names)))) for names in (wanted, found)]
    return not any(numbered) or (not all(numbered) and set(wanted) <= set(found))


def broadcast_scalars(columns: Sequence[Values]) -> list[Values]:
    """The columns of a query in one shape. One that is a single value holds for every row."""
    full = [column for column in columns if column.shape] or columns
    check_alike(full)

    def spread(part: Numbers) -> Numbers:
        xp = jnp if isinstance(part, jax.Array) else np
        return part if part.shape == full[0].shape else xp.broadcast_to(part, full[0].shape)

    return jax.tree.map(spread, list(columns))


def check_alike(columns: Sequence[Values]) -> None:
    if len(shapes := {column.shape for column in columns}) > 1:
        raise ValueError(f"the columns of X must have one shape, found {sorted(shapes)}.")


def _places(wanted: Names, found: Names) -> list[int]:
    """The copies of a repeated name are paired in order, or else one column serves for them all."""
    places = {}
    for name, count in Counter(wanted).items():
        own = [place for place, other in enumerate(found) if other == name]
        if len(own) not in (1, count):
            raise ValueError(f"X has the columns {found}, but the fit had {wanted}.")
        places[name] = itertools.cycle(own)
    return [next(places[name]) for name in wanted]


def _named_columns(X: ArrayLike) -> list[tuple[object, ArrayLike]] | None:
    if isinstance(X, np.ndarray | jax.Array | list | tuple):
        return None
    if isinstance(X, OrderedDict):
        return list(X.items())
    try:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError:  # narwhals cannot hold a repeated column
        if nw.dependencies.is_pyarrow_table(X):
            return list(zip(X.column_names, X.columns, strict=True))
        return list(X.items())
    if isinstance(frame, nw.DataFrame):
        return [(column.name, column) for column in frame.iter_columns()]
    if hasattr(type(X), "columns"):  # as an array it would lose its names and dates
        raise TypeError(
            f"X is a {type(X).__name__}. Make it a DataFrame of pandas or polars, or a pyarrow "
            "Table."
        )
    return None


@sends_constants
def _array_columns(X: ArrayLike) -> list[ArrayLike]:
    try:
        values: Any = read(X, "X", dates=True)
    except TypeError:  # text or dates beside numbers: each column is then of its own kind
        values = np.array(X, object) if isinstance(X, list | tuple) else as_numpy(X, "X")
    count = values.shape[-1] if values.shape else 0
    return [jax.tree.map(lambda part, i=i: part[..., i], values) for i in range(count)]
