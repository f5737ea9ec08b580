"""The spectral (Demmler-Reinsch) form: one decomposition, then each lam costs a few sums."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.dense import singular
from jaxspline.solvers.penalized import Solution, System, factorise
from jaxspline.solvers.summary import Summary
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, only_if

GRID_SIZE = 96


class Spectrum(NamedTuple):
    """Uncoupled modes. At the reference lam, `data + penalty` is one for each."""

    log_reference: Array
    data: Array
    penalty: Array
    response: Array
    # The coefficients of each mode, in columns.
    modes: Array
    # The fit in the null space, which is taken out first so that none of it leaks into the modes.
    free_coef: Array
    unexplained: Array
    n: Array

    @property
    def seen(self) -> Array:
        return self.data > 0

    def solve(self, log_lam: Array) -> Solution:
        """Differentiable in lam alone. Modes that the data do not see are left out."""
        penalty = self.penalty * jnp.exp(log_lam - self.log_reference)
        total = jnp.where(self.seen, self.data + penalty, 1)
        kept, shrunk = self.data / total, jnp.where(self.seen, penalty / total, 0)
        summary = Summary(
            rss=self.unexplained + ((shrunk * self.response) ** 2).sum(),
            penalty=(kept * shrunk * self.response**2).sum(),
            df=kept.sum(),
            residual_df=(self.n - self.seen.sum(dtype=kept.dtype)) + shrunk.sum(),
            log_det=jnp.log1p(self._stretch() * jnp.exp(self.log_reference - log_lam)).sum(),
        )
        coef = self.free_coef + matmul(self.modes, jnp.sqrt(self.data) * self.response / total)
        root = self.modes * jnp.where(self.seen, 1 / jnp.sqrt(total), 0)[None, :]
        return Solution(coef, root, summary)

    def _stretch(self) -> Array:
        """The lam, over the reference, at which each mode is halved; zero if there is none."""
        return divide(self.data, self.penalty)

    def grid(self, log_floor: Array) -> Array:
        stretch = self._stretch()
        most = jnp.maximum(stretch.max(), epsilon(stretch))
        least = jnp.where(stretch > 0, stretch, most).min()
        # Close to interpolation nothing is left to estimate the noise from.
        spare = self.n > self.seen.sum(dtype=self.n.dtype)
        margin = jnp.where(spare, math.log(epsilon(stretch)), math.log(1e-3))
        hi = self.log_reference + jnp.log(most) + math.log(1e4)
        lo = jnp.maximum(self.log_reference + jnp.log(least) + margin, log_floor)
        return jnp.linspace(jnp.minimum(lo, hi - 1), hi, GRID_SIZE)


def _without_free_fit(system: System) -> tuple[System, Array]:
    """Gram-Schmidt on the null space's columns and the response, carrying their coefficients."""
    rows, order = len(system.design), system.idle.size
    columns = jnp.concatenate([system.design, system.to_coef]).T[len(system.penalty) :]
    remaining = jnp.concatenate([columns, jnp.pad(system.response, (0, len(system.to_coef)))[None]])

    def remove(index: Array, remaining: Array) -> Array:
        products = (remaining[:, :rows] * remaining[index, None, :rows]).sum(axis=1)
        return remaining - divide(products, products[index])[:, None] * remaining[index, None]

    last = lax.fori_loop(0, order, remove, remaining)[-1]
    return system._replace(response=last[:rows]), -last[rows:]


def decompose(system: System) -> Spectrum:
    system, free_coef = _without_free_fit(frozen(system))
    size, order = system.design.shape[1], system.idle.size
    # The modes span about size**(2 * order) in lam. The first SVD resolves twice as many decades
    # above the reference as below it.
    log_reference = system.log_balance + 2 * order / 3 * math.log(max(size / math.pi, 1))
    factors = factorise(system, log_reference)
    sines, rotation = singular(factors.penalty_q)  # roughest first
    remaining = size - jnp.arange(size, dtype=sines.dtype)
    penalty = jnp.where(remaining <= system.least_df, 0, sines**2)
    seen = remaining <= system.rank

    def resolve_rough_end() -> Array:
        by_data = singular(factors.data_q)[1][::-1]
        return jnp.where(penalty[:, None] > 0.5, by_data, rotation)

    crowded = (seen & (1 - penalty < 1e4 * epsilon(sines))).any()
    rotation = only_if(crowded, resolve_rough_end, rotation)
    shapes = matmul(factors.data_q, rotation.T)
    data = (shapes**2).sum(axis=0)
    data = jnp.where(seen & (data > (16 * epsilon(data)) ** 2), data, 0)
    shapes *= divide(1.0, jnp.sqrt(data))[None, :]

    # A rough mode is read off the residual, where the smooth bulk of the response cannot leak in.
    residual = system.response - matmul(factors.data_q, matmul(system.response, factors.data_q))
    response = jnp.where(
        penalty > 0.5, divide(matmul(residual, shapes), penalty), matmul(system.response, shapes)
    )
    unseen = residual - matmul(shapes, penalty * response)
    return Spectrum(
        log_reference=log_reference,
        data=data,
        penalty=penalty,
        response=response,
        modes=matmul(system.to_coef, matmul(factors.whitener, rotation.T)),
        free_coef=free_coef,
        unexplained=system.unexplained + (unseen**2).sum(),
        n=system.n,
    )
