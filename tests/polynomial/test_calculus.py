import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import BSpline, PPoly

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, sample, single

COEF = single(np.random.default_rng(3).normal(size=12))
CURVES = {
    "bspline": lambda: js.Spline(js.BSplineBasis(KNOTS), COEF[:10]),
    "steps": lambda: js.Spline(js.BSplineBasis(KNOTS, 0, extrapolate="zero"), COEF[:7]),
    "periodic": lambda: js.Spline(js.PeriodicBasis(KNOTS), COEF[:7] + 100),
    "smoothing": lambda: js.smoothing_spline(*sample()[:2], lam=1e-3).spline,
}


def found(padded):
    padded = np.asarray(padded)
    return padded[~np.isnan(padded)]


@pytest.mark.parametrize("name", CURVES)
def test_integrals_inside_and_outside_the_knots(name, pick):
    curve = CURVES[name]()
    breaks = np.add.outer([-1, 0, 1, 2], np.asarray(curve.knots)).ravel()
    for a, b in [(0.1, 0.8), (-0.7, 2.3), (0.9, 0.2)]:
        edges = np.unique(np.clip(np.r_[a, b, breaks], min(a, b), max(a, b)))
        nodes, weights = np.polynomial.legendre.leggauss(2)
        half = np.diff(edges)[:, None] / 2
        values = np.asarray(curve(edges[:-1, None] + half * (1 + nodes)))
        close(
            curve.integrate(a, b),
            np.sign(b - a) * (values * half * weights).sum(),
            pick(1e-12, 1e-5),
            1,
        )


@pytest.mark.parametrize("name", CURVES)
def test_antiderivatives_undo_derivatives(name, pick):
    curve, at = CURVES[name](), 4 * AT - 1.51
    once = curve.antiderivative()
    twice = once.antiderivative()
    close(once(curve.knots[0]), 0, pick(1e-14, 1e-6), np.abs(once(at)).max())
    close(twice.derivative(2)(at), curve(at), pick(1e-12, 1e-5))
    close(twice(at, 1), once(at), pick(1e-12, 1e-5))
    area = quad(lambda x: float(once(x)), -1.5, 2.5, epsrel=1e-6, limit=200, full_output=1)[0]
    close(twice(2.5) - twice(-1.5), area, 1e-4, 1)


def test_piecewise_polynomials_keep_their_coefficients():
    coef = COEF.reshape(4, 3)
    curve = js.PiecewisePolynomial([1, 2, 5], coef)
    close(curve.coef, coef, 1e-6)
    offsets = np.array([-1, 0.5, 3, 2])
    close(curve([0, 1.5, 5, 7]), (coef * offsets[:, None] ** np.arange(3)).sum(axis=1), 1e-6)


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_roots_and_extrema_equal_scipys(degree, pick):
    coef = COEF[: 7 + degree]
    spline = js.Spline(js.BSplineBasis(KNOTS, degree), coef)
    theirs = PPoly.from_spline(BSpline(np.pad(KNOTS, degree, "edge"), coef, degree), False)
    solutions = spline.solve([0.1, -0.4, 99])
    assert np.isnan(solutions[2]).all()
    for ours, value in zip(solutions[:2], [0.1, -0.4], strict=True):
        close(found(ours), np.unique(theirs.solve(value)), pick(1e-12, 1e-5))
    extrema, turns = spline.extrema(), np.unique(found(theirs.derivative().roots()))
    turns = turns[(turns > 0) & (turns < 1)]
    close(found(extrema.x), turns, pick(1e-12, 1e-5))
    close(found(extrema.value), theirs(turns), pick(1e-12, 1e-5))
    assert (
        np.asarray(extrema.kind)[: len(turns)] == np.sign(theirs(turns) - theirs(turns + 1e-4))
    ).all()


@pytest.mark.quick
def test_awkward_roots_count_once(pick):
    x = np.arange(7.0)
    close(found(js.interpolating_spline(x, [0, 1, 0, -1, 0, 1, 0]).solve()), [0, 2, 4, 6], 1e-6)
    flat = js.interpolating_spline(x, [1, 0, 0, 0, 1, 1, -1], degree=1)
    close(found(flat.solve()), [1, 5.5], 1e-6)
    touching = js.interpolating_spline(x, (x - 2.5) ** 2, bc="not-a-knot")
    close(found(touching.solve()), [2.5], pick(1e-7, 1e-3))
    assert not found(js.Spline(js.BSplineBasis([0, 1, 2], 0), [-1, 1]).solve()).size


def test_a_line_has_no_extrema_and_a_periodic_curve_may_have_one_at_the_seam(pick):
    assert not found(js.Spline(js.BSplineBasis(KNOTS), np.full(10, 0.7)).extrema().x).size
    x = np.arange(9.0)
    wave = js.interpolating_spline(x, np.cos(x * np.pi / 4), bc="periodic").extrema(size=3)
    close(np.sort((found(wave.x) + 1) % 8), [1, 5], 1e-5)


def test_roots_of_a_batch_with_ties_in_epoch_seconds():
    x = 1.7e9 + np.array([0, 1, 1, 2, 3, 3])
    lines = js.smoothing_spline(x, np.outer([1, 2], x - x[0]), lam=np.inf).spline
    close(lines.solve(2.0, size=2) - 1.7e9, [[2, np.nan], [1, np.nan]], 1e-5, nan=True)


def test_calculus_is_differentiable(float64):
    def everything(coef, knots, value):
        spline = js.Spline(js.BSplineBasis(knots), coef)
        kinked = js.Spline(js.BSplineBasis(knots, 1), coef[:8])
        results = [
            *spline.extrema(size=2)[:2],
            *kinked.extrema(size=2)[:2],
            spline.solve(value, size=2),
        ]
        return jnp.concatenate([*results, spline.integrate(value - 1, value + 0.6)[None]])

    check_derivatives(everything, (COEF[:10], KNOTS, 0.1), order=2)


def test_an_integral_takes_nothing_from_outside_its_limits():
    for far in (1e6, np.nan):
        spline = js.Spline(js.BSplineBasis(np.arange(5), 1), [far, 0, 1e-3, 1e-3, 1e-3])
        close(spline.integrate(2, 4), 2e-3, 1e-5)


def test_flat_tails_reach_infinity():
    steps = CURVES["steps"]()
    close(steps.integrate(-np.inf, np.inf), np.diff(KNOTS) @ COEF[:7], 1e-6)
    close(steps.antiderivative()([-np.inf, np.inf]), [0, np.diff(KNOTS) @ COEF[:7]], 1e-6)
