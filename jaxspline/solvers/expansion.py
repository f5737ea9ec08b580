"""The summary of a fit to second order in several lam, from one factorisation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.solvers.penalized import System, factorise
from jaxspline.solvers.summary import Summary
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
    def of(system: System, log_lam: Array) -> "Expansion":
        lams, sizes = system.lams(log_lam), system.sizes
        factors = factorise(system, lams)
        each = lams[:, None] * system.stiffness
        penalty = each.sum(axis=0)
        roots = jnp.sqrt(penalty)
        scaled, bends = roots[:, None] * factors.whitener, roots * factors.unknowns
        smoother = jnp.diag((penalty > 0).astype(float)) - matmul(scaled, scaled.T)
        df = jnp.minimum(sizes.null_dimension + jnp.trace(smoother), sizes.rank)
        centre = Summary(factors.rss, (bends**2).sum(), df, sizes.n - df, factors.log_det)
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
