"""Sweeps of messages along sorted observations: O(n) time, one after another."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.solvers.messages import Message, advance, nothing, observe, vague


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


def sweep(chain: Chain, reverse: bool) -> Message:
    """At each site, the message from all the sites before it, with x running along the sweep."""
    return Message(*_sweep(chain, reverse).T)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sweep(chain: Chain, reverse: bool) -> Array:
    def step(state: Array, site: tuple[Array, ...]) -> tuple[Array, Array]:
        # With its state in one array, XLA compiles the whole loop to one CPU kernel.
        return jnp.stack(_step(Message(*state), site, chain.diffusion)), state

    start = jnp.stack(nothing(chain.y[0]))
    return lax.scan(step, start, chain.steps(reverse), reverse=reverse)[1]


@_sweep.defjvp
def _sweep_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiate the recurrence, not the loop: the changes solve one linear recurrence."""
    (chain,) = primals
    states = _sweep(chain, reverse)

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
    # float32 cannot hold a sum of a million terms, unless what rounding drops is carried along.
    compensated = noise.dtype == jnp.float32

    def step(state: Array, site: tuple[Array, ...]) -> tuple[Array, None]:
        y, own, gap = site
        own = jnp.where(own < vague(own), own * noise, own)
        seen, cost = observe(Message(*state[:5]), y, own)
        moved, growth = advance(seen, gap, chain.diffusion)
        terms, totals = [cost, jnp.log1p(growth)], state[5:]
        if compensated:
            terms = [term + totals[2 + i] for i, term in enumerate(terms)]
        sums = [totals[i] + term for i, term in enumerate(terms)]
        dropped = [term - (sums[i] - totals[i]) for i, term in enumerate(terms) if compensated]
        return jnp.stack([*moved, *sums, *dropped]), None

    start = jnp.stack([*nothing(noise), *[jnp.zeros_like(noise)] * (4 if compensated else 2)])
    state = lax.scan(step, start, chain.steps(False))[0]
    return Message(*state[:5]), state[5], state[6]
