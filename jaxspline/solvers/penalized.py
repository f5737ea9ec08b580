"""Penalized least squares on a basis, by QR, exact from lam = 0 to inf in float32 too.

The penalty is never added to the Gram matrix: its square root is stacked under the data's. Its
null space gets columns of its own, in which the penalty is exactly zero, in place of as many
basis functions. The unknowns below are in these coordinates, the null space last.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import Live
from jaxspline.solvers import dense, local_fits
from jaxspline.solvers.banded import triangularise
from jaxspline.solvers.local_fits import Centres, Sums
from jaxspline.solvers.summary import Summary
from jaxspline.support.arrays import (
    einsum,
    epsilon,
    frozen,
    matmul,
    only_if,
    variation,
    with_value,
)


class System(NamedTuple):
    """Minimise `|response - design @ u|**2 + unexplained + lam * |penalty @ u[:k]|**2`."""

    # Constants, which give every value.
    design: Array
    response: Array
    penalty: Array
    # The design on the basis's own coefficients.
    triangle: Array
    # The penalty again, on the differences of the coefficients if it leaves constants free.
    step_rows: Array
    unexplained: Array
    n: Array
    rank: Array
    # 1 for a null-space column that the data are too few to determine; it is then held at zero.
    idle: Array
    # The lam at which data and penalty weigh the same on a typical coefficient, and that weight.
    log_balance: Array
    log_weight: Array
    # Whether the data touch more coefficients than they can determine.
    deficient: Array

    # These also carry derivatives.
    penalty_rows: Array
    to_coef: Array
    live: Live
    sums: Sums
    mean_y: Array

    @property
    def least_df(self) -> Array:
        return self.idle.size - self.idle.sum()

    @property
    def log_floor(self) -> Array:
        """A lam that stands for zero: smaller ones change nothing but the rounding error."""
        return self.log_balance + jnp.where(self.deficient, 1.25, 3) * math.log(epsilon(self.n))

    @property
    def log_ceiling(self) -> Array:
        """A lam that stands for infinity."""
        return self.log_balance - 4 * math.log(epsilon(self.n))

    def unbounded_variance(self, log_lam: Array) -> Array:
        """At lam = 0, a variance above this means that the data leave the curve free there."""
        limit = jnp.exp(-self.log_weight) / epsilon(self.n)
        return jnp.where(log_lam < self.log_floor, limit, jnp.inf)


class Solution(NamedTuple):
    coef: Array
    # The posterior covariance of coef is sigma**2 * covariance_root @ covariance_root.T.
    covariance_root: Array
    summary: Summary


class Factors(NamedTuple):
    """The stacked rows are `[data_q; penalty_q] @ inv(whitener)`."""

    data_q: Array
    penalty_q: Array
    whitener: Array
    unknowns: Array
    log_det: Array


def log_geometric_mean(values: Array) -> Array:
    """The log of the geometric mean of the positive values."""
    positive = values > 0
    logs = jnp.log(jnp.where(positive, values, 1))
    return logs.sum() / jnp.maximum(positive.sum(dtype=logs.dtype), 1)


def build_system(
    sums: Sums, centres: Centres, live: Live, penalty: Array, null_space: Array, wraps: bool
) -> tuple[System, local_fits.Rows]:
    """Set up the problem. That is enough for the curve; its statistics also need `n`, and the
    residuals within the pieces added to `unexplained`.

    Args:
        live: the basis in the frame of `centres`.
        penalty: the penalty's square root.
        null_space: coefficients of the curves that the penalty leaves free.
        wraps: whether the live coefficients wrap around at the end.
    """
    size, dtype = len(null_space), null_space.dtype
    live = Live(live.first, centres.to_dickson(live.polynomials))
    rows = local_fits.to_rows(sums, centres)
    banded = (rows.design[:, :, None, :] * frozen(live.polynomials)[:, None]).sum(axis=-1)
    unwrapped = size + (banded.shape[-1] - 1) * wraps
    triangle, response, leftover = triangularise(live.first, banded, rows.response, unwrapped)
    rank = jnp.minimum((jnp.diagonal(triangle) != 0).sum(dtype=dtype), size)
    if wraps:
        triangle = jnp.pad(triangle, ((0, 0), (0, -len(triangle) % size)))
        triangle = triangle.reshape(len(triangle), -1, size).sum(axis=1)

    data_weight, stiffness = (triangle**2).sum(axis=0), frozen(penalty**2).sum(axis=0)
    log_weight = log_geometric_mean((triangle**2).sum(axis=1))
    log_balance = log_weight - log_geometric_mean(jnp.where(data_weight > 0, stiffness, 0))
    # A knot repeated at an end leaves a function that is zero everywhere.
    dead = (data_weight == 0) & (stiffness == 0) & (len(penalty) > 0)
    support = jnp.sqrt(jnp.minimum(data_weight * jnp.exp(-log_weight), 1))
    kept = penalized_columns(frozen(null_space), jnp.where(dead, 0, support + 1e-3))
    selection = (jnp.arange(size)[:, None] == kept[None, :]).astype(dtype)

    idle = (jnp.arange(null_space.shape[1], dtype=dtype) >= rank).astype(dtype)
    to_coef = jnp.concatenate([selection, null_space * (1 - idle)[None, :]], axis=1)
    penalty_rows = jnp.concatenate([penalty[:, kept], jnp.diag(dead[kept].astype(dtype))])
    system = System(
        design=matmul(triangle, frozen(to_coef)),
        triangle=triangle,
        response=response,
        unexplained=leftover,
        n=jnp.zeros_like(leftover),
        rank=rank,
        idle=idle,
        log_balance=log_balance,
        log_weight=log_weight,
        deficient=wraps | (rank < (data_weight > 0).sum(dtype=dtype)),
        penalty=dense.upper_triangle(penalty_rows),
        step_rows=frozen(_on_steps(penalty) if null_space.shape[1] else penalty),
        penalty_rows=penalty_rows,
        to_coef=to_coef,
        live=live,
        sums=sums,
        mean_y=centres.mean_y,
    )
    return system, rows


def penalized_columns(null_space: Array, support: Array) -> Array:
    """All functions but those that the null space replaces: far apart and well within the data."""
    size, count = null_space.shape
    if not count:
        return jnp.arange(size)
    replaced = dense.pivot_rows(null_space * support[:, None])[:count]
    is_kept = (jnp.arange(size, dtype=replaced.dtype)[:, None] != replaced[None, :]).all(axis=1)
    return jnp.nonzero(is_kept, size=size - count)[0]


def factorise(system: System, log_lam: Array) -> Factors:
    system, log_lam = frozen((system, log_lam))
    design, response = system.design, system.response
    root_lam = jnp.exp(log_lam / 2)
    scaled = root_lam * system.penalty
    penalty = jax.scipy.linalg.block_diag(scaled, jnp.diag(system.idle))
    q, whitener = dense.orthonormalise(jnp.concatenate([design, penalty]))
    data_q, penalty_q = q[: len(design)], q[len(design) :]
    unknowns = matmul(whitener, matmul(response, data_q))

    def refine(unknowns: Array) -> Array:
        """Remove the error that rounding leaves in weakly held directions."""
        pull = root_lam * _penalty_gradient(system, root_lam * unknowns)
        misfit = response - matmul(design, unknowns)
        correction = matmul(misfit, data_q) - matmul(pull, whitener)
        # Very stiff spans make the correction itself noise, and there none is needed.
        sound = matmul(abs(pull), abs(whitener)).max() < abs(response).sum()
        return jnp.where(sound, unknowns + matmul(whitener, correction), unknowns)

    unknowns = refine(unknowns)
    against = jnp.pad(jnp.diagonal(scaled), (0, system.idle.size), constant_values=1)
    log_det = -2 * jnp.log(abs(jnp.diagonal(whitener) * against)).sum()
    return Factors(data_q, penalty_q, whitener, unknowns, log_det)


def _penalty_gradient(system: System, unknowns: Array) -> Array:
    """Half the gradient of the roughness, from the coefficients' differences.

    On a smooth curve the penalty's own rows would cancel to a thousandth of their size or less.
    """
    count, rows = len(system.penalty), system.step_rows
    selection = system.to_coef[:, :count]
    if not system.idle.size:
        return matmul(matmul(rows, unknowns), rows)
    pull = matmul(matmul(rows, jnp.diff(matmul(selection, unknowns[:count]))), rows)
    return jnp.pad(matmul(-jnp.diff(jnp.pad(pull, 1)), selection), (0, system.idle.size))


def _on_steps(rows: Array) -> Array:
    """The same rows, which each sum to zero, acting on the differences of the coefficients."""
    column = jnp.arange(rows.shape[1])[None, :]
    last = jnp.where(rows != 0, column, 0).max(axis=1, keepdims=True)
    return jnp.where(column < last, -lax.cumsum(rows, axis=1), 0)[:, :-1]


def _usable(system: System, log_lam: Array) -> Array:
    high = (log_lam > system.log_ceiling) | (system.rank <= system.idle.size)
    low = log_lam < system.log_floor
    return jnp.where(high, system.log_ceiling, jnp.where(low, system.log_floor, log_lam))


def _residuals(system: System, factors: Factors) -> tuple[Array, Array]:
    """Of the data's rows and of the penalty's."""
    whitened = matmul(system.response, factors.data_q)
    return system.response - matmul(factors.data_q, whitened), matmul(factors.penalty_q, whitened)


def _solve(system: System, log_lam: Array) -> Solution:
    usable = _usable(system, log_lam)
    factors = factorise(system, usable)
    misfit, roughness = _residuals(system, factors)
    df = (factors.data_q**2).sum()
    # Below the floor, each direction that the data determine goes on adding to the determinant.
    shortfall = jnp.where(system.rank > system.least_df, jnp.maximum(usable - log_lam, 0), 0)
    summary = Summary(
        rss=system.unexplained + (misfit**2).sum(),
        penalty=(roughness**2).sum(),
        df=df,
        residual_df=system.n - df,
        log_det=factors.log_det + (system.rank - system.least_df) * shortfall,
    )
    root = matmul(system.to_coef, factors.whitener)
    return Solution(matmul(system.to_coef, factors.unknowns), root, summary)


@jax.custom_jvp
def solve(system: System, log_lam: Array, known: tuple[Array, Solution] | None = None) -> Solution:
    """`known` is whether the solution has been found another way, and that solution."""
    if known is None:
        return _solve(system, log_lam)
    found = known[0] & (_usable(system, log_lam) == log_lam)
    return only_if(~found, lambda: _solve(system, log_lam), known[1])


@solve.defjvp
def _solve_jvp(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    system, log_lam = frozen(primals[:2])
    # Where the data leave directions free, derivatives divide rounding error by lam, and so they
    # are taken at a larger lam than the values.
    log_steady = system.log_balance + 0.6 * math.log(epsilon(system.n))
    unsteady = system.deficient & (log_lam < log_steady)

    def model(system: System, log_lam: Array) -> Solution:
        finite = jnp.where(jnp.isfinite(log_lam), log_lam, 0)
        lam = jnp.exp(jnp.where(unsteady, jnp.minimum(finite - log_steady, 0), 0))
        raised = log_steady + jnp.where(log_lam > -jnp.inf, jnp.log1p(variation(lam)), 0)
        return _nearby(system, _usable(system, jnp.where(unsteady, raised, log_lam)))

    solution, tangent = jax.jvp(model, primals[:2], tangents[:2])
    exact = only_if(unsteady, lambda: _solve(system, log_lam), frozen(solution))
    return jax.tree.map(with_value, exact, solution), tangent


def _nearby(system: System, log_lam: Array) -> Solution:
    """The solution, as a function that is right to every order around the present values.

    The normal equations are differentiated, not the factorisation. They are written for a step
    from the present solution in whitened coordinates, where their matrix is now the identity.
    """
    factors = factorise(system, log_lam)
    misfit, roughness = _residuals(frozen(system), factors)
    directions = jnp.concatenate([factors.whitener, factors.unknowns[:, None]], axis=1)
    coef = matmul(system.to_coef, directions)

    # Both halves of the objective are quadratic forms in (step, 1).
    gram, cross, square, _ = system.sums
    local = system.live.combine(coef).at[:, 0, -1].add(-system.mean_y)
    linear = einsum("pa,pai->i", cross, local)
    fit = einsum("pai,paj->ij", local, einsum("pab,pbi->pai", gram, local))
    fit = fit.at[-1].add(-linear).at[:, -1].add(-linear).at[-1, -1].add(square.sum())
    exact = jnp.concatenate([factors.data_q, -misfit[:, None]], axis=1)
    fit = with_value(matmul(exact.T, exact).at[-1, -1].add(system.unexplained), fit)

    count = len(system.penalty)
    exact = jnp.concatenate([factors.penalty_q, roughness[:, None]], axis=1)[:count]
    rows = matmul(jnp.exp(log_lam / 2) * system.penalty_rows, directions[:count])
    rough = with_value(matmul(exact.T, exact), matmul(rows.T, rows))

    change = variation(fit + rough)
    root, log_det = dense.near_identity(change[:-1, :-1])
    step = jnp.append(-matmul(root, matmul(change[:-1, -1], root)), jnp.ones(1, coef.dtype))
    # Refine once, from residuals: in the sums, a heavy point's rounding swamps the light ones.
    residual = cross - (gram * matmul(local, step)[:, None, :]).sum(axis=-1)
    slack = einsum("pa,pai->i", residual, local) - matmul(matmul(rows, step), rows)
    step = step.at[:-1].add(matmul(root, matmul(variation(slack[:-1]), root)))
    df = (root * matmul(fit[:-1, :-1], root)).sum()
    rows = matmul(system.penalty_rows, dense.invert_triangle(system.penalty))
    log_det -= count * log_lam + dense.near_identity(variation(matmul(rows.T, rows)))[1]
    summary = Summary(
        rss=matmul(step, matmul(fit, step)),
        penalty=matmul(step, matmul(rough, step)),
        df=df,
        residual_df=system.n - df,
        log_det=with_value(factors.log_det, log_det),
    )
    return Solution(matmul(coef, step), matmul(coef[:, :-1], root), summary)
