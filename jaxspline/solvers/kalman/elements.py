"""The elements of a parallel-scan Kalman filter (Särkkä and García-Fernández 2021).

An element says what a whole block of observations does to any information that enters it.
Given the value and slope at a block's start, those at its end are Gaussian, and their means are
affine in the start's. It too is kept factored, so that variances only ever add.
"""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxspline.solvers.kalman import information
from jaxspline.solvers.kalman.information import Information, reciprocal, shares


class Element(NamedTuple):
    # The cost of the block's observations, as a function of f and s at its start.
    cost: Information
    # At the end, `f + lever * s` and `s` are independent. Their means act on the start's (f, s, 1).
    lever: Array
    mean: Array
    variance: Array
    slope: Array
    slope_variance: Array


def of_site(y: Array, noise: Array, gap: Array, diffusion: Array) -> Element:
    """One observation, and the gap after it."""
    zero, bend = jnp.zeros_like(gap), diffusion * gap
    return Element(
        Information(noise, zero, y, zero, zero),
        lever=-gap / 2,
        mean=jnp.stack([zero + 1, gap / 2, zero]),
        variance=bend * gap * gap / 12,
        slope=jnp.stack([zero, zero + 1, zero]),
        slope_variance=bend,
    )


def _constant(value: Array) -> Array:
    return jnp.pad(value[None], (2, 0))


def _with_row(cost: Information, row: Array, noise: Array) -> Information:
    """Add `(row @ (f, s, 1))**2 / noise`."""
    on_value, on_slope, offset = row
    spread = cost.variance * on_value * on_value
    weight, gain, kept = shares(spread, noise)
    # The cost's variance over the sum of both, in a form that a vague one does not overflow.
    large = spread > noise
    ratio = jnp.where(
        large,
        gain * reciprocal(jnp.where(large, on_value, 1)) ** 2,
        jnp.where(large, 0, cost.variance) * weight,
    )
    arm = on_slope - on_value * cost.lever
    return Information(
        ratio * noise,
        kept * cost.lever + (ratio * on_value) * on_slope,
        kept * cost.mean - (ratio * on_value) * offset,
        cost.precision + weight * arm * arm,
        cost.pull - weight * arm * (offset + on_value * cost.mean),
    )


def _with_level(block: Element, beyond: Information) -> Element:
    """With what the information at the block's end says of `f + lever * s`."""
    present = information.informative(reciprocal(beyond.variance))
    y, lever, noise = beyond.mean, beyond.lever, jnp.where(present, beyond.variance, 1)
    _, gain, kept = shares(block.variance, noise)
    arm, miss, alone = block.lever - lever, block.mean - _constant(y), block.variance + noise
    through_slope = arm * block.slope_variance * arm
    weight, slope_kept, _ = shares(alone, through_slope)
    seen = Element(
        _with_row(block.cost, miss - arm * block.slope, alone + through_slope),
        lever=kept * block.lever + gain * lever,
        mean=kept * block.mean + gain * _constant(y),
        variance=information.in_parallel(block.variance, noise, gain, kept),
        slope=slope_kept * block.slope + (arm * block.slope_variance * weight) * miss,
        slope_variance=slope_kept * block.slope_variance,
    )
    return jax.tree.map(partial(jnp.where, present), seen, block)


def _with_slope(block: Element, beyond: Information) -> Element:
    """With what it says of s."""
    known = information.informative(beyond.precision)
    noise, slope = reciprocal(jnp.where(known, beyond.precision, 1)), _constant(beyond.slope)
    _, gain, kept = shares(block.slope_variance, noise)
    seen = block._replace(
        cost=_with_row(block.cost, block.slope - slope, block.slope_variance + noise),
        slope=kept * block.slope + gain * slope,
        slope_variance=information.in_parallel(block.slope_variance, noise, gain, kept),
    )
    return jax.tree.map(partial(jnp.where, known), seen, block)


def _carried(block: Element, onward: Element) -> Element:
    """On to the end of another block, whose cost has been counted."""

    def on_factors(row: Array) -> tuple[Array, Array, Array]:
        return row[0], row[1] - block.lever * row[0], row[2]

    def covariance(first: tuple[Array, ...], second: tuple[Array, ...]) -> Array:
        return first[0] * block.variance * second[0] + first[1] * block.slope_variance * second[1]

    def mean(row: tuple[Array, ...]) -> Array:
        return row[0] * block.mean + row[1] * block.slope + _constant(row[2])

    slope = on_factors(onward.slope)
    slope_variance = covariance(slope, slope) + onward.slope_variance
    shift = covariance(on_factors(onward.mean), slope) * information.slope_variance(slope_variance)
    level = on_factors(onward.mean - shift * onward.slope)
    variance = onward.variance + covariance(level, level) + shift * onward.slope_variance * shift
    return Element(
        block.cost, onward.lever - shift, mean(level), variance, mean(slope), slope_variance
    )


@jax.jit
@jax.vmap
def _chained(block: Element, onward: Element) -> Element:
    return _carried(_with_slope(_with_level(block, onward.cost), onward.cost), onward)


def costs_beyond(sites: Element) -> Information:
    """For each block of sites, the cost of all later blocks. The shape is (sites, blocks)."""
    first, rest = (jax.tree.map(itemgetter(rows), sites) for rows in (0, slice(1, None)))
    count = len(first.lever)

    def extend(blocks: Element, site: Element) -> tuple[Element, None]:
        return _chained(blocks, site), None

    def double(runs: Element, reach: Array) -> tuple[Element, None]:
        """From runs of `reach` blocks, one from each block on, to runs of twice that."""
        longer = _chained(runs, jax.tree.map(lambda leaf: jnp.roll(leaf, -reach, axis=0), runs))
        within = jnp.arange(count, dtype=reach.dtype) + reach < count
        return jax.tree.map(partial(jax.vmap(jnp.where), within), longer, runs), None

    blocks = lax.scan(jax.checkpoint(extend, prevent_cse=False), first, rest)[0]
    reaches = 2 ** np.arange((count - 1).bit_length(), dtype=np.int32)
    costs = lax.scan(jax.checkpoint(double, prevent_cse=False), blocks, reaches)[0].cost
    past_all = information.nothing(costs.mean[0])
    return jax.tree.map(lambda own, last: jnp.append(own[1:], last), costs, past_all)
