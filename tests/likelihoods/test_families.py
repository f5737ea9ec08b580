import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import jaxspline as js
from jaxspline.data.observations import Observations
from jaxspline.likelihoods.exposure import per_exposure
from tests.helpers import (
    AT,
    KNOTS,
    Draws,
    assert_matches_r,
    check_derivatives,
    close,
    covered,
    r_case,
    sample,
    scipy_basis,
    scipy_penalty,
)

X, _, W = sample()
RANDOM = np.random.default_rng(0)
OFFSET = RANDOM.normal(size=60)
COUNTS = RANDOM.poisson(np.exp(1 + np.sin(6 * X) + OFFSET)) * 1.0
BASIS = js.BSplineBasis(KNOTS)


@pytest.mark.parametrize("name", ["discoveries_poisson", "pima_binomial"])
def test_laplace_reml_matches_mgcv(name, pick):
    x, y, case = r_case(name)
    fit = js.penalized_spline(
        x, y, js.NaturalBasis(case.knots), lam="reml", family=case.family, dispersion=1
    )
    assert_matches_r(fit, case, pick(1e-3, 1))
    mean = np.exp if case.family == "poisson" else expit
    close(fit.mean(case.at), mean(case.value), 1e-4)
    close(fit.interval(case.at)[0], mean(case.value - 1.959964 * np.array(case.se)), 1e-4)
    close(fit.leverage(x, fit.weights).sum(), case.df, 1e-4)


@pytest.mark.quick
def test_an_offset_gives_the_penalized_likelihood_and_its_laplace_score(float64):
    design, scores = scipy_basis(KNOTS)(X), []
    for lam in (0.01, 1.0):
        penalty = lam * scipy_penalty(KNOTS)

        def objective(coef, penalty=penalty):
            mean = np.exp(design @ coef + OFFSET)
            value = W @ (mean - COUNTS * np.log(mean)) + coef @ penalty @ coef / 2
            return value, design.T @ (W * (mean - COUNTS)) + penalty @ coef

        best = minimize(objective, np.zeros(10), jac=True, tol=1e-10)
        fit = js.penalized_spline(
            X, COUNTS, BASIS, lam=lam, weights=W, family="poisson", offset=OFFSET, dispersion=1
        )
        close(fit.spline.coef, best.x, 1e-6)
        hessian = design.T * W * np.exp(design @ best.x + OFFSET) @ design + penalty
        scores.append(fit.reml - best.fun - (np.linalg.slogdet(hessian)[1] - 8 * np.log(lam)) / 2)
    close(*scores, 1e-7)


def test_trials_are_so_many_rows_and_the_smoother_is_a_natural_basis(float64):
    x, successes = np.linspace(0, 1, 8), np.array([0, 1, 1, 4, 5, 4, 2, 0])
    grouped = js.penalized_spline(
        x, successes, js.NaturalBasis(x), family="binomial", trials=5, lam="reml", dispersion=1
    )
    rows = js.smoothing_spline(
        x.repeat(5), (np.arange(5) < successes[:, None]).ravel(), family="binomial", lam="reml"
    )
    close(rows.lam, grouped.lam, 1e-6)
    close(rows.interval(AT), grouped.interval(AT), 1e-6)


def test_hopeless_data_get_a_status_and_harm_nothing():
    good = (np.sin(40 * X) + 2 * X > 1) * 1.0
    y = np.stack([good, X > 0.5, 0 * X, 2 * good, X * np.nan])

    def total(lam):
        fit = js.penalized_spline(X, y, BASIS, lam=lam, family="binomial")
        return fit.mean(AT).sum(), fit

    gradient, fit = jax.grad(total, has_aux=True)(0.01)
    names = ["OK", "NOT_CONVERGED", "NO_EVENTS", "BAD_COUNTS", "NO_DATA"]
    assert [js.Status(int(code)).name for code in fit.status] == names
    assert np.isnan(fit(AT)[1:]).all()
    close(jax.nn.sigmoid(fit(X)[0]).mean(), good.mean(), 1e-4)
    assert np.isfinite(gradient)
    assert gradient != 0


def test_a_bad_row_does_not_reach_the_gradient_of_a_shared_offset():
    y = np.stack([COUNTS, np.where(X < 0.5, np.inf, np.nan)])

    def rates(offset):
        columns = per_exposure(Observations.read(X, y, None), "poisson", offset, None)
        return (columns.y[0] + columns.weights[0]).sum()

    close(jax.grad(rates)(OFFSET), np.exp(OFFSET) - COUNTS * np.exp(-OFFSET), 1e-6)


def test_gradients_pass_through_the_rounds_and_the_choice_of_lam(float64):
    def curve(x, y, weights):
        return js.penalized_spline(x, y, BASIS, weights=weights, family="poisson")(AT)

    check_derivatives(curve, (X, COUNTS + 0.5, W), step=1e-5)


def test_second_derivatives(float64):
    def curve(y, log_lam):
        return js.penalized_spline(X, y, BASIS, lam=jnp.exp(log_lam), family="poisson")(AT)

    check_derivatives(curve, (COUNTS + 0.5, -5.0), order=2, step=1e-5)


def test_bands_cover_the_true_rate():
    x = np.linspace(0, 1, 100)
    rate = np.exp(1 + np.sin(6 * x))
    y = np.random.default_rng(1).poisson(rate, (200, 100))
    fits = Draws(js.smoothing_spline, x, y, family="poisson")
    assert 0.93 < covered(fits, x, np.log(rate)).mean() < 0.985


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "gamma"}, "'poisson', 'binomial'"),
        ({"loss": "huber"}, "js.Quantile"),
        ({"family": "poisson", "loss": "robust"}, 'loss="robust" cannot go with family="poisson"'),
        ({"family": "poisson", "lam": "gcv"}, '"gcv" with family="poisson"'),
        ({"family": "poisson", "joint_lam": True}, "joint_lam cannot"),
        ({"family": "poisson", "trials": 3}, 'trials is for family="binomial"'),
        ({"offset": OFFSET}, 'offset is for family="poisson"'),
        ({"family": "poisson", "offset": OFFSET[:, None]}, "a column"),
        ({"family": "poisson", "shape": "nonnegative"}, 'shape="nonnegative" cannot'),
        ({"loss": js.Asymmetric()}, "Give a number as lam or df"),
        ({"shape": "convex", "basis": js.PeriodicBasis(KNOTS)}, "periodic"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        js.penalized_spline(X, COUNTS, **options)
