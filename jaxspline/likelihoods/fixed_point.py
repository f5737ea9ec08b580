"""Repeat a step until it changes nothing, and differentiate the point where that happens."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.lax import stop_gradient

from jaxspline.support.arrays import split_moving, stop_gradient_unless
from jaxspline.support.devices import varying_like
from jaxspline.support.types import PyTree

MAX_STEPS = 500
# After this many steps without progress, a small change is rounding error and a large one is a
# cycle, which shorter steps break.
PATIENCE = 4


class Tolerance(NamedTuple):
    """The relative rounding error of the results, and the share of their digits to find."""

    rounding: float
    digits: float


class Iteration(NamedTuple):
    point: PyTree
    # What else the step passes on. It is a constant to derivatives.
    memory: PyTree
    number: Array


# From an iteration and the inputs to the next point and memory, the change's size, and a result.
Step = Callable[[Iteration, PyTree], tuple[PyTree, PyTree, Array, PyTree]]


class FixedPoint(NamedTuple):
    last: Iteration
    converged: Array
    result: PyTree


class _Progress(NamedTuple):
    last: Iteration
    following: Iteration
    change: Array
    least_change: Array
    stalled: Array
    result: PyTree

    def converged(self, tolerance: Tolerance) -> Array:
        rounding, digits = tolerance
        tired = (self.stalled >= PATIENCE) | (self.last.number > MAX_STEPS // 4)
        return (self.change < rounding**digits) | (
            tired & (self.change < rounding ** (digits - 0.3))
        )


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def fixed_point(step: Step, tolerance: Tolerance, start: Iteration, inputs: PyTree) -> FixedPoint:
    """The step must not close over traced values. A change of NaN ends the steps unconverged."""
    step = jax.jit(step)  # so that it is traced once

    def unfinished(progress: _Progress) -> Array:
        return ~(progress.converged(tolerance) | jnp.isnan(progress.change)) & (
            progress.following.number < MAX_STEPS
        )

    def improve(progress: _Progress) -> _Progress:
        now = progress.following
        point, memory, change, result = step(now, inputs)
        stalled = jnp.where(change < progress.least_change, 0, progress.stalled + 1)
        cycling = (stalled >= 3 * PATIENCE) & (stalled % 2 == 0)
        point = jax.tree.map(lambda a, b: jnp.where(cycling, (a + b) / 2, b), now.point, point)
        least = jnp.minimum(change, progress.least_change)
        return _Progress(
            now, Iteration(point, memory, now.number + 1), change, least, stalled, result
        )

    far = jnp.full_like(start.number, jnp.inf)
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, start, inputs)[3])
    first = _Progress(start, start, far, far, jnp.int32(0), empty)
    final = lax.while_loop(unfinished, improve, varying_like(first, inputs))
    return FixedPoint(final.last, final.converged(tolerance), final.result)


def _fixed_point_jvp(
    step: Step, tolerance: Tolerance, primals: PyTree, tangents: PyTree
) -> tuple[FixedPoint, FixedPoint]:
    found = fixed_point(step, tolerance, *primals)
    last = found.last._replace(memory=stop_gradient(found.last.memory))
    moving, changes, rebuild = split_moving(primals[1], tangents[1])

    def once_more(point: PyTree, moving: dict[int, Array]) -> tuple[PyTree, PyTree]:
        inputs = rebuild(stop_gradient_unless(found.converged, moving))
        point, _, _, result = step(last._replace(point=point), inputs)
        return point, result

    linear = jax.linearize(once_more, last.point, moving)[1]
    still = jax.tree.map(jnp.zeros_like, (last.point, moving))

    push, unravel = ravel_pytree(linear(still[0], changes)[0])

    def shortfall(moved: Array) -> Array:
        return moved - ravel_pytree(linear(unravel(moved), still[1])[0])[0]

    relax = partial(_relax, tolerance.rounding**0.65)
    moved = unravel(lax.custom_linear_solve(shortfall, push, relax, relax))
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, found)
    return found, zeros._replace(
        last=zeros.last._replace(point=moved), result=linear(moved, changes)[1]
    )


fixed_point.defjvp(_fixed_point_jvp, symbolic_zeros=True)


def _relax(tolerance: float, shortfall: Callable[[Array], Array], push: Array) -> Array:
    """Solve `shortfall(x) = push` by the same steps, linearised, which converge as fast."""

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        guess, _, count = state
        miss = push - shortfall(guess)
        return (
            guess + jnp.where(count < MAX_STEPS // 10, miss, miss / 2),
            abs(miss).max(),
            count + 1,
        )

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        guess, miss, count = state
        return (miss > tolerance * abs(guess).max()) & (count < MAX_STEPS)

    start = (push, abs(push).max(), jnp.int32(0))
    solution, miss, _ = lax.while_loop(unfinished, improve, varying_like(start))
    return jnp.where(miss <= 1e-2 * abs(solution).max(), solution, jnp.nan)
