"""The solver for the exact cubic smoothing spline, with x in units of its range."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.solvers.kalman import information
from jaxspline.solvers.kalman.filters import Chain, Filtered, Scales, at_sites
from jaxspline.solvers.kalman.information import Information, join, predict, update
from jaxspline.solvers.summary import Rates, Sizes, Summary, by_differentiation, noise_floor
from jaxspline.support.arrays import safe_divide, safe_sqrt, take
from jaxspline.support.float64 import EPSILON
from jaxspline.support.types import PyTree

_LOG_TINY = math.log(np.finfo(np.float64).tiny)


class Sites(NamedTuple):
    """Where the observations lie, in order. An absent one has weight zero and adds no gap."""

    # From each site to the next, and zero after the last.
    gaps: Array
    # Booleans if all are equal.
    weights: Array
    # The lam at which the curve bends on the scale of a typical gap.
    log_balance: Array

    @staticmethod
    def of(gaps: Array, weights: Array) -> Sites:
        return Sites(gaps, weights, _Spacing.of(gaps, weights).log_balance)

    def log_range(self) -> tuple[Array, Array]:
        """Values of log lam that stand for 0 and for inf."""
        reach = -0.6 * _LOG_TINY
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
                variance, lever, precision = (take(part, index) for part in rows)
                seen = Information(variance, lever, 0 * gap, precision, 0 * gap)
                seen = jax.tree.map(
                    partial(jnp.where, site == index), seen, information.nothing(gap)
                )
                sides.append(predict(seen, gap, wander)[0])
            return information.uncertainty(sides[0], sides[1].mirrored(), deriv, wander)

        # With little noise the difference cancels. But it is then linear in the noise, so it can
        # be found with more.
        more = jnp.maximum(noise, EPSILON**0.5)
        least = EPSILON * stop_gradient(self.scales(-jnp.full_like(noise, jnp.inf)).noise)
        total, louder, floor = lax.map(of_chain, jnp.stack([noise, more, least]))
        resolved = total - floor > EPSILON**0.5 * abs(total)
        return jnp.maximum(jnp.where(resolved, (total - floor) / noise, (louder - floor) / more), 0)


class _Spacing(NamedTuple):
    """The sizes of the positive weights and gaps, which set the range of lam."""

    n: Array
    spans: Array
    # Means of logarithms, and the standard deviation of the gaps'.
    log_weight: Array
    log_gap: Array
    scatter: Array

    @staticmethod
    def of(gaps: Array, weights: Array) -> _Spacing:
        gaps, weights = stop_gradient((gaps, weights.astype(float)))
        log_weights, log_gaps = _rough_logs(weights), _rough_logs(gaps)
        counts = [(own > 0).astype(float) for own in (weights, gaps)]
        # One pass that stores nothing.
        n, spans, *sums = lax.reduce(
            [*counts, log_weights, log_gaps, log_gaps**2],
            [np.float64(0)] * 5,
            lambda left, right: list(map(jnp.add, left, right, strict=True)),
            (0,),
        )
        log_weight, log_gap, square = map(safe_divide, sums, (n, spans, spans), strict=True)
        return _Spacing(n, spans, log_weight, log_gap, safe_sqrt(square - log_gap**2))

    @property
    def log_balance(self) -> Array:
        return jnp.maximum(self.log_weight + 3 * self.log_gap, 0.8 * _LOG_TINY)


def _rough_logs(values: Array) -> Array:
    """A float's bits are linear in its logarithm to within 6%, and far quicker to find."""
    bits = lax.bitcast_convert_type(jnp.where(values > 0, values, 1), jnp.int64)
    return (bits - np.float64(1).view(np.int64)).astype(float) * (math.log(2) / 2**52)


class Smoothed(NamedTuple):
    # For each site, the cubic that starts there, in rising powers.
    cubics: Any
    summary: Summary


