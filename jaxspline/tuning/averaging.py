"""The free-knot curve of unknown size: an average of good knot sets and adaptive smoothers.

Free knots win at jumps, kinks and fast changes of scale, but pay for finding their places. On a
smooth curve a penalty pays less. Each fit is weighted by its residuals and its size, and the
constants were set by simulation on functions of both kinds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.projection import refinement
from jaxspline.fitting.data import Sample
from jaxspline.solvers.adaptive import adapt
from jaxspline.solvers.on_basis import BasisSolver, Layout
from jaxspline.support.arrays import frozen, matmul
from jaxspline.tuning.knot_search import Goal, Visits

# On the scale of n log(RSS): the charges for a free knot, for a smoother's degree of freedom and
# for searching at all, and the difference that makes a weight e times smaller.
PER_KNOT, PER_DF, FOR_SEARCHING, TEMPERATURE = 8.0, 4.0, 20.0, 8.0
KNOT_SETS = 3


class Member(NamedTuple):
    """One fit, in the solver's units."""

    basis: Basis
    coef: Array
    covariance_root: Array
    df: Array
    rss: Array


def smoothers(basis: Basis, sample: Sample) -> list[Member]:
    """Penalizing the second derivative suits kinks and lines, and the third suits waves."""
    layout, members = Layout.of(basis, sample.raw), []
    for order in sorted({min(2, basis.degree), min(3, basis.degree)}):
        coef, covariance_root, summary = adapt(layout, basis, order, sample.n)
        members.append(Member(basis, coef, covariance_root, summary.df, summary.rss))
    return members


def best_distinct(visits: Visits, goal: Goal) -> Visits:
    """The best knot sets, best first. Visits with the same count and score are the same set."""
    scores = goal.score(visits)
    order = jnp.argsort(scores)
    scores, counts = scores[order], visits.count[order]
    same = (abs(scores[:, None] - scores[None, :]) < 0.1) & (counts[:, None] == counts[None, :])
    spare = jnp.tril(same, -1).any(axis=1) | ~jnp.isfinite(scores)
    places = jnp.nonzero(~spare, size=KNOT_SETS, fill_value=0)[0]
    return jax.tree.map(lambda leaf: leaf[order[places]], visits)


def on_knot_set(basis: Basis, count: Array, sample: Sample, stiffness: Array) -> Member:
    solver = BasisSolver.of(basis, Penalty("difference", 1), sample.raw, sample.n)
    coef, covariance_root, summary = solver.solve(jnp.log(stiffness))
    return Member(basis, coef, covariance_root, summary.df + count.astype(coef.dtype), summary.rss)


def weigh(smooth: list[Member], sets: Visits, goal: Goal) -> Array:
    """A weight for each smoother, then for each knot set. The sets compete as one."""
    of_sets = goal.score(sets)
    rivals = [
        goal.n * jnp.log(member.rss + goal.floor) + PER_DF * member.df * goal.crowding(member.df)
        for member in smooth
    ]
    scores = jnp.nan_to_num(jnp.stack([*rivals, of_sets[0] + FOR_SEARCHING]), nan=jnp.inf)
    weights = jax.nn.softmax(-scores / TEMPERATURE)
    within = jax.nn.softmax(-jnp.nan_to_num(of_sets) / TEMPERATURE)
    return frozen(jnp.concatenate([weights[:-1], weights[-1] * within]))


def average(members: list[Member], weights: Array, interior: Array) -> Member:
    """On the basis with all these interior knots. The variance is the mean of the members'."""
    first = members[0].basis
    knots = jnp.concatenate([first.offsets[:1], jnp.sort(interior), first.offsets[-1:]])
    union, coef, roots, df = first._replace(offsets=knots), [], [], []
    for member, weight in zip(members, weights, strict=True):
        change = refinement(member.basis, union)
        coef.append(weight * matmul(change, member.coef))
        roots.append(jnp.sqrt(weight) * matmul(change, member.covariance_root))
        df.append(weight * member.df)
    unknown = jnp.full_like(weights[0], jnp.nan)
    return Member(union, sum(coef), jnp.concatenate(roots, axis=1), sum(df), unknown)  # type: ignore[arg-type]
