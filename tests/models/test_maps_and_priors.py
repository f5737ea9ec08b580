import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, sample, scipy_penalty

X, Y, W = sample()
WIDE = np.linspace(-1, 2, 301)


@pytest.mark.parametrize(("degree", "keep_ends"), [(3, False), (1, True)])
def test_any_parameters_give_a_rising_map_with_an_inverse(degree, keep_ends, pick):
    basis = js.BSplineBasis(KNOTS, degree)
    params = np.random.default_rng(0).normal(size=(4, basis.size)) * np.c_[[0, 1, 2, 50]]
    rising = js.MonotoneSpline(basis, params, keep_ends=keep_ends)
    values = np.asarray(rising(WIDE))
    close(values[0], WIDE, pick(1e-14, 1e-6))
    assert (np.diff(values[:3]) > 0).all()
    close(rising.inverse(values)[:3], np.tile(WIDE, (3, 1)), pick(1e-12, 1e-4))
    close(rising(rising.inverse(values)), values, pick(1e-13, 1e-5))
    close(np.exp(rising.log_derivative(WIDE)), rising.spline(WIDE, deriv=1), pick(1e-12, 1e-5))
    assert np.isfinite(rising.log_derivative(WIDE)).all()
    if keep_ends:
        close(values[:, [100, 200]], np.tile([0, 1], (4, 1)), pick(1e-14, 1e-6))


def test_a_flow_has_unit_mass_and_gradients(float64):
    basis, params = js.BSplineBasis(KNOTS), np.sin(np.arange(10.0))
    rising, x = js.MonotoneSpline(basis, params), np.linspace(-12, 12, 100_001)
    density = np.exp(jax.scipy.stats.norm.logpdf(rising(x)) + rising.log_derivative(x))
    close(np.trapezoid(density, x), 1, 1e-6)

    def outputs(params, y):
        rising = js.MonotoneSpline(basis, params)
        return rising.log_derivative(rising.inverse(y))

    check_derivatives(outputs, (params, WIDE[::43]), 2)
    gradient = jax.grad(lambda params: outputs(params, np.array([0.3, np.nan])).sum())(params)
    assert np.isfinite(gradient).all()


def test_a_centred_basis_with_an_intercept_gives_the_same_fit(pick):
    basis = js.BSplineBasis(KNOTS)
    centred = js.CentredBasis(basis, X, weights=W)
    design = np.asarray(centred(X), float)
    close(W @ design, np.zeros(9), pick(1e-13, 1e-5), 1)
    gram = design.T @ (W[:, None] * design) + 1e-3 * np.asarray(centred.penalty())
    curve = centred.spline(np.linalg.solve(gram, design.T @ (W * Y)))
    expected = js.penalized_spline(X, Y, basis, lam=1e-3, weights=W)(WIDE)
    close(np.average(Y, weights=W) + np.asarray(curve(WIDE)), expected, pick(1e-11, 1e-3))


@pytest.mark.parametrize("kind", [js.BSplineBasis, js.PeriodicBasis])
def test_the_posterior_mean_is_the_penalized_fit(kind, pick):
    x, at, basis = 1.7e9 + 64 * X, 1.7e9 + 64 * AT, kind(1.7e9 + 64 * KNOTS)
    prior = js.SmoothPrior(basis, x, weights=W)
    free, penalized = (np.asarray(part, float) for part in prior(x))
    design = np.c_[np.ones(60), free, penalized]
    gram, count = design.T @ (W[:, None] * design), 1 + free.shape[1]
    close(gram, np.diag(np.diagonal(gram)), pick(1e-12, 1e-5))
    close(np.trace(gram[count:, count:]), W.sum(), pick(1e-12, 1e-5))
    precision = np.diag([0] * count + [(0.2 / 0.7) ** 2] * penalized.shape[1])
    mean = np.linalg.solve(gram + precision, design.T @ (W * Y))
    expected = js.penalized_spline(x, Y, basis, lam=float(prior.lam(0.2, 0.7)), weights=W)(at)
    close(
        mean[0] + np.asarray(prior.spline(mean[1:count], mean[count:])(at)),
        expected,
        pick(1e-7, 1e-4),
    )


def test_the_penalty_is_the_sum_of_squared_coefficients(float64):
    prior = js.SmoothPrior(js.BSplineBasis(KNOTS), X)
    coef = np.asarray(prior.spline(np.ones(1), np.eye(8)).coef)
    close(float(prior.lam(1, 1)) * coef @ scipy_penalty(KNOTS) @ coef.T, np.eye(8), 1e-9)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: js.MonotoneSpline(js.PeriodicBasis(KNOTS)), "BSplineBasis"),
        (lambda: js.MonotoneSpline(js.BSplineBasis(KNOTS), np.zeros(3)), "10 entries"),
        (lambda: js.SmoothPrior(js.BSplineBasis(KNOTS), 0 * X), "distinct"),
        (lambda: js.CentredBasis(js.BSplineBasis(KNOTS), [X, X]), "one-dimensional"),
    ],
)
def test_faults(call, words):
    with pytest.raises(ValueError, match=words):
        call()
