"""Large batches go a group of curves at a time, which bounds the working memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxspline.support.arrays import batched_like, exceeds, jvp_of_moving
from jaxspline.support.batching import Shape, overlapping_starts, vmapped
from jaxspline.support.devices import Argument, on_own_devices, varying_like
from jaxspline.support.loops import by_platform
from jaxspline.support.types import PyTree

# The points in a group: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_POINTS, GPU_POINTS = 25_600, 2**24


class Shortcut(NamedTuple):
    """A quicker way to the same values. Derivatives never go through it."""

    # A plain boolean if the host knows, and then only one way is compiled.
    applies: Array | bool
    # Does the work that all curves share, and returns what is to stand in for the usual way.
    prepare: Callable[[], PyTree]


def map_in_groups[Result](
    function: Callable[..., Result],
    points: int,
    *arguments: Argument,
    shortcut: Callable[..., Shortcut | None] | None = None,
) -> Result:
    """`map_batch` for curves that each take the working memory of this many points.

    The axes of a `vmap` around it join the batch.

    Args:
        function: must not close over traced values.
        shortcut: is shown a large batch's arguments, each with batch shape () or (curves,), and
            prepares a function to stand in for the other.
    """
    trees, shapes = zip(*arguments, strict=True)
    return _mapped(_Job(jax.jit(function), points, shapes, shortcut), trees)


class _Job(NamedTuple):
    function: Callable[..., PyTree]
    points: int
    shapes: tuple[Shape, ...]
    shortcut: Callable[..., Shortcut | None] | None

    def run(self, large: Callable[..., PyTree], trees: tuple[PyTree, ...]) -> PyTree:
        """On each device, with `large(job, count, trees)` if the flattened batch is large."""

        def local(*arguments: Argument) -> PyTree:
            batch = jnp.broadcast_shapes(*(shape for _, shape in arguments))
            count = math.prod(batch)
            if not (exceeds(count, 1) and exceeds(count * self.points, 2 * CPU_POINTS)):
                return vmapped(self.function, *arguments)
            trees, shapes = zip(
                *(_flatten(*argument, batch) for argument in arguments), strict=True
            )
            results = large(self._replace(shapes=shapes), count, trees)
            return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)

        return on_own_devices(local, *zip(trees, self.shapes, strict=True))

    def in_groups(
        self, loop: Callable[..., PyTree], room: int, count: int, trees: tuple[PyTree, ...]
    ) -> PyTree:
        """`loop(function of a group, group size, rows)`, for groups of about `room` points."""
        own = [tree if shape else None for tree, shape in zip(trees, self.shapes, strict=True)]

        def on_group(rows: list[PyTree]) -> PyTree:
            triples = zip(rows, trees, self.shapes, strict=True)
            mapped = jax.vmap(self.function, [0 if shape else None for shape in self.shapes])
            return mapped(*(row if shape else tree for row, tree, shape in triples))

        groups = -(-count // max(room // max(self.points, 1), 1))
        size = -(-count // groups)
        # Whole vectors, but an odd number: strides of a power of two collide in the cache.
        size = min(size + (8 - size) % 16, count) if size > 32 else size
        return on_group(own) if groups == 1 else loop(jax.jit(on_group), size, own)


def _flatten(tree: object, shape: Shape, batch: Shape) -> Argument:
    """With no batch axis if all curves share it, or else with one."""
    rank, flat = len(shape), () if math.prod(shape) == 1 else (math.prod(batch),)

    def flatten(leaf: Array) -> Array:
        own = leaf.shape[rank:]
        return (jnp.broadcast_to(leaf, batch + own) if flat else leaf).reshape(flat + own)

    return jax.tree.map(flatten, tree), flat


def _in_place[Result](on_group: Callable[..., Result], size: int, own: list[PyTree]) -> Result:
    """Neither the arguments nor the results are copied."""
    count = len(jax.tree.leaves(own)[0])

    def compute(start: Array) -> Result:
        return on_group(jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), own))

    def fill(results: Result, start: Array) -> tuple[Result, None]:
        place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, results, compute(start)), None

    starts = overlapping_starts(count, size)
    shapes = jax.eval_shape(compute, starts[0])
    empty = jax.tree.map(lambda part: jnp.zeros((count, *part.shape[1:]), part.dtype), shapes)
    return lax.scan(fill, varying_like(empty, own), starts)[0]


def _on_copies[Result](on_group: Callable[..., Result], size: int, own: list[PyTree]) -> Result:
    """For derivatives: in reverse mode, each slice would cost a pass over the whole array."""
    count = len(jax.tree.leaves(own)[0])

    def grouped(leaf: Array) -> Array:
        padded = jnp.concatenate([leaf, leaf[: -count % size]])
        return padded.reshape(len(padded) // size, size, *leaf.shape[1:])

    results = lax.map(jax.checkpoint(on_group, prevent_cse=False), jax.tree.map(grouped, own))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:count], results)


def _quickest(job: _Job, count: int, trees: tuple[PyTree, ...]) -> PyTree:
    cpu, gpu = (partial(_by_any_shortcut, job, room, count) for room in (CPU_POINTS, GPU_POINTS))
    return by_platform(cpu, gpu, trees)


def _by_any_shortcut(job: _Job, room: int, count: int, trees: tuple[PyTree, ...]) -> PyTree:
    plainly = partial(job.in_groups, _in_place, room, count, trees)
    shortcut = job.shortcut and job.shortcut(*zip(trees, job.shapes, strict=True))
    if not shortcut:
        return plainly()

    def quickly() -> PyTree:
        prepared = job._replace(function=jax.jit(shortcut.prepare()))
        return prepared.in_groups(_in_place, room, count, trees)

    return quickly() if shortcut.applies is True else lax.cond(shortcut.applies, quickly, plainly)


def _values(job: _Job, trees: tuple[PyTree, ...]) -> PyTree:
    values = jax.custom_batching.custom_vmap(jax.jit(partial(job.run, _quickest)))
    rank = max(map(len, job.shapes))

    @values.def_vmap
    def with_another_axis(size: int, batched: PyTree, trees: tuple[PyTree, ...]) -> PyTree:
        def extend(tree: object, mapped: PyTree, shape: Shape) -> Argument:
            if not any(jax.tree.leaves(mapped)):
                return tree, shape
            leading = (size,) + (1,) * (rank - len(shape))

            def extend_leaf(leaf: Array, has_axis: bool) -> Array:
                leaf = leaf if has_axis else lax.broadcast(leaf, (size,))
                return leaf.reshape(leading + leaf.shape[1:])

            return jax.tree.map(extend_leaf, tree, mapped), leading + shape

        trees, shapes = zip(*map(extend, trees, batched[0], job.shapes, strict=True), strict=True)
        results = _values(job._replace(shapes=shapes), trees)
        return results, jax.tree.map(lambda _: True, results)

    return values(trees)


_mapped = jax.custom_jvp(_values, nondiff_argnums=(0,))


def _differentiable(job: _Job, count: int, trees: tuple[PyTree, ...]) -> PyTree:
    cpu, gpu = (
        partial(job.in_groups, _on_copies, room, count) for room in (CPU_POINTS, GPU_POINTS)
    )
    return lax.platform_dependent(trees, cpu=cpu, default=gpu)


def _mapped_jvp(job: _Job, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    def on_copies(trees: tuple[PyTree, ...]) -> PyTree:
        return batched_like(job.run(_differentiable, trees), trees)

    return jvp_of_moving(on_copies, primals[0], tangents[0])


_mapped.defjvp(_mapped_jvp, symbolic_zeros=True)
