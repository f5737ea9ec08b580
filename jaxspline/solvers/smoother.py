"""The solver for the exact cubic smoothing spline, with x in units of its range."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.polynomial.sums import CHUNK
from jaxspline.solvers import messages
from jaxspline.solvers.messages import Message, advance, join, observe
from jaxspline.solvers.summary import ROUNDING, Sizes, Summary, Survey
from jaxspline.solvers.sweeps import Chain, blank, likelihood_sweep, sweep
from jaxspline.support.arrays import divide, epsilon, frozen, stored, take


def _own_noise(weights: Array, noise: Array) -> Array:
    weights, vague = weights.astype(noise.dtype), messages.vague(noise)
    present = weights * vague > noise
    return jnp.where(present, noise * messages.reciprocal(jnp.where(present, weights, 1)), vague)


class Sites(NamedTuple):
    """Where the observations lie, in order. An absent one has weight zero and adds no gap."""

    # From each site to the next, and zero after the last.
    gaps: Array
    # Booleans if all are equal.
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
            own = _own_noise(self.weights, noise)
            sides = []
            for site, gap, reverse in ((piece - 1, before, False), (piece, after, True)):
                index = jnp.clip(site, 0, count - 1)
                gaps = jnp.roll(self.gaps, 1) if reverse else self.gaps
                rows = sweep(blank(noise), Chain(0 * gaps, own, gaps), diffusion, reverse)[1]
                message = Message(*jnp.unstack(take(rows, index), axis=-1))
                seen = observe(message, jnp.zeros_like(gap), take(own, index))[0]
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
        """From sorted observations, the gap after each and weights of at most about one."""

        def count(where: Array) -> Array:
            return where.sum(dtype=jnp.int32).astype(y.dtype)

        def logs(values: Array) -> Array:
            """Rough, which is enough for a scale, and far quicker than the real thing."""
            mantissa, exponent = jnp.frexp(jnp.where(values > 0, frozen(values), 1))
            return (exponent.astype(y.dtype) + 2 * mantissa - 2) * math.log(2)

        present = weights.astype(bool)
        n, spans = count(present), count(gaps > 0)
        log_weight = 0.0 if weights.dtype == bool else divide(logs(weights).sum(), n)
        log_gap = divide(logs(gaps).sum(), spans)
        scatter = jnp.sqrt(jnp.maximum(divide((logs(gaps) ** 2).sum(), spans) - log_gap**2, 0))
        log_balance = jnp.maximum(log_weight + 3 * log_gap, 0.8 * math.log(jnp.finfo(y.dtype).tiny))
        sites = Sites(gaps, weights, log_balance)
        rounding = n * jnp.exp(log_weight + jnp.zeros_like(n)) * (ROUNDING * epsilon(y)) ** 2
        sizes = Sizes(n, jnp.minimum(spans + 1, 2), spans + 1, rounding)
        # Ties leave something to estimate the noise from, however small lam is.
        margin = jnp.where(n > spans + 1, math.log(1e-7), math.log(1e-4))
        roughest = log_weight + 3 * (log_gap - 1.5 * scatter) + margin
        return Smoother(
            sites, y, sizes, jnp.maximum(roughest, log_balance + 2.5 * math.log(epsilon(y)))
        )

    def solve(self, log_lam: Array) -> Smoothed:
        noise, diffusion = self.sites.scales(log_lam)
        size = self.y.size

        def forward(state: Array, chunk: Any) -> tuple[Array, Array]:
            y, weights, gaps = chunk
            return sweep(state, Chain(y, _own_noise(weights, noise), gaps), diffusion, False)

        def backward(state: Array, chunk: Any) -> tuple[Array, Any]:
            lefts, y, weights, gaps = chunk
            own = _own_noise(weights, noise)
            # The state arrives from the next chunk's first site, and has one gap left to cross.
            state = jnp.stack(advance(Message(*state), gaps[-1], diffusion)[0])
            state, rights = sweep(state, Chain(y, own, jnp.pad(gaps[:-1], (1, 0))), diffusion, True)
            return state, _meet(diffusion, lefts, rights, y, own, weights.astype(y.dtype), gaps)

        columns: Any = (self.y, self.sites.weights, self.sites.gaps)
        if size <= 4 * CHUNK:
            end, lefts = forward(blank(noise), columns)
            cubics, totals = backward(blank(noise), (lefts, *columns))[1]
        else:  # in chunks, all but the left messages stay in the cache
            columns = [jnp.pad(part, (0, -size % CHUNK)).reshape(-1, CHUNK) for part in columns]
            end, lefts = lax.scan(jax.checkpoint(forward), blank(noise), columns)
            items = (lefts, *columns)
            cubics, totals = lax.scan(jax.checkpoint(backward), blank(noise), items, reverse=True)[
                1
            ]
            cubics, totals = cubics.reshape(-1, 4)[:size], [total.sum() for total in totals]
        rss, roughness, df, residual_df, log_growth, leave_one_out = totals

        # Below the floor, each direction that the data determine goes on adding to the determinant.
        floor, free = self.sites.log_range()[0], self.sizes.most_df - self.sizes.least_df
        shortfall = jnp.where((log_lam < floor) & (free > 0), floor - log_lam, 0)
        log_det = log_growth + _log_information(Message(*end), noise) + free * shortfall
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
        size = self.y.size
        return 1e-2 if size > 50_000 else 1e-4 if size > 1000 else epsilon(self.y) ** 0.7

    def log_flattest(self) -> Array:
        """Above this lam the curve is all but a line."""
        return frozen(jnp.log(10 * jnp.maximum(self.sites.weights.astype(self.y.dtype).sum(), 1)))

    def survey(self, likelihood: bool) -> Survey:
        """One sweep with a vector lane for each lam, which stores nothing.

        It gives the least cost Q and the determinant, which is all that the likelihood needs.
        The rest comes from neighbouring lanes: rss = d(Q / lam) / d(1 / lam), and df less its
        least value is -d(log_det) / d(log lam).
        """
        size = self.y.size
        lanes = 64 if size <= 500 else 24 if size > 50_000 else 32
        lo, hi = self.log_roughest, self.log_flattest()
        margin = 0 if likelihood else (hi - lo) / (lanes - 2)  # the quotients lose the end lanes
        grid = jnp.linspace(lo - margin, hi + margin, lanes)
        noise, diffusion = self.sites.scales(grid)
        chain = Chain(
            self.y, _own_noise(self.sites.weights, jnp.ones_like(grid[0])), self.sites.gaps
        )
        last, cost, growth = likelihood_sweep(chain, noise, diffusion)
        cost, log_det = noise * cost, growth + _log_information(last, noise)
        if likelihood:
            unknown = jnp.full_like(cost, jnp.nan)
            return Survey(grid, Summary(cost, jnp.zeros_like(cost), unknown, unknown, log_det))
        step = grid[1] - grid[0]

        def across(apart: int) -> Array:
            """Difference quotients about the middle of each step, from lanes this far apart."""
            low, high = (
                slice((3 - apart) // 2, lanes - (3 + apart) // 2),
                slice((3 + apart) // 2, lanes - (3 - apart) // 2),
            )
            rss = cost[low] - (cost[high] - cost[low]) / jnp.expm1(apart * step)
            return jnp.stack([rss, (log_det[low] - log_det[high]) / (apart * step)])

        near = across(1)
        rss, df = near + (near - across(3)) / 8  # Richardson's extrapolation
        rss, df = jnp.maximum(rss, jnp.maximum(near[0] / 2, 0)), df + self.sizes.least_df
        unknown = jnp.full_like(df, jnp.nan)
        return Survey(grid[1:-2] + step / 2, Summary(rss, unknown, df, self.sizes.n - df, unknown))


def _meet(
    diffusion: Array,
    lefts: Array,
    rights: Array,
    y: Array,
    noise: Array,
    weights: Array,
    gaps: Array,
) -> tuple[Array, list[Array]]:
    """Join the two sweeps at each site: their cubics, and the sums behind the statistics."""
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
    terms = [deleted * slack**2, roughness, leverage, slack, log_growth, deleted]
    return jnp.stack(cubics, -1), [term.sum() for term in terms]


def _log_information(last: Message, noise: Array) -> Array:
    """The log determinant of what all the data say of the last value and slope."""
    known = messages.informative(last.precision)
    of_slope = jnp.log(jnp.where(known, last.precision, 1)) + jnp.where(known, jnp.log(noise), 0)
    return of_slope + jnp.log(noise) - jnp.log(last.variance)
