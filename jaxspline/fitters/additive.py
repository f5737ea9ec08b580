"""`additive_model`, `surface_spline` and `grid_spline`."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import TensorBasis
from jaxspline.data.arrays import ArrayLike, read
from jaxspline.data.lengths import padded
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.sample import Data
from jaxspline.data.tables import Table, split_table
from jaxspline.fitters.additive_fit import AdditiveFit
from jaxspline.fitters.additive_method import Additive
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.fit import Fit, as_given
from jaxspline.fitters.growth import Spans, examined, grown
from jaxspline.fitters.options import read_objective
from jaxspline.fitters.term_model import LEAST_LENGTH, MAX_SIZE
from jaxspline.likelihoods.exposure import per_exposure
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.batching import batch_shape
from jaxspline.support.checks import whole_number
from jaxspline.terms.reading import AskedTerms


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
    dispersion: ArrayLike | None = None,
    penalty: str = "derivative",
    order: int = 2,
) -> AdditiveFit:
    """Fit y by an intercept plus one centred term for each column of X, each with its own lam.

    Args:
        X: shape (..., n, p), or a table of pandas, polars or pyarrow. A NaN or a null marks its
            row as absent.
        bases: a list of terms, which take the columns in order, or one term for every column.
            None is a factor for a table's text, categorical and boolean columns, and otherwise 20
            cubic B-splines at the column's quantiles, or more if the data need them. Others are any
            basis, "linear", and "categorical" or `Categorical(levels)`. A `TensorBasis`, or a
            tuple such as `(None, None)`, is a surface in that many columns.
        lam: "reml" or "gcv" to choose them all; or a number for all columns, or one for each on
            the last axis. The default is REML, unless GCV predicts clearly better.
        y, weights, family, offset, trials, dispersion, penalty, order: as in `penalized_spline`.

    >>> X = np.random.default_rng(0).random((200, 2))
    >>> fit = js.additive_model(X, np.sin(6 * X[:, 0]) + 2 * X[:, 1], [None, "linear"])
    >>> round(float(fit([0.25, 0.5])), 2), round(float(fit.terms[1](0.5, deriv=1)), 2)
    (2.0, 2.0)
    """
    terms = AskedTerms.read(bases, split_table(X))
    observations = per_exposure(observe_terms(terms, y, weights), family, offset, trials)
    return _fit(terms, observations, lam, family, dispersion, penalty, order)


def surface_spline(
    X: ArrayLike, y: ArrayLike, basis: TensorBasis | None = None, **options: Any
) -> AdditiveFit:
    """Fit a surface to scattered points, with one lam for each axis.

    It minimises `sum(w * (y - f(X))**2) + sum(lam[j] * integral((d²f / dx[j]²)**2))`, with the
    integrals over the knots' box.

    Args:
        basis: by default cubic B-splines at the quantiles, 12 for each of two axes or 6 for three,
            or more if the data need them.
        X, y, options: as in `additive_model`, of which this is the case of one tensor term.

    >>> X = np.random.default_rng(0).random((300, 2))
    >>> round(float(js.surface_spline(X, X[:, 0] * X[:, 1])([0.5, 0.4])), 3)
    0.2
    """
    table = split_table(X)
    return additive_model(table, y, [_one_term(basis, len(table.columns))], **options)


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
    dispersion: ArrayLike | None = None,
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
    observations = per_exposure(
        Observations.of(x, y, weights, on_grid=True), family, offset, trials
    )
    terms = AskedTerms.read([_one_term(basis, len(x))], Table(x, None))
    fit = _fit(terms, observations, lam, family, dispersion, penalty, order)
    return fit._map_weights(lambda weights: weights.reshape(fit.batch_shape + observations.grid))


def _one_term(basis: TensorBasis | None, count: int) -> TensorBasis | tuple[None, ...]:
    if basis is not None and not isinstance(basis, TensorBasis):
        raise TypeError(f"basis must be a js.TensorBasis, found {type(basis).__name__}.")
    return (None,) * count if basis is None else basis


def observe_terms(terms: AskedTerms, y: ArrayLike, weights: ArrayLike | None) -> Observations:
    x, y = terms.numbered_columns(), read(y, "y")
    if not x[0].shape:
        raise ValueError(
            f"X must have shape (n, p), found ({len(x)},). For one column, give X[:, None]."
        )
    if y.shape[-1:] == (len(x),) != x[0].shape[-1:]:
        raise ValueError(
            f"X has shape {(*x[0].shape, len(x))} and y has {len(x)} observations, but each row of "
            "X is one observation. Transpose X."
        )
    return Observations.of(x, y, weights)


def _fit(
    terms: AskedTerms,
    observations: Observations,
    lam: ArrayLike | str | None,
    family: str,
    dispersion: ArrayLike | None,
    penalty: str,
    order: int,
) -> AdditiveFit:
    measure = Penalty.checked(penalty, whole_number(order, "order", 1), None)
    given = [item.offsets for item in terms.asked if isinstance(item, Basis)]
    length, dtype = observations.length, observations.precision(*given)
    smoothness = read_lams(lam, len(terms.asked), dtype)
    objective = read_objective("squared", family, dispersion, smoothness)
    terms, observations = terms.with_levels(observations)
    if not observations.on_grid:
        observations = padded(observations, terms.asked, smoothness, least=LEAST_LENGTH)
    centring = objective.centring if objective else "used"

    def fit_on(spans: Spans) -> tuple[Fit, Array | None]:
        model, data = model_of_terms(terms, observations, dtype, measure, centring, spans)
        batch_shape(
            data=observations.batch_shape,
            bases=model.batch_shape,
            lam=smoothness.shape,
            dispersion=objective.batch_shape if objective else (),
        )
        fit = fit_curves(model, data, smoothness, objective)
        grows = any(spans) and smoothness.by_data
        return examined(fit, data, objective, spans) if grows else (fit, None)

    fit = cast(AdditiveFit, grown(fit_on, terms.default_spans()))
    return as_given(fit, length, observations.on_host)


def model_of_terms(
    terms: AskedTerms,
    observations: Observations,
    dtype: np.dtype,
    penalty: Penalty,
    centring: Centring,
    spans: Spans,
) -> tuple[Additive, Data]:
    """The model with this many spans in each default basis, and the data against it."""
    basis, data = terms.placed(observations, dtype, penalty, centring, spans)
    if basis.size > MAX_SIZE:
        raise ValueError(
            f"the terms have {basis.size} functions in all, and a fit takes at most {MAX_SIZE}, "
            "since its time grows with the cube of that number. Use fewer knots or levels."
        )
    return Additive(data.precision, basis, penalty, grid=data.grid), data


def read_lams(lam: ArrayLike | str | None, count: int, dtype: np.dtype) -> Smoothness:
    smoothness = Smoothness.read(lam, None, dtype)
    if smoothness.rule == "loocv":
        raise ValueError('lam="loocv" is for one column. With several use "reml" or "gcv".')
    if smoothness.shape[-1:] not in ((), (1,), (count,)):
        raise ValueError(
            f"lam must be one number, or have one for each of the {count} columns on its last "
            f"axis, found shape {smoothness.shape}."
        )
    xp = jnp if isinstance(smoothness.value, jax.Array) else np
    value = xp.broadcast_to(smoothness.value, (*smoothness.shape[:-1], count))
    return smoothness._replace(value=value if count > 1 else value[..., 0], several=count > 1)
