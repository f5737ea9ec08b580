"""Quick ways to try many lam on a smoothing spline."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.kalman.filters import Scales, filter_forward
from jaxspline.solvers.kalman.smoother import Smoother, log_determinant
from jaxspline.solvers.spectral import Spectrum
from jaxspline.solvers.summary import Profile, Rates, Sizes, Summary, by_differentiation
from jaxspline.support import dense
from jaxspline.support.arrays import epsilon, matmul, safe_divide
from jaxspline.support.loops import by_platform
from jaxspline.support.types import PyTree

# The smoother matrices that are added up to find the modes, and their widest spacing in log lam.
REFERENCES, WIDEST_SPACING = 10, 8.0


def _grid(smoother: Smoother, criterion: str, margin: int = 0) -> Array:
    """Even in log lam, and `margin` steps wider at each end than the range that matters."""
    size = smoother.y.size
    sparse = criterion in ("reml", "default") or size > 50_000  # REML's dips are broad
    lanes = 64 if size <= 100 else 24 if sparse else 64 if size <= 500 else 32
    lo, hi = smoother.log_roughest, smoother.log_flattest()
    extra = margin * (hi - lo) / (lanes - 2)
    return jnp.linspace(lo - extra, hi + extra, lanes)


def _cost_and_determinant(smoother: Smoother, scales: Scales) -> tuple[Array, Array]:
    found = filter_forward(scales, smoother.chain)
    return scales.noise * found.cost, log_determinant(found, scales)


def _for_each_lam[Result](
    function: Callable[[PyTree, PyTree], Result],
) -> Callable[[PyTree, PyTree], Result]:
    """Vector lanes go to the lam of one curve, but to the curves of a batch: both would not fit."""
    in_lanes = jax.vmap(function, (None, 0))
    mapped = jax.custom_batching.custom_vmap(in_lanes)

    @mapped.def_vmap
    def for_batch(size: int, batched: object, data: PyTree, lams: PyTree) -> tuple[Result, PyTree]:
        axes = tuple(jax.tree.map(lambda own: 0 if own else None, batched))

        def in_turn(data: PyTree, lams: PyTree) -> Result:
            return lax.map(lambda lam: function(data, lam), lams)

        both, turns = jax.vmap(in_lanes, axes), jax.vmap(in_turn, axes)
        results = both(data, lams) if size < 32 else by_platform(turns, both, data, lams)
        return results, jax.tree.map(lambda _: True, results)

    return mapped


class Filtering(NamedTuple):
    """By one pass for each lam, which stores nothing.

    It gives the least cost Q and the determinant, and the rest are their derivatives: the penalty
    is dQ / d(log lam), and df less its least value is -d(log_det) / d(log lam).
    """

    smoother: Smoother
    criterion: str

    @property
    def sizes(self) -> Sizes:
        return self.smoother.sizes

    @property
    def tolerance(self) -> float:
        # On long data each step is costly, and lam has far less effect than the noise.
        y = self.smoother.y
        rough = y.size > 1000 or self.criterion == "default"  # whose steps take two passes
        return 1e-2 if y.size > 50_000 else 1e-4 if rough else epsilon(y) ** 0.6

    def summary(self, log_lam: Array) -> Summary:
        if self.criterion == "reml":
            return self._from_one_pass(log_lam)
        return self.smoother.summary(log_lam)

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]:
        """To nine digits from two passes, at half the cost of differentiating again."""
        step, criterion = 1e-4, self.criterion

        def one(smoother: Smoother, log_lam: Array) -> Summary:
            return Filtering(smoother, criterion)._from_one_pass(log_lam)

        def in_turn(smoother: Smoother, both: Array) -> Summary:
            return lax.map(partial(one, smoother), both)

        both = log_lam + jnp.array([-step, step])
        pair = by_platform(in_turn, jax.vmap(one, (None, 0)), self.smoother, both)
        rates = Rates(
            (pair.rss[1] - pair.rss[0]) / (2 * step), (pair.df[0] - pair.df[1]) / (2 * step)
        )
        return jax.tree.map(jnp.mean, pair), rates

    def _from_one_pass(self, log_lam: Array) -> Summary:
        noise, diffusion = self.smoother.sites.scales(log_lam)
        (cost, log_det), (penalty, rate) = jax.jvp(
            lambda diffusion: _cost_and_determinant(self.smoother, Scales(noise, diffusion)),
            (diffusion,),
            (-diffusion,),
        )
        df = self.sizes.null_dimension - rate
        return Summary(cost - penalty, penalty, df, self.sizes.n - df, log_det)

    def leave_one_out(self, log_lam: Array) -> Array:
        return self.smoother.leave_one_out(log_lam)

    def on_grid(self) -> Profile:
        """Here the derivatives come from the neighbouring lam."""
        grid = _grid(self.smoother, self.criterion, margin=int(self.criterion != "reml"))
        scales = self.smoother.sites.scales(grid)
        cost, log_det = _for_each_lam(_cost_and_determinant)(self.smoother, scales)
        if self.criterion == "reml":
            unknown = jnp.full_like(cost, jnp.nan)
            return Profile(grid, Summary(cost, jnp.zeros_like(cost), unknown, unknown, log_det))
        step, lanes = grid[1] - grid[0], len(grid)

        def across(apart: int) -> Array:
            """Difference quotients about the middle of each step, from lam this far apart."""
            low, high = (
                slice((3 - apart) // 2, lanes - (3 + apart) // 2),
                slice((3 + apart) // 2, lanes - (3 - apart) // 2),
            )
            rss = cost[low] - (cost[high] - cost[low]) / jnp.expm1(apart * step)
            return jnp.stack([rss, (log_det[low] - log_det[high]) / (apart * step)])

        near = across(1)
        rss, df = near + (near - across(3)) / 8  # Richardson's extrapolation
        rss, df = jnp.maximum(rss, jnp.maximum(near[0] / 2, 0)), df + self.sizes.null_dimension
        penalty = jnp.exp(_midway(jnp.log(cost + self.sizes.rounding))) - rss
        summary = Summary(rss, penalty, df, self.sizes.n - df, _midway(log_det))
        return Profile(grid[1:-2] + step / 2, summary)


def _midway(values: Array) -> Array:
    """The cubic through each four in a row, at their middle."""
    return (9 * (values[1:-2] + values[2:-1]) - (values[:-3] + values[3:])) / 16


class Modes(NamedTuple):
    """What uncouples the smoother for every y on the same sites (Demmler and Reinsch)."""

    # From y to the amplitude of each mode, in rows.
    analysis: Array
    # The log lam that halves each mode. It is inf for a line and -inf for what no curve can fit.
    log_half: Array

    @staticmethod
    def resolve(smoother: Smoother) -> Array:
        """Whether they would be as exact as the filters."""
        weights = smoother.sites.weights.astype(smoother.y.dtype)
        lightest = jnp.where(weights > 0, weights, jnp.inf).min()
        width = smoother.log_flattest() - smoother.log_roughest
        return (width < WIDEST_SPACING * (REFERENCES - 1)) & (lightest > epsilon(weights) ** 0.5)

    @staticmethod
    def of(smoother: Smoother) -> Modes:
        """One smoother matrix resolves only the modes that its lam about halves.

        But they all commute, and the eigenvalues of a sum of several are nearly linear in
        `log_half`. So the sum resolves the whole spectrum.
        """
        lo, hi = smoother.log_roughest, smoother.log_flattest()
        references, size = jnp.linspace(lo, hi, REFERENCES), smoother.y.size
        root = jnp.sqrt(smoother.sites.weights.astype(lo.dtype))

        def add(total: Array, log_lam: Array) -> tuple[Array, None]:
            def smooth(y: Array) -> Array:
                return root * smoother._replace(y=y).solve(log_lam).cubics[:, 0]

            return total + jax.vmap(smooth)(jnp.diag(safe_divide(1.0, root))), None

        total = lax.scan(add, jnp.zeros_like(root, shape=(size, size)), references)[0]
        values, vectors = dense.eigen(total)

        def bisect(level: Array, log_half: Array) -> Array:
            reached = jax.nn.sigmoid(log_half[:, None] - references[None, :]).sum(axis=1)
            step = (hi - lo + 40) * 0.5 ** (level + 2).astype(lo.dtype)
            return log_half + jnp.where(reached < values, step, -step)

        log_half = lax.fori_loop(0, 56, bisect, jnp.zeros_like(values) + (lo + hi) / 2)
        rank = size - jnp.arange(size, dtype=lo.dtype)
        log_half = jnp.where(rank <= smoother.sizes.null_dimension, jnp.inf, log_half)
        log_half = jnp.where(rank > smoother.sizes.rank, -jnp.inf, log_half)
        # Take the lines out exactly, so that a large one does not leak into the other modes.
        x = jnp.cumsum(smoother.sites.gaps) - smoother.sites.gaps
        for line in (root, root * (x - safe_divide((root**2 * x).sum(), (root**2).sum()))):
            share = safe_divide(matmul(line, vectors), (line**2).sum())
            vectors -= line[:, None] * share[None, :]
        return Modes(vectors.T * root[None, :], log_half)

    def profiler(self, filtering: Filtering) -> Diagonal:
        smoother = filtering.smoother
        middle = (smoother.log_roughest + smoother.log_flattest()) / 2
        amplitudes, offset = matmul(self.analysis, smoother.y), self.log_half - middle
        unexplained = jnp.where(offset == -jnp.inf, amplitudes**2, 0).sum()
        data, penalty = jax.nn.sigmoid(offset), jax.nn.sigmoid(-offset)
        spectrum = Spectrum(middle, data, penalty, amplitudes, unexplained, smoother.sizes.n)
        return Diagonal(spectrum, filtering)


class Diagonal(NamedTuple):
    """By the modes, where each lam costs a few sums."""

    spectrum: Spectrum
    filtering: Filtering

    @property
    def sizes(self) -> Sizes:
        return self.filtering.sizes

    @property
    def tolerance(self) -> float:
        return self.filtering.tolerance

    def summary(self, log_lam: Array) -> Summary:
        return self.spectrum.summary(log_lam)

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]:
        return by_differentiation(self.summary, log_lam)

    def leave_one_out(self, log_lam: Array) -> Array:
        return self.filtering.leave_one_out(log_lam)

    def on_grid(self) -> Profile:
        return self.spectrum.on_grid(_grid(*self.filtering))
