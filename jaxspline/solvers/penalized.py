"""Penalized least squares on a triangle, for one lam or several, exact from lam = 0 to inf.

With Z the triangle in the terms' own unknowns u, and s[j] the diagonal of penalty j, it minimises

    |z - Z u|**2 + unexplained + sum(lam[j] * s[j] * u**2)

by QR of Z stacked on the penalty's square root (Wood 2011, "Fast stable restricted maximum
likelihood and marginal likelihood estimation of semiparametric generalized linear models"). All
here is constant to derivatives, which derivatives.py supplies.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.solvers.summary import Rates, Sizes, Summary, noise_floor
from jaxspline.solvers.triangle import Triangle
from jaxspline.support import dense
from jaxspline.support.arrays import log_geometric_mean, matmul, safe_divide, take
from jaxspline.support.devices import varying_like
from jaxspline.support.float64 import EPSILON
from jaxspline.terms.model import Terms

# The weights and the knots' range are about one, so this log lam stands for infinity.
LOG_CEILING = 200.0
# These stand for zero, in multiples of the lam at which data and penalty weigh the same. Where the
# data leave directions free, rounding error over the root of lam must stay small. Where a
# triangle's rank is not exact, and in derivatives, so must rounding error over lam itself.
_LOG_FLOOR, _LOG_STEADY = 3 * math.log(EPSILON), 0.6 * math.log(EPSILON)


def log_smallest(precision: str) -> float:
    """The floor where the data leave directions free, for numbers of this precision."""
    return 1.25 * math.log(np.finfo(precision).eps)


class NullSpace(NamedTuple):
    """The unpenalized part of a model, made orthonormal over the data. Aliased columns are zero."""

    # Each column's rows, and its unknowns.
    rows: Array
    unknowns: Array
    # Of the Gram matrix of the unknowns that are not aliased.
    log_det: Array


class System(NamedTuple):
    """A triangle in the terms' unknowns, with the range of each lam."""

    design: Array
    response: Array
    unexplained: Array
    stiffness: Array
    # The coefficients of each unknown.
    columns: Array
    # The free unknowns that the data cannot tell from earlier ones. They are held at zero.
    aliased: Array
    null_space: NullSpace
    sizes: Sizes
    # The data's weight on a typical coefficient, and each lam whose penalty weighs the same.
    log_weight: Array
    log_balance: Array
    # A lam that stands for zero, and one at which derivatives are safe from rounding error.
    log_floor: Array
    log_steady: Array
    # The least lam that a search may choose. Below it the result could not hold the curve's swings.
    log_least: Array

    @staticmethod
    def of(
        triangle: Triangle, terms: Terms, n: Array, precision: str, aliased: Array | None = None
    ) -> System:
        """Change to the terms' unknowns, and find which are aliased unless that is given."""
        factor, columns, free = triangle.factor, terms.columns(), terms.free()
        noise = triangle.resolution * (matmul(abs(factor), abs(columns[:, free])) ** 2).sum(axis=0)
        noise = noise if aliased is None else jnp.where(aliased[free], jnp.inf, 0)
        aliased, null_space = _null_space(matmul(factor, columns[:, free]), noise)
        selection = jnp.eye(len(columns))[:, free]
        aliased = matmul(selection, aliased.astype(float)) > 0
        columns = jnp.where(aliased[None, :], 0, columns)

        log_weight = log_geometric_mean((factor**2).sum(axis=0))
        _, log_typical, log_largest = terms.measures()
        log_balance, log_roughest = log_weight - log_typical, log_weight - log_largest
        if triangle.deficient is None:
            floor = steady = log_roughest + _LOG_STEADY
        else:
            floor = log_balance + jnp.where(triangle.deficient, log_smallest("float64"), _LOG_FLOOR)
            # On graded knots it must also stay below any lam that smooths the narrowest spans.
            steady = jnp.minimum(log_balance + _LOG_STEADY, log_roughest + math.log(1e-3))
            steady = jnp.where(triangle.rank < len(columns), jnp.maximum(steady, floor), floor)
        count = aliased.sum(dtype=float)
        rank = jnp.minimum(triangle.rank, len(columns) - count)
        rounding = rank * jnp.exp(log_weight) * noise_floor(precision) ** 2
        return System(
            design=matmul(factor, columns),
            response=triangle.response,
            unexplained=triangle.unexplained,
            stiffness=terms.stiffness(),
            columns=columns,
            aliased=aliased,
            null_space=null_space._replace(unknowns=matmul(selection, null_space.unknowns)),
            sizes=Sizes(n, len(free) - count, rank, rounding),
            log_weight=log_weight,
            log_balance=log_balance,
            log_floor=floor,
            log_steady=steady,
            log_least=jnp.maximum(floor, log_roughest + log_smallest(precision)),
        )

    def lams(self, log_lam: Array) -> Array:
        """Each lam, within the range in which it matters. At an end it has no derivative."""
        log_lam = log_lam.reshape(-1)
        high = (log_lam > LOG_CEILING) | (self.sizes.rank <= self.sizes.null_dimension)
        low = log_lam < self.log_floor
        return jnp.exp(jnp.where(high, LOG_CEILING, jnp.where(low, self.log_floor, log_lam)))


