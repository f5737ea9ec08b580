"""A penalty whose weight varies along x, learned from the data."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.solvers import dense
from jaxspline.solvers.on_basis import BasisSolver, Layout
from jaxspline.solvers.penalized import Solution, solve
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, root

# Rounds with one lam for all rows, then with local ones.
GLOBAL_ROUNDS, LOCAL_ROUNDS = 5, 12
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


def adapt(layout: Layout, basis: Basis, order: int, n: Array) -> Solution:
    """The fit whose local lam each balance a stretch's roughness against its degrees of freedom.

    That balance is where REML is stationary, and the update is Fellner and Schall's. Derivatives
    hold the lam fixed.
    """
    solver = BasisSolver.on(layout, basis, Graded(order), n)
    system, rounding = frozen((solver.system, solver.sizes.rounding))
    sizes = abs(Graded(order).rows(basis)).max(axis=1)
    used, count = sizes > 0, len(sizes)
    logs = 2 * jnp.log(jnp.where(used, sizes, 1))
    others = jnp.concatenate([system.penalty_rows[count:], jnp.zeros_like(system.penalty[:order])])
    fixed = jnp.concatenate([system.design, jnp.pad(others, ((0, 0), (0, order)))])
    fixed = fixed.at[-order:, -order:].set(jnp.diag(system.idle))
    fixed = dense.upper_triangle(jnp.c_[fixed, jnp.pad(system.response, (0, len(others)))])
    rows = jnp.pad(system.penalty_rows[:count], ((0, 0), (0, order + 1)))
    reach = -math.log(epsilon(n))

    def update(turn: Array, log_lams: Array) -> Array:
        scaled = jnp.exp((system.log_balance + log_lams) / 2)[:, None] * rows
        q = dense.orthogonalise(jnp.concatenate([scaled, fixed[:-1]])[:, :-1])[0]
        whitened = matmul(fixed[:-1, -1], q[count:])
        misfit = ((fixed[:-1, -1] - matmul(q[count:], whitened)) ** 2).sum() + fixed[-1, -1] ** 2
        df = jnp.where(used, jnp.maximum(1 - (q[:count] ** 2).sum(axis=1), epsilon(n)), 0)
        noise = (system.unexplained + misfit + rounding) / jnp.maximum(n - order - df.sum(), 0.5)
        energy = matmul(q[:count], whitened) ** 2 / noise
        place = jnp.where(turn < GLOBAL_ROUNDS, 0, jnp.cumsum(df) - df / 2) / WINDOW
        window = jnp.exp(-((place[:, None] - place[None, :]) ** 2) / 2)
        ratio = matmul(window, df) / (matmul(window, energy) + epsilon(n) ** 2)
        step = jnp.clip(1.4 * jnp.log(ratio), -5, 5)  # the plain update is slow to settle
        return jnp.clip(log_lams + step, -reach, 2 * reach)

    # Start where about half of the spans' freedom is left, evenly in x.
    start = logs - jnp.where(used, logs, 0).sum() / used.sum(dtype=logs.dtype) + 2 * order
    log_lams = lax.fori_loop(0, GLOBAL_ROUNDS + LOCAL_ROUNDS, update, start)
    return solve(solver.system.reweighted(jnp.exp(log_lams / 2)), system.log_balance)
