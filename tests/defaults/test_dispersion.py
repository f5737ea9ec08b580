"""Counts and proportions that vary more than their family says."""

import numpy as np
import pytest
from scipy.special import expit

import jaxspline as js
from tests.helpers import AT, KNOTS, Draws, check_derivatives, close, covered, error

X = np.linspace(0, 1, 300)
WAVE, SHAPE = np.sin(6 * X), (40, 300)
BASIS = js.BSplineBasis(KNOTS)


def counts(dispersion):
    """Negative binomial, with this many times the variance of Poisson counts."""
    mean = np.exp(3 + WAVE) * np.ones(SHAPE)
    return np.random.default_rng(0).negative_binomial(mean / (dispersion - 1), 1 / dispersion)


@pytest.mark.parametrize("fitter", [js.smoothing_spline, js.penalized_spline])
def test_overdispersed_counts_get_a_smooth_curve_and_an_honest_band(fitter):
    fits = Draws(fitter, X, counts(12), family="poisson")
    close(fits.each("dispersion").mean(), 12, 0.05)
    assert fits.each("df").max() < 15
    assert covered(fits, X, 3 + WAVE).mean() > 0.92


def test_so_do_counts_whose_variance_is_not_in_proportion():
    random, curve = np.random.default_rng(0), 4.6 + 2 * WAVE
    for luck in (random.gamma(2, 0.5, SHAPE), 10 * (random.random(SHAPE) < 0.1)):
        fits = Draws(js.smoothing_spline, X, random.poisson(np.exp(curve) * luck), family="poisson")
        assert fits.each("df").max() < 20
        assert covered(fits, X, curve).mean() > 0.8


def test_a_weekly_cycle_in_counts_is_no_dispersion():
    curve = 3 + np.sin(2 * np.pi * np.arange(300) / 7) / 2
    y = np.random.default_rng(0).poisson(np.exp(curve), SHAPE)
    assert error(Draws(js.smoothing_spline, X, y, family="poisson"), X, curve) < 0.17


def test_successes_in_correlated_trials_get_an_honest_band():
    random, chance = np.random.default_rng(0), expit(WAVE) * np.ones(SHAPE)
    y = random.binomial(51, random.beta(9 * chance, 9 * (1 - chance)))
    fits = js.smoothing_spline(X, y, family="binomial", trials=51)
    close(np.mean(fits.dispersion), 1 + 50 / 10, 0.05)
    assert covered(fits, X, WAVE).mean() > 0.92


def test_true_poisson_counts_lose_nothing():
    y = np.random.default_rng(0).poisson(np.exp(WAVE), SHAPE)
    default = Draws(js.smoothing_spline, X, y, family="poisson")
    textbook = js.smoothing_spline(X, y, family="poisson", lam="reml", dispersion=1)
    assert error(default, X, WAVE) < 1.03 * error(textbook, X, WAVE)
    assert default.each("dispersion").min() == 1


@pytest.mark.quick
def test_it_is_pearsons_estimate_and_a_given_one_divides_the_weights(float64):
    y = counts(5)[0] * 1.0
    fit = js.penalized_spline(X, y, BASIS, lam="reml", family="poisson")
    close(fit.dispersion, ((y - fit.mean(X)) ** 2 / fit.mean(X)).sum() / (300 - fit.df), 1e-6)
    given, weighted = (
        js.penalized_spline(X, y, BASIS, lam="reml", family="poisson", dispersion=own, weights=w)
        for own, w in [(5, np.ones(300)), (1, np.full(300, 0.2))]
    )
    close(given.interval(AT), weighted.interval(AT), 1e-6)


def test_an_additive_model_estimates_it_too():
    model = js.additive_model(np.c_[X, np.cos(900 * X)], counts(12)[:4], family="poisson")
    close(np.mean(model.dispersion), 12, 0.1)
    assert np.max(np.asarray(model.df)) < 20


def test_a_bad_dispersion_is_refused():
    y = counts(2)[0]
    with pytest.raises(ValueError, match="dispersion"):
        js.smoothing_spline(X, y, dispersion=2)
    fits = js.smoothing_spline(X, y, family="poisson", dispersion=np.array([2, 0, np.nan]))
    assert fits.status.tolist() == [js.Status.OK, *[js.Status.BAD_DISPERSION] * 2]


def test_derivatives_pass_through_it(float64):
    def band(y):
        return js.penalized_spline(X[::5], y, BASIS, family="poisson").interval(AT)[1]

    check_derivatives(band, (counts(5)[0, ::5] + 0.5,), step=1e-3, tolerance=1e-3)
