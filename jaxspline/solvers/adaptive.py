"""A penalty whose weight varies along x, learned from the data."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.solvers import dense
from jaxspline.solvers.local_fits import RowStream
from jaxspline.solvers.on_basis import BasisSolver
from jaxspline.solvers.penalized import System
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, root

# Rounds with one lam for all rows, then with local ones.
GLOBAL_ROUNDS, LOCAL_ROUNDS = 5, 22
# A row's lam is set by its neighbours, within about this many degrees of freedom.
WINDOW = 2.0


class Graded(NamedTuple):
    """A row for each B-spline coefficient of a derivative, scaled to length one.

    Unlike the integral, this stays well scaled where knots meet. Polynomials are still free.
    """

    order: int

    def rows(self, basis: Basis) -> Array:
        """Their sum of squares is close to the integral of the squared derivative."""
        knots = frozen(basis.offsets)
        lower = basis._replace(offsets=(knots - knots[0]) / (knots[-1] - knots[0]))
        rows = jnp.eye(basis.size, dtype=knots.dtype)
        for _ in range(self.order):
            lower, rows = jax.vmap(lower._differentiate, 1, (None, 1))(rows)
        ends = jnp.pad(lower.offsets, lower.degree, mode="edge")
        return root(ends[lower.degree + 1 :] - ends[: len(rows)])[:, None] * rows

    def for_fit(self, basis: Basis) -> tuple[Array, Array]:
        rows = self.rows(basis)
        unit_rows = divide(rows, abs(rows).max(axis=1, keepdims=True))
        return unit_rows, frozen(basis._power_coefficients(self.order))


class Estimate(NamedTuple):
    coef: Array
    covariance_root: Array
    df: Array
    rss: Array


def adapt(basis: Basis, data: RowStream, n: Array, orders: list[int]) -> Estimate:
    """A fit for each of these rising orders of derivative. They are constants to derivatives."""
    solver = frozen(BasisSolver.of(basis, Graded(orders[-1]), data, n))
    system, size = solver.system, basis.size
    # The highest order's null space has columns of its own, and holds those of the others.
    power = jnp.arange(size) - len(system.penalty)

    def in_columns(order: int) -> Array:
        rows = jnp.pad(Graded(order).rows(basis), ((0, order), (0, 0)))
        return jnp.where(((power >= 0) & (power < order))[None], 0, matmul(rows, system.to_coef))

    # Whatever neither data nor penalty can hold is held at zero.
    held = jnp.concatenate([jnp.diagonal(system.penalty_rows[-len(system.penalty) :]), system.idle])
    stacked = jnp.concatenate([system.design, jnp.diag(held)])
    triangle = dense.upper_triangle(jnp.c_[stacked, jnp.pad(system.response, (0, size))])
    system = system._replace(
        design=triangle[:-1, :-1],
        response=triangle[:-1, -1],
        unexplained=system.unexplained + triangle[-1, -1] ** 2 + solver.sizes.rounding,
    )
    penalties = jnp.stack([in_columns(order) for order in orders])
    sizes = [jnp.pad(abs(Graded(order).rows(basis)).max(axis=1), (0, order)) for order in orders]
    free = jnp.minimum(jnp.array(orders, n.dtype), system.least_df)
    return lax.map(lambda own: _balance(system, *own), (penalties, jnp.stack(sizes), free))


def _balance(system: System, rows: Array, sizes: Array, free: Array) -> Estimate:
    """Find the local lam that balance each stretch's roughness against its degrees of freedom.

    That balance is where REML is stationary, and the update is Fellner and Schall's.
    """
    used, count, tiny = sizes > 0, len(rows), epsilon(rows)
    rows, logs = divide(rows, sizes[:, None]), 2 * jnp.log(jnp.where(used, sizes, 1))

    def update(state: Any, is_local: Array) -> tuple[Any, None]:
        log_lams = state[0]
        scaled = jnp.exp((system.log_weight + log_lams) / 2)[:, None] * rows
        q, triangle = dense.orthogonalise(jnp.concatenate([scaled, system.design]))
        whitened = matmul(system.response, q[count:])
        rss = system.unexplained + ((system.response - matmul(q[count:], whitened)) ** 2).sum()
        df = jnp.where(used, jnp.maximum(1 - (q[:count] ** 2).sum(axis=1), tiny), 0)
        noise = rss / jnp.maximum(system.n - free - df.sum(), 0.5)
        energy = matmul(q[:count], whitened) ** 2 / noise
        place = jnp.where(is_local, jnp.cumsum(df) - df / 2, 0).astype(jnp.float32) / WINDOW
        window = jnp.exp(-((place[:, None] - place[None, :]) ** 2) / 2).astype(df.dtype)
        ratio = matmul(window, df) / (matmul(window, energy) + tiny**2)
        step = jnp.clip(1.4 * jnp.log(ratio), -5, 5)  # the plain update is slow to settle
        log_lams = jnp.clip(log_lams + step, math.log(tiny), -2 * math.log(tiny))
        return (log_lams, triangle, whitened, free + df.sum(), rss), None

    # Start where a part of the spans' freedom is left, evenly in x.
    start = logs - logs.sum() / used.sum(dtype=logs.dtype) + 2 * free
    state = (start, system.design, system.response, free, system.unexplained)
    rounds = jnp.arange(GLOBAL_ROUNDS + LOCAL_ROUNDS) >= GLOBAL_ROUNDS
    _, triangle, whitened, df, rss = lax.scan(update, state, rounds)[0]
    covariance_root = matmul(system.to_coef, dense.invert_triangle(triangle))
    return Estimate(matmul(covariance_root, whitened), covariance_root, df, rss)
