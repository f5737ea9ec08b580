"""Robust fits, quantiles and shapes on awkward but ordinary data, against the truth."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import ndtri

import jaxspline as js
from tests.helpers import Draws, close, covered, error, noise, optimised

X = np.linspace(0, 1, 400)
WAVE, NOISE = np.sin(6 * X), noise(20, 400)
CHANCE = np.random.default_rng(0).random((20, 400))
NATURAL = js.NaturalBasis(js.uniform_knots(0, 0.98, 5))
both = pytest.mark.parametrize("fitter", [js.smoothing_spline, js.penalized_spline])
losses = pytest.mark.parametrize("loss", ["robust", js.Quantile(0.5)], ids=["robust", "median"])


def beside_least_squares(y, truth, loss, bad=False, fitter=js.smoothing_spline, **options):
    """The error, over that of least squares without the bad points."""
    plain = fitter(X, np.where(bad, np.nan, y), **options)
    return error(fitter(X, y, loss=loss, **options), X, truth) / error(plain, X, truth)


@both
@losses
def test_rounded_y_do_not_make_the_curve_a_staircase(fitter, loss):
    y = np.round(2 * WAVE + 0.3 * NOISE)
    assert beside_least_squares(y, 2 * WAVE, loss, fitter=fitter) < 1.5


@losses
def test_repeated_rows_without_noise_are_not_taken_for_rounded_ones(loss):
    x = np.arange(400) % 6.0
    close(js.smoothing_spline(x, np.tile(x**2, (20, 1)), loss=loss)(x)[0], x**2, 2e-3)


def test_a_median_with_uneven_weights_follows_the_curve():
    truth = np.exp(2 * WAVE)
    y = truth * (1 + 0.1 * NOISE)
    assert beside_least_squares(y, truth, js.Quantile(0.5), weights=truth**-2) < 1.5


@both
def test_a_third_of_the_points_may_be_outliers_on_one_side(fitter):
    bad, clean = CHANCE < 1 / 3, WAVE + 0.2 * NOISE
    for value in (-999, clean + 5, 5 + 300 * CHANCE):
        assert beside_least_squares(np.where(bad, value, clean), WAVE, "robust", bad, fitter) < 1.15


def test_also_among_very_many_points():
    x = np.linspace(0, 1, 30_000)
    bad = np.random.default_rng(0).random(x.size) < 1 / 3
    fit = js.penalized_spline(x, np.sin(6 * x) + 0.2 * noise(x.size) + 3 * bad, loss="robust")
    assert error(fit, x, np.sin(6 * x)) < 0.01


@pytest.mark.parametrize("spread", [0.2, 0.02])
def test_a_run_of_outliers_is_rejected(spread):
    bad = abs(X - np.linspace(0.3, 0.7, 20)[:, None]) < 0.04
    assert beside_least_squares(WAVE + spread * NOISE + 5 * bad, WAVE, "robust", bad) < 1.15


@pytest.mark.parametrize(
    "truth",
    [np.exp(6 * X), 5 * np.exp(-30 * X), 4 / (1 + (50 * X - 25) ** 2)],
    ids=["growth", "decay", "peak"],
)
def test_a_steep_feature_is_no_run_of_outliers(truth):
    assert beside_least_squares(truth + 0.01 * NOISE, truth, "robust") < 1.15


def test_a_detection_limit_does_not_make_outliers_of_the_rest():
    fits = js.smoothing_spline(X, np.maximum(WAVE - 0.3 + 0.1 * NOISE, 0), loss="robust")
    assert np.mean(np.asarray(fits.weights) == 0) < 0.03


def test_quartiles_of_a_seasonal_series_keep_apart():
    truth = np.sin(2 * np.pi * np.arange(400) / 12)
    fits = js.smoothing_spline(X, truth + 0.2 * NOISE, loss=js.Quantile([[0.25], [0.75]]))
    low, high = np.asarray(fits(X))
    assert 0.5 < np.mean(high - low) / (0.2 * 1.349) < 1.1
    assert np.sqrt(np.mean(((low + high) / 2 - truth) ** 2)) < 0.14


@pytest.mark.parametrize(("period", "least"), [(7, 0.7), (12, 0.85), (24, 0.9)])
def test_an_outer_quantile_of_a_seasonal_series_keeps_the_season(period, least):
    x, noise = np.arange(200.0), np.random.default_rng(0).normal(size=(8, 200))
    season = np.sin(2 * np.pi * x / period)
    fits = Draws(js.smoothing_spline, x, season + 0.2 * noise, loss=js.Quantile(0.05))
    misses = abs(np.asarray(fits(x)) - (season - 0.2 * 1.645))
    assert np.mean(misses**2) ** 0.5 < 0.3  # a line is off by 1
    assert np.mean(misses < 1.96 * np.asarray(fits.se(x))) > least


@both
def test_quantile_bands_follow_the_spread(fitter):
    spread, levels = 0.05 * np.exp(3 * X), np.array([[0.5], [0.8]])
    fits = Draws(fitter, X, WAVE + spread * noise(60, 400), loss=js.Quantile(levels))
    inside = covered(fits, X, WAVE + spread * ndtri(levels)[..., None])
    assert inside.reshape(2, 60, 5, -1).mean(axis=(1, 3)).min() > 0.9


@losses
def test_the_order_of_rows_with_tied_x_changes_nothing(loss):
    x, y = np.round(X, 1), (WAVE + 0.3 * NOISE)[0]
    order = np.lexsort((y, x))
    fit, by_y = (js.smoothing_spline(x[own], y[own], loss=loss) for own in (slice(None), order))
    close(by_y.interval(X), fit.interval(X), 1e-4)


def test_a_failed_quantile_curve_leaves_the_gradient_of_a_shared_query_alone():
    y = WAVE + 0.3 * NOISE
    y[1] = np.nan
    fits = js.smoothing_spline(X, y, loss=js.Quantile(0.5))
    close(jax.grad(lambda x: fits.se(x)[0])(0.3), jax.grad(fits[0].se)(0.3), 1e-4)


@pytest.mark.parametrize(
    "fitter",
    [js.smoothing_spline, js.penalized_spline, partial(js.penalized_spline, basis=NATURAL)],
    ids=["smoothing", "penalized", "natural"],
)
def test_the_quantiles_of_one_call_never_cross(fitter):
    levels, x = np.array([0.55, 0.05, 0.5, 0.1, 0.45, 0.95, 0.9]), X[::10]

    def curves(y):
        return fitter(x, y, loss=js.Quantile(levels[:, None]))(np.linspace(0, x[-1], 1000))

    y = (WAVE + np.exp(-3 * X) * NOISE)[:, ::10]
    found = np.asarray(jax.jit(curves)(y))[levels.argsort()]
    assert np.diff(found, axis=0).min() > -1e-5
    assert np.mean(found[-1] - found[0]) > 0.5


@pytest.mark.parametrize(
    ("shape", "truth"), [("increasing", np.tanh(12 * X - 6)), ("convex", np.maximum(3 * X - 2, 0))]
)
def test_a_true_shape_lowers_the_error_and_its_band_covers(shape, truth):
    y = truth + 0.3 * noise(60, 400)
    shaped, free = Draws(js.penalized_spline, X, y, shape=shape), Draws(js.penalized_spline, X, y)
    assert error(shaped, X, truth) < 0.95 * error(free, X, truth)
    assert covered(shaped, X, truth).mean() > 0.9
    assert np.mean(shaped.se(X)) < np.mean(free.se(X))


def test_free_knot_bands_allow_for_the_knots():
    x = X[::2]
    truth = 2 * np.exp(-40 * abs(x - 0.4))
    fits = optimised(partial(js.free_knot_spline, n_interior=6))(x, truth + 0.2 * noise(40, 200))
    assert covered(fits, x, truth).mean() > 0.9
    close(((fits.se(x) / fits.sigma[:, None]) ** 2).sum(axis=1), fits.df, 1e-3)
