import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, sample

Y = np.r_[sample(7)[1], sample(7)[1][0]]
ENDS = {
    "natural": ({}, "natural"),
    "not-a-knot": ({}, "not-a-knot"),
    "periodic": ({}, "periodic"),
    "clamped": ({"slopes": (2.0, -1.0)}, ((1, 2.0), (1, -1.0))),
}
each_end = pytest.mark.parametrize("bc", ENDS)


@each_end
@pytest.mark.parametrize("rows", [range(8), [0, 2, 5, 7], [0, 3, 7], [0, 7]])
@pytest.mark.quick
def test_equals_scipy_whatever_the_order_ties_and_gaps(bc, rows, pick):
    options, theirs = ENDS[bc]
    expected = CubicSpline(KNOTS[rows], Y[rows], bc_type=theirs)
    y = np.where(np.isin(np.arange(8), rows), Y, np.nan)
    shuffled = [3, 7, 0, 5, 1, 7, 2, 0, 4, 6, 3]
    curve = js.interpolating_spline(KNOTS[shuffled], y[shuffled], bc=bc, **options)
    for deriv in range(3):
        close(curve(AT, deriv), expected(AT, deriv), pick(1e-12, 1e-5), 1)
    beyond = expected(1.3) if bc == "periodic" else expected(1) + 0.3 * expected(1, 1)
    close(curve(1.3), beyond, pick(1e-12, 1e-5), 1)


@each_end
def test_one_point_gives_a_constant(bc):
    close(js.interpolating_spline([2.0], [5.0], bc=bc)([0, 2, 9]), [5, 5, 5], 1e-6)


def test_linear(pick):
    close(
        js.interpolating_spline(KNOTS, Y, degree=1)(AT), np.interp(AT, KNOTS, Y), pick(1e-14, 1e-6)
    )


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"degree": 1}, 2),
        ({"bc": "natural"}, 2),
        ({"bc": "not-a-knot"}, 4),
        ({"bc": "periodic"}, 4),
        ({"bc": "clamped", "slopes": (-np.sin(1), -np.sin(1))}, 4),
    ],
)
def test_errors_fall_at_the_theoretical_order(options, rate, float64):
    at = np.linspace(1, 1 + 2 * np.pi, 5001)

    def error(n):
        x = np.linspace(1, 1 + 2 * np.pi, n + 1)
        return np.abs(js.interpolating_spline(x, np.cos(x), **options)(at) - np.cos(at)).max()

    assert np.log2(error(100) / error(200)) == pytest.approx(rate, abs=0.1)


@each_end
def test_gradients(bc, float64):
    def curve(x, y):
        return js.interpolating_spline(x, jnp.append(y, y[0]), bc=bc)(1.5 * AT - 0.21)

    check_derivatives(curve, (KNOTS, Y[:-1]), order=2)


def test_batches_have_their_own_x_and_slopes_and_fail_alone():
    x = np.stack([KNOTS, KNOTS**2, np.r_[0, KNOTS[:-1]]])

    def curves(y):
        return js.interpolating_spline(x, y, bc="clamped", slopes=(np.arange(3), 0))

    close(curves(Y)(AT)[1], CubicSpline(x[1], Y, bc_type=((1, 1), (1, 0)))(AT), 1e-5)
    assert np.isnan(curves(Y)(0.5)).tolist() == [False, False, True]
    assert np.isfinite(jax.grad(lambda y: (curves(y)(AT) ** 2).sum())(Y)).all()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"x": np.r_[0, KNOTS[:-1]]}, "different values at one x"),
        ({"y": KNOTS, "bc": "periodic"}, "same y"),
        ({"x": [0, 1, 1, 2], "y": [0, 1, 5, 1e6]}, "different values at one x"),
        ({"bc": "free"}, "'natural'"),
        ({"degree": 2}, "1 or 3"),
        ({"slopes": (1, 1)}, "clamped"),
        ({"bc": "clamped", "slopes": (np.nan, 1)}, "finite"),
    ],
)
def test_faults(arguments, words):
    with pytest.raises(ValueError, match=words):
        js.interpolating_spline(**{"x": KNOTS, "y": Y, **arguments})
