"""Each solver by itself, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import jaxspline as js
from jaxspline.bases.penalties import Penalty
from jaxspline.data.sample import Response
from jaxspline.likelihoods.fixed_point import Iteration, Tolerance, fixed_point
from jaxspline.solvers.band import Band
from jaxspline.solvers.cells import Dense, Grid, Scattered
from jaxspline.solvers.expansion import Expansion
from jaxspline.solvers.givens import triangularise
from jaxspline.solvers.interpolation import curvatures
from jaxspline.solvers.kalman.smoother import Smoother
from jaxspline.solvers.spans import Partition, Spans
from jaxspline.solvers.terms import Rows, TermSolver
from jaxspline.terms.model import Terms
from tests.helpers import (
    KNOTS,
    close,
    dense_fit,
    natural_basis,
    sample,
    scipy_basis,
    scipy_penalty,
)

pytestmark = pytest.mark.usefixtures("float64")
DESIGN, PENALTY, CUBIC = scipy_basis(KNOTS), scipy_penalty(KNOTS), Penalty("derivative", 2)


def terms(*groups):
    return Terms.of([js.BSplineBasis(KNOTS)] * sum(groups), groups, CUBIC)


def response(y, weights):
    return Response(*map(jnp.asarray, (y, weights, 0.0, 1.0)))


def spans(x):
    return Spans.of(terms(1).smooths[0].lookup, jnp.asarray(x), jnp.ones(len(x), bool))


def assert_reduces(triangle, design, y, weights, tolerance):
    """The residual sum is right at the best coefficients and at any others."""
    root = np.sqrt(weights)
    best = np.linalg.lstsq(root[:, None] * design, root * y)[0]
    for coef in (best, best + np.random.default_rng(0).normal(size=len(best))):
        misfit = np.asarray(triangle.response - triangle.factor @ coef)
        close(misfit @ misfit + triangle.unexplained, weights @ (y - design @ coef) ** 2, tolerance)


def test_givens_rotations_give_the_triangle_of_banded_rows():
    random, first = np.random.default_rng(0), np.array([0, 0, 1, 2, 2, 3], np.int32)
    rows, y = random.normal(size=(6, 2, 3)), random.normal(size=(6, 2))
    dense = np.concatenate(
        [np.pad(own, ((0, 0), (a, 3 - a))) for own, a in zip(rows, first, strict=True)]
    )
    factor, rotated, leftover = triangularise(*map(jnp.asarray, (first, rows, y)), 6)
    close(abs(factor), abs(np.linalg.qr(dense, "r")), 1e-13)
    coef, rss, *_ = np.linalg.lstsq(dense, y.ravel())
    close([*np.linalg.solve(factor, rotated), leftover], [*coef, *rss], 1e-11)


@pytest.mark.parametrize("n", [60, 5000], ids=["short", "long"])
@pytest.mark.parametrize("kind", ["ordinary", "ties", "little noise"])
def test_spans_reduce_to_the_same_least_squares_problem(n, kind):
    x, y, weights = sample(n)
    x = np.round(4 * x) / 4 if kind == "ties" else x
    y = x**3 + 1e-7 * y if kind == "little noise" else y
    triangle = jax.jit(Spans.reduce)(spans(x), response(y, weights))
    assert_reduces(triangle, DESIGN(x), y, weights, 1e-7 if kind == "little noise" else 1e-11)
    assert (
        int(triangle.rank)
        == np.linalg.matrix_rank(DESIGN(x))
        == np.asarray(triangle.factor).any(1).sum()
    )


@pytest.mark.parametrize("n", [60, 5000])
def test_each_training_set_has_its_own_triangle(n):
    (x, y, weights), fold = sample(n), np.arange(n, dtype=np.int32) % 3
    triangles = spans(x).reduce(response(y, weights), Partition(jnp.asarray(fold), 3))
    last = jax.tree.map(lambda leaf: leaf[2], triangles)
    assert_reduces(last, DESIGN(x), y, weights * (fold != 2), 1e-11)


@pytest.mark.parametrize(("n", "kind"), [(400, Dense), (2500, Scattered), (2500, Grid)])
@pytest.mark.parametrize("heavy", [1, 1e8])
def test_several_columns_reduce_to_the_same_least_squares_problem(n, kind, heavy):
    (a, y, weights), b = sample(n), sample(n, seed=1)[0]
    weights[3] = heavy
    axes = (a[:50], b[:50]) if kind is Grid else ()
    a, b = (own.ravel() for own in np.meshgrid(*axes, indexing="ij")) if axes else (a, b)
    lookups = (terms(2) if axes else terms(1, 1)).lookups()
    design = Scattered.of(lookups, (jnp.asarray(a), jnp.asarray(b)), list(map(jnp.asarray, axes)))
    assert type(design) is kind
    products = (DESIGN(a)[:, :, None] * DESIGN(b)[:, None]).reshape(n, -1)
    rows = products if axes else np.c_[DESIGN(a), DESIGN(b)]
    assert_reduces(jax.jit(kind.reduce)(design, response(y, weights)), rows, y, weights, 1e-8)
    root = np.random.default_rng(0).normal(size=(rows.shape[1], 3))
    close(design.values(jnp.asarray(root[:, 0])), rows @ root[:, 0], 1e-12)
    close(design.variance(jnp.asarray(root)), ((rows @ root) ** 2).sum(axis=1), 1e-12)


def solver_of(design, model, y, weights):
    rows = Rows(design, response(y, weights))
    solver = TermSolver.of(rows.reduce(), model, jnp.asarray(len(y), float), "float64")
    return solver.on_rows(rows, model)


def test_the_factorisation_and_the_modes_solve_the_normal_equations():
    x, y, weights = sample()
    solver, log_lam = solver_of(spans(x), terms(1), y, weights), jnp.log(1e-3)
    exact, modes = dense_fit(DESIGN(x), PENALTY, y, weights, 1e-3), solver.modes()
    for own in (solver, solver.at(log_lam, modes)):
        coef, root, summary, _, motion, _ = own.solve(log_lam)
        close(coef, exact.coef, 1e-11)
        close(weights * ((DESIGN(x) @ root) ** 2).sum(axis=1), exact.leverage, 1e-11)
        close([summary.df, summary.penalty], [exact.df, 1e-3 * coef @ PENALTY @ coef], 1e-11)
        close(motion[:, 0], jax.jacfwd(lambda at: solver.solve(at).coef)(log_lam), 1e-9)
        close(motion[:, 0], -1e-3 * root @ root.T @ PENALTY @ coef, 1e-9)
    close([own.leave_one_out(log_lam).sum() for own in (solver, modes)], [exact.loocv] * 2, 1e-10)


def test_the_expansion_is_right_to_second_order():
    (a, y, weights), b = sample(200), sample(200, seed=1)[0]
    model = terms(1, 1)
    design = Scattered.of(model.lookups(), (jnp.asarray(a), jnp.asarray(b)))
    solver, log_lam = solver_of(design, model, y, weights), jnp.array([-7.0, -2.0])
    expansion, step = Expansion.of(solver.system, log_lam), jnp.array([1e-3, -2e-3])
    near, centre, exact = expansion.summary(step), expansion.centre, solver.summary(log_lam + step)
    for name in ("rss", "penalty", "df", "log_det"):
        moved = [getattr(own, name) - getattr(centre, name) for own in (near, exact)]
        close(*moved, 1e-4)  # to first order it would be 1e-3


def test_the_kalman_smoother_equals_the_natural_spline():
    x, y, weights = sample(30)
    x = np.sort(x - x.min()) / np.ptp(x)
    basis, penalty = natural_basis(x)
    exact = dense_fit(basis(x), penalty, y, weights, 1e-4)
    smoother = Smoother.of(*map(jnp.asarray, (np.diff(x, append=1), y, weights)), "float64")
    cubics, summary = smoother.solve(jnp.log(1e-4))
    leave_one_out = smoother.leave_one_out(jnp.log(1e-4)).sum()
    close(cubics[:, :2].T, [basis(x, deriv) @ exact.coef for deriv in (0, 1)], 1e-8)
    close([summary.df, leave_one_out], [exact.df, exact.loocv], 1e-8)
    close(smoother.smooth_with_leverage(jnp.log(1e-4))[1], exact.leverage, 1e-8)


def test_the_band_solver_fits_each_lane():
    (x, y, weights), (smooth,) = sample(200), terms(1).smooths
    band = Band.of(smooth.lookup, jnp.asarray(x), CUBIC.for_fit(smooth.basis)[0])
    lanes = jnp.c_[y, x], jnp.c_[weights, weights**2]
    exact = dense_fit(DESIGN(x), PENALTY, x, weights**2, 0.01)
    close(band.solve(*lanes, jnp.asarray(0.1))[:, 1], exact.coef, 1e-10)
    close(band.df(lanes[1], jnp.asarray(0.1))[1], exact.df, 1e-10)


@pytest.mark.parametrize("ends", ["natural", "not-a-knot"])
def test_the_curvatures_of_an_interpolant(ends):
    x, y, _ = sample(20)
    x = np.cumsum(0.1 + x)
    gaps, secants = (jnp.pad(own, (0, 1)) for own in (np.diff(x), np.diff(y) / np.diff(x)))
    found = curvatures(gaps, secants, jnp.int32(19), ends, jnp.zeros(2))
    close(found, CubicSpline(x, y, bc_type=ends)(x, 2), 1e-13)


def test_a_fixed_point_and_its_derivative():
    def heron(now, square):
        root = (now.point + square / now.point) / 2
        return root, None, abs(root - now.point), root

    def root(square):
        start = Iteration(jnp.ones(()), None, jnp.zeros(()))
        return fixed_point(heron, Tolerance(2.0**-52, 0.75), start, square).result

    close(jax.value_and_grad(root)(9.0), [3, 1 / 6], 1e-12)
