import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, quadrature, sample, single

BASES = [js.NaturalBasis, js.PeriodicBasis, js.TruncatedPowerBasis]
WIDE = single(np.linspace(-1.3, 2.3, 50))


def coefficients(basis):
    return single(np.random.default_rng(0).normal(size=basis.size))


def textbook(x, knots):
    return np.c_[np.vander(x, 4, increasing=True), np.maximum(x[:, None] - knots[1:-1], 0) ** 3]


@pytest.mark.parametrize("knots", [KNOTS, [0, 1], [0, 0.25, 1]])
def test_natural_splines_are_scipys(knots, pick):
    basis = js.NaturalBasis(knots)
    spline = js.Spline(basis, coefficients(basis))
    assert np.linalg.matrix_rank(basis(AT)) == basis.size == len(knots)
    expected = CubicSpline(knots, spline(knots), bc_type="natural")
    close(spline(AT), expected(AT), pick(1e-13, 1e-5))
    close(spline(3.0), expected(1) + 2 * expected(1, 1), pick(1e-13, 1e-5))


@pytest.mark.parametrize(
    ("degree", "knots"), [(0, KNOTS), (2, KNOTS), (5, KNOTS), (3, [0, 0.25, 1])]
)
def test_periodic_splines_repeat_smoothly(degree, knots, pick):
    basis = js.PeriodicBasis(knots, degree)
    spline = js.Spline(basis, coefficients(basis))
    assert np.linalg.matrix_rank(basis(AT)) == basis.size == len(knots) - 1
    close(basis(WIDE).sum(axis=1), np.ones(50), pick(1e-13, 1e-5))
    close(spline(WIDE + 1e6), spline(WIDE), pick(1e-8, 1e-5))
    for deriv in range(degree):
        close(
            spline(1 - 2.0**-24, deriv), spline(0.0, deriv), 1e-4, np.abs(spline(AT, deriv)).max()
        )


def test_the_periodic_difference_penalty_wraps_around():
    close(js.PeriodicBasis(KNOTS).difference_penalty(1)[0], [2, -1, 0, 0, 0, 0, -1], 0)


@pytest.mark.parametrize("kind", BASES)
def test_design_curve_derivative_and_penalty_agree(kind, pick):
    basis = kind(KNOTS)
    coef = coefficients(basis)
    spline, tolerance = js.Spline(basis, coef), pick(1e-11, 2e-4)
    close(spline.coef, coef, pick(1e-11, 2e-3))
    close(np.asarray(basis(WIDE)) @ coef, spline(WIDE), tolerance)
    close(spline.derivative(2)(AT), np.asarray(basis(AT, 2)) @ coef, tolerance)
    x, weights = quadrature(KNOTS)
    rows = np.asarray(basis(x, 2))
    close(basis.penalty(), rows.T @ (weights[:, None] * rows), tolerance)


@pytest.mark.parametrize("kind", BASES)
def test_gradients(kind, float64):
    def curve(coef, knots):
        spline = js.Spline(kind(knots), coef)
        return jnp.concatenate([spline(WIDE), spline.coef])

    check_derivatives(curve, (coefficients(kind(KNOTS)), KNOTS), order=2)


def test_truncated_powers_are_the_textbooks(pick):
    close(js.TruncatedPowerBasis(KNOTS)(WIDE), textbook(WIDE, KNOTS), pick(1e-14, 1e-6))
    basis = js.TruncatedPowerBasis([0, 1, 1, 1, 4], 2)
    assert basis(3.0).tolist() == [1, 3, 9, 4, 2, 1]
    spline = js.Spline(basis, [1, 2, 3, 4, 5, 6])
    close(spline([0.5, 3]), [2.75, 66], 1e-6)
    close(spline.coef, [1, 2, 3, 4, 5, 6], 1e-5)


def test_a_truncated_power_fit_is_the_bspline_fit_with_the_textbooks_coefficients(pick):
    x, y, _ = sample()
    fit = js.regression_spline(x, y, js.TruncatedPowerBasis(KNOTS))
    close(fit(AT), js.regression_spline(x, y, js.BSplineBasis(KNOTS))(AT), pick(1e-12, 1e-5))
    close(fit.spline.coef, np.linalg.lstsq(textbook(x, KNOTS), y)[0], pick(1e-9, 1e-4))
    close(jax.jit(lambda fit: fit.spline.coef)(fit), fit.spline.coef, pick(1e-12, 1e-5))

    years, knots = 1990 + 32 * x, 1990 + 32 * KNOTS
    dated = js.regression_spline(years, y, js.TruncatedPowerBasis(knots))
    close(dated(1990 + 32 * AT), fit(AT), pick(1e-11, 1e-5))
    close(textbook(years, knots) @ dated.spline.coef, fit(x), pick(1e-7, 1e-3))
    close(js.Spline(dated.spline.basis, dated.spline.coef)(years), fit(x), pick(1e-7, 1e-3))
