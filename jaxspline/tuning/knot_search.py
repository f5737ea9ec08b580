"""The search for free knots: add, drop and relocate them, with a descent after every move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.bases.knots import count_distinct, quantiles, widen
from jaxspline.fitting.data import Sample
from jaxspline.solvers.adaptive import Estimate
from jaxspline.solvers.penalized import log_geometric_mean
from jaxspline.solvers.summary import ROUNDING
from jaxspline.support.arrays import divide, epsilon, only_if
from jaxspline.tuning.knot_descent import Curves, descend, unknown
from jaxspline.tuning.knot_insertion import BINS, best_place, binned

MAX_KNOTS, MAX_DEGREE = 200, 5
# While climbing to an unknown count, give up after this many knots in a row have not paid.
PATIENCE = 7
# Least squares alone may put a tall spike between two points for next to no gain. This much of a
# prior rules that out, and changes a tame curve's residual sum by about a millionth.
FAINT_PRIOR = 0.02

# The moves. The first two reach the count; RELOCATE drops some knots of the best set so far.
CLIMB, PRUNE, RELOCATE, ADD, DROP, POLISH = range(6)


class Visits(NamedTuple):
    """The knot sets that the search descended to."""

    knots: Array
    count: Array
    rss: Array
    estimate: Estimate


class Goal(NamedTuple):
    """Least `n * log(rss + floor) + charge * count`, among counts from `fewest` to `most`."""

    n: Array
    floor: Array
    charge: Array
    fewest: Array
    most: Array

    def crowding(self, parameters: Array) -> Array:
        """As in the corrected AIC, parameters cost more when few points are left for each."""
        return self.n / jnp.maximum(self.n - parameters - 1, 1e-3)

    def score(self, visits: Visits) -> Array:
        count = visits.count.astype(self.n.dtype)
        charge = self.charge * count * self.crowding(2 * count + 4)
        score = self.n * jnp.log(visits.rss + self.floor) + charge
        allowed = (visits.count >= self.fewest) & (visits.count <= self.most)
        return jnp.where(allowed & ~jnp.isnan(score), score, jnp.inf)


class Ground(NamedTuple):
    """The data as the search sees them, with x running from 0 to 1 between `lo` and `hi`."""

    curves: Curves
    # Rising quantiles of x.
    sites: Array
    lo: Array
    hi: Array
    n: Array
    # Of the x, over all curves.
    distinct: Array
    # A residual sum that rounding and the least stiffness may cause.
    floor: Array
    degree: int

    @staticmethod
    def of(samples: Sample, degree: int, ends: tuple[Array, Array] | None = None) -> "Ground":
        """From a row for each curve. Points beyond the ends are left out."""
        present = samples.present & (samples.status == 0)[:, None]
        lo, hi = ends or (
            jnp.where(present, samples.x, jnp.inf).min(),
            jnp.where(present, samples.x, -jnp.inf).max(),
        )
        lo, hi = widen(*(jnp.where(present.any(), end, 0) for end in (lo, hi)))
        present &= (samples.x >= lo) & (samples.x <= hi)
        x = jnp.where(present, divide(samples.x - lo, hi - lo), 0).clip(0, 1)
        pooled = jnp.where(present, x, jnp.nan).ravel()
        sites = jnp.nan_to_num(quantiles(pooled, BINS + 1)).clip(0, 1).at[0].set(0).at[-1].set(1)
        # Each curve was scaled by itself, but the sum is to be in the user's units.
        log_scale = 2 * jnp.log(samples.units.y_scale) + jnp.log(samples.units.weight_scale)
        log_scale = jnp.where((present & (samples.y != 0)).any(axis=1), log_scale, -jnp.inf)
        scale = jnp.exp(jnp.nan_to_num(log_scale - log_scale.max()))[:, None]
        weights = jnp.where(present, samples.weights.astype(x.dtype) * scale, 0)
        n = present.sum(dtype=x.dtype)
        typical = jnp.exp(log_geometric_mean(weights)) + jnp.zeros_like(log_scale)
        curves = Curves(x, samples.y, weights, typical * epsilon(x) ** 1.25)
        floor = 100 * curves.stiffness.sum() + n * typical[0] * (ROUNDING * epsilon(x)) ** 2
        return Ground(curves, sites, lo, hi, n, count_distinct(pooled), floor, degree)

    def quantile_knots(self, count: Array, room: int) -> Array:
        fractions = jnp.arange(1, room + 1, dtype=count.dtype) / (count + 1)
        knots = jnp.interp(fractions, jnp.linspace(0, 1, BINS + 1, dtype=count.dtype), self.sites)
        # No span is so narrow that a third derivative overflows.
        return jnp.where(fractions < 1, 0.999 * knots + 0.001 * fractions, 1)

    def with_noise(self, variance: Array) -> "Ground":
        """With a prior that neighbouring coefficients differ by about the range of y."""
        extents = extent(self.curves.y, self.curves.weights > 0)
        stiffness = jnp.fmax(self.curves.stiffness, divide(variance, extents**2))
        return self._replace(curves=self.curves._replace(stiffness=stiffness))

    def _goal(self, charge: float, fewest: Array, most: Array) -> Goal:
        n = jnp.maximum(self.n, 1)
        return Goal(n, self.floor, charge + jnp.zeros_like(n), fewest, most)

    def best_knots(self, count: int, *, thorough: bool = True) -> Array:
        """The least-squares knots."""
        if not count:
            return self.sites[:0]
        goal = self._goal(0.0, jnp.int32(count), jnp.int32(count))
        visits = _search(
            self,
            goal,
            count + 2,
            rounds=2 * count + 4 if thorough else 4,
            effort=8,
            prior=FAINT_PRIOR,
        )
        return visits.knots[goal.score(visits).argmin(), :count]

    def explore(self, room: int, most: Array, charge: float) -> tuple[Visits, Goal]:
        """Good knot sets of any size, for this charge on each knot of each curve's."""
        curves = (self.curves.weights > 0).any(axis=1).sum(dtype=self.n.dtype)
        points = jnp.minimum(divide(self.n, curves), self.distinct)
        most = jnp.minimum(most, (points - self.degree - 2) // 2).clip(0, room)
        goal = self._goal(charge, jnp.int32(0), most.astype(jnp.int32))
        # A shared knot brings a coefficient to every curve.
        goal = goal._replace(charge=goal.charge + 3 * jnp.maximum(curves - 1, 0))
        return _search(self, goal, room, rounds=2, effort=4, prior=1.0), goal


def extent(y: Array, present: Array) -> Array:
    """The range of each row's present values, or zero."""
    return jnp.maximum(
        y.max(-1, initial=-jnp.inf, where=present) - y.min(-1, initial=jnp.inf, where=present), 0
    )


def _script(room: int, rounds: int) -> tuple[np.ndarray, ...]:
    """Each move, and for a relocation its turn and how many neighbours it drops."""
    moves = [(POLISH, 0, 0)] + [(CLIMB, 0, 0)] * room + [(PRUNE, 0, 0)] * room
    for turn in range(rounds):
        dropped = 1 + turn % 2
        moves += [(RELOCATE, turn // 2, dropped), *[(ADD, 0, 0)] * (dropped + 1), (DROP, 0, 0)]
    return tuple(np.array([*moves, (POLISH, 0, 0)], np.int32).T)


class _Walk(NamedTuple):
    here: Visits
    worth: Array
    best: Visits
    least_rss: Array


def _search(
    ground: Ground, goal: Goal, room: int, rounds: int, effort: int, prior: float
) -> Visits:
    """Every knot set visited, with room for this many knots. A skipped move has infinite rss.

    Args:
        rounds: of relocation.
        effort: the most steps in a descent.
        prior: the weight of the prior in `with_noise`, at the least noise seen so far.
    """
    curves, sites, degree = ground.curves, ground.sites, ground.degree
    bins, slot = binned(curves, sites), jnp.arange(room, dtype=jnp.int32)

    def with_new_knot(knots: Array, count: Array) -> Array:
        return jnp.where(slot == count, best_place(bins, sites, knots, count, degree), knots)

    def make_move(walk: _Walk, move: Array, turn: Array, dropped: Array) -> _Walk:
        adds, drops = (move == CLIMB) | (move == ADD), (move == PRUNE) | (move == DROP)
        knots, count, *_ = _either((move == RELOCATE) | (move == POLISH), walk.best, walk.here)
        weakest = jnp.where(slot < count, jnp.nan_to_num(walk.worth), jnp.inf).argmin()
        dropped = jnp.minimum(jnp.where(drops, 1, dropped), count)
        first = jnp.where(
            drops, weakest.astype(jnp.int32), _in_scattered_order(turn, count - dropped + 1)
        )
        knots = jnp.sort(jnp.where((slot >= first) & (slot < first + dropped), 1, knots))
        knots = only_if(adds, lambda: with_new_knot(knots, count), knots)
        count += adds.astype(jnp.int32) - dropped

        steps = jnp.where(move == POLISH, effort**2, jnp.where(count == goal.most, effort, 4))
        # In log-likelihood. Long data leave a relative gain of no account well before that.
        tolerance = jnp.where(move == POLISH, 0.01, 1.0) / effort / jnp.minimum(goal.n, 5000)
        noise = prior * jnp.nan_to_num(walk.least_rss, posinf=0) / goal.n
        knots, found = descend(
            ground.with_noise(noise).curves,
            knots,
            count,
            degree,
            steps.astype(jnp.int32),
            tolerance,
        )
        here = Visits(knots, count, found.rss, found.estimate)
        best = _either(goal.score(here) <= goal.score(walk.best), here, walk.best)
        return _Walk(here, found.worth, best, jnp.fmin(walk.least_rss, found.rss))

    def step(walk: _Walk, line: tuple[Array, ...]) -> tuple[_Walk, Visits]:
        move, count, best = line[0], walk.here.count, walk.best.count
        may_add = (count < room) & (count < goal.most + 2)
        may_drop = count > jnp.maximum(goal.fewest, best - 3).clip(0)
        climbs = may_add & ((count < best + PATIENCE) | (count < goal.fewest))
        wanted = jnp.stack([climbs, may_drop, best > 0, may_add & (best > 0), may_drop, True])[move]
        walk = only_if(wanted, lambda: make_move(walk, *line), walk)
        return walk, walk.here._replace(rss=jnp.where(wanted, walk.here.rss, jnp.inf))

    ones = jnp.ones(room, sites.dtype)
    start = Visits(ones, jnp.int32(0), ones[0] * jnp.inf, unknown(ones, degree).estimate)
    return lax.scan(step, _Walk(start, ones, start, start.rss), _script(room, rounds))[1]


def _either(condition: Array, first: Visits, second: Visits) -> Visits:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _in_scattered_order(turn: Array, count: Array) -> Array:
    """Each of `count` once in as many turns, in strides of a prime."""
    return turn * 7919 % count
