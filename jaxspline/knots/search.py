"""The search for free knots: add, drop and relocate them, with a descent after every move."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.knots.adaptive import Estimate
from jaxspline.knots.data import Ground
from jaxspline.knots.descent import descend, unknown
from jaxspline.knots.insertion import best_place, binned
from jaxspline.support.arrays import either, only_if, safe_divide

MAX_KNOTS, MAX_DEGREE = 200, 5
# On the scale of n log(RSS), the charge for a knot, and for each further curve that shares it.
PER_KNOT, PER_SHARER = 8.0, 3.0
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
    n_interior: Array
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
        count = visits.n_interior.astype(self.n.dtype)
        charge = self.charge * count * self.crowding(2 * count + 4)
        score = self.n * jnp.log(visits.rss + self.floor) + charge
        allowed = (visits.n_interior >= self.fewest) & (visits.n_interior <= self.most)
        return jnp.where(allowed & ~jnp.isnan(score), score, jnp.inf)


def best_knots(ground: Ground, count: int) -> Array:
    """The least-squares knots."""
    if not count:
        return ground.sites[:0]
    n, rounds = jnp.maximum(ground.n, 1), 2 * count + 4
    goal = Goal(n, ground.floor, 0 * n, jnp.int32(count), jnp.int32(count))
    visits = _search(ground, goal, count + 2, rounds, effort=8, prior=FAINT_PRIOR)
    return visits.knots[goal.score(visits).argmin(), :count]


def explore(ground: Ground, room: int, most: Array) -> tuple[Visits, Goal]:
    """Good knot sets of any size up to `most`."""
    curves = (ground.curves.weights > 0).any(axis=1).sum(dtype=ground.n.dtype)
    points = jnp.minimum(safe_divide(ground.n, curves), ground.distinct)
    most = jnp.minimum(most, (points - ground.degree - 2) // 2).clip(0, room).astype(jnp.int32)
    charge = PER_KNOT + PER_SHARER * jnp.maximum(curves - 1, 0)
    goal = Goal(jnp.maximum(ground.n, 1), ground.floor, charge, jnp.int32(0), most)
    return _search(ground, goal, room, rounds=2, effort=4, prior=1.0), goal


def _script(room: int, rounds: int) -> Any:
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
        knots, count, *_ = either((move == RELOCATE) | (move == POLISH), walk.best, walk.here)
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
        tamed = ground.with_noise(noise).curves
        knots, found = descend(tamed, knots, count, degree, steps.astype(jnp.int32), tolerance)
        here = Visits(knots, count, found.rss, found.estimate)
        best = either(goal.score(here) <= goal.score(walk.best), here, walk.best)
        return _Walk(here, found.worth, best, jnp.fmin(walk.least_rss, found.rss))

    def step(walk: _Walk, line: tuple[Array, ...]) -> tuple[_Walk, Visits]:
        move, count, best = line[0], walk.here.n_interior, walk.best.n_interior
        may_add = (count < room) & (count < goal.most + 2)
        may_drop = count > jnp.maximum(goal.fewest, best - 3).clip(0)
        climbs = may_add & ((count < best + PATIENCE) | (count < goal.fewest))
        wanted = jnp.stack([climbs, may_drop, best > 0, may_add & (best > 0), may_drop, True])[move]
        walk = only_if(wanted, lambda: make_move(walk, *line), walk)
        return walk, walk.here._replace(rss=jnp.where(wanted, walk.here.rss, jnp.inf))

    ones = jnp.ones(room, sites.dtype)
    start = Visits(ones, jnp.int32(0), ones[0] * jnp.inf, unknown(ones, degree).estimate)
    return lax.scan(step, _Walk(start, ones, start, start.rss), _script(room, rounds))[1]


def _in_scattered_order(turn: Array, count: Array) -> Array:
    """Each of `count` once in as many turns, in strides of a prime."""
    return turn * 7919 % count
