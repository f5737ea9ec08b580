"""A penalty whose weight varies along x, learned from the data."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.solvers.triangle import Triangle
from jaxspline.support import dense
from jaxspline.support.arrays import epsilon, log_geometric_mean, matmul, safe_divide, safe_sqrt
from jaxspline.support.types import PyTree
from jaxspline.terms.smooth import dead_functions, penalized_functions

# Rounds with one lam for all rows, then with local ones.
GLOBAL_ROUNDS, LOCAL_ROUNDS = 5, 22
# A row's lam is set by its neighbours, within about this many degrees of freedom.
WINDOW = 2.0


def _derivative_rows(basis: Basis, order: int) -> Array:
    """A row for each B-spline coefficient of a derivative, padded with zeros to the basis's size.

    Their sum of squares is close to the integral of the squared derivative. Unlike that, each row
    can be scaled to length one where knots meet.
    """
    lower, rows = basis, jnp.eye(basis.size)
    for _ in range(order):
        lower, rows = jax.vmap(lower._differentiate, 1, (None, 1))(rows)
    ends = jnp.pad(lower.offsets, lower.degree, mode="edge")
    rows *= safe_sqrt(ends[lower.degree + 1 :] - ends[: len(rows)])[:, None]
    return jnp.pad(rows, ((0, order), (0, 0)))


class Estimate(NamedTuple):
    coef: Array
    covariance_root: Array
    df: Array
    rss: Array


class _Problem(NamedTuple):
    """A triangle whose unknowns are the free polynomials, then the other functions."""

    design: Array
    response: Array
    unexplained: Array
    # The coefficients of each unknown.
    columns: Array
    n: Array
    log_weight: Array


def adapt(basis: Basis, triangle: Triangle, n: Array, orders: list[int]) -> Estimate:
    """A fit for each of these rising orders of derivative, on knots from 0 to 1."""
    rough = jnp.stack([_derivative_rows(basis, order) for order in orders])
    # The highest order's null space has columns of its own, and holds those of the others.
    dead, size, place = dead_functions(rough[0]), basis.size, jnp.arange(basis.size)
    kept = penalized_functions(dead, orders[-1])
    columns = jnp.c_[basis._power_coefficients(orders[-1]), kept]
    is_free = place[None, None, :] < jnp.array(orders)[:, None, None]
    penalties = jnp.where(is_free, 0, matmul(rough, columns[None]))

    # Whatever neither data nor penalty can hold is held at zero.
    aliased = jnp.arange(orders[-1], dtype=float) >= triangle.rank
    held = jnp.diag(jnp.r_[aliased.astype(float), matmul(dead.astype(float), kept)])
    rows = jnp.c_[matmul(triangle.factor, columns), triangle.response]
    whole = dense.upper_triangle(jnp.concatenate([rows, jnp.pad(held, ((0, 0), (0, 1)))]))
    log_weight = log_geometric_mean((triangle.factor**2).sum(axis=1))
    unexplained = triangle.unexplained + whole[size, size] ** 2
    problem = _Problem(whole[:-1, :-1], whole[:-1, -1], unexplained, columns, n, log_weight)
    free = jnp.minimum(jnp.array(orders, float), triangle.rank)
    return lax.map(lambda own: _balance(problem, *own), (penalties, abs(rough).max(axis=2), free))


def _balance(problem: _Problem, rows: Array, sizes: Array, free: Array) -> Estimate:
    """Find the local lam that balance each stretch's roughness against its degrees of freedom.

    That balance is where REML is stationary, and the update is Fellner and Schall's
    (Wood and Fasiolo 2017).
    """
    used, count, tiny = sizes > 0, len(rows), epsilon(rows)
    rows, logs = safe_divide(rows, sizes[:, None]), 2 * jnp.log(jnp.where(used, sizes, 1))

    def update(state: PyTree, is_local: Array) -> tuple[PyTree, None]:
        log_lams = state[0]
        scaled = jnp.exp((problem.log_weight + log_lams) / 2)[:, None] * rows
        q, triangle = dense.orthogonalise(jnp.concatenate([scaled, problem.design]))
        whitened = matmul(problem.response, q[count:])
        rss = problem.unexplained + ((problem.response - matmul(q[count:], whitened)) ** 2).sum()
        df = jnp.where(used, jnp.maximum(1 - (q[:count] ** 2).sum(axis=1), tiny), 0)
        noise = rss / jnp.maximum(problem.n - free - df.sum(), 0.5)
        energy = matmul(q[:count], whitened) ** 2 / noise
        place = jnp.where(is_local, jnp.cumsum(df) - df / 2, 0).astype(jnp.float32) / WINDOW
        window = jnp.exp(-((place[:, None] - place[None, :]) ** 2) / 2).astype(df.dtype)
        ratio = matmul(window, df) / (matmul(window, energy) + tiny**2)
        step = jnp.clip(1.4 * jnp.log(ratio), -5, 5)  # the plain update is slow to settle
        log_lams = jnp.clip(log_lams + step, math.log(tiny), -2 * math.log(tiny))
        return (log_lams, triangle, whitened, free + df.sum(), rss), None

    # Start where a part of the spans' freedom is left, evenly in x.
    start = logs - logs.sum() / used.sum(dtype=logs.dtype) + 2 * free
    state = (start, problem.design, problem.response, free, problem.unexplained)
    rounds = jnp.arange(GLOBAL_ROUNDS + LOCAL_ROUNDS) >= GLOBAL_ROUNDS
    _, triangle, whitened, df, rss = lax.scan(update, state, rounds)[0]
    covariance_root = matmul(problem.columns, dense.invert_triangle(triangle))
    return Estimate(matmul(covariance_root, whitened), covariance_root, df, rss)
