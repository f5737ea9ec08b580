"""A default basis grows until it no longer limits the fit, or else says that it cannot."""

import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import close, error, noise, sample

X = sample(1500)[0]
FAST, SLOW = np.sin(2 * np.pi * 30 * X), np.sin(6 * X)
NOISE = 0.2 * noise(1500)
AMPLE = js.BSplineBasis(js.uniform_knots(0, 1, 300))


@pytest.mark.quick
def test_many_cycles_are_fitted_as_on_an_ample_basis():
    fit, ample = (js.penalized_spline(X, FAST + NOISE, basis) for basis in (None, AMPLE))
    assert error(fit, X, FAST) < 1.3 * error(ample, X, FAST) < 0.12


@pytest.mark.parametrize("options", [{"loss": "robust"}, {"family": "poisson"}], ids=str)
def test_so_are_they_with_a_loss_or_a_family(options):
    y = (
        3 + FAST + NOISE
        if "loss" in options
        else np.random.default_rng(0).poisson(np.exp(3 + FAST))
    )
    assert error(js.penalized_spline(X, y, **options), X, 3 + FAST) < 0.15


def test_a_named_basis_or_smoothness_is_left_alone():
    small = js.BSplineBasis(js.uniform_knots(0, 1, 6))
    assert js.penalized_spline(X, FAST + NOISE, small).spline.basis.size == 10
    assert js.penalized_spline(X, FAST + NOISE, df=9).spline.basis.size == 40


def test_noise_does_not_make_it_grow():
    spread = np.stack([np.ones_like(X), np.exp(4 * X)])[:, None]
    fits = js.penalized_spline(X, SLOW + 0.2 * spread * noise(100, 1500))
    assert fits.spline.basis.size == 40
    assert fits.ok.all()


def test_each_curve_of_a_batch_gets_what_it_would_alone():
    y = np.stack([np.sin(2 * np.pi * 70 * X), SLOW, FAST]) + NOISE
    fits = js.penalized_spline(X, y)
    for row in range(3):
        alone = js.penalized_spline(X, y[row])
        close(np.stack(fits.interval(X))[:, row], np.stack(alone.interval(X)), 1e-4)


def test_under_jit_a_missed_curve_is_a_fault_that_names_the_remedy():
    fits = jax.jit(lambda y: js.penalized_spline(X, y))(np.stack([FAST, SLOW]) + NOISE)
    assert fits.status.tolist() == [js.Status.BASIS_TOO_SMALL, js.Status.OK]
    assert np.isnan(fits(0.5)[0])
    assert error(fits[1], X, SLOW) < 0.03
    assert "quantile_knots" in js.Status.BASIS_TOO_SMALL.message


def test_it_grows_under_a_plain_gradient():
    pull = jax.grad(lambda y: js.penalized_spline(X, y)(0.5))(FAST + NOISE)
    close(pull.sum(), 1, 1e-3)
    assert abs(pull)[abs(X - 0.5) < 0.01].sum() > 0.7


def test_only_the_additive_term_that_needs_it_grows():
    columns = np.c_[X, sample(1500, 1)[0]]
    truth = np.sin(2 * np.pi * 12 * X) + columns[:, 1] ** 2
    model = js.additive_model(columns, truth + NOISE)
    assert error(model, columns, truth) < 0.06
    assert model.terms[0].spline.basis.size > model.terms[1].spline.basis.size == 20
    estimator = js.sklearn.SplineRegressor().fit(columns, truth + NOISE)
    assert error(estimator.predict, columns, truth) < 0.06


def test_a_grid_grows():
    a, b = np.linspace(0, 1, 80), np.linspace(0, 1, 30)
    truth = np.sin(2 * np.pi * 8 * a)[:, None] * np.cos(2 * b)
    fit = js.grid_spline((a, b), truth + 0.2 * noise(80, 30))
    assert error(fit, np.stack(np.meshgrid(a, b, indexing="ij"), axis=-1), truth) < 0.07
