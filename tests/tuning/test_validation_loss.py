from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, kl_div

import jaxspline as js
from tests.helpers import KNOTS, check_derivatives, close, sample
from tests.tuning.common import HELD_OUT, W, X, Y, basis_on, both, fit_on


@both
@pytest.mark.parametrize("validation", [4, js.Blocks(4)])
def test_folds_are_refits_without_each_fold(knots, validation, pick):
    x, y = np.round(X * 32) / 32, np.where(np.arange(60) < 2, np.nan, Y)
    order = 2 + np.argsort(x[2:], kind="stable")
    folds = [order[k::4] for k in range(4)] if validation == 4 else np.array_split(order, 4)
    total = 0
    for rows in folds:
        fit = fit_on(knots, x, y, lam=0.01, weights=W * ~np.isin(np.arange(60), rows))
        total += W[rows] @ (np.asarray(fit(x))[rows] - y[rows]) ** 2
    loss = js.validation_loss(x, y, basis_on(knots), lam=0.01, weights=W, validation=validation)
    close(loss, total / W[2:].sum(), pick(1e-10, 1e-4))


@both
@pytest.mark.quick
def test_a_validation_set_with_weights_and_its_own_score(knots, pick):
    x, y, weights = sample(40, seed=1)
    y[0] = np.nan

    def relative(prediction, y):
        return abs(prediction - y) / y

    options = {"lam": 0.01, "weights": W, "score": relative, "validation": (x, y + 100, weights)}
    errors = relative(np.asarray(fit_on(knots, X, Y + 100, lam=0.01, weights=W)(x)), y + 100)
    expected = np.average(errors[1:], weights=weights[1:])
    close(js.validation_loss(X, Y + 100, basis_on(knots), **options), expected, pick(1e-10, 1e-4))


def test_a_key_makes_the_folds_random():
    losses = [js.validation_loss(X, Y, lam=0.01, key=jax.random.key(seed)) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]


@both
@pytest.mark.parametrize("validation", [3, HELD_OUT], ids=["folds", "set"])
def test_the_loss_is_differentiable(knots, validation, float64):
    def loss(x, y, weights, log_lam, knots=None):
        options = {"lam": jnp.exp(log_lam), "weights": weights, "validation": validation}
        return js.validation_loss(x, y, basis_on(knots), **options)

    order = 2 if knots is not None and validation == 3 else 1
    check_derivatives(loss, (X, Y, W, -5.0, *([] if knots is None else [knots])), order)


LABELS = np.arange(60) % 4 - 1
COUNTS = np.round(4 * np.exp(Y))
# The options of each kind of fit, its y, and the loss of a prediction f.
KINDS = {
    "quantile": (
        {"loss": js.Quantile(0.8)},
        Y,
        lambda y, f: np.maximum(0.8 * (y - f), 0.2 * (f - y)),
    ),
    "expectile": ({"loss": js.Asymmetric(0.1)}, Y, lambda y, f: abs(0.1 - (y < f)) * (y - f) ** 2),
    "poisson": (
        {"family": "poisson", "offset": np.log(W)},
        COUNTS,
        lambda y, f: 2 * kl_div(y, W * np.exp(f)) / W,
    ),
    "binomial": (
        {"family": "binomial", "trials": 20},
        COUNTS,
        lambda y, f: 2 * (kl_div(y / 20, expit(f)) + kl_div(1 - y / 20, expit(-f))),
    ),
    "shape": ({"shape": "decreasing"}, Y, lambda y, f: (y - f) ** 2),
}


def refitted(fitter, x, labels, weights=1.0, **options):
    """Each point's prediction, in float64, by a fit without its fold. One in no fold has NaN."""
    predictions = np.full(len(labels), np.nan)
    with jax.enable_x64(True):
        for fold in np.unique(labels[labels >= 0]):
            fit = fitter(weights=weights * (labels != fold), **options)
            predictions[labels == fold] = np.asarray(fit(x))[labels == fold]
    return predictions


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_fit_is_scored_by_its_own_loss(kind, pick):
    (options, y, loss), knots = KINDS[kind], None if kind in ("expectile", "poisson") else KNOTS
    curve = refitted(partial(fit_on, knots, X, y), X, LABELS, lam=0.01, **options)
    weights = (LABELS >= 0) * (W if kind == "poisson" else 1)
    found = js.validation_loss(
        X, y, basis_on(knots), lam=0.01, validation=js.Folds(LABELS), **options
    )
    close(found, np.average(np.nan_to_num(loss(y, curve)), weights=weights), pick(1e-6, 1e-4))


def test_a_robust_loss_is_the_squared_error_of_the_good_points_and_level_for_the_rest():
    x, y, _ = sample(100)
    wild = y + np.outer([0, 1e3, 1e6], np.arange(100) % 10 == 3)
    clean, far, further = js.validation_loss(x, wild, lam=1e-3, loss="robust")
    assert 0.7 < clean / js.validation_loss(x, y, lam=1e-3) < 1  # 0.87 for normal errors
    close(further, far, 1e-3)
    assert clean < far < 3 * clean


