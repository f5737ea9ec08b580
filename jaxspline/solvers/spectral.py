"""The spectral (Demmler-Reinsch) form: one decomposition, then each lam costs a few sums."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.dense import eigen, singular
from jaxspline.solvers.penalized import Solution, System, factorise
from jaxspline.solvers.summary import Summary, Survey
from jaxspline.support.arrays import divide, epsilon, frozen, matmul, only_if

GRID_SIZE = 96
# A relative error that a quicker way may make. Only float64 can stay below it.
NEGLIGIBLE = 1e-12


class Spectrum(NamedTuple):
    """Uncoupled modes. At the reference lam, `data + penalty` is one for each."""

    log_reference: Array
    data: Array
    penalty: Array
    response: Array
    unexplained: Array
    n: Array

    @property
    def seen(self) -> Array:
        return self.data > 0

    def weights(self, log_lam: Array) -> tuple[Array, Array]:
        """The penalty on each mode, and its total weight. That is one if the data do not see it."""
        penalty = jnp.where(self.seen, self.penalty * jnp.exp(log_lam - self.log_reference), 0)
        return penalty, jnp.where(self.seen, self.data + penalty, 1)

    def summary(self, log_lam: Array) -> Summary:
        """Differentiable in lam alone."""
        penalty, total = self.weights(log_lam)
        kept, shrunk, power = self.data * (1 / total), penalty * (1 / total), self.response**2
        return Summary(
            rss=self.unexplained + (shrunk * shrunk * power).sum(),
            penalty=(kept * shrunk * power).sum(),
            df=kept.sum(),
            residual_df=(self.n - self.seen.sum(dtype=kept.dtype)) + shrunk.sum(),
            log_det=jnp.log1p(self._stretch() * jnp.exp(self.log_reference - log_lam)).sum(),
        )

    def survey(self, grid: Array) -> Survey:
        """Curves that share their modes share all but one matrix product."""
        penalty, total = jax.vmap(self.weights)(grid)
        kept, shrunk, power = self.data[None] / total, penalty / total, self.response**2
        # A survey needs few digits, and XLA's float64 logarithm would take most of its time.
        log_halves = self.log_reference + jnp.log(self._stretch())
        log_det = jax.nn.softplus((log_halves[None, :] - grid[:, None]).astype(jnp.float32))
        summary = jax.vmap(self.summary)(grid)._replace(
            log_det=log_det.astype(grid.dtype).sum(axis=1),
            rss=self.unexplained + matmul(shrunk * shrunk, power),
            penalty=matmul(kept * shrunk, power),
        )
        return Survey(grid, summary)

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


class Decomposition(NamedTuple):
    """The spectrum of a fit on a basis, and the way back to its coefficients."""

    spectrum: Spectrum
    # The coefficients of each mode, in columns.
    modes: Array
    # The fit in the null space, which is taken out first so that none of it leaks into the modes.
    free_coef: Array
    # What the spectrum's log determinant leaves out.
    log_det: Array

    def solve(self, log_lam: Array) -> Solution:
        """Differentiable in lam alone. Modes that the data do not see are left out."""
        spectrum, total = self.spectrum, self.spectrum.weights(log_lam)[1]
        amplitudes = jnp.sqrt(spectrum.data) * spectrum.response / total
        root = self.modes * jnp.where(spectrum.seen, 1 / jnp.sqrt(total), 0)[None, :]
        coef = self.free_coef + matmul(self.modes, amplitudes)
        summary = spectrum.summary(log_lam)
        return Solution(coef, root, summary._replace(log_det=summary.log_det + self.log_det))

    def is_exact(self, log_lam: Array) -> Array:
        """Whether `solve` is as good at this lam as a factorisation of its own."""
        spectrum = self.spectrum
        largest = jnp.exp(jnp.maximum(log_lam - spectrum.log_reference, 0))
        error = epsilon(largest) * largest / spectrum.weights(log_lam)[1].min()
        return spectrum.seen.all() & (error < NEGLIGIBLE)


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


def _modes_of_penalty(rows: Array, free: Array) -> tuple[Array, Array]:
    """The squared singular values, falling and zero where `free`, and their vectors in rows."""

    def exactly() -> tuple[Array, Array]:
        sines, rotation = singular(rows)
        return sines**2, rotation

    if epsilon(rows) > NEGLIGIBLE:
        squares, rotation = exactly()
    else:  # a third quicker, but it loses digits of the smallest
        squares, rotation = eigen(matmul(rows.T, rows))
        blurred = (~free[::-1] & (squares * NEGLIGIBLE < epsilon(rows))).any()
        squares, rotation = only_if(blurred, exactly, (squares[::-1], rotation.T[::-1]))
    return jnp.where(free, 0, squares), rotation


def decompose(system: System) -> Decomposition:
    system, free_coef = _without_free_fit(frozen(system))
    size, order = system.design.shape[1], system.idle.size
    # The modes span about size**(2 * order) in lam. The first SVD resolves twice as many decades
    # above the reference as below it.
    log_reference = system.log_balance + 2 * order / 3 * math.log(max(size / math.pi, 1))
    factors = factorise(system, log_reference)
    remaining = size - jnp.arange(size, dtype=log_reference.dtype)
    penalty, rotation = _modes_of_penalty(factors.penalty_q, remaining <= system.least_df)
    seen = remaining <= system.rank

    def resolve_rough_end() -> Array:
        by_data = singular(factors.data_q)[1][::-1]
        return jnp.where(penalty[:, None] > 0.5, by_data, rotation)

    crowded = (seen & (1 - penalty < 1e4 * epsilon(penalty))).any()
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
    unexplained = system.unexplained + (unseen**2).sum()
    spectrum = Spectrum(log_reference, data, penalty, response, unexplained, system.n)
    return Decomposition(
        spectrum,
        matmul(system.to_coef, matmul(factors.whitener, rotation.T)),
        free_coef,
        factors.log_det - spectrum.summary(log_reference).log_det,
    )
