import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import (
    assert_matches_r,
    check_derivatives,
    close,
    dense_fit,
    known,
    natural_basis,
    r_case,
    sample,
)

X, Y, W = sample()
HARD, LARGE = known("hard_inputs"), known("large_n")


def assert_matches(fit, case, x, tolerance):
    for deriv, name in enumerate(["value", "slope", "curvature"]):
        natural_size = np.ptp(case["value"]) / (np.nanmax(x) - np.nanmin(x)) ** deriv
        close(fit(case["at"], deriv), case[name], tolerance, natural_size)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.quick
def test_hard_inputs(name, pick):
    case = HARD[name]
    x, y, weights = (np.array(case[column], float) for column in ("x", "y", "weights"))
    fit = js.smoothing_spline(x, y, lam=case["lam"], weights=weights)
    assert_matches(fit, case, x, pick(1e-9, 1e-4))
    close(fit.leverage(x, weights)[~np.isnan(x + y)].sum(), fit.df, pick(1e-7, 1e-3))


@pytest.mark.parametrize("name", LARGE)
def test_large_n(name, pick):
    case = LARGE[name]
    random = np.random.RandomState(case["seed"])
    x = random.rand(case["n"]).astype("f4").astype("f8")
    y = np.sin(case["freq"] * x) + 0.3 * random.randn(case["n"])
    assert_matches(js.smoothing_spline(x, y, lam=case["lam"]), case, x, pick(1e-9, 3e-4))


@pytest.mark.parametrize(
    "name", ["wage_smoothing_reml", "mcycle_smoothing_reml", "mcycle_smoothing_gcv"]
)
def test_equals_mgcv(name, pick):
    x, y, case = r_case(name)
    assert_matches_r(js.smoothing_spline(x, y, lam=case.criterion), case, pick(1, 20))


@pytest.mark.parametrize("lam", [1e-11, 1e-6, 1e-3, 1])
@pytest.mark.quick
def test_statistics_equal_the_normal_equations(lam, pick):
    x, at = np.round(X * 32) / 32, np.linspace(0.01, 0.95, 33)
    basis, penalty = natural_basis(x)
    expected = dense_fit(basis(x), penalty, Y, W, lam)
    fit, tolerance = js.smoothing_spline(x, Y, lam=lam, weights=W), pick(1e-7, 2e-3)
    for name in ("df", "sigma", "gcv"):
        close(getattr(fit, name), getattr(expected, name), tolerance)
    close(fit.leverage(x, W), expected.leverage, tolerance)
    for deriv in range(4):
        close(fit.se(at, deriv), expected.se(basis(at, deriv)), tolerance)
    ends, beyond = np.array([x.min(), x.max()]), np.array([[-2], [0.5]])
    outside = basis(ends) + beyond * basis(ends, 1)
    close(fit.se(ends + beyond[:, 0]), expected.se(outside), tolerance)


def test_equals_a_natural_basis_with_a_knot_at_every_x(pick):
    at, basis = np.linspace(-0.5, 1.5, 50), js.NaturalBasis(np.sort(X))
    # The default lam is found to four digits, and a named one to all.
    default = js.smoothing_spline(X, Y, weights=W), js.penalized_spline(X, Y, basis, weights=W)
    close(default[0](at), default[1](at), pick(1e-5, 1e-3))
    fit = js.smoothing_spline(X, Y, weights=W, lam="reml")
    other = js.penalized_spline(X, Y, basis, weights=W, lam="reml")
    for ours, theirs in [(fit(at), other(at)), (fit.se(at), other.se(at)), (fit.reml, other.reml)]:
        close(ours, theirs, pick(1e-8, 1e-3))


def test_leave_one_out_is_leaving_each_one_out(pick):
    x = np.round(X * 32) / 32
    chosen = float(js.smoothing_spline(x, Y, lam="loocv", weights=W).lam)

    def score(lam):
        with jax.enable_x64(True):
            fits = js.smoothing_spline(x, Y, lam=lam, weights=W * (1 - np.eye(60)))
            return W @ (np.diagonal(fits(x)) - Y) ** 2

    rivals = chosen * np.r_[0.99, 1.01, np.logspace(-5, 5, 20)]
    assert score(chosen) < min(map(score, rivals))


@pytest.mark.parametrize("criterion", ["reml", "gcv"])
def test_the_search_finds_the_global_minimum(criterion, float64):
    """A slow wave with a faint fast one gives two rival minima."""
    random = np.random.default_rng(0)
    x, strength = random.random((150, 80)), random.uniform(0, 0.5, (150, 1))
    y = np.sin(4 * x) + strength * np.sin(60 * x) + 0.2 * random.normal(size=x.shape)
    chosen = getattr(js.smoothing_spline(x, y, lam=criterion), criterion)
    grid = getattr(js.smoothing_spline(x, y, lam=np.logspace(-11, 3, 200)[:, None]), criterion)
    dips = (grid[1:-1] < grid[:-2]) & (grid[1:-1] < grid[2:])
    assert (dips.sum(axis=0) > 1).sum() > 20
    assert (chosen <= grid.min(axis=0) + 1e-9).all()


def test_float32_chooses_as_float64_does_on_a_million_points():
    x, y, _ = sample(10**6, noise=0.3)
    for criterion in ("reml", "gcv"):
        with jax.enable_x64(True):
            expected = float(js.smoothing_spline(x, y, lam=criterion).df)
        close(js.smoothing_spline(x, y, lam=criterion).df, expected, 0.05)


@pytest.mark.quick
def test_gradients_are_right_at_ties(float64):
    x = np.round(X * 16) / 16

    def value(x):
        return js.smoothing_spline(x, Y, lam=1e-3)(np.array([0.3, 0.77])).sum()

    along = np.random.default_rng(0).normal(size=60)
    expected = (value(x + 1e-7 * along) - value(x - 1e-7 * along)) / 2e-7
    close(jax.grad(value)(x) @ along, expected, 1e-5)


def test_memory_is_linear():
    x = jax.ShapeDtypeStruct((10**7,), np.float32)
    memory = jax.jit(js.smoothing_spline).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 30 * 4 * 10**7


def test_gradients_through_data_long_enough_to_go_in_chunks(float64):
    x, y, weights = sample(9001)

    def outputs(y, weights, log_lam):
        fit = js.smoothing_spline(x, y, weights=weights, lam=jax.numpy.exp(log_lam))
        return fit(x[:5]) + fit.df

    check_derivatives(outputs, (y, weights, -5.0))


def test_gradients_inside_a_while_loop_and_across_wide_lanes():
    """JAX prunes no unused arguments in the loop, and a sum over lanes may be a library call."""
    lams = np.logspace(-4, 0, 20_000)

    def total(y):
        return jax.vmap(lambda lam: js.smoothing_spline(X[:9], y, lam=lam)(0.5))(lams).mean()

    def step(state):
        return state[0] + 1, jax.grad(total)(state[1])

    close(jax.lax.while_loop(lambda state: state[0] < 1, step, (0, Y[:9]))[1].sum(), 1, 1e-3)
