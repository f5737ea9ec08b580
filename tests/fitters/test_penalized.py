import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import (
    AT,
    KNOTS,
    assert_matches_r,
    close,
    dense_fit,
    r_case,
    sample,
    scipy_basis,
    scipy_penalty,
)

X, Y, W = sample()
KINDS = {"bspline": js.BSplineBasis, "natural": js.NaturalBasis, "periodic": js.PeriodicBasis}


@pytest.mark.parametrize(
    "name",
    ["mcycle_bspline_reml", "mcycle_bspline_gcv", "mcycle_natural_reml", "nottem_periodic_reml"],
)
def test_equals_mgcv(name, pick):
    x, y, case = r_case(name)
    fit = js.penalized_spline(x, y, KINDS[case.basis](case.knots), lam=case.criterion)
    assert_matches_r(fit, case, pick(1, 20))


@pytest.mark.parametrize(
    ("penalty", "degree", "order"),
    [("derivative", 3, 2), ("derivative", 1, 0), ("derivative", 5, 3), ("difference", 0, 2)],
)
@pytest.mark.quick
def test_equals_the_normal_equations(penalty, degree, order, pick):
    x, knots, at, weights = 3 * X + 1, 3 * KNOTS + 1, 3 * AT + 1.0 - 1e-3 * (AT > 0), 5 * W
    theirs = scipy_basis(knots, degree)
    differences = np.diff(theirs.c, order, axis=0)
    matrix = differences.T @ differences if degree == 0 else scipy_penalty(knots, degree, order)
    basis, tolerance, remls = js.BSplineBasis(knots, degree), pick(1e-9, 1e-4), []
    for lam in (0.003, 0.7):
        expected = dense_fit(theirs(x), matrix, Y, weights, lam)
        fit = js.penalized_spline(
            x, Y, basis, lam=lam, weights=weights, penalty=penalty, order=order
        )
        close(fit.spline.coef, expected.coef, tolerance)
        for name in ("df", "sigma", "gcv"):
            close(getattr(fit, name), getattr(expected, name), tolerance)
        close(fit.leverage(x, weights), expected.leverage, tolerance)
        for deriv in (0, 1):
            close(fit.se(at, deriv), expected.se(theirs(at, deriv)), tolerance)
        close(fit.lam, lam, tolerance)
        remls.append(float(fit.reml) - expected.reml)
    close(*remls, tolerance, abs(float(fit.reml)))


@pytest.mark.parametrize("criterion", ["reml", "gcv", "loocv"])
def test_a_chosen_lam_minimises_its_criterion(criterion, pick):
    fit = js.penalized_spline(X, Y, js.BSplineBasis(KNOTS), lam=criterion, weights=W)

    def score(lam):
        return getattr(dense_fit(scipy_basis(KNOTS)(X), scipy_penalty(KNOTS), Y, W, lam), criterion)

    rivals = float(fit.lam) * np.r_[0.99, 1.01, np.logspace(-5, 5, 40)]
    assert score(float(fit.lam)) < min(map(score, rivals))


def test_data_outside_the_knots_follow_the_extrapolation(pick):
    basis, x = js.BSplineBasis(KNOTS), 3 * X - 1
    expected = dense_fit(np.asarray(basis(x), float), scipy_penalty(KNOTS), Y, W, 0.01)
    close(
        js.penalized_spline(x, Y, basis, lam=0.01, weights=W).spline.coef,
        expected.coef,
        pick(1e-10, 1e-4),
    )
    with pytest.raises(ValueError, match="outside the knots"):
        js.penalized_spline(x, Y, js.BSplineBasis(KNOTS, extrapolate="nan"), lam=0.01)


def test_infinite_lam_on_a_periodic_basis_gives_the_mean(pick):
    fit = js.penalized_spline(X, Y, js.PeriodicBasis(KNOTS), lam=np.inf, weights=W)
    close(fit(AT), np.full(41, np.average(Y, weights=W)), pick(1e-12, 1e-6), 1)


def test_the_standard_error_is_infinite_where_nothing_holds_the_curve(pick):
    weights = W * (X < 0.42)
    fit = js.penalized_spline(X, Y, js.BSplineBasis(KNOTS), lam=0, weights=weights)
    assert np.isinf(fit.se([0.3, 0.8])).tolist() == [False, True]
    close(fit.leverage(X, weights).sum(), fit.df, pick(1e-9, 1e-4))


def test_repeated_end_knots_change_nothing(pick):
    fit = js.penalized_spline(X, Y, js.BSplineBasis(np.r_[0, KNOTS, 1, 1]), weights=W)
    expected = js.penalized_spline(X, Y, js.BSplineBasis(KNOTS), weights=W)
    close(fit(AT), expected(AT), pick(1e-9, 1e-4))
    close(fit.reml, expected.reml, pick(1e-9, 1e-4))


def test_a_basis_too_rough_for_the_penalty_is_a_fault_unless_lam_is_zero():
    jumping = js.BSplineBasis([0, 0.5, 0.5, 0.5, 0.5, 0.75, 0.875, 1])
    for basis in (jumping, js.BSplineBasis(KNOTS, 1)):
        with pytest.raises(ValueError, match='penalty="difference"'):
            js.penalized_spline(X, Y, basis, lam=1.0, weights=W)
        design = np.sqrt(W)[:, None] * np.asarray(basis(X))
        fit = js.penalized_spline(X, Y, basis, lam=0, weights=W)
        close(fit.spline.coef, np.linalg.lstsq(design, np.sqrt(W) * Y)[0], 1e-4)


def test_the_default_basis_is_the_same_on_host_and_device():
    y = np.where(X > 0.9, np.nan, Y)
    for penalty in ("derivative", "difference"):
        fit = js.penalized_spline(X, y, penalty=penalty, lam=0.01)
        traced = jax.jit(lambda x, y, p=penalty: js.penalized_spline(x, y, penalty=p, lam=0.01))(
            X, y
        )
        close(traced(AT), fit(AT), 1e-4)
        assert fit.spline.knots[-1] == X[X <= 0.9].max()


def test_no_n_by_size_matrix_is_formed():
    basis, x = js.BSplineBasis(np.linspace(0, 1, 62)), jax.ShapeDtypeStruct((10**7,), np.float32)
    compiled = jax.jit(lambda x, y: js.penalized_spline(x, y, basis)).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 5 * 4 * 10**7


@pytest.mark.timeout(180, method="thread")  # a signal cannot interrupt compiled code
def test_a_large_batch_finishes():
    """Concurrent batched LAPACK calls can deadlock XLA's thread pool."""
    y = Y + np.random.default_rng(0).normal(size=(300, 60))
    both = jax.jit(lambda y: [js.penalized_spline(X * k, y, lam=0.1).df for k in (1, 2)])(y)
    assert np.isfinite(both).all()


def test_a_huge_basis_is_refused_at_once():
    with pytest.raises(ValueError, match="at most 4096"):
        js.penalized_spline(X, Y, js.BSplineBasis(np.linspace(0, 1, 10**5)))


def test_df_beyond_the_functions_that_cross_a_periodic_seam_is_refused():
    x, basis = (0.18 * X - 0.09) % 1, js.PeriodicBasis(js.uniform_knots(0, 1, 9))
    close(js.penalized_spline(x, Y, basis, df=4.5).df, 4.5, 1e-5)
    with pytest.raises(ValueError, match="df is out of reach"):
        js.penalized_spline(x, Y, basis, df=6)
