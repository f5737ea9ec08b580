"""The solver for the exact cubic smoothing spline, with x in units of its range."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.polynomial.sums import map_and_sum
from jaxspline.solvers import messages
from jaxspline.solvers.messages import Message, advance, join, observe
from jaxspline.solvers.summary import Sizes, Summary, Survey
from jaxspline.solvers.sweeps import Chain, likelihood_sweep, sweep
from jaxspline.support.arrays import divide, epsilon, frozen, stored, take


class Sites(NamedTuple):
    """Where the observations lie, in order. An absent one has weight zero and adds no gap."""

    # With a zero at each end.
    gaps: Array
    weights: Array
    # The lam at which the curve bends on the scale of a typical gap.
    log_balance: Array

    def log_range(self) -> tuple[Array, Array]:
        """Values of log lam that stand for 0 and for inf."""
        reach = -0.6 * math.log(jnp.finfo(self.gaps.dtype).tiny)
        return self.log_balance - reach, jnp.zeros_like(self.log_balance) + reach

    def scales(self, log_lam: Array) -> tuple[Array, Array]:
        """The noise at unit weight and the diffusion. Their ratio is lam, and neither overflows."""
        floor, ceiling = self.log_range()
        log_lam = jnp.where(log_lam < floor, floor, jnp.where(log_lam > ceiling, ceiling, log_lam))
        log_total = jnp.logaddexp(log_lam, self.log_balance)
        return jnp.exp(log_lam - log_total), jnp.exp(-log_total)

    def chain(self, y: Array, noise: Array, diffusion: Array) -> Chain:
        vague = messages.vague(y)
        present = self.weights * vague > noise
        own = noise * messages.reciprocal(jnp.where(present, self.weights, 1))
        return Chain(self.gaps, y, jnp.where(present, own, vague), diffusion)

    def variance(
        self, log_lam: Array, piece: Array, before: Array, after: Array, deriv: int
    ) -> Array:
        """The posterior variance at points `before` past one site and `after` short of the next.

        The chain's own variance includes how it may wander between the sites, which a spline
        cannot do. That part is what would remain with no noise, so it is subtracted.
        """
        noise, diffusion = self.scales(log_lam)
        count = self.weights.size
        wander = jnp.where((piece == 0) | (piece == count), 0, diffusion)

        def of_chain(noise: Array) -> Array:
            chain = self.chain(jnp.zeros_like(self.weights), noise, diffusion)
            sides = []
            for site, gap, reverse in ((piece - 1, before, False), (piece, after, True)):
                index = jnp.clip(site, 0, count - 1)
                message = Message(*jnp.unstack(take(sweep(chain, reverse), index), axis=-1))
                seen = observe(message, jnp.zeros_like(gap), take(chain.noise, index))[0]
                seen = jax.tree.map(partial(jnp.where, site == index), seen, messages.nothing(gap))
                sides.append(advance(seen, gap, wander)[0])
            return messages.uncertainty(sides[0], sides[1].mirrored(), deriv, wander)

        total, rate = jax.jvp(of_chain, (noise,), (noise,))
        difference = total - of_chain(frozen(self.scales(-jnp.full_like(noise, jnp.inf))[0]))
        # With little noise the difference cancels, but then the variance is linear in the noise.
        return jnp.maximum(difference - 8 * epsilon(total) * abs(total), rate) / noise


class Smoothed(NamedTuple):
    # For each site, the cubic that starts there, in rising powers.
    cubics: Array
    summary: Summary
    leave_one_out: Array


class Smoother(NamedTuple):
    sites: Sites
    y: Array
    sizes: Sizes
    # Below this lam the curve all but interpolates.
    log_roughest: Array

    @staticmethod
    def of(gaps: Array, y: Array, weights: Array) -> "Smoother":
        """From sorted observations, the gaps between them and weights of at most about one."""

        def count(where: Array) -> Array:
            return where.sum(dtype=jnp.int32).astype(y.dtype)

        def logs(values: Array) -> Array:
            return jnp.log(jnp.where(values > 0, frozen(values), 1))

        present = weights.astype(bool)
        n, spans = count(present), count(gaps > 0)
        log_weight = 0.0 if weights.dtype == bool else divide(logs(weights).sum(), n)
        log_gap = divide(logs(gaps).sum(), spans)
        scatter = jnp.sqrt(jnp.maximum(divide((logs(gaps) ** 2).sum(), spans) - log_gap**2, 0))
        log_balance = log_weight - 3 * jnp.log(jnp.maximum(spans, 1))
        sites = Sites(jnp.pad(gaps, 1), weights.astype(y.dtype), log_balance)
        rounding = n * jnp.exp(log_weight + jnp.zeros_like(n)) * (4 * epsilon(y)) ** 2
        sizes = Sizes(n, jnp.minimum(spans + 1, 2), spans + 1, rounding)
        # Ties leave something to estimate the noise from, however small lam is.
        margin = jnp.where(n > spans + 1, math.log(1e-7), math.log(1e-4))
        roughest = log_weight + 3 * (log_gap - 1.5 * scatter) + margin
        return Smoother(
            sites, y, sizes, jnp.maximum(roughest, log_balance + 2 * math.log(epsilon(y)))
        )

    def solve(self, log_lam: Array) -> Smoothed:
        noise, diffusion = self.sites.scales(log_lam)
        chain = self.sites.chain(self.y, noise, diffusion)
        before, after = sweep(chain, False), sweep(chain, True)
        columns = (before, after, self.y, chain.noise, self.sites.weights, chain.gaps[1:])
        cubics, totals = map_and_sum(_meet, diffusion, columns)
        rss, roughness, df, residual_df, log_growth, leave_one_out = totals

        last = observe(Message(*before[-1]), self.y[-1], chain.noise[-1])[0]
        # Below the floor, each direction that the data determine goes on adding to the determinant.
        floor, free = self.sites.log_range()[0], self.sizes.most_df - self.sizes.least_df
        shortfall = jnp.where((log_lam < floor) & (free > 0), floor - log_lam, 0)
        log_det = log_growth + _log_information(last, noise) + free * shortfall
        summary = Summary(rss, noise * roughness, df, residual_df, log_det)
        return Smoothed(cubics, summary, leave_one_out)

    def summary(self, log_lam: Array) -> Summary:
        return self.solve(log_lam).summary

    def leave_one_out(self, log_lam: Array) -> Array:
        return self.solve(log_lam).leave_one_out

    def scout(self) -> "Smoother":
        return self

    @property
    def tolerance(self) -> float:
        # On long data each step costs two sweeps, and lam has far less effect than the noise.
        return 1e-2 if self.y.size > 50_000 else epsilon(self.y) ** 0.7

    def log_flattest(self) -> Array:
        """Above this lam the curve is all but a line."""
        return frozen(jnp.log(10 * jnp.maximum(self.sites.weights.sum(), 1)))

    def survey(self, likelihood: bool) -> Survey:
        """One sweep with a vector lane for each lam, which stores nothing.

        It gives the least cost Q and the determinant, which is all that the likelihood needs.
        The rest comes from neighbouring lanes: rss = d(Q / lam) / d(1 / lam), and df less its
        least value is -d(log_det) / d(log lam).
        """
        lanes = 24 if self.y.size > 50_000 else 32 if likelihood else 48
        grid = jnp.linspace(self.log_roughest, self.log_flattest(), lanes)
        noise, diffusion = self.sites.scales(grid)
        one = jnp.ones_like(grid[0])
        last, cost, growth = likelihood_sweep(self.sites.chain(self.y, one, diffusion), noise)
        cost, log_det = noise * cost, growth + _log_information(last, noise)
        if likelihood:
            unknown = jnp.full_like(cost, jnp.nan)
            return Survey(grid, Summary(cost, jnp.zeros_like(cost), unknown, unknown, log_det))
        step = grid[1] - grid[0]
        rss = jnp.maximum(cost[:-1] - jnp.diff(cost) / jnp.expm1(step), 0)
        df = self.sizes.least_df - jnp.diff(log_det) / step
        # The quotient overstates n - df near interpolation, by as much as it does a pure power.
        excess = jnp.sinh(step / 2) / (step / 2)
        short = self.sizes.most_df - df
        nearness = jnp.clip(
            jnp.asarray(jnp.gradient(jnp.log(jnp.maximum(short, epsilon(df))))) / step, 0, 1
        )
        df += short * (1 - excess ** -(nearness**2))
        unknown = jnp.full_like(df, jnp.nan)
        return Survey(grid[:-1] + step / 2, Summary(rss, unknown, df, self.sizes.n - df, unknown))


def _meet(
    diffusion: Array,
    lefts: Array,
    rights: Array,
    y: Array,
    noise: Array,
    weights: Array,
    gaps: Array,
) -> tuple[Array, list[Array]]:
    """Join the two sweeps at each site: its cubic, and its terms of the statistics."""
    before, after = Message(*stored(lefts.T)), Message(*stored(rights.T)).mirrored()
    seen = observe(before, y, noise)[0]
    both = join(seen, after)
    curvature, jerk = messages.bending(seen, after, both.slope)
    cubics = [both.value, both.slope, diffusion * curvature / 2, diffusion * jerk / 6]
    middle, rise = curvature + jerk * gaps / 2, jerk * gaps
    roughness = (diffusion * gaps * middle) * middle + (diffusion * gaps * rise) * rise / 12

    # From the others' prediction of each point come its leverage and residual, uncancelled.
    present, others = weights > 0, join(before, after)
    known = messages.informative(others.precision)
    precision = jnp.where(known, others.precision, (others.lever == 0).astype(y.dtype))
    spread = others.variance * precision + others.lever**2
    share = messages.reciprocal(spread + jnp.where(present, noise, 1) * precision)
    leverage = jnp.where(present, spread * share, 0)
    slack = jnp.where(present, noise, 0) * precision * share
    deleted = weights * jnp.where(present, y - others.value, 0) ** 2
    log_growth = jnp.log1p(advance(seen, gaps, diffusion)[1])
    return jnp.stack(cubics, -1), [
        deleted * slack**2,
        roughness,
        leverage,
        slack,
        log_growth,
        deleted,
    ]


def _log_information(last: Message, noise: Array) -> Array:
    """The log determinant of what all the data say of the last value and slope."""
    known = messages.informative(last.precision)
    of_slope = jnp.log(jnp.where(known, last.precision, 1)) + jnp.where(known, jnp.log(noise), 0)
    return of_slope + jnp.log(noise) - jnp.log(last.variance)
