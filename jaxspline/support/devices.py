"""Batches that are sharded over devices: each device works on its own curves, and on no others."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxspline.support.types import PyTree

Shape = tuple[int, ...]
Argument = tuple[PyTree, Shape]


def varying_like[Result](tree: Result, *others: object) -> Result:
    """Inside `shard_map`, mark a tree as differing between devices wherever anything given does."""

    def axes(leaf: Array) -> frozenset[Hashable]:
        return jax.typeof(leaf).manual_axis_type.varying

    needed = frozenset().union(*map(axes, jax.tree.leaves((tree, others))))
    if not needed:
        return tree
    return jax.tree.map(
        lambda leaf: lax.pcast(leaf, tuple(needed - axes(leaf)), to="varying"), tree
    )


def gathered[Tree](tree: Tree) -> Tree:
    """The whole of each small array on every device, for work that mixes the curves of a batch."""

    def whole(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        return (
            jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))
            if any(sharding.spec)
            else leaf
        )

    return jax.tree.map(whole, tree)


def is_sharded(tree: object) -> bool:
    """Whether any of these concrete arrays lies on several devices."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return any(len(array.sharding.device_set) > 1 for array in arrays)


def on_own_devices[Result](run: Callable[..., Result], *arguments: Argument) -> Result:
    """`run(*arguments)` on each device's share of `(tree, batch shape)` pairs.

    Left to itself, the compiler would make all devices agree on every loop and branch.
    """
    trees, shapes = zip(*arguments, strict=True)
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(trees)]
    meshes = (sharding.mesh for sharding in shardings)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes or mesh.auto_axes), None)
    batch = lax.broadcast_shapes(*shapes)
    split = () if mesh is None else _mesh_axes_of_batch(mesh, batch, arguments)
    if mesh is None or not (any(split) or any(any(sharding.spec) for sharding in shardings)):
        return run(*zip(varying_like(trees), shapes, strict=True))

    def spec(shape: Shape) -> PartitionSpec:
        pairs = zip(split[len(batch) - len(shape) :], shape, strict=True)
        return PartitionSpec(*(axes if axes and size > 1 else None for axes, size in pairs))

    def share(shape: Shape) -> Shape:
        pairs = zip(split[len(batch) - len(shape) :], shape, strict=True)
        return tuple(-(-size // math.prod(mesh.shape[a] for a in axes)) for axes, size in pairs)

    def local(*trees: object) -> Result:
        return run(*zip(trees, map(share, shapes), strict=True))

    specs = tuple(map(spec, shapes))
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            trees = tuple(map(jax.sharding.reshard, trees, specs, strict=True))
        return jax.shard_map(
            local,
            in_specs=specs,
            out_specs=spec(batch),
            axis_names={*mesh.explicit_axes, *mesh.auto_axes},
            check_vma=False,
        )(*trees)


def _mesh_axes_of_batch(
    mesh: jax.sharding.Mesh, batch: Shape, arguments: tuple[Argument, ...]
) -> tuple[Any, ...]:
    """For each axis of the batch, the mesh axes that it is split over."""
    if mesh.explicit_axes:  # as in the argument that is split the most
        options = [((),) * len(batch)]
        for tree, shape in arguments:
            for leaf in jax.tree.leaves(tree):
                own = tuple(jax.typeof(leaf).sharding.spec)[: len(shape)]
                own = (None,) * (len(batch) - len(shape)) + own
                options.append(tuple(a if isinstance(a, tuple) else (a,) * bool(a) for a in own))
        return max(options, key=lambda option: sum(map(len, option)))
    # Automatic axes do not show in an array's type, so deal them out in order.
    split: list[tuple[Hashable, ...]] = [()] * len(batch)
    left = list(batch)
    for name in mesh.auto_axes:
        fits = [axis for axis, size in enumerate(left) if size % mesh.shape[name] == 0]
        if fits and mesh.shape[name] > 1:
            axis = min(fits, key=lambda axis: len(split[axis]))
            split[axis], left[axis] = (*split[axis], name), left[axis] // mesh.shape[name]
    return tuple(split)
