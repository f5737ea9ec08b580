"""A chosen lam, and its derivative by the implicit function theorem.

The criterion's slope g(rho, data) is zero at the chosen rho = log lam, and stays so as the data
change. So d rho = -(dg / d rho)⁻¹ dg, for one lam or for several.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.selection.criteria import Criterion
from jaxspline.solvers.summary import Solver
from jaxspline.support import dense
from jaxspline.support.arrays import batched_like, jvp_of_moving, matmul, stop_gradient_unless
from jaxspline.support.types import PyTree


class Choice(NamedTuple):
    """The result of a search, in the solver's units."""

    # It is inf where the curve is best without its penalized part.
    log_lam: Array
    # Whether the criterion's slope is zero there, as it need not be at an end of the search.
    interior: Array
    converged: Array
    # What the default has decided: see `Criterion`.
    predictive: Array | bool

    def with_derivatives(self, criterion: Criterion, solver: Solver) -> Array:
        """The log lam, as a function of all that the solver depends on."""
        return stationary(slope_of, *self[:2], (criterion.decided(self.predictive), solver))


class Previous(NamedTuple):
    """The choice of the last IRLS step. Its log lam is NaN before the first."""

    log_lam: Array
    predictive: Array
    # How far that step moved log lam, or the curve if that was more.
    moved: Array
    # Whether it is to stay as it is.
    stays: Array


def slope_of(log_lam: Array, inputs: tuple[Criterion, Solver]) -> Array:
    """The slope of a criterion for one curve."""
    criterion, solver = inputs
    return criterion.slope(criterion.pulls(solver, log_lam))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def stationary(
    slope: Callable[[Array, PyTree], Array], log_lam: Array, interior: Array, inputs: PyTree
) -> Array:
    """`log_lam`, with the derivatives that keep `slope(log_lam, inputs)` at zero."""
    return batched_like(log_lam, (interior, inputs))


def _stationary_jvp(
    slope: Callable[[Array, PyTree], Array], primals: PyTree, tangents: PyTree
) -> tuple[Array, Array]:
    log_lam = stationary(slope, *primals)
    interior, inputs = primals[1:]

    def gated(log_lam: Array, inputs: PyTree) -> Array:
        # At an end of the search lam stays put, and the slope there may not even be finite.
        return slope(*stop_gradient_unless(interior.any(), (log_lam, inputs)))

    _, push = jvp_of_moving(partial(gated, log_lam), inputs, tangents[2])
    if log_lam.ndim:
        curvature = jax.jacfwd(gated)(log_lam, inputs)
        moves = interior & (jnp.diagonal(curvature) > 0)
        still = jnp.eye(log_lam.size, dtype=push.dtype)
        curvature = jnp.where(moves[:, None] & moves[None, :], curvature, still)
        return log_lam, -matmul(dense.inverse(curvature), jnp.where(moves, push, 0))
    _, curvature = jax.jvp(lambda at: gated(at, inputs), (log_lam,), (jnp.ones_like(log_lam),))
    moves = interior & (curvature > 0)
    return log_lam, jnp.where(moves, -push / jnp.where(moves, curvature, 1), 0)


stationary.defjvp(_stationary_jvp, symbolic_zeros=True)
