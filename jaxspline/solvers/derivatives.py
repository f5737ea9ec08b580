"""The one derivative rule for fits on a basis: the normal equations, not their factorisation.

Let u be the solution and W its whitener, so that W'HW = I for the Hessian H. Write any other
unknowns as u + W s. The objective is then a quadratic form in (s, 1), whose matrix is

    [[I + E, g], [g', Q]]

where E and g are zero now, but have derivatives in the data, the knots and lam. Its minimum is at
s = -(I + E)⁻¹ g, the covariance is W (I + E)⁻¹ W', and the determinant grows by det(I + E). These
hold to every order, and no step of them is ill-conditioned.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.solvers.penalized import Factors, Solution, System, factorise, rates_of
from jaxspline.solvers.summary import Summary
from jaxspline.solvers.triangle import Moments, Triangle
from jaxspline.support import dense
from jaxspline.support.arrays import einsum, matmul, only_if, safe_divide, variation
from jaxspline.terms.model import Penalties


class Minimum(NamedTuple):
    """The least value of the quadratic form, as a function of all that it depends on."""

    # The vector (s, 1), and a square root of (I + E)⁻¹.
    step: Array
    root: Array
    rss: Array
    # The trace of the smoother matrix.
    df: Array
    # log det(I + E)
    log_det: Array


def minimum(triangle: Triangle, change: Moments, coef: Array, roughness: Array) -> Minimum:
    """Minimise over s, for the curves `coef @ (s, 1)`.

    Args:
        change: zeros with the derivatives of the data's moments.
        roughness: the matrix of the penalty, as a form in (s, 1).
    """
    is_last = (jnp.arange(coef.shape[1]) == coef.shape[1] - 1).astype(float)
    rows = matmul(triangle.factor, coef) - jnp.outer(triangle.response, is_last)
    linear = jnp.outer(matmul(change.cross, coef) - change.square / 2 * is_last, is_last)
    misfit = matmul(rows.T, rows) + matmul(coef.T, matmul(change.gram, coef)) - linear - linear.T
    whole = variation(misfit + roughness)
    root, log_det = dense.near_identity(whole[:-1, :-1])
    step = jnp.append(-matmul(root, matmul(whole[:-1, -1], root)), 1)
    rss = triangle.unexplained + matmul(step, matmul(misfit, step))
    return Minimum(step, root, rss, (root * matmul(misfit[:-1, :-1], root)).sum(), log_det)


def _steady_lams(system: System, log_lam: Array) -> Array:
    """Where the data leave directions free, derivatives divide rounding error by lam.

    So they are taken at a larger lam than the values, in which the curve is all but linear.
    """
    each = log_lam.reshape(-1)
    unsteady = each < system.log_steady
    share = jnp.exp(jnp.where(unsteady & jnp.isfinite(each), each - system.log_steady, -jnp.inf))
    return system.lams(jnp.where(unsteady, system.log_steady + jnp.log1p(variation(share)), each))


def steady_factors(system: System, log_lam: Array, factors: Factors) -> Factors:
    """The factors for derivatives, given those for values."""
    unsteady = (log_lam.reshape(-1) < system.log_steady).any()
    return only_if(unsteady, lambda: factorise(system, _steady_lams(system, log_lam)), factors)


def nearby(
    system: System,
    triangle: Triangle,
    change: Moments,
    moved: Penalties,
    owners: Array,
    log_lam: Array,
    factors: Factors,
) -> Solution:
    """A solution for its derivatives alone. Its log determinant lacks a constant.

    Args:
        moved: zeros with the derivatives of the terms' columns and penalties.
        owners: for each layer of those penalties, where each lam acts.
        factors: from `steady_factors`.
    """
    lams = _steady_lams(system, log_lam)
    layers = jax.vmap(jnp.diag)(einsum("lmq,mq->lq", owners, system.stiffness)) + moved.layers
    layers *= einsum("lmq,m->lq", owners, lams)[:, :, None]
    penalty = layers.sum(axis=0)
    directions = jnp.where(system.aliased[:, None], 0, jnp.c_[factors.whitener, factors.unknowns])
    coef = matmul(system.columns + moved.columns, directions)
    found = minimum(triangle, change, coef, matmul(directions.T, matmul(penalty, directions)))

    unknowns, whitener = matmul(directions, found.step), matmul(directions[:, :-1], found.root)
    covariance, root = matmul(whitener, whitener.T), matmul(coef[:, :-1], found.root)
    scale = stop_gradient(safe_divide(1.0, jnp.sqrt(jnp.diagonal(penalty))))
    prior, log_det = dense.near_identity(variation(scale[:, None] * penalty * scale[None, :]))
    prior = scale[:, None] * matmul(prior, prior.T) * scale[None, :]

    pulls = einsum("lmq,lq->mq", owners, matmul(layers, unknowns))
    penalties = matmul(pulls, unknowns)
    penalized_df = einsum("lmq,lq->m", owners, (layers * (prior - covariance)[None]).sum(axis=2))
    by_lam = penalties.reshape(log_lam.shape), penalized_df.reshape(log_lam.shape)
    summary = Summary(
        found.rss,
        penalties.sum(),
        found.df,
        system.sizes.n - found.df,
        found.log_det - log_det,
        by_lam,
    )
    unknown_df = 1 - (penalty * covariance).sum(axis=1)
    pushes, kept = (
        matmul(pulls, whitener),
        covariance - matmul(covariance, matmul(penalty, covariance)),
    )
    rates = rates_of(
        pushes, einsum("lmq,lq->m", owners, (layers * kept[None]).sum(axis=2)), log_lam
    )
    motion = -matmul(root, pushes.T)
    return Solution(matmul(coef, found.step), root, summary, unknown_df, motion, rates)
