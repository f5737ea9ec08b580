"""Whether residuals hold detail that is finer than a term's knots.

Each span is cut into cells, and those are halved again and again, until there are as many as
points. With s = w r for each residual, a level of cells scores

    A = sum of s[i] s[j] over pairs in one cell or in neighbouring ones, over the cells' weights.

That is the lag-one test of Durbin and Watson (1950) at every scale, and it needs no sorting. For
noise A has mean zero, and its variance follows from the squares of s, however uneven they are. For
a curve that was missed it is up to twice that curve's sum of squares.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.polynomial.spans import find_piece
from jaxspline.support.arrays import matmul, safe_divide, take

MOST_CELLS = 2**15


class Threshold(NamedTuple):
    """What A must exceed. These were set on sines of each frequency, and on noise."""

    # In standard deviations of A.
    significance: float
    # A share of the noise that fitting each cell would take up.
    cost: float
    # The size of the missed curve, over the spread of y.
    size: float


# A basis grows on less evidence than it takes to refuse a fit.
TO_GROW, TO_REFUSE = Threshold(3.0, 0.06, 5e-4), Threshold(6.0, 0.3, 0.02)


class Detail(NamedTuple):
    # How many times each span should be halved, and whether the fit is unsound if they are not.
    halvings: Array
    missed: Array


def find_detail(
    knots: Sequence[Array], columns: Sequence[Array], residuals: Array, weights: Array, total: Array
) -> Detail:
    """Look for detail along one column, or in the cells of several.

    Args:
        weights: zero for an absent row, whose residual must be finite.
        total: the weighted sum of squares of y about its mean.
    """
    spans, width = [own.size - 1 for own in knots], len(knots)
    room = min(residuals.size, MOST_CELLS) / math.prod(spans)
    depth = max(math.ceil(math.log2(room) / width), 1)
    shape = [count * 2**depth for count in spans]
    cell = tuple(_cell(own, x, 2**depth) for own, x in zip(knots, columns, strict=True))
    rows = jnp.stack([weights, weights * residuals, (weights * residuals) ** 2], axis=-1)
    levels = [jnp.zeros((*shape, 3)).at[cell].add(rows, mode="promise_in_bounds")]
    for _ in range(depth):
        halves = [part for count in levels[0].shape[:-1] for part in (count // 2, 2)]
        levels.insert(0, levels[0].reshape(*halves, 3).sum(axis=range(1, 2 * width, 2)))
    cells = np.array([own.size // 3 for own in levels], float)
    # So that absent rows change nothing, levels count only until they are as fine as the points.
    counted = cells < 2**width * (weights > 0).sum(dtype=float)
    scores = _scores([own.reshape(-1, 3) for own in levels])
    score, noise, scatter, filled = jnp.where(counted[None], scores, 0)

    # A misfit that the present spans can show is due to lam or to a shape, not to the basis.
    # And the noise that the fit has taken up is missing from every level alike.
    gain = score - jnp.maximum(1.25 * score[0], score[0])
    unexplained = 1 - jnp.clip(safe_divide(score.max() / 2, (weights * residuals**2).sum()), 0, 1)
    useful = counted & (cells > cells[0])
    useful &= filled.max() > math.prod(count + 3 for count in spans)

    def meets(threshold: Threshold) -> Array:
        bar = threshold.significance * scatter + threshold.cost * unexplained * (noise - noise[0])
        return (useful & (gain > bar) & (gain > 2 * threshold.size**2 * total)).any()

    # The first level that shows most of the detail, or the last with fewer cells than distinct x.
    enough = (gain >= 0.6 * jnp.where(useful, gain, 0).max()).argmax()
    halvings = jnp.maximum(jnp.minimum(enough, (cells <= filled.max()).sum() - 1), 1)
    return Detail(jnp.where(meets(TO_GROW), halvings, 0), meets(TO_REFUSE))


def _cell(knots: Array, x: Array, parts: int) -> Array:
    span = jnp.clip(find_piece(knots, x) - 1, 0, knots.size - 2)
    along = (x - take(knots, span)) * take(safe_divide(float(parts), jnp.diff(knots)), span)
    return span * parts + jnp.clip(along.astype(jnp.int32), 0, parts - 1)


def _scores(levels: list[Array]) -> Array:
    """For each level: A, the noise in its cells' means, A's scatter, and the cells with data."""
    weight, total, square = jnp.concatenate(levels).T
    level = np.repeat(np.arange(len(levels), dtype=np.int32), [len(own) for own in levels])
    inverse = safe_divide(1.0, weight)
    mean, noise = total * jnp.sqrt(inverse), square * inverse
    # A cell's neighbour is the last before it that has data.
    last = lax.cummax(jnp.where(weight > 0, jnp.arange(weight.size, dtype=jnp.int32), 0))
    before = jnp.pad(last[:-1], (1, 0))
    paired = (take(jnp.asarray(level), before) == level) & (before < last)
    other_mean, other_noise = (jnp.where(paired, take(own, before), 0) for own in (mean, noise))
    within = mean**2 - noise
    # A cell with one point has no pair within it.
    variance = noise * (jnp.where(abs(within) > 1e-9 * noise, 2 * noise, 0) + other_noise)
    terms = jnp.stack([within + mean * other_mean, noise, variance, (weight > 0).astype(float)])
    sums = matmul(
        terms,
        (jnp.asarray(level)[:, None] == np.arange(len(levels), dtype=np.int32)[None, :]).astype(
            float
        ),
    )
    return sums.at[2].power(0.5)
