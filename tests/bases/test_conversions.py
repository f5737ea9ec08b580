import numpy as np
import pytest
from scipy.interpolate import BSpline, make_interp_spline

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, quadrature, sample, scipy_basis

COEF = np.random.default_rng(0).normal(size=(2, 10))


@pytest.mark.parametrize(
    "larger",
    [
        js.BSplineBasis,
        js.TruncatedPowerBasis,
        lambda knots: js.BSplineBasis(np.sort(np.r_[knots, 0.3, 0.3, 0.3, 0.3, 0.3, 0.7, 1])),
        lambda knots: js.BSplineBasis(knots, 5, continuity=2),
    ],
)
def test_projection_on_a_larger_space_is_exact(larger, pick):
    spline = js.Spline(js.BSplineBasis(KNOTS), COEF)
    close(spline.project(larger(KNOTS))(AT), spline(AT), pick(1e-12, 2e-5))


def test_projection_on_a_smaller_space_is_least_squares(pick):
    spline = js.Spline(js.BSplineBasis(1.7e9 + KNOTS), COEF[0])
    x, weights = quadrature(np.union1d(KNOTS, [0.375]))
    root, coarse = np.sqrt(weights), np.array([0.125, 0.375, 1])
    design = scipy_basis(coarse, 2)(x) * (root * (x > 0.125))[:, None]
    expected = np.linalg.lstsq(design, root * (scipy_basis(KNOTS)(x) @ COEF[0]))[0]
    close(spline.project(js.BSplineBasis(1.7e9 + coarse, 2)).coef, expected, pick(1e-6, 1e-5))


def test_projection_is_never_nan():
    spline = js.Spline(js.BSplineBasis(KNOTS, extrapolate="nan"), COEF[0])
    assert np.isfinite(spline.project(js.BSplineBasis(js.uniform_knots(-1, 2, 20))).coef).all()


def test_a_smoothing_spline_is_a_natural_spline(pick):
    x, y, _ = sample(12)
    fit = js.smoothing_spline(x, y, lam=1e-3)
    close(fit.spline.project(js.NaturalBasis(np.sort(x)))(AT), fit(AT), pick(1e-12, 2e-5))


def test_projection_is_differentiable(float64):
    def projected(coef, knots, other):
        return js.Spline(js.BSplineBasis(knots), coef).project(js.BSplineBasis(other, 2)).coef

    check_derivatives(projected, (COEF[0], KNOTS, [0.1, 0.3, 0.7, 1.2]))


@pytest.mark.parametrize(
    "kind", [js.BSplineBasis, js.NaturalBasis, js.PeriodicBasis, js.TruncatedPowerBasis]
)
@pytest.mark.quick
def test_to_scipy_and_back(kind, pick):
    basis = kind(KNOTS)
    spline = js.Spline(basis, COEF[:, : basis.size])
    at = AT if basis.extrapolate == "linear" else 3 * AT - 1
    close(spline.to_scipy()(at), spline(at), pick(1e-12, 1e-4))
    close(js.Spline.from_scipy(spline.to_scipy())(at), spline(at), pick(1e-12, 1e-4))


def test_scipy_gets_nan_where_it_cannot_extrapolate_as_we_do():
    assert np.isnan(js.Spline(js.BSplineBasis(KNOTS), COEF[0]).to_scipy()(1.5))


@pytest.mark.parametrize("degree", [0, 1, 3, 4])
def test_from_scipy_with_unclamped_knots(degree, pick):
    t = np.sort(np.random.default_rng(1).random(11 + degree))
    theirs = BSpline(t, COEF[0], degree)
    at = np.linspace(t[degree] - 0.02, t[10] + 0.02, 50)
    close(js.Spline.from_scipy(theirs)(at), theirs(at), pick(1e-12, 1e-4))


def test_from_scipys_periodic_interpolant(pick):
    theirs = make_interp_spline(KNOTS, np.r_[COEF[0, :7], COEF[0, 0]], bc_type="periodic")
    close(js.Spline.from_scipy(theirs)(3 * AT - 1), theirs(3 * AT - 1), pick(1e-12, 1e-5))


def test_smoothing_splines_go_to_scipy_with_their_tails(pick):
    x, y, _ = sample()
    fit = js.smoothing_spline(np.round(x, 1), np.stack([y, y + 5]), lam=1e-3)
    close(fit.spline.to_scipy()(5 * AT - 2), fit(5 * AT - 2), pick(1e-12, 1e-5))


def test_projection_of_a_periodic_curve_over_many_periods():
    wave = js.Spline(js.PeriodicBasis(KNOTS), COEF[0, :7])
    mean = wave.project(js.BSplineBasis([3.2, 23.5], 0)).coef[0]
    close(mean, wave.integrate(3.2, 23.5) / 20.3, 1e-5, 1)


def test_rounded_ends_still_cover_the_data_in_scipy():
    spline = js.Spline(js.BSplineBasis([0.1, 0.7]), COEF[0, :4])
    close(spline.to_scipy()([0.1, 0.7]), COEF[0, [0, 3]], 1e-5)
