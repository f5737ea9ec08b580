"""`penalized_spline`: least squares on a basis, with a roughness penalty."""

from functools import partial

import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.observations import Centring, Observations
from jaxspline.fitters.baselines import Baselines
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.crossing import uncrossed
from jaxspline.fitters.fit import Fit, as_given
from jaxspline.fitters.growth import MOST_FUNCTIONS, Spans, examined, grown
from jaxspline.fitters.on_basis import (
    OnBasis,
    centring_for,
    data_for,
    read_penalty,
)
from jaxspline.fitters.options import read_objective
from jaxspline.fitters.parts import fit_in_parts
from jaxspline.fitters.term_model import LEAST_LENGTH
from jaxspline.likelihoods.exposure import per_exposure
from jaxspline.likelihoods.losses import Asymmetric, Tilted
from jaxspline.likelihoods.objective import Objective
from jaxspline.likelihoods.quantile import Quantile
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers import shapes
from jaxspline.support.checks import one_of
from jaxspline.terms.default_basis import DEFAULT_SPANS, default_basis


def penalized_spline(
    x: ArrayLike,
    y: ArrayLike,
    basis: Basis | None = None,
    *,
    lam: ArrayLike | str | None = None,
    df: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    penalty: str = "derivative",
    order: int = 2,
    joint_lam: bool = False,
    loss: str | Tilted = "squared",
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    dispersion: ArrayLike | None = None,
    shape: str | None = None,
) -> Fit:
    """Fit the curve f in a basis that minimises `sum(w * (y - f(x))**2) + lam * roughness(f)`.

    Args:
        x, y: observations on the last axis, in any order. Leading axes make a batch of curves.
            A NaN marks its row as absent. x may be dates. If epoch times are to pass through your
            own `jit`, see `Shift`.
        basis: by default, cubic B-splines with 36 interior knots, at the quantiles of x (evenly
            spaced for the difference penalty). If the data choose lam, and the residuals show
            that these are too few, there are more.
        lam: a number from 0 to inf in the data's own units, or the criterion that chooses it for
            each curve: "reml", "gcv" or "loocv". The default takes the smoother choice of the
            first two, unless a rougher predicts clearly better, and avoids interpolation.
        df: the effective degrees of freedom, in place of lam.
        weights: the w above, never squared. Zero marks a row as absent.
        penalty: "derivative" for the integral of the squared `order`-th derivative over the
            knots' range, or "difference" for the sum of squared differences of the coefficients.
        order: of the derivative or the differences.
        joint_lam: choose one lam for the whole batch, by the sum of the curves' criteria or by
            their mean df.
        loss: "squared"; "robust", which gives outliers less weight and far ones none;
            `js.Quantile(q)`; or `js.Asymmetric(p)`. `fit.weights` shows each point's final weight.
        family: "gaussian"; "poisson" for counts, when f is the log rate; or "binomial" for
            successes, when f is the log odds. The deviance then takes the squared error's place.
        offset: for counts, the log of each one's exposure.
        trials: for successes, the number of trials; 1 by default.
        dispersion: with a family, the variance over the one that it assumes. By default it is
            estimated, but never below 1; for single trials it is 1.
        shape: "increasing", "decreasing", "convex", "concave" or "nonnegative", which then holds
            exactly between the end knots.

    >>> x = np.linspace(0, 1, 50)
    >>> fit = js.penalized_spline(x, np.sin(6 * x), df=8)
    >>> round(float(fit.df), 2), round(float(fit(0.5)), 2)
    (8.0, 0.14)
    """
    observations = per_exposure(Observations.read(x, y, weights), family, offset, trials)
    measure = read_penalty(penalty, order, basis, lam)
    dtype = observations.precision(None if basis is None else basis.offsets)
    smoothness = Smoothness.read(lam, df, dtype, joint_lam)
    objective = read_objective(loss, family, dispersion, smoothness)
    centring = read_shape(shape, basis, measure, objective)

    def fit(
        observations: Observations,
        smoothness: Smoothness,
        basis: Basis | None,
        spans: int = DEFAULT_SPANS,
    ) -> tuple[Fit, Array | None]:
        grows = basis is None and smoothness.by_data
        if basis is None:
            origin, data = observations.with_own_origin(centring=centring)
            basis = default_basis(origin, data, measure, spans)
        else:
            data = data_for(basis, observations, centring)
        kind = Baselines if isinstance(objective, Asymmetric) else OnBasis
        found = fit_curves(
            kind(data.precision, basis, measure, shape=shape), data, smoothness, objective
        )
        return examined(found, data, objective, (spans,)) if grows else (found, None)

    def fit_on(spans: Spans) -> tuple[Fit, Array | None]:
        own = partial(fit, spans=spans[0] or DEFAULT_SPANS)
        return fit_in_parts(own, observations, smoothness, basis, objective, least=LEAST_LENGTH)

    most = shapes.MAX_SIZE if shape else MOST_FUNCTIONS
    levels = isinstance(objective, Quantile) and bool(objective.batch_shape)
    found = grown(fit_on, (DEFAULT_SPANS,), smoothness.joint or levels, most)
    rows = np.broadcast_shapes(observations.batch_shape, () if basis is None else basis.batch_shape)
    found = uncrossed(found, objective, smoothness, rows, shape)
    return as_given(found, observations.length, observations.on_host)


def read_shape(
    shape: str | None, basis: Basis | None, penalty: Penalty, objective: Objective | None
) -> Centring:
    """Check any shape against the model, and say what may set the origin of y."""
    if shape is not None:
        family = objective.family if objective else "gaussian"
        _check_shape(one_of(shape, "shape", shapes.SHAPES), basis, family)
    # The steps of IRLS know of no origin, and this shape must know where zero is.
    if objective and shape == "nonnegative":
        return "zero"
    return centring_for(basis, penalty, objective.centring if objective else "used")


def _check_shape(shape: str, basis: Basis | None, family: str) -> None:
    order = shapes.SHAPES[shape][0]
    if not order and family != "gaussian":
        raise ValueError(
            f'shape="{shape}" cannot go with family="{family}", whose mean is never negative.'
        )
    if basis is None:
        return
    if order and basis.periodic:
        raise ValueError(f'shape="{shape}" cannot go with a periodic basis.')
    if order > basis.degree + 1:
        raise ValueError(f'shape="{shape}" needs a basis of degree 1 or more.')
    if basis.size > shapes.MAX_SIZE:
        raise ValueError(
            f"basis has {basis.size} functions, and a fit with a shape takes at most "
            f"{shapes.MAX_SIZE}. Use fewer knots."
        )
