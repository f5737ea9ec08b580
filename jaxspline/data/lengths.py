"""Round lengths. Each new shape compiles, so one curve's data and queries are padded."""

from collections.abc import Callable

import jax
import numpy as np

from jaxspline.support.arrays import is_traced, near_host
from jaxspline.support.compiling import sends_constants
from jaxspline.support.types import EitherArray, Numbers, PyTree

# Beyond the last, copying the data would cost more than the fit.
LENGTHS = (
    100,
    500,
    1000,
    2000,
    5000,
    10_000,
    15_000,
    20_000,
    30_000,
    50_000,
    70_000,
    100_000,
    150_000,
    200_000,
)


def round_length(length: int) -> int:
    return next((roomy for roomy in LENGTHS if roomy >= length), length)


def padded[Tree](columns: Tree, *others: object, least: int = 0, repeat: bool = False) -> Tree:
    """Columns at a round length, if they are flat and at hand, and nothing else is traced.

    Args:
        least: a length below which the work takes no less time.
        repeat: pad with the last entry and not with NaN, which marks a row as absent. A NaN
            query would give a NaN result, and so trip `jax_debug_nans`.
    """
    arrays = jax.tree.leaves(columns)
    flat = all(leaf.ndim == 1 and leaf.dtype.kind == "f" and near_host(leaf) for leaf in arrays)
    if not flat or len({len(leaf) for leaf in arrays}) != 1 or is_traced(others):
        return columns
    length = len(arrays[0])
    roomy = round_length(max(length, least))
    if length in (0, roomy):
        return columns

    def pad(leaf: Numbers) -> Numbers:
        room = np.empty(roomy, leaf.dtype)
        room[:length] = leaf
        room[length:] = room[length - 1] if repeat else np.nan
        return placed_like(room, leaf)

    return jax.tree.map(pad, columns)


@sends_constants
def trimmed(array: EitherArray, length: int, axis: int = 0) -> EitherArray:
    """On the CPU by way of NumPy, where a slice is not compiled."""
    if array.shape[axis] == length:
        return array
    index = (slice(None),) * (axis % array.ndim) + (slice(length),)
    return placed_like(np.asarray(array)[index], array) if near_host(array) else array[index]


def at_round_length[Tree](function: Callable[..., Tree], subject: PyTree, *queries: PyTree) -> Tree:
    """`function(subject, *queries)`, whose results have the queries on their first axis."""
    roomy = queries if subject.batch_shape else padded(queries, subject, repeat=True)
    results = function(subject, *roomy)
    if roomy is queries:
        return results
    return jax.tree.map(lambda result: trimmed(result, queries[0].shape[0]), results)


def placed_like(values: np.ndarray, model: EitherArray) -> EitherArray:
    if not isinstance(model, jax.Array):
        return values
    return jax.device_put(values, model.sharding if model.committed else None)
