"""The two-filter Kalman smoother (Fraser and Potter 1969): a filter from each end, in O(n) time.

Long data are cut into blocks. A CPU filters them in turn. A GPU filters them side by side, once
a parallel scan has found the information that enters each.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.kalman import elements, information
from jaxspline.solvers.kalman.information import Information, nothing, predict, update
from jaxspline.support.batching import first_row
from jaxspline.support.devices import varying_like
from jaxspline.support.loops import by_platform, tight_scan
from jaxspline.support.types import PyTree

# A CPU cuts a chain of more than LONG sites into blocks of at most CPU_BLOCK. A GPU pays for each
# step and not for its width, so it starts at SHORT, with blocks of GPU_BLOCK up to MOST_BLOCKS.
LONG, CPU_BLOCK = 1024, 2048
SHORT, GPU_BLOCK, MOST_BLOCKS = 224, 4, 2**17
_RESCALE = 2.0**300

Meet = Callable[..., tuple[PyTree, PyTree]]


class Scales(NamedTuple):
    """The variance of an observation of unit weight, and how freely the curve bends."""

    noise: Array
    diffusion: Array

    def noise_at(self, weights: Array) -> Array:
        vague = information.vague(self.noise)
        if weights.dtype == bool:
            return jnp.where(weights, self.noise, vague)
        inverse = information.reciprocal(jnp.where(weights * vague > 1e-2, weights, 1))
        return jnp.where(
            weights * vague > jnp.maximum(self.noise, 1e-2), self.noise * inverse, vague
        )


class Chain(NamedTuple):
    """Observations in order, each with the gap that follows it."""

    y: Array
    weights: Array
    gaps: Array

    def blocks(self, longest: int) -> Chain:
        count = -(-self.y.size // longest)
        return Chain(*(jnp.pad(part, (0, -part.size % count)).reshape(count, -1) for part in self))


class Filtered(NamedTuple):
    """What a pass from the left finds."""

    last: Information
    # The least total cost.
    cost: Array
    # Of the determinant of the covariance.
    log_growth: Array

    def over_blocks(self) -> Filtered:
        last = jax.tree.map(lambda leaf: leaf[-1], self.last)
        return Filtered(last, self.cost.sum(), self.log_growth.sum())


def _forward(
    store: bool, scales: Scales, start: Information, chain: Chain
) -> tuple[Filtered, PyTree]:
    """Also, if it is to be stored, each site's information from the sites before it."""
    zero = jnp.zeros_like(scales.noise)

    def step(state: PyTree, site: Chain) -> tuple[PyTree, Information | None]:
        before, cost, excess, logs = state
        seen, added = update(before, site.y, scales.noise_at(site.weights))
        moved, fraction = predict(seen, site.gaps, scales.diffusion)
        return (moved, cost + added, *_grow(excess, logs, fraction)), before if store else None

    (last, cost, excess, logs), lefts = tight_scan(
        step, (start, zero, zero, zero), chain, fused=not store
    )
    return Filtered(last, cost, jnp.log1p(excess) + logs), lefts


def _grow(excess: Array, logs: Array, fraction: Array) -> tuple[Array, Array]:
    """Multiply `(1 + excess) * exp(logs)` by `1 + fraction`."""
    excess += fraction * (1 + excess)  # XLA's float64 logarithm would take longer than all the rest
    large = excess > _RESCALE
    rescaled = excess * (1 / _RESCALE) - 1, logs + math.log(_RESCALE)
    return jnp.where(large, rescaled[0], excess), jnp.where(large, rescaled[1], logs)


def _backward(
    meet: Meet, scales: Scales, start: Information, lefts: Information, chain: Chain
) -> tuple[Information, tuple[PyTree, PyTree]]:
    """The last state, in which x runs along the filter, and the rows and sums of `meet`."""
    meet = jax.jit(meet)  # so that it is traced once

    def step(state: PyTree, item: tuple[Information, Chain]) -> tuple[PyTree, PyTree]:
        (beyond, sums), (before, site) = state, item
        after = predict(beyond, site.gaps, scales.diffusion)[0]
        row, terms = meet(scales, before, after.mirrored(), site)
        seen = update(after, site.y, scales.noise_at(site.weights))[0]
        return (seen, jax.tree.map(jnp.add, sums, terms)), row

    terms = jax.eval_shape(meet, scales, start, start, first_row(chain))[1]
    zeros = jax.tree.map(lambda _: jnp.zeros_like(scales.noise), terms)
    (last, sums), rows = tight_scan(step, (start, zeros), (lefts, chain), reverse=True)
    return last, (rows, sums)


