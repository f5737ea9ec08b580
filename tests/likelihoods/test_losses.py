import clarabel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxspline as js
from tests.helpers import (
    AT,
    KNOTS,
    Draws,
    check_derivatives,
    close,
    covered,
    dense_fit,
    natural_basis,
    sample,
    scipy_basis,
    scipy_penalty,
)

X, Y, W = sample(400)
BASIS = js.BSplineBasis(KNOTS)
both = pytest.mark.parametrize("fitter", [js.penalized_spline, js.smoothing_spline])


@both
def test_spikes_barely_move_a_robust_fit(fitter):
    clean, random = fitter(X, Y, loss="robust"), np.random.default_rng(1)
    close(clean(AT), fitter(X, Y)(AT), 0.03)
    close(clean.sigma, 0.2, 0.1)
    spiked = (random.random(400) < 0.05) | (X.max() == X)
    for size, offset in [(5, 0), (1e3, 0), (1e12, 0), (-1e9, 1e9)]:
        fit = fitter(X, offset + Y + size * spiked * (1 + random.random(400)), loss="robust")
        assert ((np.asarray(fit.weights) == 0) == spiked).all()
        close(fit.spline.integrate(0, 1) - offset, clean.spline.integrate(0, 1), 0.02, 1 + offset)
        close(fit(AT[4:-4], 1), clean(AT[4:-4], 1), 0.08)
        close(fit.df, clean.df, 0.1)
        assert fit.n == 400


def test_a_robust_fit_keeps_exact_data_and_real_peaks():
    spiked = np.arange(400) % 23 == 0
    peak = np.exp(-(((X - 0.5) / 0.03) ** 2)) + (Y - np.sin(6 * X)) / 100
    for y in (0 * X, 2 * X, np.sin(6 * X), peak):
        close(js.smoothing_spline(X, y + 50 * spiked, loss="robust")(X), y, 0.01, 1)


def check_loss_minimum(design, penalty, y, weights, q):
    """By a general solver of quadratic programmes."""
    (n, size), eye = design.shape, sparse.eye(len(y))
    rows = sparse.bmat([[design, eye, -eye], [None, -eye, None], [None, None, -eye]], "csc")
    square = sparse.triu(
        sparse.block_diag([2 * penalty, sparse.csc_matrix((2 * n, 2 * n))]), 0, "csc"
    )
    linear = np.r_[np.zeros(size), q * weights, (1 - q) * weights]
    settings, cones = (
        clarabel.DefaultSettings(),
        [clarabel.ZeroConeT(n), clarabel.NonnegativeConeT(2 * n)],
    )
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-12, 1e-12
    solver = clarabel.DefaultSolver(
        square, linear, rows, np.r_[y, np.zeros(2 * n)], cones, settings
    )
    return np.array(solver.solve().x[:size])


def test_quantile_fits_equal_a_general_solver(pick):
    design = scipy_basis(KNOTS)
    for q, lam in [(0.5, 0), (0.9, 1e-4), (0.1, 0.05), (0.7, 30)]:
        coef = check_loss_minimum(design(X), lam * scipy_penalty(KNOTS), Y, W, q)
        fit = js.penalized_spline(X, Y, BASIS, lam=lam, weights=W, loss=js.Quantile(q))
        close(fit(AT), design(AT) @ coef, pick(1e-6, 2e-3))


@pytest.mark.quick
def test_the_quantile_smoother_equals_it_too(float64):
    x = np.round(X, 1)
    design, penalty = natural_basis(x)
    coef = check_loss_minimum(design(x), 0.01 * penalty, Y, W, 0.8)
    fit = js.smoothing_spline(x, Y, lam=0.01, weights=W, loss=js.Quantile(0.8))
    close(fit(AT), design(AT) @ coef, 1e-6)


def test_quantiles_split_the_points_in_any_units_despite_outliers():
    levels = np.array([0.1, 0.5, 0.9, 1.5])
    fits = js.smoothing_spline(X, Y, loss=js.Quantile(levels))
    close((np.asarray(fits(X))[:3] > Y).mean(axis=1), levels[:3], 0.02)
    assert fits.status[3] == js.Status.BAD_LEVEL
    far = np.where(np.sin(6 * X) + 0.45 < Y, 1e6, Y)
    other = js.smoothing_spline(1e3 * X, 1e-4 * far, loss=js.Quantile(levels))
    close(1e4 * other(1e3 * AT)[:3], fits(AT)[:3], 0.03)
    with pytest.raises(ValueError, match="strictly between"):
        js.Quantile(90)


