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
    """Sorted observations. The gaps have a zero at each end, and so one entry more."""

    gaps: Array
    y: Array
    noise: Array
    diffusion: Array

    def steps(self, reverse: bool) -> tuple[Array, Array, Array]:
        """For each site, its observation and the gap that follows it in the sweep."""
        return self.y, self.noise, self.gaps[:-1] if reverse else self.gaps[1:]


def _step(message: Message, site: tuple[Array, ...], diffusion: Array) -> Message:
    y, noise, gap = site
    return advance(observe(message, y, noise)[0], gap, diffusion)[0]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def sweep(chain: Chain, reverse: bool) -> Array:
    """A row for each site: the message from the sites before it, with x running along the sweep."""
    # Were the two sweeps' tables of one shape, XLA would clear a third and copy it into both.
    row = (1, 5) if reverse else (5,)

    def step(state: Array, site: tuple[Array, ...]) -> tuple[Array, Array]:
        # With its state in one array, XLA compiles the whole loop to one CPU kernel.
        return jnp.stack(_step(Message(*state), site, chain.diffusion)), state.reshape(row)

    start = jnp.stack(nothing(chain.y[0]))
    return lax.scan(step, start, chain.steps(reverse), reverse=reverse)[1].reshape(-1, 5)


@sweep.defjvp
def _sweep_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiate the recurrence, not the loop: the changes solve one linear recurrence."""
    (chain,) = primals
    states = sweep(chain, reverse)

    def step_all(chain: Chain) -> Array:
        return jnp.stack(_step(Message(*states.T), chain.steps(reverse), chain.diffusion), axis=-1)

    @jax.checkpoint
    def propagate(change: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        known, forcing = item

        def step(state: Array) -> Array:
            return jnp.stack(_step(Message(*state), tuple(known[5:]), chain.diffusion))

        return jax.jvp(step, (known[:5],), (change,))[1] + forcing, change

    forcing = jax.jvp(step_all, primals, tangents)[1]
    known = jnp.concatenate([states, jnp.stack(chain.steps(reverse), axis=-1)], axis=-1)
    start = jnp.zeros_like(states[0])
    return states, lax.scan(propagate, start, (known, forcing), reverse=reverse)[1]


def likelihood_sweep(chain: Chain, noise: Array) -> tuple[Message, Array, Array]:
    """Sweep for many lam at once: `chain.diffusion` and `noise`, a factor on its noise, are lanes.

    Returns:
        The last message, the least total cost and the log growth of the determinant.
    """
    single = noise.dtype == jnp.float32

    def step(state: Array, site: tuple[Array, ...]) -> tuple[Array, None]:
        y, own, gap = site
        own = jnp.where(own < vague(own), own * noise, own)
        seen, cost = observe(Message(*state[:5]), y, own)
        moved, growth = advance(seen, gap, chain.diffusion)
        if single:
            totals = [*_add(state[5], state[6], cost), *_add(state[7], state[8], jnp.log1p(growth))]
        else:  # XLA's float64 logarithm would take longer than all the rest
            totals = [state[5] + cost, *_multiply(state[6], state[7], growth)]
        return jnp.stack([*moved, *totals]), None

    start = jnp.stack([*nothing(noise), *[jnp.zeros_like(noise)] * (4 if single else 3)])
    state = lax.scan(step, start, chain.steps(False))[0]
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