class Smoother(NamedTuple):
    sites: Sites
    y: Array
    sizes: Sizes
    # Below this lam the curve all but interpolates.
    log_roughest: Array

    @staticmethod
    def of(gaps: Array, y: Array, weights: Array, precision: str) -> Smoother:
        """From sorted observations, the gap after each and weights of at most about one."""
        n, spans, log_weight, log_gap, scatter = spacing = _Spacing.of(gaps, weights)
        sites = Sites(gaps, weights, spacing.log_balance)
        rounding = n * jnp.exp(log_weight) * noise_floor(precision) ** 2
        sizes = Sizes(n, jnp.minimum(spans + 1, 2), spans + 1, rounding)
        # Ties leave something to estimate the noise from, however small lam is.
        margin = jnp.where(n > spans + 1, math.log(1e-7), math.log(1e-4))
        roughest = log_weight + 3 * (log_gap - 1.5 * scatter) + margin
        floor = sites.log_balance + 2.5 * math.log(EPSILON)
        return Smoother(sites, y, sizes, jnp.maximum(roughest, floor))

    @property
    def chain(self) -> Chain:
        return Chain(self.y, self.sites.weights, self.sites.gaps)

    def solve(self, log_lam: Array, curve: str | None = "float64") -> Smoothed:
        """Run both filters and join them. `curve` is the cubics' dtype, if they are wanted."""
        scales = self.sites.scales(log_lam)
        filtered, rows, totals = at_sites(partial(_meet, curve), scales, self.chain)
        rss, roughness, df, residual_df = totals

        # Below the floor, each direction that the data determine goes on adding to the determinant.
        floor, free = self.sites.log_range()[0], self.sizes.rank - self.sizes.null_dimension
        shortfall = jnp.where((log_lam < floor) & (free > 0), floor - log_lam, 0)
        log_det = log_determinant(filtered, scales) + free * shortfall
        summary = Summary(rss, scales.noise * roughness, df, residual_df, log_det)
        return Smoothed(jnp.stack(rows, -1) if curve else None, summary)

    def smooth_with_leverage(self, log_lam: Array) -> tuple[Array, Array]:
        """The fitted value and the leverage at each site."""

        def meet(
            scales: Scales, before: Information, after: Information, site: Chain
        ) -> tuple[PyTree, PyTree]:
            cubics, terms = _meet("float64", scales, before, after, site)
            return (cubics[0], terms[2]), ()

        return at_sites(meet, self.sites.scales(log_lam), self.chain)[1]

    def summary(self, log_lam: Array) -> Summary:
        return self.solve(log_lam, None).summary

    def summary_and_rates(self, log_lam: Array) -> tuple[Summary, Rates]:
        return by_differentiation(self.summary, log_lam)

    def leave_one_out(self, log_lam: Array) -> Array:
        weights = self.sites.weights.astype(self.y.dtype)
        return weights * jnp.where(weights > 0, self.y - self.left_out(log_lam), 0) ** 2

    def left_out(self, log_lam: Array) -> Array:
        """The prediction at each site from all the other observations."""

        def meet(_: Scales, before: Information, after: Information, site: Chain) -> PyTree:
            return join(before, after).value, ()

        return at_sites(meet, self.sites.scales(log_lam), self.chain)[1]

    def log_flattest(self) -> Array:
        """Above this lam the curve is all but a line."""
        return stop_gradient(
            jnp.log(10 * jnp.maximum(self.sites.weights.astype(self.y.dtype).sum(), 1))
        )


def _with_own_site(
    scales: Scales, before: Information, after: Information, site: Chain
) -> tuple[PyTree, PyTree]:
    """The part of each filter's information, after a site, that y does not affect."""
    noise = scales.noise_at(site.weights)
    seen = [update(side, site.y, noise)[0] for side in (before, after.mirrored())]
    return [(own.variance, own.lever, own.precision) for own in seen], ()


def _meet(
    curve: str | None, scales: Scales, before: Information, after: Information, site: Chain
) -> tuple[PyTree, PyTree]:
    """Join the two filters at a site: its cubic, and its terms of the statistics."""
    y, weights, gaps = site.y, site.weights.astype(site.y.dtype), site.gaps
    noise, diffusion = scales.noise_at(site.weights), scales.diffusion
    seen = update(before, y, noise)[0]
    both = join(seen, after)
    curvature, jerk = information.bending(seen, after, both.slope)
    cubics = [both.value, both.slope, diffusion * curvature / 2, diffusion * jerk / 6]
    middle, rise = curvature + jerk * gaps / 2, jerk * gaps
    roughness = (diffusion * gaps * middle) * middle + (diffusion * gaps * rise) * rise / 12

    # From the others' prediction of each point come its leverage and residual, uncancelled.
    present, others = weights > 0, join(before, after)
    known = information.informative(others.precision)
    precision = jnp.where(known, others.precision, (others.lever == 0).astype(y.dtype))
    spread = others.variance * precision + others.lever**2
    share = information.reciprocal(spread + jnp.where(present, noise, 1) * precision)
    leverage = jnp.where(present, spread * share, 0)
    slack = jnp.where(present, noise, 0) * precision * share
    deleted = weights * jnp.where(present, y - others.value, 0) ** 2
    terms = [deleted * slack**2, roughness, leverage, slack]
    return [own.astype(curve) for own in cubics] if curve else None, terms


def log_determinant(filtered: Filtered, scales: Scales) -> Array:
    """The covariance's growth on the way, and what all the data say of the last value and slope."""
    last, log_noise = filtered.last, jnp.log(scales.noise)
    known = information.informative(last.precision)
    of_slope = jnp.log(jnp.where(known, last.precision, 1)) + jnp.where(known, log_noise, 0)
    return filtered.log_growth + (of_slope + log_noise - jnp.log(last.variance))
