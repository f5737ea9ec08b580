import numpy as np
import pytest
from scipy.optimize import lsq_linear

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, quadrature, sample, scipy_basis

X, Y, W = sample(200)
DESIGN = scipy_basis(KNOTS)
CENTRES = np.convolve(DESIGN.t[1:-1], np.ones(3) / 3, "valid")
# Coefficients of each shape: any mix of the first few columns, plus a positive mix of the rest.
STEPS = np.tril(np.ones((10, 10)))
RAMPS = np.c_[np.ones(10), CENTRES, (CENTRES[:, None] - CENTRES[1:-1]).clip(0)]


@pytest.mark.parametrize(
    ("shape", "order", "columns"),
    [("nonnegative", 0, np.eye(10)), ("increasing", 1, STEPS), ("concave", 2, -RAMPS)],
)
def test_shaped_fits_equal_a_general_solver(shape, order, columns, pick):
    nodes, spans = quadrature(KNOTS)
    least = np.r_[[-np.inf] * order, [0] * (10 - order)]
    for lam in (0, 1e-4, 1, 1e8):
        for y in (Y, -Y, Y + 4 * X):
            rows = np.r_[
                W[:, None] ** 0.5 * DESIGN(X), (lam * spans[:, None]) ** 0.5 * DESIGN(nodes, 2)
            ]
            best = lsq_linear(
                rows @ columns, np.r_[W**0.5 * y, 0 * nodes], (least, np.inf), "bvls", 1e-14
            )
            fit = js.penalized_spline(X, y, js.BSplineBasis(KNOTS), lam=lam, weights=W, shape=shape)
            close(fit(AT), DESIGN(AT) @ columns @ best.x, pick(1e-9, 1e-4), 1)
            signed = np.asarray(fit(np.linspace(0, 1, 2000), order)) * (-1 if order == 2 else 1)
            assert signed.min() > -pick(1e-15, 5e-7) * 50**order
            if not lam:
                close(fit.df, (best.active_mask == 0).sum(), 1e-3)


def test_a_shape_that_does_not_bind_changes_nothing_on_any_offset():
    def slope(y, **options):
        return js.penalized_spline(X, y, js.BSplineBasis(KNOTS), lam=1, weights=W, **options)(AT, 1)

    close(slope(1e7 + Y, shape="nonnegative"), slope(Y), 1e-5)
    close(slope(Y - 1e3, shape="nonnegative"), 0 * AT, 1e-2, 1)


@pytest.mark.quick
def test_a_shape_goes_with_a_family_and_a_natural_basis():
    y = np.random.default_rng(5).random(200) < 0.5 + 0.4 * np.sin(4 * X)
    fit = js.penalized_spline(X, y, js.NaturalBasis(KNOTS), family="binomial", shape="decreasing")
    assert np.diff(fit.mean(AT)).max() < 1e-6
    assert fit.mean(0.2) > fit.mean(1.0) + 0.2
    close(fit.mean(X).mean(), y.mean(), 1e-4)


def test_gradients(float64):
    def curve(x, y, knots):
        return js.penalized_spline(x, y, js.BSplineBasis(knots), lam=1e-4, shape="decreasing")(AT)

    check_derivatives(curve, (X[:60], Y[:60], KNOTS))


def test_a_shape_that_does_not_bind_leaves_a_familys_lam_alone():
    x, basis = np.linspace(0, 1, 100), js.BSplineBasis(js.uniform_knots(0, 1, 9))
    y = np.random.default_rng(1).poisson(np.exp(5 * np.sqrt(x + 0.02) - 2))
    free, shaped = (
        js.penalized_spline(x, y, basis, family="poisson", shape=own)
        for own in (None, "increasing")
    )
    close(shaped.lam, free.lam, 1e-4)
