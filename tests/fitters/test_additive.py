import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, null_space

import jaxspline as js
from tests.helpers import (
    KNOTS,
    assert_matches_r,
    check_derivatives,
    close,
    dense_fit,
    r_case,
    scipy_basis,
    scipy_penalty,
    single,
)

RANDOM = np.random.default_rng(0)
X, W = single(RANDOM.random((300, 3))), single(0.5 + RANDOM.random(300))
TRUTH = np.sin(6 * X[:, 0]) + 2 * X[:, 1] ** 2
Y = TRUTH + 0.2 * RANDOM.normal(size=300)
BASIS, OTHER = js.BSplineBasis(KNOTS), np.linspace(0, 3, 4)


def test_boston_matches_mgcv(pick):
    x, y, case = r_case("boston_additive")
    fit = js.additive_model(x, y, [js.NaturalBasis(knots) for knots in case.knots])
    case.lam[2] = np.inf
    assert_matches_r(fit, case, pick(1e-3, 1))
    close(1 + sum(term.df for term in fit.terms), case.df, 1e-4)


@pytest.mark.quick
def test_terms_of_each_kind_equal_a_dense_computation(pick):
    group = np.array([2, 5, 9])[(3 * X[:, 2]).astype(int)]
    days = np.datetime64("2020-01-01") + (1000 * X[:, 1]).astype("m8[D]")
    table, y = pd.DataFrame({"a": X[:, 0], "day": days, "group": group}), Y + group
    terms = [BASIS, "linear", js.Categorical([2, 5, 7, 9])]
    fit = js.additive_model(table, y, terms, lam=0.01, weights=W)

    line = (days - days[0]).astype(float)
    raw = [scipy_basis(KNOTS)(X[:, 0]), np.c_[line**0, line / 1e3], group[:, None] == [2, 5, 9]]
    centring = [null_space((W @ block)[None]) for block in raw]
    blocks = [block @ own for block, own in zip(raw, centring, strict=True)]
    design = np.hstack([np.ones((300, 1)), *blocks])
    penalty = block_diag(0, centring[0].T @ scipy_penalty(KNOTS) @ centring[0], np.zeros((3, 3)))
    exact, tolerance = dense_fit(design, penalty, y, W, 0.01), pick(1e-8, 2e-4)
    close(fit(table[["group", "a", "day"]]), design @ exact.coef, tolerance)
    close(fit(table.assign(note="unused").iloc[5]), design[5] @ exact.coef, tolerance)
    close(fit.se(table), exact.se(design), tolerance)
    close([fit.df, fit.sigma, fit.intercept], [exact.df, exact.sigma, exact.coef[0]], tolerance)
    for term, name, own in zip(fit.terms, table, np.split(np.arange(1, 13), [9, 10]), strict=True):
        rows = design * np.isin(np.arange(13), own)
        close(term(table[name]), rows @ exact.coef, tolerance)
        close(term.se(table[name]), exact.se(rows), tolerance)
    close([term.df for term in fit.terms], [exact.df - 4, 1, 2], tolerance)
    assert np.isnan(fit(table[:3].assign(group=[7, 3, 2]))).tolist() == [True, True, False]
    for unknown in (fit.terms[2], fit.terms[2].se):
        assert np.isnan(unknown([7, 3, 16, 9])).tolist() == [True, True, True, False]
    with pytest.raises(ValueError, match="not a level"):
        js.additive_model(table.assign(group=group + 1), y, terms, lam=0.01, weights=W)


def test_a_surface_equals_the_kronecker_computation(pick):
    points, y = X[:, :2] * [1, 3], Y * X[:, 1]
    basis, first, second = (
        js.TensorBasis(js.BSplineBasis(KNOTS), js.BSplineBasis(OTHER)),
        scipy_basis(KNOTS),
        scipy_basis(OTHER),
    )

    def design(a=0, b=0):
        return (first(points[:, 0], a)[:, :, None] * second(points[:, 1], b)[:, None]).reshape(
            300, -1
        )

    penalties = [
        np.kron(scipy_penalty(KNOTS, 3, a), scipy_penalty(OTHER, 3, 2 - a)) for a in (2, 0)
    ]
    close(basis(points), design(), pick(1e-12, 1e-5))
    close(basis.penalties(), penalties, pick(1e-12, 1e-5))
    for lam in ([1e-3, 0.5], [100, 1e-4]):
        exact = dense_fit(design(), np.tensordot(lam, penalties, 1), y, W, 1)
        fit = js.surface_spline(points, y, basis, lam=lam, weights=W)
        close(fit(points), design() @ exact.coef, pick(1e-8, 1e-4))
        close(fit.df, exact.df, pick(1e-8, 1e-4))
        close(fit.se(points, (1, 1)), exact.se(design(1, 1)), pick(1e-7, 1e-3))
    close(js.Surface(basis, exact.coef)(points, (0, 1)), design(0, 1) @ exact.coef, 1e-5)


