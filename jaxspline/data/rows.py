"""Which rows count. NaN anywhere in a row, or a weight of zero, marks it as absent."""

import functools
from collections.abc import Sequence
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.support.batching import Shape
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray, Numbers


def by_row(columns: Sequence[EitherArray], grid: Shape, xp: ModuleType = jnp) -> list[EitherArray]:
    """Each column's entry in each row. On a grid the rows are all combinations of entries."""
    return [own.ravel() for own in xp.meshgrid(*columns, indexing="ij")] if grid else list(columns)


def along_axis(rows: EitherArray, grid: Shape, column: int) -> EitherArray:
    """Whether each entry of a column stands in any of the rows that are true."""
    if not grid:
        return rows
    others = tuple(axis - len(grid) for axis in range(len(grid)) if axis != column)
    return rows.reshape(*rows.shape[:-1], *grid).any(axis=others)


def usable_rows(
    columns: Sequence[EitherArray],
    y: EitherArray,
    weights: Numbers | None,
    grid: Shape = (),
    xp: ModuleType = jnp,
    limit: float = np.inf,
) -> EitherArray:
    """The rows that are neither absent nor at fault. A value as large as the limit is a fault."""
    conditions = [*by_row([abs(x) < limit for x in columns], grid, xp), abs(y) < limit]
    conditions += [] if weights is None else [(weights > 0) & (weights < limit)]
    return functools.reduce(xp.logical_and, xp.broadcast_arrays(*conditions))


def row_faults(columns: Sequence[Array], y: Array, weights: Array | None, usable: Array) -> Array:
    """The status of each row. An absent row is OK whatever else it holds."""
    w = jnp.ones_like(y) if weights is None else weights
    absent = functools.reduce(jnp.logical_or, map(jnp.isnan, (*columns, y, w)), w == 0)
    fine = absent | usable
    return first_fault(
        (fine, Status.OK), (w < 0, Status.NEGATIVE_WEIGHT), (~fine, Status.INFINITE_DATA)
    )
