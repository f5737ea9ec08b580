"""Data larger than memory, a chunk of curves at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy from tqdm.auto import tqdm

from jaxspline.support.batching import overlapping_starts
from jaxspline.support.checks import whole_number

CHUNK_POINTS = 2**22


def in_chunks(
    function: Callable[..., np.ndarray | tuple[np.ndarray, ...]],
    *arrays: Any,
    size: int | None = None,
    out: np.ndarray | None = None,
    progress: bool = True,
) -> Any:
    """`function(*arrays)`, computed for a chunk of the first axis at a time.

    All chunks have one shape, so everything compiles once: the last overlaps the one before.

    Args:
        function: treats each row by itself, and returns arrays or fits with a row for each. It
            gets NumPy arrays. Close over whatever the rows share.
        arrays: anything with a shape that can be sliced, such as memmaps.
        size: the rows in a chunk. By default, about four million numbers of the widest array.
        out: where to write, such as memmaps, in the structure of the function's result. By
            default, new NumPy arrays.
        progress: whether to show a progress bar.

    >>> x, y = np.arange(5), np.arange(20.0).reshape(4, 5)
    >>> js.in_chunks(lambda y: js.smoothing_spline(x, y)(2), y, size=3, progress=False).round()
    array([ 2.,  7., 12., 17.], dtype=float32)
    """
    shapes: list[tuple[int, ...]] = [getattr(array, "shape", ()) for array in arrays]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1 or not shapes[0][0]:
        raise ValueError(
            f"give arrays with the same number of rows, at least one; found shapes {shapes}. Let "
            "the function close over what all curves share."
        )
    count, widest = shapes[0][0], max(max(math.prod(shape[1:]) for shape in shapes), 1)
    size = max(CHUNK_POINTS // widest, 1) if size is None else whole_number(size, "size", 1)
    size = min(size, count)

    with tqdm(total=count, unit="row", disable=not progress) as bar:
        done, own = 0, out is None
        for start in overlapping_starts(count, size).tolist():
            result = function(*(np.asanyarray(array[start : start + size]) for array in arrays))
            out = _destination(out, own, result, size, count)
            for whole, part in zip(*map(jax.tree.leaves, (out, result)), strict=True):
                whole[done : start + size] = np.asarray(part)[done - start :]
            bar.update(start + size - done)
            done = start + size
    return out


def _destination(out: Any, own: bool, result: Any, size: int, count: int) -> Any:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(result)]
    if any(shape[:1] != (size,) for shape in shapes):
        raise ValueError(f"function must return a row for each of {size} rows, found {shapes}.")
    if out is None:
        return jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), result)
    needed = [(count, *shape[1:]) for shape in shapes]
    found = [tuple(leaf.shape) for leaf in jax.tree.leaves(out)]
    if found != needed:
        raise ValueError(f"out must have shapes {needed}, like the result; found {found}.")
    if own:  # knots and lam come in float64 only where they need to
        return jax.tree.map(
            lambda a, b: a.astype(np.result_type(a, b.dtype), copy=False), out, result
        )
    for whole, part in zip(*map(jax.tree.leaves, (out, result)), strict=True):
        if not np.can_cast(part.dtype, whole.dtype, "same_kind"):
            raise TypeError(f"out has dtype {whole.dtype}, which cannot hold {part.dtype}.")
    return out
