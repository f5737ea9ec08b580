"""The penalty's eigenbasis (Demmler and Reinsch 1975), in which each lam costs a few sums.

The modes are orthogonal both over the data and under the penalty. If mode i has weight d[i] in the
data and p[i] in the penalty, the fit keeps the share d[i] / (d[i] + lam p[i]) of its amplitude.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.penalized import Factors, System
from jaxspline.solvers.summary import Profile, Summary
from jaxspline.support import dense
from jaxspline.support.arrays import matmul, only_if, safe_divide
from jaxspline.support.float64 import EPSILON

GRID_SIZE = 96
# A bound on the relative error of a solution from the modes, which is some hundred times less.
_NEGLIGIBLE = 3e-9
# An eigenvalue this much below the greatest keeps half its digits.
_RESOLVED = 1e-8


class Spectrum(NamedTuple):
    """Uncoupled modes. Their `penalty` is that at the reference lam."""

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

    def on_grid(self, grid: Array) -> Profile:
        """Curves that share their modes share all but one matrix product."""
        penalty, total = jax.vmap(self.weights)(grid)
        kept, shrunk, power = self.data[None] / total, penalty / total, self.response**2
        # A profile needs few digits, and XLA's float64 logarithm would take most of its time.
        log_halves = self.log_reference + jnp.log(self._stretch())
        log_det = jax.nn.softplus((log_halves[None, :] - grid[:, None]).astype(jnp.float32))
        summary = jax.vmap(self.summary)(grid)._replace(
            log_det=log_det.astype(grid.dtype).sum(axis=1),
            rss=self.unexplained + matmul(shrunk * shrunk, power),
            penalty=matmul(kept * shrunk, power),
        )
        return Profile(grid, summary)

    def _stretch(self) -> Array:
        """The lam, over the reference, at which each mode is halved; zero if there is none."""
        return safe_divide(self.data, self.penalty)

    def grid(self, log_floor: Array) -> Array:
        stretch = self._stretch()
        most = jnp.maximum(stretch.max(), EPSILON)
        least = jnp.where(stretch > 0, stretch, most).min()
        # Close to interpolation nothing is left to estimate the noise from.
        spare = self.n > self.seen.sum(dtype=self.n.dtype)
        margin = jnp.where(spare, math.log(EPSILON), math.log(1e-3))
        hi = self.log_reference + jnp.log(most) + math.log(1e4)
        lo = jnp.maximum(self.log_reference + jnp.log(least) + margin, log_floor)
        return jnp.linspace(jnp.minimum(lo, hi - 1), hi, GRID_SIZE)


class Decomposition(NamedTuple):
    """The spectrum of a model with one penalty, and the way back to its unknowns."""

    spectrum: Spectrum
    # The unknowns of each mode, in columns, with those of the null space first.
    modes: Array
    # The sum of the squares of the design, to which its rounding errors are proportional.
    size: Array

    @staticmethod
    def of(system: System) -> Decomposition:
        """The penalty is the identity on the unknowns that follow the free ones."""
        null_space, sizes = system.null_space, system.sizes
        count = null_space.rows.shape[1]
        overlap = matmul(null_space.rows.T, system.design[:, count:])
        design = system.design[:, count:] - matmul(null_space.rows, overlap)
        seen = jnp.arange(design.shape[1], dtype=float) < sizes.rank - sizes.null_dimension
        rotation = _right_singular_vectors(design, seen)
        rows = matmul(design, rotation)
        data = (rows**2).sum(axis=0)
        data = jnp.where(seen & (data > (16 * EPSILON) ** 2 * data.max(initial=0)), data, 0)
        rows *= safe_divide(1.0, jnp.sqrt(data))[None, :]

        # The free fit is taken out first, so that none of it leaks into the other modes.
        free = matmul(system.response, null_space.rows)
        residual = system.response - matmul(null_space.rows, free)
        amplitudes = matmul(residual, rows)
        (log_balance,) = system.log_balance
        spectrum = Spectrum(
            log_balance,
            jnp.concatenate([(~system.aliased[:count]).astype(float), data]),
            system.stiffness[0] * jnp.exp(log_balance),
            jnp.concatenate([free, amplitudes]),
            system.unexplained + ((residual - matmul(rows, amplitudes)) ** 2).sum(),
            sizes.n,
        )
        bends = jnp.pad(rotation, ((count, 0), (0, 0)))
        bends -= matmul(null_space.unknowns, matmul(overlap, rotation))
        return Decomposition(spectrum, jnp.c_[null_space.unknowns, bends], (system.design**2).sum())

    def curve(self, system: System, log_lam: Array) -> tuple[Array, Array]:
        """The coefficients and their covariance's root, without modes that the data do not see."""
        spectrum, total = self.spectrum, self.spectrum.weights(log_lam)[1]
        scale = jnp.where(spectrum.seen, lax.rsqrt(total), 0)
        root = matmul(system.columns, self.modes) * scale[None, :]
        return matmul(root, jnp.sqrt(spectrum.data) * spectrum.response * scale), root

    def factors(self, system: System, lams: Array) -> tuple[Factors, Array]:
        """The solution at a lam, and whether it is as good as a factorisation of its own."""
        spectrum, penalty = self.spectrum, lams[0] * system.stiffness[0]
        total = spectrum.data + penalty
        whitener = self.modes * safe_divide(1.0, jnp.sqrt(total))[None, :]
        unknowns = matmul(whitener, spectrum.response * jnp.sqrt(safe_divide(spectrum.data, total)))
        summary = spectrum.summary(jnp.log(lams[0]))
        factors = Factors(
            unknowns, whitener, summary.rss, summary.log_det + system.null_space.log_det
        )
        weakest = jnp.where(penalty > 0, total, jnp.inf).min()
        return factors, EPSILON * self.size < _NEGLIGIBLE * weakest


def _right_singular_vectors(matrix: Array, seen: Array) -> Array:
    """In columns, by falling singular value. Those that are `seen` must be resolved."""
    if not matrix.shape[1]:
        return matrix[:0]
    squares, vectors = dense.eigen(matmul(matrix.T, matrix))  # it takes half as long as an SVD
    blurred = (seen[::-1] & (squares < _RESOLVED * squares[-1])).any()
    return only_if(blurred, lambda: dense.singular(matrix)[1].T, vectors[:, ::-1])
