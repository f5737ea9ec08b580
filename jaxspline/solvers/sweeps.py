"""Sweeps of messages along sorted observations: O(n) time, one after another."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.messages import Message, advance, nothing, observe, vague

_RESCALE = 2.0**300


class Chain(NamedTuple):
    """Observations in order, each with the gap that follows it in the direction of the sweep."""

    y: Array
    noise: Array
    gaps: Array


def _step(message: Message, site: Chain, diffusion: Array) -> Message:
    y, noise, gap = site
    return advance(observe(message, y, noise)[0], gap, diffusion)[0]


def blank(like: Array) -> Array:
    """The state before the first observation."""
    return jnp.stack(nothing(like))


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def sweep(start: Array, chain: Chain, diffusion: Array, reverse: bool) -> tuple[Array, Array]:
    """The final message, and a row for each site: the message from the sites before it.

    In these, x runs along the sweep.
    """

    def step(state: Array, site: Chain) -> tuple[Array, Array]:
        # With its state in one array, XLA compiles the whole loop to one CPU kernel.
        return jnp.stack(_step(Message(*state), site, diffusion)), state

    return lax.scan(step, start, chain, reverse=reverse)


@sweep.defjvp
def _sweep_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Differentiate the recurrence, not the loop: the changes solve one linear recurrence."""
    start, chain, diffusion = primals
    end, states = sweep(start, chain, diffusion, reverse)

    def step_all(chain: Chain, diffusion: Array) -> Array:
        return jnp.stack(_step(Message(*states.T), chain, diffusion), axis=-1)

    @jax.checkpoint
    def propagate(change: Array, item: Any) -> tuple[Array, Array]:
        known, site, forcing = item

        def step(state: Array) -> Array:
            return jnp.stack(_step(Message(*state), site, diffusion))

        return jax.jvp(step, (known,), (change,))[1] + forcing, change

    forcing = jax.jvp(step_all, primals[1:], tangents[1:])[1]
    return (end, states), lax.scan(
        propagate, tangents[0], (states, chain, forcing), reverse=reverse
    )


def likelihood_sweep(chain: Chain, noise: Array, diffusion: Array) -> tuple[Message, Array, Array]:
    """Sweep for many lam at once: `noise`, a factor on the chain's, and `diffusion` are lanes.

    Returns:
        The last message, the least total cost and the log growth of the determinant.
    """
    single = noise.dtype == jnp.float32

    def step(state: Array, site: Chain) -> tuple[Array, None]:
        y, own, gap = site
        own = jnp.where(own < vague(own), own * noise, own)
        seen, cost = observe(Message(*state[:5]), y, own)
        moved, growth = advance(seen, gap, diffusion)
        if single:
            totals = [*_add(state[5], state[6], cost), *_add(state[7], state[8], jnp.log1p(growth))]
        else:  # XLA's float64 logarithm would take longer than all the rest
            totals = [state[5] + cost, *_multiply(state[6], state[7], growth)]
        return jnp.stack([*moved, *totals]), None

    start = jnp.stack([*nothing(noise), *[jnp.zeros_like(noise)] * (4 if single else 3)])
    state = lax.scan(step, start, chain)[0]
    log_growth = state[7] if single else jnp.log1p(state[6]) + state[7] * math.log(_RESCALE)
    return Message(*state[:5]), state[5], log_growth


def _add(total: Array, dropped: Array, term: Array) -> tuple[Array, Array]:
    """Kahan's summation, without which float32 cannot add up a million terms."""
    term += dropped
    return total + term, term - ((total + term) - total)


def _multiply(excess: Array, rescalings: Array, growth: Array) -> tuple[Array, Array]:
    """Multiply `(1 + excess) * _RESCALE**rescalings` by `1 + growth`."""
    excess += growth * (1 + excess)
    large = excess > _RESCALE
    return jnp.where(large, excess * (1 / _RESCALE) - 1, excess), jnp.where(
        large, rescalings + 1, rescalings
    )
