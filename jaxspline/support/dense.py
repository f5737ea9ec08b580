"""Dense factorisations of small matrices. Their results are constants to every derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from jaxspline.support.arrays import matmul


def _constant[Result](factorise: Callable[[Array], Result]) -> Callable[[Array], Result]:
    return lambda matrix: factorise(stop_gradient(matrix))


@_constant
def upper_triangle(matrix: Array) -> Array:
    """R of the QR factorisation."""
    return jnp.linalg.qr(matrix, mode="r") if matrix.shape[1] else matrix[:0]


@_constant
def gram_schmidt(matrix: Array) -> tuple[Array, Array]:
    """Q and R by modified Gram-Schmidt, which keeps light rows accurate beside heavy ones.

    It is Householder's method on the matrix under a block of zeros (Björck and Paige 1992), so it
    takes one library call and no pivoting.
    """
    size = matrix.shape[1]
    if not size:
        return matrix, matrix[:0]
    packed = jnp.linalg.qr(jnp.pad(matrix, ((size, 0), (0, 0))), mode="raw")[0].T
    return -packed[size:], jnp.triu(packed[:size])


@_constant
def invert_triangle(triangle: Array) -> Array:
    return solve_triangular(triangle, jnp.eye(len(triangle), dtype=triangle.dtype))


@_constant
def orthogonalise(matrix: Array) -> tuple[Array, Array]:
    """Q and R."""
    q, triangle = jnp.linalg.qr(matrix)
    return q, triangle


@_constant
def pivot_columns(square: Array) -> Array:
    """The columns in the order in which Gaussian elimination picks them, a row at a time."""
    return lax.linalg.lu(square.T)[2]


@_constant
def solve_positive(rows: Array) -> Array:
    """The solution for a positive definite matrix, with the right-hand side as a last row."""
    return cho_solve(cho_factor(rows[:-1], lower=True), rows[-1])


@_constant
def inverse_root(matrix: Array) -> Array:
    """S with `S @ S.T` the inverse of a positive definite matrix."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).T


@_constant
def cholesky(matrix: Array) -> Array:
    """The upper factor, or NaN if the matrix is not positive definite."""
    return jnp.linalg.cholesky(matrix, upper=True)


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """Unlike the factorisations, this has derivatives."""
    return _constant(jnp.linalg.inv)(matrix)


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    value = inverse(*primals)
    return value, -matmul(value, matmul(tangents[0], value))


@_constant
def singular(matrix: Array) -> tuple[Array, Array]:
    """Falling singular values, and the right singular vectors in rows."""
    _, values, vectors = jnp.linalg.svd(matrix, full_matrices=False)
    return values, vectors


@_constant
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
def _near_identity_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    root, log_det = near_identity(*primals)
    whitened = matmul(root.T, matmul(tangents[0], root))
    return (root, log_det), (-matmul(root, whitened) / 2, jnp.trace(whitened))
