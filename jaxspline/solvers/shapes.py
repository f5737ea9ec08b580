"""The best curve of a given shape, from the best curve of any shape.

The objective is a quadratic about its minimum, with the posterior covariance as its inverse. So
the answer is the nearest point, in that measure, whose B-spline coefficients have the shape.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Basis
from jaxspline.solvers import dense
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, variation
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


def _steps(basis: Basis) -> Array:
    """Between the x that the coefficients stand for."""
    return jnp.diff(basis._power_coefficients(2)[:, 1])


def _constraints(basis: Basis, order: int) -> Array:
    identity = jnp.eye(basis.size, dtype=basis.offsets.dtype)
    if not order:
        return jax.vmap(lambda coef: basis._in_bsplines(coef)[1], out_axes=1)(identity)
    rises = jnp.diff(identity, axis=0)
    return rises if order == 1 else jnp.diff(divide(rises, _steps(basis)[:, None]), axis=0)


def _mend(basis: Basis, order: int, lack: Array) -> Array:
    """A change of the size of rounding error that makes up what the constraints lack."""
    if not order:
        return jnp.full(basis.size, lack.max())
    rises = lack if order == 1 else _steps(basis) * jnp.pad(jnp.cumsum(lack), (1, 0))
    return jnp.pad(jnp.cumsum(rises), (1, 0))


def impose(basis: Basis, shape: str, coef: Array, covariance_root: Array) -> Shaped:
    order, sign = SHAPES[shape]
    rows, tiny = sign * _constraints(basis, order), epsilon(coef)
    if not len(rows):
        return Shaped(coef, covariance_root, jnp.asarray(True))
    effects = matmul(rows, covariance_root)
    # A row that cancels, as that for curvature does on a line, must not be scaled up to size one.
    uncancelled = abs(matmul(abs(rows), abs(covariance_root))).max(axis=1)
    scale = frozen(divide(1.0, jnp.linalg.norm(frozen(effects), axis=1) + tiny**0.5 * uncancelled))
    effects, margins = effects * scale[:, None], matmul(rows, coef) * scale
    allowance = 4 * tiny * matmul(abs(rows), abs(coef)) * scale
    binding, converged = _find_binding(*frozen((effects, margins + allowance)))

    effects, margins = jnp.where(binding[:, None], effects, 0), jnp.where(binding, margins, 0)
    whitener = _whitener(effects, binding)
    whitened = matmul(whitener.T, effects)
    change = matmul(whitened, whitened.T)
    whitener = matmul(whitener, dense.near_identity(variation(change))[0])
    whitened, move = matmul(whitener.T, effects), jnp.zeros_like(covariance_root[0])
    for _ in range(3):  # each pass takes up most of what the ridge left
        move -= matmul(matmul(margins + matmul(effects, move), whitener), whitened)
    coef += matmul(covariance_root, move)
    coef += sign * frozen(_mend(basis, order, jnp.maximum(-matmul(rows, coef), 0)))
    held = matmul(matmul(covariance_root, whitened.T), whitened)
    return Shaped(coef, covariance_root - held, converged)


def _whitener(effects: Array, binding: Array) -> Array:
    """For the binding rows' Gram matrix, with a ridge since they may depend on each other."""
    ridge = jnp.where(binding, 4 * epsilon(effects) ** 0.5, 1).astype(effects.dtype)
    stacked = jnp.concatenate([jnp.where(binding[None, :], effects.T, 0), jnp.diag(ridge)])
    return dense.invert_triangle(dense.upper_triangle(stacked))


def _find_binding(effects: Array, margins: Array) -> tuple[Array, Array]:
    """The constraints that bind at the shortest u with `margins + effects @ u >= 0`.

    This is Lawson and Hanson's method on the multipliers, but it takes on several at a time.
    """

    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        binding, forces, _, count = state
        whitener = _whitener(effects, binding)
        whitened = -matmul(jnp.where(binding, margins, 0), whitener)
        wanted = matmul(whitener, whitened)
        move = matmul(whitened, matmul(whitener.T, jnp.where(binding[:, None], effects, 0)))
        noise = 4 * epsilon(move) * matmul(abs(effects), abs(move))
        slack = jnp.where(binding, 0, margins + matmul(effects, move) + noise)
        neighbours = jnp.pad(slack, 1)
        broken = (slack < 0) & (slack <= neighbours[:-2]) & (slack <= neighbours[2:])

        pulling = binding & (wanted <= 0)
        room = jnp.where(pulling, divide(forces, forces - wanted), 1)
        forces += room.min() * (wanted - forces)
        following = jnp.where(
            pulling.any(), binding & ~(pulling & (room <= room.min())), binding | broken
        )
        return following, jnp.where(following, forces, 0), (following == binding).all(), count + 1

    def unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
        return ~state[2] & (state[3] < 10 * margins.size + 20)

    start = (margins < 0, jnp.zeros_like(margins), jnp.asarray(False), jnp.int32(0))
    binding, _, converged, _ = lax.while_loop(unfinished, improve, varying_like(start, effects))
    return binding, converged
