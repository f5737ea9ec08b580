"""`additive_model`, `surface_spline` and `grid_spline`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.additive.fit import AdditiveFit
from jaxspline.additive.model import Plan, fit_models
from jaxspline.additive.terms import make_axis, read_terms
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import AdditiveBasis, TensorBasis
from jaxspline.fitting.data import Columns
from jaxspline.fitting.fit import as_given
from jaxspline.fitting.on_basis import LEAST_LENGTH, MAX_SIZE
from jaxspline.fitting.options import read_objective
from jaxspline.fitting.response import per_exposure
from jaxspline.fitting.smoothness import Smoothness
from jaxspline.support.batching import batch_shape
from jaxspline.support.checks import whole_number
from jaxspline.support.host import ArrayLike, Host, Values, read, read_columns
from jaxspline.support.lengths import padded


def additive_model(
    X: ArrayLike,
    y: ArrayLike,
    bases: Any = None,
    *,
    lam: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    penalty: str = "derivative",
    order: int = 2,
) -> AdditiveFit:
    """Fit y by an intercept plus one centred term for each column of X, each with its own lam.

    Args:
        X: shape (..., n, p), or a table such as a pandas DataFrame. A NaN marks its row as absent.
        bases: a list of terms, which take the columns in order, or one term for every column.
            None is 20 cubic B-splines at the column's quantiles; others are any basis, "linear",
            and "categorical" or `Categorical(levels)`. A `TensorBasis`, or a tuple such as
            `(None, None)`, is a surface in that many columns.
        lam: "reml" (the default) or "gcv" to choose them all; or a number for all columns, or one
            for each on the last axis.
        y, weights, family, offset, trials, penalty, order: as in `penalized_spline`.

    >>> X = np.random.default_rng(0).random((200, 2))
    >>> fit = js.additive_model(X, np.sin(6 * X[:, 0]) + 2 * X[:, 1], [None, "linear"])
    >>> round(float(fit([0.25, 0.5])), 2), round(float(fit.terms[1](0.5, deriv=1)), 2)
    (2.0, 2.0)
    """
    x, names = read_columns(X, "X")
    if not x[0].shape:
        raise ValueError(
            f"X must have shape (n, p), found ({len(x)},). For one column, give X[:, None]."
        )
    y = read(y, "y")
    if y.shape[-1:] == (len(x),) != x[0].shape[-1:]:
        raise ValueError(
            f"X has shape {(*x[0].shape, len(x))} and y has {len(x)} observations, but each row of "
            "X is one observation. Transpose X."
        )
    columns = per_exposure(Columns.read(x[0], y, weights), family, offset, trials)
    x, roomy = padded((x, columns), bases, lam, least=LEAST_LENGTH)
    # Default knots and origins must not depend on a row that another column lacks.
    marked = _absent_with(roomy.y, x)
    sources = [Columns(own, marked, roomy.weights) for own in x]
    fit = _fit(sources, roomy, bases, names, lam, family, (penalty, order), on_grid=False)
    return as_given(fit, columns.y.shape[-1], all(part.on_host for part in (columns, *sources)))


def surface_spline(
    X: ArrayLike, y: ArrayLike, basis: TensorBasis | None = None, **options: Any
) -> AdditiveFit:
    """Fit a surface to scattered points, with one lam for each axis.

    It minimises `sum(w * (y - f(X))**2) + sum(lam[j] * integral((d²f / dx[j]²)**2))`, with the
    integrals over the knots' box.

    Args:
        basis: by default cubic B-splines at the quantiles, 12 for each of two axes or 6 for three.
        X, y, options: as in `additive_model`, of which this is the case of one tensor term.

    >>> X = np.random.default_rng(0).random((300, 2))
    >>> round(float(js.surface_spline(X, X[:, 0] * X[:, 1])([0.5, 0.4])), 3)
    0.2
    """
    return additive_model(X, y, [_one_term(basis, len(read_columns(X, "X")[0]))], **options)


def grid_spline(
    axes: Sequence[ArrayLike],
    y: ArrayLike,
    basis: TensorBasis | None = None,
    *,
    lam: ArrayLike | str | None = None,
    weights: ArrayLike | None = None,
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    penalty: str = "derivative",
    order: int = 2,
) -> AdditiveFit:
    """`surface_spline` for values on a grid, which is far quicker.

    Args:
        axes: the x along each axis of the grid, as one-dimensional arrays.
        y: shape (..., len(axes[0]), len(axes[1]), ...). NaN marks a cell as absent. Weights, an
            offset and trials have the grid's shape too.

    >>> a, b = np.linspace(0, 1, 30), np.linspace(0, 2, 40)
    >>> round(float(js.grid_spline((a, b), np.outer(a, b))([0.5, 0.4])), 3)
    0.2
    """
    x = [read(axis, "axes", dates=True) for axis in axes]
    if not x or any(own.ndim != 1 for own in x):
        raise ValueError(
            f"axes must hold one 1-D array for each axis, found shapes {[own.shape for own in x]}."
        )
    grid = tuple(own.shape[0] for own in x)

    def flat(given: ArrayLike | None, name: str) -> Values | None:
        if given is None or not (values := read(given, name)).shape:
            return given
        if values.shape[-len(grid) :] != grid:
            raise ValueError(
                f"{name} must end with the shape of the axes, {grid}, found {values.shape}."
            )
        shape = (*values.shape[: -len(grid)], math.prod(grid))
        return jax.tree.map(lambda part: part.reshape(shape) if np.ndim(part) else part, values)

    cells = Host(np.zeros(math.prod(grid)))
    columns = Columns.read(cells, flat(y, "y"), flat(weights, "weights"))
    columns = per_exposure(columns, family, flat(offset, "offset"), flat(trials, "trials"))
    sources = [
        Columns(own, marks, None) for own, marks in zip(x, _absent_slices(columns, x), strict=True)
    ]
    terms = [_one_term(basis, len(x))]
    fit = _fit(sources, columns, terms, None, lam, family, (penalty, order), on_grid=True)
    as_given(fit, math.prod(grid), all(part.on_host for part in (columns, *sources)))
    return (
        fit
        if fit.weights is None
        else fit._replace(weights=fit.weights.reshape(fit.batch_shape + grid))
    )


def _one_term(basis: TensorBasis | None, count: int) -> Any:
    if basis is not None and not isinstance(basis, TensorBasis):
        raise TypeError(f"basis must be a js.TensorBasis, found {type(basis).__name__}.")
    return (None,) * count if basis is None else basis


def _plain(parts: Any) -> tuple[Any, list[Any]]:
    """The arrays of these values, and the library that can work on them all."""
    arrays = [part.value if isinstance(part, Host) else part for part in parts]
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp, arrays


def _marks(absent: Any, xp: Any) -> Values:
    """A y that is zero, or NaN where the row is absent."""
    marks = xp.where(absent, np.float32(np.nan), np.float32(0))
    return Host(marks) if xp is np else marks


def _absent_with(y: Values, x: list[Values]) -> Values:
    xp, arrays = _plain([y, *x])
    return _marks(functools.reduce(xp.logical_or, xp.broadcast_arrays(*map(xp.isnan, arrays))), xp)


def _absent_slices(columns: Columns, x: list[Values]) -> list[Values]:
    """For each axis of a grid, where it has no cell that is present."""
    xp, (y, weights, *axes) = _plain(
        [columns.y, Host(np.ones(())) if columns.weights is None else columns.weights, *x]
    )
    grid = tuple(map(len, axes))
    unplaced = functools.reduce(xp.logical_or, xp.meshgrid(*map(xp.isnan, axes), indexing="ij"))
    parts = xp.broadcast_arrays(xp.isnan(y), xp.isnan(weights), weights == 0, unplaced.ravel())
    absent = functools.reduce(xp.logical_or, parts).reshape(columns.batch_shape + grid)
    places = range(-len(grid), 0)
    return [_marks(absent.all(axis=tuple(k for k in places if k != own)), xp) for own in places]


def _fit(
    sources: list[Columns],
    columns: Columns,
    bases: Any,
    names: tuple[str, ...] | None,
    lam: ArrayLike | str | None,
    family: str,
    penalty: tuple[str, int],
    on_grid: bool,
) -> AdditiveFit:
    """`sources` set each column's default knots and origin."""
    measure = Penalty.checked(penalty[0], whole_number(penalty[1], "order", 1), None)
    asked, groups = read_terms(bases, len(sources))
    given = [item.offsets for item in asked if hasattr(item, "offsets")]
    dtype = columns.precision(*(source.x for source in sources), *given)
    smoothness = _read_lam(lam, len(asked), dtype)
    objective = read_objective("squared", family, smoothness)
    each = zip(asked, np.repeat(groups, groups).tolist(), sources, strict=True)
    axes, x = zip(*(make_axis(*own, dtype, measure) for own in each), strict=True)
    basis = (TensorBasis if len(groups) == 1 else AdditiveBasis)._of(axes, groups, names)
    if basis.size > MAX_SIZE:
        raise ValueError(
            f"the terms have {basis.size} functions in all, and a fit takes at most {MAX_SIZE}, "
            "since its time grows with the cube of that number. Use fewer knots or levels."
        )
    batch_shape(data=columns.batch_shape, bases=basis.batch_shape, lam=smoothness.shape[:-1])
    if not on_grid:  # the origin of y, too, must not depend on absent rows
        columns = columns._replace(x=sources[0].y)
    data = columns.to_data(None, dtype, levelled=objective is None)  # type: ignore[arg-type]
    return fit_models(basis, x, data, smoothness, Plan(measure, objective, on_grid))


def _read_lam(lam: ArrayLike | str | None, count: int, dtype: np.dtype) -> Smoothness:
    smoothness = Smoothness.read(lam, None, dtype)
    if smoothness.rule == "loocv":
        raise ValueError('lam="loocv" is for one column. With several use "reml" or "gcv".')
    if smoothness.shape[-1:] not in ((), (1,), (count,)):
        raise ValueError(
            f"lam must be one number, or have one for each of the {count} columns on its last "
            f"axis, found shape {smoothness.shape}."
        )
    xp = jnp if isinstance(smoothness.value, jax.Array) else np
    return smoothness._replace(
        value=xp.broadcast_to(smoothness.value, (*smoothness.shape[:-1], count))
    )