def _forward_in_turn(
    store: bool, scales: Scales, blocks: Chain
) -> tuple[Filtered, Information | None]:
    def step(start: Information, block: Chain) -> tuple[Information, PyTree]:
        found, lefts = _forward(store, scales, start, block)
        return found.last, (found, lefts)

    start = varying_like(nothing(scales.noise), blocks)
    found, lefts = lax.scan(jax.checkpoint(step), start, blocks)[1]
    return found.over_blocks(), lefts


@jax.jit
def _entering_from_right(scales: Scales, blocks: Chain) -> Information:
    """The information at the next block's first site, with x running leftwards."""
    y, weights, gaps = (part.T for part in blocks)
    of_sites = jax.vmap(jax.vmap(partial(elements.of_site, diffusion=scales.diffusion)))
    return elements.costs_beyond(of_sites(y, scales.noise_at(weights), gaps)).mirrored()


def _forward_in_parallel(store: bool, scales: Scales, blocks: Chain) -> tuple[Filtered, PyTree]:
    gaps_before = jnp.pad(blocks.gaps.ravel()[:-1], (1, 0)).reshape(blocks.gaps.shape)
    mirrored = Chain(*map(jnp.flip, blocks._replace(gaps=gaps_before)))
    seen = Information(*map(jnp.flip, _entering_from_right(scales, mirrored)))
    entries = predict(seen, gaps_before[:, 0], scales.diffusion)[0]
    found, lefts = jax.vmap(partial(_forward, store, scales))(entries, blocks)
    return found.over_blocks(), lefts


def _gpu_blocks(chain: Chain) -> Chain:
    return chain.blocks(max(GPU_BLOCK, chain.y.size // MOST_BLOCKS))


def filter_forward(scales: Scales, chain: Chain) -> Filtered:
    """One pass that stores nothing, and has forward derivatives only."""

    def in_turn(scales: Scales, chain: Chain) -> Filtered:
        if chain.y.size <= LONG:
            return _forward(False, scales, nothing(scales.noise), chain)[0]
        return _forward_in_turn(False, scales, chain.blocks(CPU_BLOCK))[0]

    def in_parallel(scales: Scales, chain: Chain) -> Filtered:
        return _forward_in_parallel(False, scales, _gpu_blocks(chain))[0]

    if chain.y.size <= SHORT:
        return in_turn(scales, chain)
    return by_platform(in_turn, in_parallel, scales, chain, fused=True)


def at_sites(meet: Meet, scales: Scales, chain: Chain) -> tuple[Filtered, PyTree, PyTree]:
    """Filter from both ends. `meet(scales, before, after, site)` gives each site's row and terms.

    Returns:
        What the forward filter found, the rows and the sums of the terms.
    """
    size = chain.y.size

    def joined(rows: PyTree, sums: PyTree) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda leaf: leaf.ravel()[:size], rows), jax.tree.map(jnp.sum, sums)

    def in_turn(scales: Scales, chain: Chain) -> tuple[Filtered, PyTree, PyTree]:
        backward, start = partial(_backward, meet, scales), nothing(scales.noise)
        if size <= LONG:
            found, lefts = _forward(True, scales, start, chain)
            return found, *backward(start, lefts, chain)[1]
        blocks = chain.blocks(CPU_BLOCK)
        found, lefts = _forward_in_turn(True, scales, blocks)
        step = jax.checkpoint(lambda beyond, item: backward(beyond, *item))
        results = lax.scan(step, varying_like(start, blocks), (lefts, blocks), reverse=True)[1]
        return found, *joined(*results)

    def in_parallel(scales: Scales, chain: Chain) -> tuple[Filtered, PyTree, PyTree]:
        blocks, backward = _gpu_blocks(chain), jax.vmap(partial(_backward, meet, scales))
        found, lefts = _forward_in_parallel(True, scales, blocks)
        return found, *joined(*backward(_entering_from_right(scales, blocks), lefts, blocks)[1])

    if size <= SHORT:
        return in_turn(scales, chain)
    return by_platform(in_turn, in_parallel, scales, chain)
