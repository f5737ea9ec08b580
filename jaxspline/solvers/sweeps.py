"""Sweeps of messages along sorted observations, in O(n) time.

A long chain is cut into blocks, which are swept side by side once the message that enters each is
known. A CPU finds those messages one after another, and a GPU by a tree of transfers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers import messages, transfers
from jaxspline.solvers.messages import Message, advance, nothing, observe
from jaxspline.support.devices import varying_like
from jaxspline.support.groups import map_in_groups
from jaxspline.support.loops import tight_scan

# A chain longer than LONG is cut into blocks of BLOCK sites.
LONG, BLOCK = 1024, 128
_RESCALE = 2.0**300


class Scales(NamedTuple):
    """The variance of an observation of unit weight, and how freely the curve bends."""

    noise: Array
    diffusion: Array

    def noise_at(self, weights: Array) -> Array:
        vague = messages.vague(self.noise)
        if weights.dtype == bool:
            return jnp.where(weights, self.noise, vague)
        inverse = messages.reciprocal(jnp.where(weights * vague > 1e-2, weights, 1))
        return jnp.where(
            weights * vague > jnp.maximum(self.noise, 1e-2), self.noise * inverse, vague
        )


class Chain(NamedTuple):
    """Observations in order, each with the gap that follows it."""

    y: Array
    weights: Array
    gaps: Array

    def blocks(self) -> "Chain":
        return Chain(*(jnp.pad(part, (0, -part.size % BLOCK)).reshape(-1, BLOCK) for part in self))


class Passage(NamedTuple):
    """What a sweep from the left finds."""

    last: Message
    # The least total cost.
    cost: Array
    # Of the determinant of the covariance.
    log_growth: Array

    def over_blocks(self) -> "Passage":
        last = jax.tree.map(lambda leaf: leaf[-1], self.last)
        return Passage(last, self.cost.sum(), self.log_growth.sum())


def _forward(scales: Scales, start: Message, chain: Chain) -> tuple[Passage, Message]:
    """Also, at each site, the message from the sites before it."""
    zero = jnp.zeros_like(scales.noise)

    def step(state: Any, site: Chain) -> tuple[Any, Message]:
        before, cost, *growth = state
        seen, added = observe(before, site.y, scales.noise_at(site.weights))
        moved, fraction = advance(seen, site.gaps, scales.diffusion)
        return (moved, cost + added, *_grow(*growth, fraction)), before

    (last, cost, excess, logs), lefts = tight_scan(step, (start, zero, zero, zero), chain)
    return Passage(last, cost, jnp.log1p(excess) + logs), lefts


def _grow(excess: Array, logs: Array, fraction: Array) -> tuple[Array, Array]:
    """Multiply `(1 + excess) * exp(logs)` by `1 + fraction`."""
    if excess.dtype == jnp.float32:
        return excess, logs + jnp.log1p(fraction)
    excess += fraction * (1 + excess)  # XLA's float64 logarithm would take longer than all the rest
    large = excess > _RESCALE
    rescaled = excess * (1 / _RESCALE) - 1, logs + math.log(_RESCALE)
    return jnp.where(large, rescaled[0], excess), jnp.where(large, rescaled[1], logs)


def _backward(scales: Scales, start: Message, chain: Chain) -> tuple[Message, Message]:
    """The last message, and at each site that from the sites after it. x runs along the sweep."""

    def step(state: Message, site: Chain) -> tuple[Message, Message]:
        after = advance(state, site.gaps, scales.diffusion)[0]
        return observe(after, site.y, scales.noise_at(site.weights))[0], after

    return tight_scan(step, start, chain, reverse=True)


def _entries_in_turn(scales: Scales, blocks: Chain, reverse: bool) -> Message:
    def step(start: Message, block: Chain) -> tuple[Message, Message]:
        if reverse:
            return _backward(scales, start, block)[0], start
        return _forward(scales, start, block)[0].last, start

    return lax.scan(step, varying_like(nothing(scales.noise), blocks), blocks, reverse=reverse)[1]


@partial(jax.jit, static_argnames="reverse")
def _entries_in_parallel(scales: Scales, blocks: Chain, reverse: bool) -> Message:
    """A transfer runs against the sweep: it starts where the message leaves the block."""

    def step(block: transfers.Transfer, site: Chain) -> tuple[transfers.Transfer, None]:
        gap = partial(transfers.carried, onward=transfers.across(site.gaps, scales.diffusion))
        point = partial(transfers.observed, y=site.y, noise=scales.noise_at(site.weights))
        return gap(point(block)) if reverse else point(gap(block)), None

    def transfer(block: Chain) -> transfers.Transfer:
        zero = jnp.zeros_like(block.gaps[0])
        start = varying_like(transfers.across(zero, zero), block)
        return lax.scan(jax.checkpoint(step), start, block, reverse=not reverse)[0]

    along = partial(jax.tree.map, lambda leaf: leaf[::-1] if reverse else leaf)
    return along(transfers.arrivals(along(jax.vmap(transfer)(blocks)))).mirrored()


def passage(scales: Scales, chain: Chain) -> Passage:
    """One sweep that stores nothing."""
    if chain.y.size <= LONG:
        return _forward(scales, nothing(scales.noise), chain)[0]

    def in_turn(blocks: Chain) -> Passage:
        def step(start: Message, block: Chain) -> tuple[Message, Any]:
            found = _forward(scales, start, block)[0]
            return found.last, found[1:]

        last, totals = lax.scan(step, varying_like(nothing(scales.noise), blocks), blocks)
        return Passage(last, *(total.sum() for total in totals))

    def in_parallel(blocks: Chain) -> Passage:
        entries = _entries_in_parallel(scales, blocks, reverse=False)
        return jax.vmap(partial(_forward, scales))(entries, blocks)[0].over_blocks()

    return lax.platform_dependent(chain.blocks(), cpu=in_turn, default=in_parallel)


def at_sites(meet: Callable[..., Any], scales: Scales, chain: Chain) -> tuple[Passage, Any, Any]:
    """Sweep from both ends, and call `meet(scales, before, after, sites)` on stretches of sites.

    That returns rows, one a site, and sums. Here they are put together for the whole chain.
    """

    def on_block(scales: Scales, entries: list[Message], block: Chain) -> tuple[Passage, Any, Any]:
        found, before = _forward(scales, entries[0], block)
        return found, *meet(
            scales, before, _backward(scales, entries[1], block)[1].mirrored(), block
        )

    size = chain.y.size
    if size <= LONG:
        return on_block(scales, [nothing(scales.noise)] * 2, chain)
    blocks = chain.blocks()
    entries = [
        lax.platform_dependent(
            scales,
            blocks,
            cpu=partial(_entries_in_turn, reverse=reverse),
            default=partial(_entries_in_parallel, reverse=reverse),
        )
        for reverse in (False, True)
    ]
    each = blocks.y.shape[:1]
    found, rows, sums = map_in_groups(
        on_block, BLOCK, (scales, ()), (entries, each), (blocks, each)
    )
    rows = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:size], rows)
    return found.over_blocks(), rows, jax.tree.map(jnp.sum, sums)
