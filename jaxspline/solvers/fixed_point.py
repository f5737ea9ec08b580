"""Repeat a step until it changes nothing, and differentiate the point where that happens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxspline.support.arrays import epsilon, frozen, frozen_unless
from jaxspline.support.devices import varying_like

MAX_ROUNDS = 500
# After this many rounds without progress, a small change is rounding error and a large one is a
# cycle, which shorter steps break.
PATIENCE = 4


class Round(NamedTuple):
    point: Any
    # What else the step passes on. It is a constant to derivatives.
    memory: Any
    number: Array


# From a round and the inputs to the next point and memory, the size of the change, and a result.
Step = Callable[[Round, Any], tuple[Any, Any, Array, Any]]


class Settled(NamedTuple):
    last: Round
    converged: Array
    result: Any


class _Progress(NamedTuple):
    last: Round
    following: Round
    change: Array
    least_change: Array
    stalled: Array
    result: Any

    @property
    def converged(self) -> Array:
        tiny = epsilon(self.change)
        tired = (self.stalled >= PATIENCE) | (self.last.number > MAX_ROUNDS // 4)
        return (self.change < tiny**0.75) | (tired & (self.change < tiny**0.45))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def settle(step: Step, start: Round, inputs: Any) -> Settled:
    """The step must not close over traced values. A change of NaN ends the rounds unconverged."""
    step = jax.jit(step)  # so that it is traced once

    def unfinished(progress: _Progress) -> Array:
        return ~(progress.converged | jnp.isnan(progress.change)) & (
            progress.following.number < MAX_ROUNDS
        )

    def improve(progress: _Progress) -> _Progress:
        now = progress.following
        point, memory, change, result = step(now, inputs)
        stalled = jnp.where(change < progress.least_change, 0, progress.stalled + 1)
        cycling = (stalled >= 3 * PATIENCE) & (stalled % 2 == 0)
        point = jax.tree.map(lambda a, b: jnp.where(cycling, (a + b) / 2, b), now.point, point)
        least = jnp.minimum(change, progress.least_change)
        return _Progress(now, Round(point, memory, now.number + 1), change, least, stalled, result)

    far = jnp.full_like(start.number, jnp.inf)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, start, inputs)[3])
    first = _Progress(start, start, far, far, jnp.int32(0), empty)
    final = lax.while_loop(unfinished, improve, varying_like(first, inputs))
    return Settled(final.last, final.converged, final.result)


def _settle_jvp(step: Step, primals: Any, tangents: Any) -> tuple[Settled, Settled]:
    settled = settle(step, *primals)
    last = settled.last._replace(memory=frozen(settled.last.memory))
    structure: Any
    leaves, structure = jax.tree.flatten(primals[1])
    changes = dict(enumerate(structure.flatten_up_to(tangents[1])))
    changes = {i: change for i, change in changes.items() if not isinstance(change, SymbolicZero)}

    def once_more(point: Any, moving: dict[int, Array]) -> tuple[Any, Any]:
        moving = frozen_unless(settled.converged, moving)
        inputs = structure.unflatten(moving.get(i, leaf) for i, leaf in enumerate(leaves))
        point, _, _, result = step(last._replace(point=point), inputs)
        return point, result

    moving = {i: leaves[i] for i in changes}
    linear = jax.linearize(once_more, last.point, moving)[1]
    still = jax.tree.map(jnp.zeros_like, (last.point, moving))

    push, unravel = ravel_pytree(linear(still[0], changes)[0])

    def shortfall(moved: Array) -> Array:
        return moved - ravel_pytree(linear(unravel(moved), still[1])[0])[0]

    moved = unravel(lax.custom_linear_solve(shortfall, push, _relax, _relax))
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, settled)
    return settled, zeros._replace(
        last=zeros.last._replace(point=moved), result=linear(moved, changes)[1]
    )


settle.defjvp(_settle_jvp, symbolic_zeros=True)


def _relax(shortfall: Callable[[Array], Array], push: Array) -> Array:
    """Solve `shortfall(x) = push` by the same rounds, linearised, which converge as fast."""

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        guess, _, count = state
        miss = push - shortfall(guess)
        return (
            guess + jnp.where(count < MAX_ROUNDS // 10, miss, miss / 2),
            abs(miss).max(),
            count + 1,
        )

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        guess, miss, count = state
        return (miss > epsilon(miss) ** 0.65 * abs(guess).max()) & (count < MAX_ROUNDS)

    start = (push, abs(push).max(), jnp.int32(0))
    solution, miss, _ = lax.while_loop(unfinished, improve, varying_like(start))
    return jnp.where(miss <= 1e-2 * abs(solution).max(), solution, jnp.nan)