def _null_space(rows: Array, noise: Array) -> tuple[Array, NullSpace]:
    """Which columns are aliased, and the others by modified Gram-Schmidt."""
    height, count = rows.shape
    if not count:
        return jnp.zeros(0, bool), NullSpace(rows, rows[:0], jnp.zeros(()))
    place = jnp.arange(count)

    def remove(columns: Array, index: Array) -> tuple[Array, Array]:
        products = (columns[:, :height] * columns[index, None, :height]).sum(axis=1)
        square = jnp.where(products[index] > noise[index], products[index], 0)
        shares = jnp.where(place > index, safe_divide(products, square), 0)
        return columns - shares[:, None] * columns[index, None], square

    columns, squares = lax.scan(remove, varying_like(jnp.c_[rows.T, jnp.eye(count)]), place)
    columns = columns.T * safe_divide(1.0, jnp.sqrt(squares))[None, :]
    log_det = jnp.log(jnp.where(squares > 0, squares, 1)).sum()
    return squares == 0, NullSpace(columns[:height], columns[height:], log_det)


class Factors(NamedTuple):
    """The solution at some lam. Its posterior covariance is `whitener @ whitener.T`."""

    unknowns: Array
    whitener: Array
    rss: Array
    # log det(Z'Z + penalty) - log det+(penalty)
    log_det: Array


@jax.jit  # so that it is traced once
def factorise(system: System, lams: Array) -> Factors:
    """Solve by QR, which keeps each row accurate whatever its weight (Cox and Higham 1998).

    For that the heavy rows go first, and each pivot is the largest entry that is left in its row.
    """
    penalty, size = matmul(lams, system.stiffness), len(system.aliased)
    roots = jnp.sqrt(penalty)
    stacked = jnp.concatenate([jnp.diag(jnp.where(system.aliased, 1, roots)), system.design])
    rows = jnp.argsort(-abs(stacked).max(axis=1), stable=True)
    stacked = take(stacked, rows)
    columns = dense.pivot_columns(stacked[:size])
    q, triangle = dense.orthogonalise(take(stacked.T, columns).T)
    back = (columns[None, :] == lax.iota(columns.dtype, size)[:, None]).argmax(axis=1)
    whitener = take(dense.invert_triangle(triangle), back)
    response = take(jnp.pad(system.response, (size, 0)), rows)
    whitened = matmul(response, q)
    rss = (
        system.unexplained + jnp.where(rows < size, 0, (response - matmul(q, whitened)) ** 2).sum()
    )
    pivots = abs(jnp.diagonal(triangle)) / take(jnp.where(penalty > 0, roots, 1), columns)
    return Factors(matmul(whitener, whitened), whitener, rss, 2 * jnp.log(pivots).sum())


class Solution(NamedTuple):
    """A penalized least-squares fit, in the basis's coefficients."""

    coef: Array
    # Their posterior covariance is sigma**2 * covariance_root @ covariance_root.T.
    covariance_root: Array
    summary: Summary
    # Each unknown's part of df.
    unknown_df: Array
    # The derivative of coef in each log lam, in columns.
    motion: Array
    rates: Rates


def solution(system: System, log_lam: Array, factors: Factors) -> Solution:
    """The coefficients and the statistics that follow from the factors at this lam."""
    (unknowns, whitener, rss, log_det), sizes = factors, system.sizes
    each = system.lams(log_lam)[:, None] * system.stiffness
    penalty, root = each.sum(axis=0), matmul(system.columns, whitener)
    unknown_df = jnp.where(system.aliased, 0, 1 - penalty * (whitener**2).sum(axis=1))
    penalties = matmul(each, unknowns**2)
    penalized_df = matmul(safe_divide(each, penalty[None, :]), unknown_df)
    df = jnp.minimum(unknown_df.sum(), sizes.rank)
    # Below the floor, each direction that the data determine goes on adding to the determinant.
    shortfall = jnp.maximum(system.log_floor - log_lam.reshape(-1), 0)
    log_det += (jnp.where(penalized_df > 1e-9, shortfall, 0) * penalized_df).sum()
    by_lam = penalties.reshape(log_lam.shape), penalized_df.reshape(log_lam.shape)
    summary = Summary(rss, penalties.sum(), df, sizes.n - df, log_det, by_lam)
    pushes, covariance = matmul(each * unknowns[None, :], whitener), matmul(whitener, whitener.T)
    shrinking = matmul(each, jnp.diagonal(covariance) - matmul(covariance**2, penalty))
    rates = rates_of(pushes, shrinking, log_lam)
    coef, motion = matmul(system.columns, unknowns), -matmul(root, pushes.T)
    return Solution(coef, root, summary, unknown_df, motion, rates)


def rates_of(pushes: Array, shrinking: Array, log_lam: Array) -> Rates:
    """With C the covariance and P = sum(P[j]) the penalty, the rates in log lam[j].

    They are 2 u' P C P[j] u and tr(P[j] (C - C P C)). `pushes` holds each P[j] u, whitened.
    """
    growth = 2 * matmul(pushes, pushes.sum(axis=0))
    return Rates(growth.reshape(log_lam.shape), shrinking.reshape(log_lam.shape))
