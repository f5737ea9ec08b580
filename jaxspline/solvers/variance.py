"""The posterior variance of a curve on a basis."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.polynomial.powers import horner, horner_by_piece
from jaxspline.support.arrays import einsum, safe_divide, take, variation, with_derivatives


def variance_at(curves: Array, piece: Array, t: Array) -> Array:
    """The variance at some points of a sum of independent random curves.

    It is a sum of squared polynomials on each piece, so it cannot cancel or turn negative.

    Args:
        curves: their standard deviations as polynomials, of shape (pieces, powers, curves).
    """
    roots = take(_gram_schmidt(stop_gradient(curves)), piece)
    variance = (horner(roots, t[..., None]) ** 2).sum(axis=-1)
    return variance + with_derivatives(jnp.zeros_like(variance), _change, curves, piece, t)


def _change(curves: Array, piece: Array, t: Array) -> Array:
    """Zero, with the derivatives of the variance in the curves."""
    terms = curves.shape[1]
    covariance, power = einsum("pai,pbi->pab", curves, curves), np.add.outer(*[range(terms)] * 2)
    square = jnp.zeros_like(curves, shape=(len(curves), 2 * terms - 1)).at[:, power].add(covariance)
    return horner_by_piece(variation(square), piece, t)


def _gram_schmidt(curves: Array) -> Array:
    """As many polynomials as there are powers, whose squares have the same sum as the curves'."""

    def remove(remaining: Array, power: Array) -> tuple[Array, Array]:
        direction = remaining[:, power, None, :]
        direction *= safe_divide(1.0, jnp.sqrt((direction**2).sum(axis=-1, keepdims=True)))
        along = (remaining * direction).sum(axis=-1)
        return remaining - along[..., None] * direction, along

    return lax.scan(remove, curves, jnp.arange(curves.shape[1]))[1].swapaxes(0, 1)
