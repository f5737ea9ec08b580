"""The best curve of a given shape, by least squares with bounds.

B-spline coefficients have the shape exactly when they are a nonnegative mix of some simple ones,
plus whatever is free: steps and a constant for an increasing curve, ramps and a line for a convex.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.solvers import dense
from jaxspline.solvers.penalized import System
from jaxspline.support.arrays import divide, einsum, epsilon, frozen, matmul, variation, with_value
from jaxspline.support.devices import varying_like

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


def impose(
    basis: Basis, shape: str, system: System, penalty: Array, log_lam: Array, level: Array
) -> Shaped:
    """`penalty` is the root of the system's, on the basis's own coefficients."""
    order, sign = SHAPES[shape]
    mix, digits = sign * _generators(basis, order), -math.log(epsilon(log_lam))
    level = level * float(not order)  # the other shapes do not depend on it
    response = system.response + level * system.triangle.sum(axis=1)
    # The null space has no columns of its own here, so rounding limits lam at both ends.
    underdetermined = system.deficient | (system.rank < basis.size)
    floor = system.log_balance - jnp.where(underdetermined, 0.9, 2) * digits
    ceiling = system.log_balance + 1.4 * digits
    log_lam = jnp.where(log_lam < floor, floor, jnp.where(log_lam > ceiling, ceiling, log_lam))
    stiff = jnp.exp(log_lam / 2) * matmul(penalty, mix)
    free = jnp.arange(basis.size) < min(order, system.idle.size)
    stiff = jnp.where(free[None, :], 0, stiff)

    data = jnp.concatenate([matmul(system.triangle, mix), response[:, None]], axis=1)
    # With too few distinct x for the null space, the least slopes are taken.
    tiny = jnp.where(system.idle.any(), jnp.exp((system.log_weight - 0.75 * digits) / 2), 0)
    least = tiny * jnp.diff(mix, axis=0)
    rough = dense.upper_triangle(jnp.concatenate([stiff, least, 0 * mix]))
    rows = frozen(jnp.concatenate([data, jnp.pad(rough, ((0, 0), (0, 1)))]))
    rows = rows[jnp.argsort(-abs(rows[:, :-1]).max(axis=1))]  # light rows stay exact only if last
    amounts, whitener, converged = _bounded_least_squares(rows, order)

    # On this face the problem is unconstrained, and its normal equations give the derivatives.
    directions = jnp.concatenate([whitener, amounts[:, None]], axis=1)
    coef, bends = matmul(mix, directions), matmul(stiff, directions)
    local = system.live.combine(coef).at[:, 0, -1].add(-system.mean_y - level)
    form = einsum("pai,pab,pbj->ij", local, system.sums.gram, local) + matmul(bends.T, bends)
    slope = variation(einsum("pa,pai->i", system.sums.cross, local) - form[-1])[:-1]
    root = dense.near_identity(variation(form[:-1, :-1]))[0]
    root, step = matmul(coef[:, :-1], root), matmul(slope, root)
    coef = coef[:, -1] + matmul(root, step)
    if order == 1:  # in spite of rounding
        coef = with_value(sign * lax.cummax(sign * frozen(coef)), coef)
    return Shaped(coef - level, root, converged)


class _Face(NamedTuple):
    """The columns in use, and a feasible point that uses no others."""

    used: Array
    amounts: Array
    whitener: Array
    done: Array
    steps: Array


def _bounded_least_squares(rows: Array, free: int) -> tuple[Array, Array, Array]:
    """Minimise `|rows @ (amounts, -1)|` with all amounts but the first `free` nonnegative.

    This is Lawson and Hanson's method, but it takes on several columns at a time.
    """
    size = rows.shape[1] - 1
    index, identity = jnp.arange(size), jnp.eye(size, dtype=rows.dtype)

    def improve(face: _Face) -> _Face:
        order = jnp.argsort(~face.used, stable=True)
        back, leading = jnp.argsort(order), face.used[order]
        triangle = dense.upper_triangle(rows[:, jnp.append(order, size)])[:size]
        block = leading[:, None] & leading[None, :]
        whitener = dense.invert_triangle(jnp.where(block, triangle[:, :-1], identity))
        whitener = jnp.where(block, whitener, 0)[back]
        wanted = matmul(whitener, triangle[:, -1])
        # How much each other column would take off the residual's length.
        rest = jnp.where(leading[:, None], 0, triangle)
        gain = divide(matmul(rest[:, -1], rest[:, :-1]), jnp.linalg.norm(rest[:, :-1], axis=0))
        gain = gain[back]
        # Rounding could otherwise take a column on and off for ever.
        patience = 4 * jnp.exp2(face.steps / (size / 4 + 4))
        worthwhile = gain > patience * epsilon(gain) * jnp.linalg.norm(rows[:, -1])
        neighbours = jnp.pad(gain, 1)
        joining = worthwhile & (gain >= neighbours[:-2]) & (gain > neighbours[2:])

        blocked = face.used & (index >= free) & (wanted <= 0)
        room = jnp.where(blocked, divide(face.amounts, face.amounts - wanted), 1)
        amounts = jnp.where(
            blocked.any(), face.amounts + room.min() * (wanted - face.amounts), wanted
        )
        leaving = blocked & (room <= room.min())
        used = jnp.where(blocked.any(), face.used & ~leaving, face.used | joining)
        return _Face(
            used, jnp.where(used, amounts, 0), whitener, (used == face.used).all(), face.steps + 1
        )

    def unfinished(face: _Face) -> Array:
        return ~face.done & (face.steps < -math.log2(epsilon(rows)) / 2 * (size / 4 + 4))

    zeros = jnp.zeros_like(identity[0])
    start = _Face(jnp.ones(size, bool), zeros, identity, jnp.asarray(False), zeros[0])
    face = lax.while_loop(unfinished, improve, varying_like(start, rows))
    return face.amounts, face.whitener, face.done
