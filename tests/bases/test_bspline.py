import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, scipy_basis, scipy_penalty, single

REPEATED = np.array([0, 0.25, 0.25, 0.5, 0.5, 0.5, 0.75, 1])
POINTS = single(np.r_[AT, KNOTS])
COEF = single(np.random.default_rng(0).normal(size=10))


@pytest.mark.parametrize("degree", [0, 1, 2, 3, 5, 7])
def test_design_and_derivatives_equal_scipy(degree, pick):
    for knots in (KNOTS, REPEATED):
        basis = js.BSplineBasis(knots, degree)
        assert basis.size == degree + 1 + len(knots[1:-1])
        for deriv in {0, 1, degree, degree + 1}:
            close(
                basis(POINTS, deriv), scipy_basis(knots, degree)(POINTS, deriv), pick(1e-12, 1e-5)
            )
        design = np.asarray(basis(POINTS))
        assert (design >= 0).all()
        assert ((design > 0).sum(axis=1) <= degree + 1).all()
        close(design.sum(axis=1), np.ones(len(POINTS)), pick(1e-14, 1e-6))


@pytest.mark.quick
def test_local_design_is_the_dense_one(pick):
    basis = js.BSplineBasis(KNOTS)
    indices, values = basis.local(POINTS.reshape(7, 7), 1)
    assert indices.shape == values.shape == (7, 7, 4)
    dense = np.zeros((7, 7, basis.size))
    np.put_along_axis(dense, np.asarray(indices), np.asarray(values), axis=-1)
    close(basis(POINTS.reshape(7, 7), 1), dense, pick(1e-14, 1e-6))


@pytest.mark.parametrize(("knot", "copies"), [(0.75, 1), (0.25, 2), (0.5, 3)])
def test_each_copy_of_a_knot_costs_one_continuous_derivative(knot, copies, float64):
    spline = js.Spline(js.BSplineBasis(REPEATED), COEF)
    for deriv in range(5 - copies):
        left, right = spline(np.array([knot - 1e-12, knot]), deriv)
        assert (abs(left - right) < 1e-6) == (deriv <= 3 - copies)


def test_continuity_repeats_the_interior_knots():
    assert js.BSplineBasis([0, 1, 2], continuity=1).knots.tolist() == [0, 1, 1, 2]
    assert js.BSplineBasis([0, 1, 2, 3], continuity=-1).size == 12


def test_repeated_end_knots_add_only_zero_functions(pick):
    design = js.BSplineBasis(np.r_[0, KNOTS, 1, 1])(np.r_[POINTS, -1, 2])
    expected = js.BSplineBasis(KNOTS)(np.r_[POINTS, -1, 2])
    close(design, np.pad(expected, ((0, 0), (1, 2))), pick(1e-14, 1e-6))


@pytest.mark.parametrize("rule", ["linear", "polynomial", "constant", "zero", "nan"])
def test_extrapolation_and_its_derivatives(rule, pick):
    spline = js.Spline(js.BSplineBasis(KNOTS, extrapolate=rule), COEF)
    x, end = np.array([-0.5, 1.25]), np.array([0.0, 1.0])

    def inner(x, deriv):
        return scipy_basis(KNOTS)(x, deriv) @ COEF

    expected = {
        "linear": [inner(end, 0) + inner(end, 1) * (x - end), inner(end, 1), 0 * x],
        "polynomial": [inner(x, deriv) for deriv in range(3)],
        "constant": [inner(end, 0), 0 * x, 0 * x],
        "zero": [0 * x] * 3,
    }

    def check(values, deriv):
        if rule == "nan":
            assert np.isnan(values).all()
        else:
            close(values, expected[rule][deriv], pick(1e-12, 1e-5))

    for deriv in range(3):
        check(spline(x, deriv), deriv)
        close(spline(end, deriv), inner(end, deriv), pick(1e-12, 1e-5))
    check(np.asarray(spline.basis(x, 1)) @ COEF, 1)
    check(spline.derivative()(x), 1)


@pytest.mark.parametrize(("degree", "order"), [(0, 0), (1, 1), (3, 0), (3, 2), (3, 3), (7, 4)])
@pytest.mark.quick
def test_penalty_is_the_exact_integral(degree, order, pick):
    basis = js.BSplineBasis(3 * KNOTS + 1, degree)
    expected = scipy_penalty(3 * KNOTS + 1, degree, order)
    close(basis.penalty(order), expected, pick(1e-12, 1e-5))
    coef = np.resize(COEF, basis.size)
    close(js.Spline(basis, coef).roughness(order), coef @ expected @ coef, pick(1e-12, 1e-5))


def test_difference_penalty():
    rows = np.diff(np.eye(10), 3, axis=0)
    close(js.BSplineBasis(KNOTS).difference_penalty(3), rows.T @ rows, 0)


