"""The solver for a model of any terms: it turns lam into the few numbers that criteria need."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.data.sample import Response
from jaxspline.solvers.derivatives import nearby, steady_factors
from jaxspline.solvers.penalized import Factors, Solution, System, factorise, solution
from jaxspline.solvers.spans import Partition, Spans
from jaxspline.solvers.spectral import Decomposition
from jaxspline.solvers.summary import Profile, Rates, Sizes, Summary, by_differentiation
from jaxspline.solvers.triangle import Design, Moments, Triangle
from jaxspline.support.arrays import nan_unless, only_if, variation, with_derivatives
from jaxspline.support.float64 import EPSILON
from jaxspline.terms.model import Penalties, Terms


class Rows(NamedTuple):
    """The observations of a fit."""

    design: Design
    response: Response

    def reduce(self, like: Array | None = None, folds: Partition | None = None) -> Triangle:
        """With `like`, the y of a curve with the same absent rows, a batch shares its factor."""
        reduce = partial(Spans.reduce, self.design, folds=folds) if folds else self.design.reduce  # type: ignore[arg-type]
        own = reduce(self.response)
        if like is None:
            return own
        shared = reduce(self.response.without_y(like))
        return shared._replace(response=own.response, unexplained=own.unexplained)

    def change(self, size: int, folds: Partition | None = None) -> Moments:
        """Zeros with the derivatives of the moments. With folds, those of each training set."""

        def of_rows(rows: Rows, *fold: Array) -> Moments:
            if folds and isinstance(rows.design, Spans):
                moments = rows.design.moments(rows.response, Partition(fold[0], count))
            else:
                moments = rows.design.moments(rows.response)
            return jax.tree.map(variation, moments)

        count, batch = (folds.total, (folds.total,)) if folds else (0, ())
        zeros = Moments(*(jnp.zeros((*batch, *[size] * rank)) for rank in (2, 1, 0)))
        return with_derivatives(zeros, of_rows, self, *(folds or ())[:1])


def motion_of(terms: Terms) -> Penalties:
    """Zeros with the derivatives of the terms' columns and penalties."""
    layers, _, size = terms.owners().shape
    zeros = Penalties(jnp.zeros((size, size)), jnp.zeros((layers, size, size)))
    return with_derivatives(zeros, lambda terms: jax.tree.map(variation, terms.penalties()), terms)


class TermSolver(NamedTuple):
    """A model and its data. Only the last three fields, if it has them, carry derivatives."""

    system: System
    triangle: Triangle
    owners: Array
    # The factors at the one lam that it is then good for, and those for derivatives there.
    factors: Factors | None = None
    steady: Factors | None = None
    rows: Rows | None = None
    change: Moments | None = None
    moved: Penalties | None = None

    @staticmethod
    def of(
        triangle: Triangle, terms: Terms, n: Array, precision: str, aliased: Array | None = None
    ) -> TermSolver:
        system = System.of(triangle, stop_gradient(terms), n, precision, aliased)
        return TermSolver(system, triangle, jnp.asarray(terms.owners()))

    def on_rows(self, rows: Rows, terms: Terms) -> Self:
        """With the observations that were reduced, and so with derivatives."""
        change = rows.change(len(self.system.columns))
        return self._replace(rows=rows, change=change, moved=motion_of(terms))

    @property
    def sizes(self) -> Sizes:
        return self.system.sizes

    def at(self, log_lam: Array, modes: Modes | None = None) -> Self:
        """Factorised at this lam, from the modes if they are exact enough there."""
        system, log_lam = self.system, stop_gradient(log_lam)
        lams = system.lams(log_lam)
        if modes is None:
            factors = factorise(system, lams)
        else:
            factors, exact = modes.decomposition.factors(system, lams)
            factors = only_if(~exact, lambda: factorise(system, lams), factors)
        return self._replace(
            factors=factors, steady=self.change and steady_factors(system, log_lam, factors)
        )

    def solve(self, log_lam: Array) -> Solution:
        if self.factors is None:
            return self.at(log_lam).solve(log_lam)
        value = solution(self.system, stop_gradient(log_lam), self.factors)
        if self.change is None:
            return value
        inputs = (self.system, self.triangle, self.change, self.moved, self.owners)
        return with_derivatives(value, nearby, *inputs, log_lam, self.steady)

    def summary(self, log_lam: Array) -> Summary:
        return self.solve(log_lam).summary

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]:
        found = self.solve(log_lam)
        return found.summary, found.rates

    def leave_one_out(self, log_lam: Array) -> Array:
        assert self.rows
        return _leave_one_out(self.rows, *self.solve(log_lam)[:2])

    def left_out(self, log_lam: Array) -> Array:
        """The prediction of each observation from all the others, or NaN if they cannot tell."""
        assert self.rows
        errors, sound = _errors_if_left_out(self.rows, *self.solve(log_lam)[:2])
        return nan_unless(sound, self.rows.response.scaled()[0] - errors)

    def modes(self) -> Modes:
        """For a model with one penalty."""
        return Modes(self.system, Decomposition.of(self.system), stop_gradient(self.rows))


class Modes(NamedTuple):
    """The solver in the penalty's eigenbasis, which is differentiable in lam alone."""

    system: System
    decomposition: Decomposition
    rows: Rows | None

    @property
    def sizes(self) -> Sizes:
        return self.system.sizes

    @property
    def tolerance(self) -> float:
        return EPSILON**0.6

    def summary(self, log_lam: Array) -> Summary:
        return self.decomposition.spectrum.summary(log_lam)

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]:
        return by_differentiation(self.summary, log_lam)

    def leave_one_out(self, log_lam: Array) -> Array:
        assert self.rows
        return _leave_one_out(self.rows, *self.decomposition.curve(self.system, log_lam))

    def on_grid(self) -> Profile:
        spectrum = self.decomposition.spectrum
        return spectrum.on_grid(spectrum.grid(self.system.log_least[0]))


def _errors_if_left_out(rows: Rows, coef: Array, covariance_root: Array) -> tuple[Array, Array]:
    """Each is the residual over one less the leverage. Also returns which of them have digits."""
    y, weights = rows.response.scaled()
    slack = 1 - weights * rows.design.variance(covariance_root)
    sound = slack > 256 * EPSILON
    return (y - rows.design.values(coef)) / jnp.where(sound, slack, 1), sound


def _leave_one_out(rows: Rows, coef: Array, covariance_root: Array) -> Array:
    """With a leverage within rounding of one, an error is noise: that rules this lam out."""
    errors, sound = _errors_if_left_out(rows, coef, covariance_root)
    return jnp.where(sound, rows.response.scaled()[1] * errors**2, jnp.inf)
