import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import AT, KNOTS, assert_matches_r, close, r_case, sample, scipy_basis

X, Y, W = sample()


def test_equals_lm(pick):
    x, y, case = r_case("wage_cubic")
    assert_matches_r(js.regression_spline(x, y, js.BSplineBasis(case.knots)), case, pick(1, 20))
    x, y, case = r_case("wage_natural")
    basis = js.NaturalBasis(js.quantile_knots(x, 3))
    assert_matches_r(js.regression_spline(x, y, basis), case, pick(1, 20))


def test_df_and_n_interior_place_knots_at_quantiles(pick):
    knots = np.quantile(X, np.linspace(0, 1, 8))
    design, root = scipy_basis(knots)(X), np.sqrt(W)
    expected = design @ np.linalg.lstsq(root[:, None] * design, root * Y)[0]
    for size in ({"df": 10}, {"n_interior": 6}):
        fit = js.regression_spline(X, Y, weights=W, **size)
        close(fit(X), expected, pick(1e-12, 1e-5))
        close(fit.df, 10, pick(1e-12, 1e-5))


def test_steps_are_means_and_an_empty_one_is_bridged(pick):
    x, y = [0.5, 0.6, 2.5, 3.0], [1, 3, 5, 7]
    fit = js.regression_spline(x, y, js.BSplineBasis([0, 1, 2, 3], 0))
    close(fit.spline.coef, [2, 4, 6], pick(1e-12, 1e-6))


def test_broken_pieces_are_separate_polynomial_fits(pick):
    fit = js.regression_spline(X, Y, js.BSplineBasis([0, 0.5, 1], 2, continuity=-1))
    for side in (X < 0.5, X >= 0.5):
        close(fit(X)[side], np.polyval(np.polyfit(X[side], Y[side], 2), X[side]), pick(1e-11, 1e-5))


def test_errors_fall_at_the_theoretical_order(float64):
    x = np.linspace(0, 1, 4000)
    for degree in (1, 3):
        fits = [
            js.regression_spline(x, np.sin(6 * x), n_interior=k, degree=degree) for k in (19, 39)
        ]
        coarse, fine = (np.std(fit(x) - np.sin(6 * x)) for fit in fits)
        assert np.log2(coarse / fine) == pytest.approx(degree + 1, abs=0.15)


def test_cross_validation_chooses_the_number_of_knots(pick):
    x, y, _ = sample(400)
    y = np.stack([y, y + np.sin(25 * x)])
    fit = js.regression_spline(x, y, max_interior=14)
    few, many = fit.selection.n_interior
    assert few < 6 < many
    assert fit.selection.scores.shape == (2, 15)
    basis = js.BSplineBasis(js.quantile_knots(x, int(many)))
    close(fit(AT)[1], js.regression_spline(x, y[1], basis)(AT), pick(1e-10, 1e-4))
    close(
        fit.selection.scores[1].min(), js.validation_loss(x, y[1], basis, lam=0), pick(1e-10, 1e-4)
    )


def test_blocks_resist_correlated_noise_under_jit():
    x = np.linspace(0, 1, 400)
    y = x + np.convolve(np.random.default_rng(0).normal(size=419), np.ones(20) / 20, "valid")

    def count(validation):
        return jax.jit(lambda x, y: js.regression_spline(x, y, validation=validation))(
            x, y
        ).selection.n_interior

    assert count(js.Blocks(10)) < 5
    assert count(10) > 15


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"basis": js.BSplineBasis(KNOTS), "df": 5}, "basis and df"),
        ({"basis": js.BSplineBasis(KNOTS), "degree": 2}, "its own degree"),
        ({"df": 3}, "df must be from 4"),
    ],
)
def test_faults(arguments, words):
    with pytest.raises(ValueError, match=words):
        js.regression_spline(X, Y, **arguments)
