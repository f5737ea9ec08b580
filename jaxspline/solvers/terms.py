"""The solver for a model of several terms, with one lam for each axis."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers import dense
from jaxspline.solvers.designs import Moments
from jaxspline.solvers.modes import Modes
from jaxspline.solvers.summary import ROUNDING, Sizes, Summary
from jaxspline.support.arrays import (
    divide,
    epsilon,
    frozen,
    matmul,
    variation,
    with_value,
)


class Root(NamedTuple):
    """A triangle R with R'R = gram + ridge * diag(gram), and the least ridge that allows one.

    The terms share the constant, so the matrix itself is singular. A function that no observation
    meets is cut off from the others exactly.
    """

    triangle: Array
    ridge: Array

    @staticmethod
    def of(gram: Array) -> "Root":
        gram = frozen(gram)
        diagonal = jnp.diagonal(gram)

        def with_more(root: Root) -> Root:
            added = jnp.where(diagonal > 0, 8 * root.ridge * diagonal, 1)
            return Root(dense.cholesky(gram + jnp.diag(added)), 8 * root.ridge)

        def failed(root: Root) -> Array:
            return jnp.isnan(root.triangle[-1, -1]) & (root.ridge < epsilon(gram) ** 0.4)

        least = jnp.full_like(diagonal[0], math.sqrt(len(gram)) * epsilon(gram) / 4)
        return lax.while_loop(failed, with_more, Root(jnp.full_like(gram, jnp.nan), least))


def find_idle(modes: Modes, gram: Array, ridge: Array) -> Array:
    """The free modes that the data cannot tell from earlier ones, which are held at zero."""
    free, gram = modes.free(), frozen(gram)
    columns = frozen(modes.to_coef())[:, free]
    scale = matmul(matmul(abs(columns).T, gram) * abs(columns).T, jnp.ones_like(gram[0]))
    noise = scale * jnp.maximum(4 * ridge, epsilon(gram) ** 0.57)

    def eliminate(remaining: Array, index: Array) -> tuple[Array, Array]:
        row = remaining[index]
        aliased = ~(row[index] > noise[index])
        ratios = divide(row, jnp.where(aliased, 0, row[index]))
        return remaining - row[:, None] * ratios[None, :], aliased

    products = matmul(columns.T, matmul(gram, columns))
    aliased = lax.scan(eliminate, products, jnp.arange(len(free)))[1]
    return jnp.zeros(len(gram), bool).at[free].set(aliased)


class Expansion(NamedTuple):
    """The fit at one lam, and enough to give the summary to second order about it.

    With t = 1 - (old penalty) / (new penalty) for each mode, and F the part of the smoother that
    acts on the penalized modes, the determinant changes by a factor det(I - t F). So nothing
    cancels, however stiff a term is.
    """

    centre: Summary
    unknowns: Array
    whitener: Array
    # Each axis's share in each mode's penalty.
    shares: Array
    smoother: Array
    # The unknowns times the root of their penalty.
    bends: Array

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


class TermSolution(NamedTuple):
    coef: Array
    covariance_root: Array
    summary: Summary
    # Each mode's part of df.
    mode_df: Array


class TermSolver(NamedTuple):
    """The moments are those of the residuals from `base`, which keeps sums of squares exact."""

    modes: Modes
    idle: Array
    moments: Moments
    base: Array
    n: Array
    # Constants: the problem as `|response - design @ u|**2 + unexplained`.
    design: Array
    response: Array
    unexplained: Array

    @staticmethod
    def of(modes: Modes, idle: Array, moments: Moments, root: Root, n: Array) -> "TermSolver":
        seen = frozen(jnp.diagonal(moments.gram)) > 0
        to_coef = jnp.where(idle[None, :] | ~seen[:, None], 0, frozen(modes.to_coef()))
        zeros = jnp.zeros_like(moments.cross)
        solver = TermSolver(
            modes, idle, moments, zeros, n, matmul(root.triangle, to_coef), zeros, n
        )
        return solver.about(zeros, moments, root)

    def about(self, base: Array, residual: Moments, root: Root) -> "TermSolver":
        """With the moments of the residuals from another base. Their derivatives follow."""
        gram, cross, square = self.moments
        shift, residual = base - self.base, frozen(residual)
        moved = matmul(gram, shift)
        moments = Moments(
            gram,
            with_value(residual.cross, cross - moved),
            with_value(residual.square, square + matmul(moved - 2 * cross, shift)),
        )
        explained = dense.solve_transposed(root.triangle, residual.cross)
        seen = frozen(jnp.diagonal(gram)) > 0
        return self._replace(
            moments=moments,
            base=base,
            response=matmul(root.triangle, jnp.where(seen, base, 0)) + explained,
            unexplained=jnp.maximum(residual.square - (explained**2).sum(), 0),
        )

    def coef(self, unknowns: Array) -> Array:
        return matmul(self.modes.to_coef(), jnp.where(self.idle, 0, unknowns))

    def is_blurred(self, fit: Expansion, root: Root) -> Array:
        """Whether rounding in the moments shows in this fit's residual sum."""
        gram, distance = self.moments.gram, self.coef(fit.unknowns) - self.base
        error = root.ridge * matmul(jnp.diagonal(gram), distance**2)
        return error > epsilon(gram) ** 0.6 * (fit.centre.rss + self.sizes.rounding)

    @property
    def sizes(self) -> Sizes:
        least = (~self.idle[self.modes.free()]).sum(dtype=self.n.dtype)
        weight = frozen(jnp.trace(self.moments.gram))
        most = jnp.minimum(self.n, (~self.idle).sum(dtype=self.n.dtype))
        return Sizes(self.n, least, most, weight * (ROUNDING * epsilon(weight)) ** 2)

    def halving(self) -> Array:
        """For each axis and mode, about the log lam that halves it; NaN if there is none."""
        stiffness, weight = self.modes.stiffness(), (self.design**2).sum(axis=0)[None, :]
        return jnp.where(
            (stiffness > 0) & (weight > 0), jnp.log(divide(weight, stiffness)), jnp.nan
        )

    def log_range(self) -> tuple[Array, Array]:
        """From where each lam halves its roughest mode to where it halves its smoothest."""
        halving = self.halving()
        lo, hi = jnp.nanmin(halving, axis=1), jnp.nanmax(halving, axis=1)
        return jnp.nan_to_num(lo), jnp.nan_to_num(hi)

    def _lams(self, log_lam: Array) -> Array:
        (lo, hi), digits = self.log_range(), -math.log(epsilon(self.n))
        floor, ceiling = lo - 0.6 * digits, hi + digits
        return jnp.exp(
            jnp.where(log_lam < floor, floor, jnp.where(log_lam > ceiling, ceiling, log_lam))
        )

    def expand(self, log_lam: Array) -> Expansion:
        """A constant to derivatives."""
        self, log_lam = frozen((self, log_lam))
        each = self._lams(log_lam)[:, None] * self.modes.stiffness()
        penalty = each.sum(axis=0)
        roots, penalized = jnp.sqrt(penalty), penalty > 0
        top = jnp.pad(jnp.diag(jnp.where(self.idle, 1, roots)), ((0, 0), (0, 1)))
        data = jnp.concatenate([self.design, self.response[:, None]], axis=1)
        triangle = dense.upper_triangle(jnp.concatenate([top, data]))
        whitener = dense.invert_triangle(triangle[:-1, :-1])
        unknowns = matmul(whitener, triangle[:-1, -1])

        scaled = roots[:, None] * whitener
        held = matmul(scaled, scaled.T)
        # One less the diagonal would cancel for a stiff mode. That of (covariance @ gram) does not.
        own = (matmul(matmul(self.design.T, self.design), whitener) * whitener).sum(axis=1)
        plain, noise = jnp.maximum(1 - jnp.diagonal(held), 0), epsilon(own) ** 0.5
        own = jnp.where((plain < 0.1) & (abs(own - plain) < noise), jnp.maximum(own, 0), plain)
        smoother = jnp.where(
            jnp.eye(len(own), dtype=bool), jnp.where(penalized, own, 0)[None, :], -held
        )
        # Close to interpolation the ridge would count as data.
        df = jnp.minimum(self.sizes.least_df + jnp.trace(smoother), self.n)
        misfit, bends = self.response - matmul(self.design, unknowns), roots * unknowns
        log_det = (
            2 * jnp.log(abs(jnp.diagonal(triangle)[:-1]) / jnp.where(penalized, roots, 1)).sum()
        )
        centre = Summary(
            self.unexplained + (misfit**2).sum(), (bends**2).sum(), df, self.n - df, log_det
        )
        return Expansion(
            centre, unknowns, whitener, divide(each, penalty[None, :]), smoother, bends
        )

    def solve(self, log_lam: Array) -> TermSolution:
        return _solve(self, log_lam)

    def _solution(self, fit: Expansion) -> TermSolution:
        to_coef = jnp.where(self.idle[None, :], 0, self.modes.to_coef())
        free = jnp.zeros_like(self.idle).at[self.modes.free()].set(True) & ~self.idle
        in_powers = 2 * jnp.where(free, self.modes.log_sizes(), 0).sum()
        return TermSolution(
            matmul(to_coef, fit.unknowns),
            matmul(to_coef, fit.whitener),
            fit.centre._replace(log_det=fit.centre.log_det + in_powers),
            jnp.where(free, 1, jnp.diagonal(fit.smoother)),
        )

    def _nearby(self, log_lam: Array) -> TermSolution:
        """With derivatives of every order, from the normal equations in whitened coordinates."""
        fit, (gram, cross, square) = self.expand(log_lam), self.moments
        to_coef = jnp.where(self.idle[None, :], 0, self.modes.to_coef())
        penalty = self.modes.penalty(self._lams(log_lam))
        whitener = jnp.where(self.idle[:, None], 0, fit.whitener)
        directions = matmul(to_coef, whitener)
        data = matmul(directions.T, matmul(gram, directions))
        change = variation(data + matmul(whitener.T, matmul(penalty, whitener)))
        root, log_det = dense.near_identity(change)

        shift = matmul(to_coef, fit.unknowns) - self.base
        slope = matmul(cross - matmul(gram, shift), directions)
        slope -= matmul(matmul(penalty, fit.unknowns), whitener)
        whitener = matmul(whitener, root)
        unknowns = fit.unknowns + matmul(whitener, matmul(variation(slope), root))
        coef, covariance_root = matmul(to_coef, unknowns), matmul(directions, root)
        shift = coef - self.base

        scale = frozen(divide(1.0, jnp.sqrt(jnp.diagonal(penalty))))
        log_det -= dense.near_identity(variation(scale[:, None] * penalty * scale[None, :]))[1]
        held = (whitener * matmul(penalty, whitener)).sum(axis=1)
        rss = square + matmul(matmul(gram, shift) - 2 * cross, shift)
        roughness, exact = matmul(unknowns, matmul(penalty, unknowns)), self._solution(fit)
        summary = Summary(rss, roughness, -held.sum(), held.sum(), log_det + exact.summary.log_det)
        return jax.tree.map(with_value, exact, TermSolution(coef, covariance_root, summary, -held))


@jax.custom_jvp
def _solve(solver: TermSolver, log_lam: Array) -> TermSolution:
    return solver._solution(solver.expand(log_lam))


@_solve.defjvp
def _solve_jvp(primals: Any, tangents: Any) -> tuple[TermSolution, TermSolution]:
    return jax.jvp(TermSolver._nearby, primals, tangents)