def test_quantiles_of_lines_and_counts_and_noise_that_varies():
    def curves(y):
        return js.smoothing_spline(X, y, loss=js.Quantile([0.1, 0.5, 0.9, 0.999]))

    close(curves(3 * X + 1)(X), np.tile(3 * X + 1, (4, 1)), 1e-4)
    counts = np.random.default_rng(1).poisson(np.exp(np.sin(6 * X)))
    for y in (counts, np.maximum(X - 0.6, 0) * (1 + Y - np.sin(6 * X))):
        assert (np.asarray(curves(y).df) < 50).all()
    # Over four decades df is mostly that of the quiet end, so the curves are held to the truth.
    truth = 10 * X + np.sin(6 * X) + 0.2 * np.array([[-1.2816], [0], [1.2816]])
    assert (abs(np.log(curves(np.exp(10 * X + Y))(X)[:3]) - truth).mean(axis=1) < 0.15).all()


@pytest.mark.parametrize(("loss", "shift"), [("robust", 0), (js.Quantile(0.75), 0.6745)])
def test_bands_cover_the_truth(loss, shift):
    x = np.sort(X)[::2]
    y = np.sin(6 * x) + 0.3 * np.random.default_rng(2).normal(size=(150, 200))
    fits, truth = Draws(js.smoothing_spline, x, y, loss=loss), np.sin(6 * x) + 0.3 * shift
    assert 0.93 < covered(fits, x, truth).mean() < 0.99


def test_an_extreme_quantile_of_many_points():
    x, y, _ = sample(10_000, noise=1)
    curve = np.asarray(js.penalized_spline(x, y, loss=js.Quantile(0.002))(x))
    assert (y < curve - 0.01).sum() <= 20 <= (y < curve + 0.01).sum()


@pytest.mark.parametrize("loss", [lambda q: "robust", js.Quantile], ids=["robust", "quantile"])
def test_gradients(loss, float64):
    def curve(y, weights, q):
        return js.penalized_spline(X[:60], y, BASIS, lam=1e-3, weights=weights, loss=loss(q))(AT)

    check_derivatives(curve, (Y[:60] + 9 * np.eye(60)[7], W[:60], 0.7), step=1e-5, tolerance=2e-4)


def test_a_batch_of_baselines_is_each_one_by_asymmetric_least_squares(pick):
    x = np.sort(X)
    y = np.sin(3 * x) + np.random.default_rng(0).exponential(size=(700, 400)) ** 3
    y[:, 5] = np.nan
    design, used = scipy_basis(KNOTS), np.arange(400) != 5
    for lam in (0.01, 1e18):  # the band solver, and beyond it
        fits = js.penalized_spline(x, y, BASIS, lam=lam, weights=W, loss=js.Asymmetric(0.02))
        for row in (0, 699):
            fit = jax.tree.map(lambda leaf, row=row: np.asarray(leaf)[row], fits)
            weights = (W * np.where(y[row] > np.asarray(fits(x))[row], 0.02, 0.98))[used]
            close(fit.weights[used], weights, 1e-6)
            exact = dense_fit(
                design(x[used]), scipy_penalty(KNOTS), y[row, used], weights, min(lam, 1e6)
            )
            close(fits(AT)[row], design(AT) @ exact.coef, pick(1e-5, 1e-3))
            close(fit.df, exact.df, pick(1e-5, 1e-3))
            close(fit.se(AT), exact.se(design(AT)), pick(1e-5, 1e-3))


def test_a_baseline_under_vmap_and_grad():
    def lifted(y):
        return js.smoothing_spline(X[:60], y, lam=0.01, loss=js.Asymmetric(0.05))(0.5)

    gradients = jax.vmap(jax.grad(lifted))(jnp.stack([Y[:60], -Y[:60]]))
    close(gradients.sum(axis=1), [1, 1], 1e-4)
