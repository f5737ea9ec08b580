"""The solver on a basis, against 90-digit arithmetic and against itself in float64."""

import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import close, exact_curve, sample, single

FINE = single(np.linspace(0, 1, 198))
AT = single(np.linspace(0, 1, 301))
LAMS = [0, 1e-14, 1e-10, 1e-7, 1e-4, 1e-2, 1, 30, 1e4, 1e10, 1e30, np.inf]


@pytest.mark.parametrize("hole", [(2, 2), (0.4, 0.6), (0.33, 0.52), (-1, 0.2)])
def test_float32_follows_float64_with_200_functions(hole):
    x, y, _ = sample(20_000)
    y = np.where((x > hole[0]) & (x < hole[1]), np.nan, y)
    for lam in LAMS:
        with jax.enable_x64(True):
            fit = js.penalized_spline(x, y, js.BSplineBasis(FINE), lam=lam)
            expected, df = np.asarray(fit(AT)), float(fit.df)
        fit = js.penalized_spline(x, y, js.BSplineBasis(FINE), lam=lam)
        close(fit(AT), expected, 1e-4)
        close(fit.df, df, 1e-3)


def awkward(name):
    x, y, weights = sample(300, seed=1)
    if name == "hole":
        weights *= (x < 0.33) | (x > 0.6)
    elif name == "fewer points than functions":
        weights[14:] = 0
    elif name == "ties":
        x = single(np.round(12 * x) / 12)
    else:
        weights[7] = 2.0**30
    return x, y, weights


@pytest.mark.parametrize("name", ["hole", "fewer points than functions", "ties", "heavy point"])
def test_awkward_data_against_exact_arithmetic(name, pick):
    (x, y, weights), knots = awkward(name), single(np.linspace(0, 1, 38))
    for lam in (0, 1e-9, 1e-4, 10):
        fit = js.penalized_spline(x, y, js.BSplineBasis(knots), lam=lam, weights=weights)
        close(fit(AT), exact_curve(x, y, weights, knots, lam)(AT), pick(1e-9, 2e-4))


def test_knot_gaps_that_differ_a_millionfold(pick):
    x, y, weights = sample(300)
    x, knots = single(x**4), single(np.linspace(0, 1, 38) ** 4)
    for lam in (1e-12, 1e-6, 1e-2):
        fit = js.penalized_spline(x, y, js.BSplineBasis(knots), lam=lam, weights=weights)
        close(fit(AT), exact_curve(x, y, weights, knots, lam)(AT), pick(1e-9, 1e-4))


@pytest.mark.parametrize("noise", [1e-4, 1.0])
def test_sigma_of_long_data_does_not_cancel(noise):
    x, y, _ = sample(20_000, noise=noise)
    close(js.penalized_spline(x, y, js.BSplineBasis(FINE), lam=0).sigma, noise, 0.02)


def test_a_polynomial_of_degree_seven(pick):
    x, y, _ = sample(20_000)
    fit = js.regression_spline(x, y, js.BSplineBasis([0, 1], 7))
    close(fit(AT), np.polynomial.Legendre.fit(x, y, 7)(AT), pick(1e-12, 1e-4))
