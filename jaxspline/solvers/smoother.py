"""The solver for the exact cubic smoothing spline, with x in units of its range."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.solvers import messages
from jaxspline.solvers.messages import Message, advance, join, observe
from jaxspline.solvers.summary import ROUNDING, Sizes, Summary
from jaxspline.solvers.sweeps import Chain, Passage, Scales, at_sites
from jaxspline.support.arrays import divide, epsilon, frozen, take


class Sites(NamedTuple):
    """Where the observations lie, in order. An absent one has weight zero and adds no gap."""

    # From each site to the next, and zero after the last.
    gaps: Array
    # Booleans if all are equal.
    weights: Array
    # The lam at which the curve bends on the scale of a typical gap.
    log_balance: Array

    @staticmethod
    def of(gaps: Array, weights: Array) -> "Sites":
        return Sites(gaps, weights, _log_balance(*_typical_logs(gaps, weights)))

    def log_range(self) -> tuple[Array, Array]:
        """Values of log lam that stand for 0 and for inf."""
        reach = -0.6 * math.log(jnp.finfo(self.gaps.dtype).tiny)
        return self.log_balance - reach, jnp.zeros_like(self.log_balance) + reach

    def scales(self, log_lam: Array) -> Scales:
        """Their ratio is lam, and neither overflows."""
        floor, ceiling = self.log_range()
        log_lam = jnp.where(log_lam < floor, floor, jnp.where(log_lam > ceiling, ceiling, log_lam))
        log_total = jnp.logaddexp(log_lam, self.log_balance)
        return Scales(jnp.exp(log_lam - log_total), jnp.exp(-log_total))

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
            chain = Chain(jnp.zeros_like(self.gaps), self.weights, self.gaps)
            each_way = at_sites(_with_own_site, Scales(noise, diffusion), chain)[1]
            sides = []
            for rows, site, gap in zip(each_way, (piece - 1, piece), (before, after), strict=True):
                index = jnp.clip(site, 0, count - 1)
                seen = Message(*(take(part, index) for part in rows))
                seen = jax.tree.map(partial(jnp.where, site == index), seen, messages.nothing(gap))
                sides.append(advance(seen, gap, wander)[0])
            return messages.uncertainty(sides[0], sides[1].mirrored(), deriv, wander)

        total, rate = jax.jvp(of_chain, (noise,), (noise,))
        difference = total - of_chain(frozen(self.scales(-jnp.full_like(noise, jnp.inf))[0]))
        # With little noise the difference cancels, but then the variance is linear in the noise.
        return jnp.maximum(difference - 8 * epsilon(total) * abs(total), rate) / noise


def _count(where: Array, like: Array) -> Array:
    return where.sum(dtype=jnp.int32).astype(like.dtype)


def _logs(values: Array) -> Array:
    """Rough logarithms, which are enough for a scale, and far quicker than the real thing."""
    mantissa, exponent = jnp.frexp(jnp.where(values > 0, frozen(values), 1))
    return (exponent.astype(values.dtype) + 2 * mantissa - 2) * math.log(2)


def _typical_logs(gaps: Array, weights: Array) -> tuple[Array | float, Array]:
    """The mean logarithm of the positive weights, and that of the positive gaps."""

    def mean_log(values: Array) -> Array:
        return divide(_logs(values).sum(), _count(values > 0, values))

    return 0.0 if weights.dtype == bool else mean_log(weights), mean_log(gaps)


def _log_balance(log_weight: Array | float, log_gap: Array) -> Array:
    return jnp.maximum(log_weight + 3 * log_gap, 0.8 * math.log(jnp.finfo(log_gap.dtype).tiny))


class Smoothed(NamedTuple):
    # For each site, the cubic that starts there, in rising powers.
    cubics: Any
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
        """From sorted observations, the gap after each and weights of at most about one."""
        log_weight, log_gap = _typical_logs(gaps, weights)
        sites = Sites(gaps, weights, _log_balance(log_weight, log_gap))
        n, spans = _count(weights.astype(bool), y), _count(gaps > 0, y)
        scatter = jnp.sqrt(jnp.maximum(divide((_logs(gaps) ** 2).sum(), spans) - log_gap**2, 0))
        rounding = n * jnp.exp(log_weight + jnp.zeros_like(n)) * (ROUNDING * epsilon(y)) ** 2
        sizes = Sizes(n, jnp.minimum(spans + 1, 2), spans + 1, rounding)
        # Ties leave something to estimate the noise from, however small lam is.
        margin = jnp.where(n > spans + 1, math.log(1e-7), math.log(1e-4))
        roughest = log_weight + 3 * (log_gap - 1.5 * scatter) + margin
        floor = sites.log_balance + 2.5 * math.log(epsilon(y))
        return Smoother(sites, y, sizes, jnp.maximum(roughest, floor))

    @property
    def chain(self) -> Chain:
        return Chain(self.y, self.sites.weights, self.sites.gaps)

    def solve(self, log_lam: Array, *, curve: bool = True) -> Smoothed:
        scales = self.sites.scales(log_lam)
        passage, cubics, totals = at_sites(partial(_meet, curve), scales, self.chain)
        rss, roughness, df, residual_df, leave_one_out = totals

        # Below the floor, each direction that the data determine goes on adding to the determinant.
        floor, free = self.sites.log_range()[0], self.sizes.most_df - self.sizes.least_df
        shortfall = jnp.where((log_lam < floor) & (free > 0), floor - log_lam, 0)
        log_det = log_determinant(passage, scales) + free * shortfall
        summary = Summary(rss, scales.noise * roughness, df, residual_df, log_det)
        return Smoothed(jnp.stack(cubics, -1) if curve else None, summary, leave_one_out)

    def summary(self, log_lam: Array) -> Summary:
        return self.solve(log_lam, curve=False).summary

    def leave_one_out(self, log_lam: Array) -> Array:
        return self.solve(log_lam, curve=False).leave_one_out

    def log_flattest(self) -> Array:
        """Above this lam the curve is all but a line."""
        return frozen(jnp.log(10 * jnp.maximum(self.sites.weights.astype(self.y.dtype).sum(), 1)))


def _with_own_site(scales: Scales, before: Message, after: Message, site: Chain) -> Any:
    """The message that leaves each site in each direction."""
    noise = scales.noise_at(site.weights)
    return [observe(side, site.y, noise)[0] for side in (before, after.mirrored())], ()


def _meet(curve: bool, scales: Scales, before: Message, after: Message, site: Chain) -> Any:
    """Join the two sweeps at a site: its cubic, and its terms of the statistics."""
    y, weights, gaps = site.y, site.weights.astype(site.y.dtype), site.gaps
    noise, diffusion = scales.noise_at(site.weights), scales.diffusion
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
    terms = [deleted * slack**2, roughness, leverage, slack, deleted]
    return cubics if curve else None, terms


def log_determinant(passage: Passage, scales: Scales) -> Array:
    """The covariance's growth on the way, and what all the data say of the last value and slope."""
    last, log_noise = passage.last, jnp.log(scales.noise)
    known = messages.informative(last.precision)
    of_slope = jnp.log(jnp.where(known, last.precision, 1)) + jnp.where(known, log_noise, 0)
    return passage.log_growth + (of_slope + log_noise - jnp.log(last.variance))
