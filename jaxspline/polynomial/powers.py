"""Polynomials as coefficients of rising powers, on the last axis."""

import math
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxspline.polynomial.sums import map_chunks, power_columns
from jaxspline.support.arrays import stored, take
from jaxspline.support.types import EitherArray, Numbers


def along_last(values: Numbers | Sequence[float], like: Array) -> Array:
    """Constants laid along the last axis of `like`, in its dtype."""
    return jnp.asarray(values, like.dtype).reshape((1,) * (like.ndim - 1) + (-1,))


def pad_last(coef: Array, before: int, after: int) -> Array:
    return jnp.pad(coef, [(0, 0)] * (coef.ndim - 1) + [(before, after)])


def horner(coef: Array, t: Array) -> Array:
    value = coef[..., -1] + jnp.zeros_like(t)
    for power in reversed(range(coef.shape[-1] - 1)):
        value = value * t + coef[..., power]
    return value


def differentiate(coef: Array, order: int, scale: Array | None = None) -> Array:
    """The derivative in t, or in x = scale * t."""
    if order >= coef.shape[-1]:
        return jnp.zeros_like(coef[..., :1])
    factors = [math.perm(power, order) for power in range(order, coef.shape[-1])]
    coef = coef[..., order:] * along_last(factors, coef) if order else coef
    return coef if scale is None else per_unit(coef, scale[..., None], order)


def taylor(coef: Array, t: Array) -> Array:
    """The same polynomials in powers of the distance from the points t."""
    orders = range(coef.shape[-1])
    return jnp.stack([horner(differentiate(coef, k), t) / math.factorial(k) for k in orders], -1)


def in_units_of_x(coef: EitherArray, scale: EitherArray, xp: ModuleType = jnp) -> EitherArray:
    """From powers of t to powers of x = scale * t, which float32 may be unable to hold."""
    return xp.stack([per_unit(coef[..., k], scale, k) for k in range(coef.shape[-1])], axis=-1)


def per_unit(values: Array, scale: Array, order: int) -> Array:
    """`values / scale**order`, without a power that overflows when the quotient does not."""
    return values * (1 / scale) ** (order // 2) * (1 / scale) ** (order - order // 2)


def integrate(coef: Array) -> Array:
    """The antiderivative in t that is zero at t = 0."""
    return pad_last(coef / along_last(np.arange(1, coef.shape[-1] + 1), coef), 1, 0)


def gauss_rule(count: int, like: Array) -> tuple[Array, Array]:
    """Nodes and weights on [-1, 1], exact for the square of a polynomial with `count` terms."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return jnp.asarray(nodes, like.dtype), jnp.asarray(weights, like.dtype)


@jax.custom_jvp
def horner_by_piece(coef: Array, piece: Array, t: Array) -> Array:
    """Evaluate row `piece` of the table `coef` at `t`, for each point."""
    value = take(coef[:, -1], piece)
    for power in reversed(range(coef.shape[-1] - 1)):  # gathers from columns vectorise
        value = value * t + take(coef[:, power], piece)
    return value


def _horner_by_piece_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (coef, piece, t), (d_coef, _, d_t) = primals, tangents
    t = stored(t)

    # Transposed, this is a chunked sum per piece: several times faster than autodiff's scatter.
    def change(piece: Array, t: Array) -> Array:
        powers = power_columns(t, range(coef.shape[-1]))
        return (take(d_coef, piece) * powers).sum(-1)

    terms = []
    if not isinstance(d_coef, SymbolicZero):
        terms.append(map_chunks(change, piece, t))
    if not isinstance(d_t, SymbolicZero):
        terms.append(horner_by_piece(differentiate(coef, 1), piece, t) * d_t)
    return stored(horner_by_piece(coef, piece, t)), sum(terms[1:], terms[0])


horner_by_piece.defjvp(_horner_by_piece_jvp, symbolic_zeros=True)
