"""The solver for a curve on any basis: from observations to the numbers that criteria need."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis, Live
from jaxspline.polynomial.powers import horner_by_piece
from jaxspline.polynomial.spans import find_piece_compactly, wrap
from jaxspline.solvers import local_fits
from jaxspline.solvers.local_fits import Centres, Rows, RowStream, Sums
from jaxspline.solvers.penalized import Solution, System, build_system, solve
from jaxspline.solvers.spectral import NEGLIGIBLE, Decomposition, decompose
from jaxspline.solvers.summary import ROUNDING, Sizes, Summary, Survey
from jaxspline.solvers.variance import Variance
from jaxspline.support.arrays import epsilon, frozen, only_if
from jaxspline.support.batching import first_row


class Roughness(Protocol):
    def for_fit(self, basis: Basis) -> tuple[Array, Array]:
        """The penalty's square root, and its null space in columns."""


class Layout(NamedTuple):
    """The data sorted into pieces, and the basis in each piece's own coordinate."""

    data: RowStream
    centres: Centres
    live: Live
    # For each training set.
    sums: Sums
    # The layout of the curve that the data are like, if any.
    like: Any = None

    @staticmethod
    def of(basis: Basis, data: RowStream, folds: int = 1) -> "Layout":
        """From observations whose pieces are yet to be found."""
        x = data.x
        if basis.periodic:
            x = wrap(basis.offsets, jnp.where(jnp.isfinite(x), x, 0))
        data = data._replace(piece=find_piece_compactly(basis.offsets, x), x=x)
        centres, sums = local_fits.summarise(data, basis._frame(), basis.degree, folds)
        layout = Layout(data, centres, basis._live(centres.frame), sums)
        if data.like is None:
            return layout
        return layout._replace(like=Layout.of(basis, data.without_own_y(), folds))

    def rss(self, coef: Array) -> Array:
        """Of any curve, by a pass over the data."""

        def add_up(curve: Array, piece: Array, t: Array, y: Array, w: Array) -> Array:
            return (w * (y - horner_by_piece(curve, piece, t)) ** 2).sum()

        return self.data.total(add_up, self.centres.frame, self.live.combine(coef))

    def systems(self, basis: Basis, penalty: Roughness) -> tuple[System, Rows]:
        """One for each training set, on a leading axis if there are several."""
        root, null_space = penalty.for_fit(basis)

        def build(sums: Sums) -> tuple[System, Rows]:
            return build_system(sums, self.centres, self.live, root, null_space, basis.periodic)

        several = len(self.sums.square) > 1
        own, rows = jax.vmap(build)(self.sums) if several else build(first_row(self.sums))
        if self.like is None:
            return own, rows
        shared = self.like.systems(basis, penalty)[0]  # so `vmap` factorises it only once
        return shared._replace(response=own.response, unexplained=own.unexplained), rows


class BasisSolver(NamedTuple):
    layout: Layout
    system: System
    # Present in the scout, whose lam cost next to nothing.
    decomposition: Decomposition | None = None

    @staticmethod
    def of(basis: Basis, penalty: Roughness, data: RowStream, n: Array) -> "BasisSolver":
        layout = Layout.of(basis, data)
        system, rows = layout.systems(basis, penalty)
        within = local_fits.unexplained(layout.data, layout.centres, first_row(layout.sums), rows)
        return BasisSolver(layout, system._replace(unexplained=system.unexplained + within, n=n))

    @property
    def sizes(self) -> Sizes:
        system = self.system
        weight = system.rank * jnp.exp(system.log_weight)
        return Sizes(
            system.n, system.least_df, system.rank, weight * (ROUNDING * epsilon(weight)) ** 2
        )

    def solve(self, log_lam: Array) -> Solution:
        quick = self.decomposition
        return quick.solve(log_lam) if quick else solve(self.system, log_lam)

    def solve_after(self, scout: "BasisSolver | None", log_lam: Array) -> Solution:
        """`solve`, without a new factorisation where the scout's will do."""
        if not scout or not scout.decomposition or epsilon(log_lam) > NEGLIGIBLE:
            return self.solve(log_lam)
        quick, at = scout.decomposition, frozen(log_lam)
        return solve(self.system, log_lam, (quick.is_exact(at), quick.solve(at)))

    def summary(self, log_lam: Array) -> Summary:
        return self.solve(log_lam).summary

    def summary_of(self, coef: Array, covariance_root: Array, best: Summary) -> Summary:
        """For a curve that a constraint keeps from the best, whose REML score it retains."""
        data, centres, live, *_ = self.layout

        def add_up(variance: Variance, piece: Array, t: Array, y: Array, w: Array) -> Array:
            return (w * variance(piece, t)).sum()

        rss = self.layout.rss(coef)
        df = data.total(add_up, centres.frame, Variance.of(live.combine(covariance_root)))
        return Summary(rss, best.rss + best.penalty - rss, df, self.system.n - df, best.log_det)

    def is_swamped(self, coef: Array, rss: Array) -> Array:
        """Whether the curve swings so wide that rounding leaves it far from what `rss` says."""
        layout, coef, rss = frozen((self.layout, coef, rss))
        wide = abs(coef).max() > 0.1 * epsilon(coef) ** -0.5
        measured = only_if(wide, lambda: layout.rss(coef), rss)
        return measured > 1.05 * rss + 1e-4 * layout.sums.gram[..., 0, 0].sum()

    def leave_one_out(self, log_lam: Array) -> Array:
        data, centres, live, *_ = self.layout
        coef, covariance_root, _ = self.solve(log_lam)
        curve, variance = live.combine(coef), Variance.of(live.combine(covariance_root))

        def add_up(fit: Any, piece: Array, t: Array, y: Array, w: Array) -> Array:
            curve, variance = fit
            residual = y - horner_by_piece(curve, piece, t)
            slack = 1 - w * variance(piece, t)
            # With leverage within rounding of one, the quotient is noise: rule this lam out.
            sound = slack > 256 * epsilon(slack)
            return jnp.where(sound, w * (residual / jnp.where(sound, slack, 1)) ** 2, jnp.inf).sum()

        return data.total(add_up, centres.frame, (curve, variance))

    def scout(self) -> "BasisSolver":
        return frozen(self)._replace(decomposition=decompose(self.system))

    @property
    def tolerance(self) -> float:
        return epsilon(self.system.n) ** 0.6

    def survey(self) -> Survey:
        assert self.decomposition
        spectrum = self.decomposition.spectrum
        return spectrum.survey(spectrum.grid(self.system.log_floor))