def test_a_grid_is_its_scattered_points_and_its_lam_minimise_reml(float64):
    a, b = np.linspace(0, 1, 30), np.linspace(0, 3, 20)
    points = np.stack(np.meshgrid(a, b, indexing="ij"), axis=-1)
    y = np.sin(4 * points[..., 0] * points[..., 1] ** 0.5) + 0.1 * RANDOM.normal(size=(30, 20))
    y[3, 4], basis = np.nan, js.TensorBasis(BASIS, js.BSplineBasis(OTHER))
    grid = js.grid_spline((a, b), y, basis)

    def scattered(factors):
        lam = np.asarray(grid.lam) * factors
        return js.surface_spline(
            points.reshape(-1, 2), y.ravel(), basis, lam=lam, weights=np.ones(600)
        )

    close(scattered(1)(points), grid(points), 1e-10)
    for factors in ([0.98, 1], [1.02, 1], [1, 0.98], [1, 1.02]):
        assert scattered(factors).reml > grid.reml


def test_an_absent_slice_does_not_move_a_grids_knots():
    a, y = np.r_[np.linspace(0, 1, 14), 5], Y.reshape(15, 20)
    fit = js.grid_spline((a, np.arange(20)), np.where(a[:, None] < 5, y, np.nan), lam=1)
    assert fit.spline.basis.axes[0].knots[-1] == 1


def test_one_term_is_the_penalized_spline(float64):
    x, y, case = r_case("pima_binomial")
    fit = js.additive_model(
        x[:, None], y, js.NaturalBasis(case.knots), lam="reml", family="binomial"
    )
    case.at = np.array(case.at)[:, None]
    assert_matches_r(fit, case, 1e-3)
    one, same = (
        js.additive_model(X[:, :1], Y, BASIS, lam="gcv"),
        js.penalized_spline(X[:, 0], Y, BASIS, lam="gcv"),
    )
    close([one.log_lam[0], one.reml, one.gcv], [same.log_lam, same.reml, same.gcv], 1e-7)


def test_awkward_data_give_in_float32_what_they_do_in_float64():
    first = np.arange(300)[:, None]
    cases = [
        (X, TRUTH + (Y - TRUTH) / 200),
        (X * [1e-6, 1, 1] + [0, 1.7e9, 0], Y + 1e9),
        (np.exp(8 * X), Y),
        (X[:, [0, 0, 1]], Y),
        (X * [1, 1, 0], Y),
        (np.round(X * [50, 2, 1]), Y),
        (np.where(first < 12, X, np.nan), Y),
    ]
    for x, y in cases:
        fit = js.additive_model(x, y)
        with jax.enable_x64(True):
            exact = js.additive_model(x, y)
            expected = jax.device_get((exact.df, exact.sigma, exact(x[:9], (1, 0, 0))))
        for actual, value in zip((fit.df, fit.sigma, fit(x[:9], (1, 0, 0))), expected, strict=True):
            close(actual, value, 3e-3)
    for y, df in [(0 * Y, 4), (X.sum(axis=1), 4)]:
        fit = js.additive_model(X, y)
        close(fit(X), y, 1e-5)
        close(fit.df, df, 1e-3)


def test_many_terms_in_a_batch_cover_the_truth_and_a_failed_row_harms_nothing():
    x = np.c_[X, RANDOM.random((300, 4))]
    y = TRUTH + 0.3 * RANDOM.normal(size=(60, 300))
    y[0] = np.nan
    fits = js.additive_model(x, y, [BASIS, BASIS] + ["linear"] * 5)
    assert "59 OK, 1 NO_DATA" in repr(fits)
    low, high = np.asarray(fits[1:].interval(x))
    assert 0.93 < np.mean((low < TRUTH) & (high > TRUTH)) < 0.985
    wave = np.sin(6 * X[:, 0])
    close(fits.terms[0](X[:, 0])[1:].mean(axis=0), wave - wave.mean(), 0.07)


def test_gradients_pass_through_the_choice_of_several_lam(float64):
    def results(x, y, weights, knots):
        fit = js.additive_model(x, y, [js.BSplineBasis(knots), BASIS], weights=weights)
        return jnp.r_[fit(x[:4]), fit.se(x[:4]), fit.df, fit.log_lam, fit.reml]

    check_derivatives(results, (X[:60, :2], Y[:60], W[:60], KNOTS), step=1e-5, tolerance=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"X": X.T}, ValueError, "Transpose X"),
        ({"X": X[:, 0]}, ValueError, r"X\[:, None\]"),
        ({"X": {"z": X[:, 0], "a": X[:, 1]}}, TypeError, "order is not kept"),
        ({"y": Y[:, None]}, ValueError, "a column"),
        ({"X": pd.DataFrame({"a": X[:, 0], "z": 1j})}, TypeError, "'z' of X .* complex"),
        ({"bases": [None, None]}, ValueError, "covers 2 columns"),
        ({"bases": "cubic"}, TypeError, "each item of bases"),
        ({"bases": js.BSplineBasis(np.arange(2000))}, ValueError, "at most 4096"),
        ({"lam": [1, 2]}, ValueError, "each of the 3 columns"),
        ({"lam": "loocv"}, ValueError, "one column"),
    ],
)
def test_faults(change, error, words):
    with pytest.raises(error, match=words):
        js.additive_model(**{"X": X, "y": Y, **change})
