"""The summary of a fit to second order in several lam, from one factorisation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.solvers.penalized import System
from jaxspline.solvers.summary import Summary
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, safe_divide


class Expansion(NamedTuple):
    """The fit at one lam, and enough to give the summary to second order about it.

    With t = 1 - (old penalty) / (new penalty) for each unknown, and F the part of the smoother that
    acts on the penalized ones, the determinant changes by a factor det(I - t F). So nothing
    cancels, however stiff a term is.
    """

    centre: Summary
    # Each lam's share in each unknown's penalty.
    shares: Array
    smoother: Array
    # The unknowns times the root of their penalty.
    bends: Array

    @staticmethod
    def of(system: System, log_lam: Array) -> Expansion:
        """A search needs fewer digits than `factorise` gives, and R alone takes half as long."""
        each, sizes = system.lams(log_lam)[:, None] * system.stiffness, system.sizes
        penalty = each.sum(axis=0)
        roots = jnp.sqrt(penalty)
        top = jnp.pad(jnp.diag(jnp.where(system.aliased, 1, roots)), ((0, 0), (0, 1)))
        triangle = dense.upper_triangle(jnp.r_[top, jnp.c_[system.design, system.response]])
        scaled = roots[:, None] * dense.invert_triangle(triangle[:-1, :-1])
        bends = matmul(scaled, triangle[:-1, -1])
        pivots = abs(jnp.diagonal(triangle)[:-1]) / jnp.where(penalty > 0, roots, 1)
        rss = system.unexplained + jnp.maximum(triangle[-1, -1] ** 2 - (bends**2).sum(), 0)
        smoother = jnp.diag((penalty > 0).astype(float)) - matmul(scaled, scaled.T)
        df = jnp.minimum(sizes.null_dimension + jnp.trace(smoother), sizes.rank)
        centre = Summary(rss, (bends**2).sum(), df, sizes.n - df, 2 * jnp.log(pivots).sum())
        return Expansion(centre, safe_divide(each, penalty[None, :]), smoother, bends)

    @property
    def penalized_df(self) -> Array:
        return matmul(self.shares, jnp.diagonal(self.smoother))

    def summary(self, step: Array) -> Summary:
        """At this step in each log lam."""
        growth, smoother, old = matmul(jnp.expm1(step), self.shares), self.smoother, self.centre
        t = growth / (1 + growth)
        own, squared = jnp.diagonal(smoother), matmul(smoother, smoother)
        first = matmul(smoother, t * self.bends)
        cost = old.rss + old.penalty + (t * self.bends * (self.bends + first)).sum()
        penalty = ((1 - t) * (self.bends + first + matmul(smoother, t * first)) ** 2).sum()
        lost = (
            t * (own - jnp.diagonal(squared) + matmul(smoother * (smoother - squared), t))
        ).sum()
        log_det = old.log_det - (t * (own + matmul(smoother**2, t) / 2)).sum()
        return Summary(cost - penalty, penalty, old.df - lost, old.residual_df + lost, log_det)