def test_gradients_in_coefficients_knots_and_x(float64):
    def everything(coef, knots, x):
        spline = js.Spline(js.BSplineBasis(knots), coef)
        design, penalty = spline.basis(x, 1) @ coef, spline.basis.penalty() @ coef / 1e3
        return jnp.concatenate([spline(x), design, penalty, spline.roughness()[None] / 1e3])

    check_derivatives(everything, (COEF, KNOTS, [-0.3, 0.1, 0.47, 0.9, 1.2]), order=2)


@pytest.mark.quick
def test_gradients_over_many_points(float64):
    x = np.random.default_rng(0).random(5000)
    check_derivatives(lambda c, k: js.Spline(js.BSplineBasis(k), c)(x), (COEF, KNOTS), order=2)


def test_gradients_at_repeated_knots(float64):
    def curve(places):
        return js.Spline(js.BSplineBasis(places[np.array([0, 1, 1, 2, 2, 2, 2, 3])]), COEF)(
            AT[1:-1] + 0.01
        )

    check_derivatives(curve, ([0, 0.25, 0.5, 1],), order=2)


def test_the_slope_by_autodiff_is_whole_at_the_knots(pick):
    spline = js.Spline(js.BSplineBasis(KNOTS), COEF)
    close(jax.vmap(jax.grad(spline))(KNOTS), spline(KNOTS, 1), pick(1e-13, 1e-6))


def test_a_nan_query_adds_nothing_to_gradients():
    def gradients(x):
        values, pull = jax.vjp(lambda c, k, x: js.Spline(js.BSplineBasis(k), c)(x), COEF, KNOTS, x)
        return values, pull(2 * values)

    values, (*shared, in_x) = gradients(jnp.array([0.3, jnp.nan]))
    assert np.isnan(values[1])
    assert in_x[1] == 0
    for actual, expected in zip(shared, gradients(jnp.array([0.3]))[1], strict=False):
        close(actual, expected, 1e-6)


def test_batches_of_coefficients_and_of_knots():
    coef, knots = np.stack([COEF, -COEF, 2 * COEF]), np.stack([KNOTS, KNOTS**2])[:, None]
    batch = js.Spline(js.BSplineBasis(knots), coef)
    assert batch(0.5).shape == (2, 3)
    expected = js.Spline(js.BSplineBasis(KNOTS**2), -COEF)(AT)
    close(batch(AT)[1, 1], expected, 1e-6)
    close(batch(np.broadcast_to(AT, (2, 3, 41)))[1, 1], expected, 1e-6)
    mapped = jax.vmap(lambda coef: js.Spline(js.BSplineBasis(KNOTS**2), coef))(coef)
    close(mapped(AT)[1], expected, 1e-6)
    close(jax.jit(mapped)(AT)[1], expected, 1e-6)
    with pytest.raises(ValueError, match="batch of shape"):
        mapped(AT[:, None])


def test_bad_knots_on_a_device_give_nan_for_that_curve_alone():
    spline = js.Spline(js.BSplineBasis(jnp.array([KNOTS, KNOTS[::-1]])), COEF)
    assert np.isnan(spline(AT)).any(axis=1).tolist() == [False, True]
    gradient = jax.grad(lambda coef: js.Spline(spline.basis, coef)(AT).sum())(COEF)
    close(gradient, scipy_basis(KNOTS)(AT).sum(axis=0), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: js.BSplineBasis([0, 2, 1]), ValueError, "nondecreasing"),
        (lambda: js.BSplineBasis([0, np.nan, 1]), ValueError, "finite"),
        (lambda: js.BSplineBasis([1, 1]), ValueError, "greater than the first"),
        (lambda: js.BSplineBasis(10), ValueError, "uniform_knots"),
        (lambda: js.BSplineBasis(KNOTS, 99), ValueError, "degree must be from 0 to 15"),
        (lambda: js.BSplineBasis(KNOTS, extrapolate="wrap"), ValueError, "'linear'"),
        (lambda: js.BSplineBasis(KNOTS)(AT, -1), ValueError, "deriv"),
        (lambda: js.BSplineBasis(KNOTS, 1).penalty(2), ValueError, 'penalty="difference"'),
        (lambda: js.BSplineBasis(REPEATED).penalty(2), ValueError, 'penalty="difference"'),
        (lambda: js.Spline(js.BSplineBasis(KNOTS), [1, 2]), ValueError, "basis.size = 10"),
        (lambda: js.Spline(KNOTS, COEF), TypeError, "basis"),
        (lambda: js.NaturalBasis([0, 0, 1]), ValueError, "repeat an end knot"),
    ],
)
def test_faults(call, error, words):
    with pytest.raises(error, match=words):
        call()
