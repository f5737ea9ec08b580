"""Dense factorisations of small matrices. Their results are constants to every derivative."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jaxspline.support.arrays import frozen, matmul

Result = TypeVar("Result")


def _one_at_a_time(factorise: Callable[[Array], Result]) -> Callable[[Array], Result]:
    """Make `vmap` loop over the matrices on the CPU.

    There, a batched LAPACK call of JAX 0.10 holds one thread of the pool while it waits for the
    others, so as many concurrent calls as there are cores hang for ever.
    """
    looping = sequential_vmap(factorise)
    return lambda matrix: lax.platform_dependent(frozen(matrix), cpu=looping, default=factorise)


def pivot_rows(matrix: Array) -> Array:
    """The rows in the order in which Gaussian elimination picks them."""
    swaps = _one_at_a_time(lambda matrix: lax.linalg.lu(matrix)[1])(matrix)
    return lax.linalg.lu_pivots_to_permutation(swaps, len(matrix))


@_one_at_a_time
def upper_triangle(matrix: Array) -> Array:
    """R of the QR factorisation."""
    return jnp.linalg.qr(matrix, mode="r") if matrix.shape[1] else matrix[:0]


@_one_at_a_time
def invert_triangle(triangle: Array) -> Array:
    return solve_triangular(triangle, jnp.eye(len(triangle), dtype=triangle.dtype))


@_one_at_a_time
def orthogonalise(matrix: Array) -> tuple[Array, Array]:
    """Q and R."""
    q, triangle = jnp.linalg.qr(matrix)
    return q, triangle


@_one_at_a_time
def solve_positive(rows: Array) -> Array:
    """The solution for a positive definite matrix, with the right-hand side as a last row."""
    return cho_solve(cho_factor(rows[:-1], lower=True), rows[-1])


@_one_at_a_time
def inverse_root(matrix: Array) -> Array:
    """S with `S @ S.T` the inverse of a positive definite matrix."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).T


@_one_at_a_time
def cholesky(matrix: Array) -> Array:
    """The upper factor, or NaN if the matrix is not positive definite."""
    return jnp.linalg.cholesky(matrix, upper=True)


def solve_transposed(triangle: Array, vector: Array) -> Array:
    """v with `triangle.T @ v = vector`, for an upper triangle."""
    solve = _one_at_a_time(lambda rows: solve_triangular(rows[:-1], rows[-1], trans="T"))
    return solve(jnp.concatenate([triangle, vector[None]]))


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """Unlike the factorisations, this has derivatives."""
    return _one_at_a_time(jnp.linalg.inv)(matrix)


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    value = inverse(*primals)
    return value, -matmul(value, matmul(tangents[0], value))


def orthonormalise(matrix: Array) -> tuple[Array, Array]:
    """Q and the inverse of R, each row of Q accurate to its own size."""
    # Householder QR keeps light rows accurate only if the heavy ones are its pivots.
    order = pivot_rows(matrix)
    q, triangle = orthogonalise(matrix[order])
    place = (
        jnp.zeros_like(order).at[order].set(lax.iota(order.dtype, len(order)), unique_indices=True)
    )
    return q[place], invert_triangle(triangle)


@_one_at_a_time
def singular(matrix: Array) -> tuple[Array, Array]:
    """Falling singular values, and the right singular vectors in rows."""
    _, values, vectors = jnp.linalg.svd(matrix, full_matrices=False)
    return values, vectors


@_one_at_a_time
def eigen(matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues of a symmetric matrix, and its eigenvectors in columns."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@jax.custom_jvp
def near_identity(change: Array) -> tuple[Array, Array]:
    """S with `S @ S.T = inv(I + change)`, and `log det(I + change)`, for a change that is zero.

    Only the derivatives are of interest, and they are right to every order.
    """
    zero = jnp.sum(change, where=False)  # so that `vmap` batches this as it does the derivative
    return jnp.eye(len(change), dtype=change.dtype) + zero, zero


@near_identity.defjvp
def _near_identity_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    root, log_det = near_identity(*primals)
    whitened = matmul(root.T, matmul(tangents[0], root))
    return (root, log_det), (-matmul(root, whitened) / 2, jnp.trace(whitened))
