"""The best curve of a given shape, by least squares with bounds.

B-spline coefficients have the shape exactly when they are a nonnegative mix of some simple ones,
plus whatever is free: steps and a constant for an increasing curve, ramps and a line for a convex.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.solvers.derivatives import minimum
from jaxspline.solvers.terms import TermSolver
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, safe_divide, with_value
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON
from jaxspline.terms.smooth import Smooth

# The derivative that keeps one sign, and that sign.
SHAPES = {
    "nonnegative": (0, 1),
    "increasing": (1, 1),
    "decreasing": (1, -1),
    "convex": (2, 1),
    "concave": (2, -1),
}
MAX_SIZE = 512


class Shaped(NamedTuple):
    coef: Array
    # Of the covariance, if the constraints that bind were known to.
    covariance_root: Array
    rss: Array
    df: Array
    converged: Array


def can_take(basis: Basis, shape: str) -> Array:
    """False if a function is zero everywhere, or a curve that is to be convex can jump."""
    if not SHAPES[shape][0]:
        return jnp.asarray(True)
    knots = basis.offsets
    run = basis.degree + 2 - (SHAPES[shape][0] - 1)
    crowded = (knots[run - 1 :] == knots[: max(knots.size - run + 1, 0)]).any()
    return ~crowded & (knots[1] > knots[0]) & (knots[-1] > knots[-2])


def _generators(basis: Basis, order: int) -> Array:
    """The simple coefficients, in columns, with the `order` free ones first."""
    identity = jnp.eye(basis.size, dtype=basis.offsets.dtype)
    if order == 1:
        return jnp.tril(jnp.ones_like(identity))
    if order == 2:
        x = basis._power_coefficients(2)[:, 1:]
        return jnp.concatenate([x**0, x, jnp.tril(x - x.T)[:, 1:-1]], axis=1)
    rows = jax.vmap(lambda coef: basis._in_bsplines(coef)[1], out_axes=1)(identity)
    if len(rows) == basis.size:
        return identity
    # In a natural spline the second B-spline from each end is a mean of its neighbours.
    return dense.inverse(jnp.concatenate([rows[:1], rows[2:-2], rows[-1:]]))


def holds(basis: Basis, shape: str, coef: Array, level: Array) -> Array:
    """Whether the curve with these coefficients, on this level, has the shape already."""
    order, sign = SHAPES[shape]
    amounts = matmul(
        dense.inverse(sign * _generators(basis, order)), coef + level * float(not order)
    )
    return (amounts[order:] >= 0).all()


def impose(smooth: Smooth, shape: str, solver: TermSolver, log_lam: Array, level: Array) -> Shaped:
    """The best curve of this shape, given the level that was taken off y."""
    (order, sign), basis, system = SHAPES[shape], smooth.basis, solver.system
    mix, triangle, digits = sign * _generators(basis, order), solver.triangle, -math.log(EPSILON)
    level = level * float(not order)  # the other shapes do not depend on it
    # The null space has no columns of its own here, so rounding limits lam at both ends.
    underdetermined = (triangle.rank < basis.size) | basis.periodic
    floor = system.log_balance[0] - jnp.where(underdetermined, 0.9, 2) * digits
    ceiling = system.log_balance[0] + 1.4 * digits
    log_lam = jnp.where(log_lam < floor, floor, jnp.where(log_lam > ceiling, ceiling, log_lam))
    rough = smooth.penalty.for_fit(basis, smooth.lookup)[0]
    stiff = matmul(rough, mix)
    # What the penalty leaves free must cost nothing, however narrow the spans.
    cancelled = abs(stiff) <= 64 * EPSILON * matmul(abs(rough), abs(mix))
    free = jnp.arange(basis.size) < min(order, smooth.free)
    stiff = with_value(jnp.where(cancelled, 0, stiff), stiff)
    stiff = jnp.where(free[None, :], 0, jnp.exp(log_lam / 2) * stiff)

    response = triangle.response + level * triangle.factor.sum(axis=1)
    # With too few distinct x for the null space, the least slopes are taken.
    tiny = jnp.where(system.aliased.any(), jnp.exp((system.log_weight - 0.75 * digits) / 2), 0)
    rough = dense.gram_schmidt(jnp.concatenate([stiff, tiny * jnp.diff(mix, axis=0)]))[1]
    rows = jnp.block([[matmul(triangle.factor, mix), response[:, None]], [rough, 0 * rough[:, :1]]])
    amounts, whitener, converged = _bounded_least_squares(stop_gradient(rows), order)

    # On this face the problem is unconstrained, so the usual rule gives the derivatives.
    assert solver.change
    directions = jnp.c_[whitener, amounts]
    coef, bends = matmul(mix, directions).at[:, -1].add(-level), matmul(stiff, directions)
    found = minimum(triangle, solver.change, coef, matmul(bends.T, bends))
    best = matmul(coef, found.step)
    if order == 1:  # in spite of rounding
        best = with_value(sign * lax.cummax(sign * stop_gradient(best)), best)
    return Shaped(best, matmul(coef[:, :-1], found.root), found.rss, found.df, converged)


class _Face(NamedTuple):
    """The columns in use, and a feasible point that uses no others."""

    used: Array
    amounts: Array
    whitener: Array
    done: Array
    steps: Array


def _bounded_least_squares(rows: Array, free: int) -> tuple[Array, Array, Array]:
    """Minimise `|rows @ (amounts, -1)|` with all amounts but the first `free` nonnegative.

    This is the active-set method of Lawson and Hanson (1974, chapter 23),
    but it takes on several columns at a time.
    """
    size = rows.shape[1] - 1
    index, identity = jnp.arange(size), jnp.eye(size, dtype=rows.dtype)

    def improve(face: _Face) -> _Face:
        order = jnp.argsort(~face.used, stable=True)
        back, leading = jnp.argsort(order), face.used[order]
        triangle = dense.gram_schmidt(rows[:, jnp.append(order, size)])[1][:size]
        block = leading[:, None] & leading[None, :]
        whitener = dense.invert_triangle(jnp.where(block, triangle[:, :-1], identity))
        whitener = jnp.where(block, whitener, 0)[back]
        wanted = matmul(whitener, triangle[:, -1])
        # How much each other column would take off the residual's length.
        rest = jnp.where(leading[:, None], 0, triangle)
        gain = safe_divide(matmul(rest[:, -1], rest[:, :-1]), jnp.linalg.norm(rest[:, :-1], axis=0))
        gain = gain[back]
        # Rounding could otherwise take a column on and off for ever.
        patience = 4 * jnp.exp2(face.steps / (size / 4 + 4))
        worthwhile = gain > patience * EPSILON * jnp.linalg.norm(rows[:, -1])
        neighbours = jnp.pad(gain, 1)
        joining = worthwhile & (gain >= neighbours[:-2]) & (gain > neighbours[2:])

        blocked = face.used & (index >= free) & (wanted <= 0)
        room = jnp.where(blocked, safe_divide(face.amounts, face.amounts - wanted), 1)
        amounts = jnp.where(
            blocked.any(), face.amounts + room.min() * (wanted - face.amounts), wanted
        )
        leaving = blocked & (room <= room.min())
        used = jnp.where(blocked.any(), face.used & ~leaving, face.used | joining)
        return _Face(
            used, jnp.where(used, amounts, 0), whitener, (used == face.used).all(), face.steps + 1
        )

    def unfinished(face: _Face) -> Array:
        return ~face.done & (face.steps < -math.log2(EPSILON) / 2 * (size / 4 + 4))

    zeros = jnp.zeros_like(identity[0])
    start = _Face(jnp.ones(size, bool), zeros, identity, jnp.asarray(False), zeros[0])
    face = lax.while_loop(unfinished, improve, varying_like(start, rows))
    return face.amounts, face.whitener, face.done
