"""Large batches go a group of curves at a time, which bounds the working memory."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxspline.support.arrays import for_any_curve
from jaxspline.support.batching import overlapping_starts, vmapped
from jaxspline.support.devices import Argument, on_own_devices, varying_like

Result = TypeVar("Result")
# The points in a group: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_POINTS, GPU_POINTS = 25_600, 2**24


class Shortcut(NamedTuple):
    """A quicker way to the same values. Derivatives never go through it."""

    applies: Array
    # Does the work that all curves share.
    prepare: Callable[[], Any]


def map_in_groups(
    function: Callable[..., Result],
    points: int,
    *arguments: Argument,
    shortcut: Callable[..., Shortcut | None] | None = None,
) -> Result:
    """`map_batch` for curves that each take the working memory of this many points.

    Args:
        function: must not close over anything that is differentiated.
        shortcut: is shown a large batch's arguments, each with batch shape () or (curves,). It
            prepares a function to stand in for the other.
    """

    def run(*arguments: Argument) -> Result:
        batch = np.broadcast_shapes(*(shape for _, shape in arguments))
        count = math.prod(batch)
        if count < 2 or count * points <= 2 * CPU_POINTS:
            return vmapped(function, *arguments)
        flat = [_flatten(*argument, batch) for argument in arguments]
        trees, shapes = zip(*flat, strict=True)
        plan = _Plan(jax.jit(function), points, count, shapes, shortcut)
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), _values(plan, trees))

    return on_own_devices(run, *arguments)


def _flatten(tree: Any, shape: tuple[int, ...], batch: tuple[int, ...]) -> Argument:
    """With no batch axis if all curves share it, or else with one."""
    rank, flat = len(shape), () if math.prod(shape) == 1 else (math.prod(batch),)

    def flatten(leaf: Array) -> Array:
        own = leaf.shape[rank:]
        return (jnp.broadcast_to(leaf, batch + own) if flat else leaf).reshape(flat + own)

    return jax.tree.map(flatten, tree), flat


class _Plan(NamedTuple):
    function: Callable[..., Any]
    points: int
    count: int
    shapes: tuple[tuple[int, ...], ...]
    shortcut: Callable[..., Shortcut | None] | None

    def run(self, loop: Callable[..., Any], trees: tuple[Any, ...]) -> Any:
        """`loop(function of a group, group size, rows)`, with the platform's group size."""
        own = [tree if shape else None for tree, shape in zip(trees, self.shapes, strict=True)]

        def on_group(rows: list[Any]) -> Any:
            triples = list(zip(rows, trees, self.shapes, strict=True))
            mapped = jax.vmap(self.function, [0 if shape else None for *_, shape in triples])
            return mapped(*(row if shape else tree for row, tree, shape in triples))

        def with_room_for(points: int) -> Any:
            groups = -(-self.count // max(points // self.points, 1))
            size = -(-self.count // groups)
            size += -size % 8 if size > 32 else 0  # whole vectors
            return on_group(own) if groups == 1 else loop(jax.jit(on_group), size, own)

        return lax.platform_dependent(
            cpu=partial(with_room_for, CPU_POINTS), default=partial(with_room_for, GPU_POINTS)
        )


def _in_place(on_group: Callable[..., Any], size: int, own: list[Any]) -> Any:
    """Neither the arguments nor the results are copied."""
    count = len(jax.tree.leaves(own)[0])

    def compute(start: Array) -> Any:
        return on_group(jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), own))

    def fill(results: Any, start: Array) -> tuple[Any, None]:
        place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, results, compute(start)), None

    starts = overlapping_starts(count, size)
    shapes = jax.eval_shape(compute, starts[0])
    empty = jax.tree.map(lambda part: jnp.zeros((count, *part.shape[1:]), part.dtype), shapes)
    return lax.scan(fill, varying_like(empty, own), starts)[0]


def _on_copies(on_group: Callable[..., Any], size: int, own: list[Any]) -> Any:
    """For derivatives: in reverse mode, each slice would cost a pass over the whole array."""
    count = len(jax.tree.leaves(own)[0])

    def grouped(leaf: Array) -> Array:
        padded = jnp.concatenate([leaf, leaf[: -count % size]])
        return padded.reshape(-1, size, *leaf.shape[1:])

    results = lax.map(jax.checkpoint(on_group, prevent_cse=False), jax.tree.map(grouped, own))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], results)


def _batched_with(results: Any, trees: Any) -> Any:
    """Under `vmap`, a function and its derivative rule must batch their results alike."""
    firsts = [leaf.ravel()[0] == 0 for leaf in jax.tree.leaves(trees) if leaf.size]
    either = functools.reduce(jnp.logical_or, firsts)
    return jax.tree.map(lambda leaf: jnp.where(either, leaf, leaf), results)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _values(plan: _Plan, trees: tuple[Any, ...]) -> Any:
    plainly = partial(plan.run, _in_place, trees)
    shortcut = plan.shortcut and plan.shortcut(*zip(trees, plan.shapes, strict=True))
    if not shortcut:
        return _batched_with(plainly(), trees)

    def quickly() -> Any:
        return plan._replace(function=jax.jit(shortcut.prepare())).run(_in_place, trees)

    return _batched_with(lax.cond(for_any_curve(~shortcut.applies), plainly, quickly), trees)


def _values_jvp(plan: _Plan, primals: Any, tangents: Any) -> Any:
    leaves, structure = jax.tree.flatten(primals[0])
    changes = dict(enumerate(structure.flatten_up_to(tangents[0])))
    changes = {i: change for i, change in changes.items() if not isinstance(change, SymbolicZero)}

    def of_moving(moving: dict[int, Array]) -> Any:
        trees = structure.unflatten(moving.get(i, leaf) for i, leaf in enumerate(leaves))
        return _batched_with(plan.run(_on_copies, trees), trees)

    return jax.jvp(of_moving, ({i: leaves[i] for i in changes},), (changes,))


_values.defjvp(_values_jvp, symbolic_zeros=True)