@both
@pytest.mark.parametrize("validation", ["loocv", "singles", "labels"])
def test_own_folds_and_leaving_one_out_are_refits(knots, validation, pick):
    x, y = np.round(X * 32) / 32, np.where(np.arange(60) == 7, np.nan, Y)
    labels = {"loocv": np.arange(60), "singles": np.arange(60).clip(2) - 3, "labels": LABELS}[
        validation
    ]
    errors = y - refitted(partial(fit_on, knots, x, y), x, labels, lam=0.01, weights=W)
    expected = np.ma.average(np.ma.masked_invalid(errors) ** 2, weights=W)
    folds = validation if validation == "loocv" else js.Folds(labels)
    found = js.validation_loss(x, y, basis_on(knots), lam=0.01, weights=W, validation=folds)
    close(found, expected, pick(1e-9, 1e-4))


def test_folds_may_have_names_and_missing_labels():
    names = np.array([None, "spring", "summer", "winter"])[LABELS + 1]
    found, expected = (
        js.validation_loss(X, Y, lam=0.01, validation=js.Folds(own)) for own in (names, LABELS)
    )
    assert found == expected > 0


TABLE = pd.DataFrame({"x": X, "w": W, "site": ["lone", *("abc" * 20)[1:]]})
SMALL = js.BSplineBasis([0, 0.5, 1.5], degree=2)


@pytest.mark.parametrize("validation", ["labels", "loocv", "set"])
def test_an_additive_model_is_scored_on_the_levels_that_it_has_seen(validation, pick):
    terms, y = [js.BSplineBasis(KNOTS), SMALL, js.Categorical(["a", "b", "c", "lone"])], Y + W**2
    labels = {"labels": LABELS + 1, "loocv": np.arange(60), "set": (LABELS == 1) - 1}[validation]
    rows, held, lam = np.ones(60, bool), js.Folds(labels), [0.01, 1, 1]
    if validation == "set":
        rows, held = labels < 0, (TABLE[labels == 0][["site", "w", "x"]], y[labels == 0])
    errors = y - refitted(partial(js.additive_model, TABLE, y, terms), TABLE, labels, lam=lam)
    held = validation if validation == "loocv" else held
    found = js.validation_loss(TABLE[rows], y[rows], terms, lam=lam, validation=held)
    close(found, np.nanmean(errors[1:] ** 2), pick(1e-8, 1e-4))


@pytest.mark.parametrize("kind", ["surface", "poisson", "loocv"])
def test_refits_and_leaving_one_out_are_differentiable(kind, float64):
    def loss(y, log_lam, knots):
        x, basis, options = X, js.BSplineBasis(knots), {"validation": 3}
        if kind == "surface":
            x, basis = np.c_[X, W], js.TensorBasis(basis, SMALL)
        options |= {"poisson": {"family": kind}, "loocv": {"validation": kind}}.get(kind, {})
        return js.validation_loss(x, y, basis, lam=jnp.exp(log_lam), **options)

    check_derivatives(loss, (COUNTS + 1, -4.0, KNOTS), 1)


@both
@pytest.mark.parametrize("validation", ["blocks", "labels"])
def test_far_points_are_fitted_but_not_scored(knots, validation, pick):
    x = np.r_[X[:-2], 300, 300.5]
    labels = np.argsort(np.argsort(x)) // 15 if validation == "blocks" else np.r_[LABELS[:-1], 1]
    errors = Y - refitted(partial(fit_on, knots, x, Y), x, labels, lam=0.01)
    assert errors[-1] ** 2 > 100 * np.nansum(errors[:-2] ** 2)
    folds = js.Blocks(4) if validation == "blocks" else js.Folds(labels)
    found = js.validation_loss(x, Y, basis_on(knots), lam=0.01, validation=folds, weights=W**0)
    close(found, np.nanmean(errors[:-2] ** 2), pick(1e-7, 1e-4))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"loss": lambda p, y: abs(p - y)}, TypeError, r"js\.Quantile.*score="),
        ({"score": "absolute"}, TypeError, "score must be a function"),
        ({"shape": "convex"}, ValueError, "shape needs one basis"),
        ({"validation": LABELS}, TypeError, r"js\.Folds"),
        ({"validation": "gcv"}, ValueError, "loocv"),
        ({"validation": list(LABELS)}, ValueError, r"js\.Folds"),
        ({"validation": js.Folds(LABELS[1:])}, ValueError, "each of 60 points"),
        ({"validation": js.Folds(0 * LABELS - 1)}, ValueError, "holds nothing out"),
        ({"validation": js.Folds(0 * LABELS)}, ValueError, "nothing to validate"),
        ({"validation": js.Blocks(), "key": jax.random.key(0)}, ValueError, "key"),
        ({"validation": HELD_OUT, "family": "poisson", "offset": W}, ValueError, "no offset"),
    ],
)
def test_faults(options, error, words):
    with pytest.raises(error, match=words):
        js.validation_loss(X, Y, lam=1, **options)


def test_a_fold_with_all_the_events_is_named():
    with pytest.raises(ValueError, match="one fold holds all the events"):
        js.validation_loss(
            X,
            5 * (np.arange(60) == 1),
            lam=0.01,
            validation=js.Folds(LABELS),
            **KINDS["poisson"][0],
        )


def test_too_many_refits_are_refused():
    with pytest.raises(ValueError, match="1001 folds"):
        js.validation_loss(*sample(1001)[:2], lam=1, validation="loocv", loss="robust")
