"""A batch is indexed like an array of its curves."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.support.arrays import is_traced
from jaxspline.support.batching import Shape
from jaxspline.support.compiling import compiled
from jaxspline.support.pytree import Pytree
from jaxspline.support.types import Position, PyTree


class Batched(Pytree):
    @property
    def batch_shape(self) -> Shape:
        raise NotImplementedError

    def _select(self, positions: tuple[Position, ...]) -> Self:
        """The curves at these positions along each batch axis."""
        return select(self, positions)

    def __getitem__(self, index: object) -> Self:
        """Some curves of a batch, by any NumPy index into `batch_shape`."""
        batch, xp = self._batch_or_error(), jnp if is_traced(index) else np
        if xp is np:  # JAX would clamp an index that is out of range
            index = jax.tree.map(lambda i: np.asarray(i) if isinstance(i, Array) else i, index)
        axes = np.indices(batch, np.int32, sparse=True)
        return self._select(tuple(xp.broadcast_to(axis, batch)[index] for axis in axes))

    # There is no __iter__, for which pandas would take one curve for a list. Loops work without.
    def __len__(self) -> int:
        return self._batch_or_error()[0]

    def __bool__(self) -> bool:
        return True

    def _batch_or_error(self) -> Shape:
        if not self.batch_shape:
            raise TypeError(f"this {type(self).__name__} is a single one, not a batch.")
        return self.batch_shape


def select(tree: object, positions: tuple[Position, ...]) -> PyTree:
    """From leaves that start with these batch axes, of which any may have length one."""
    if not positions:
        return tree
    if all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree)) and not is_traced(
        positions
    ):
        return jax.tree.map(lambda leaf: leaf[*_within(leaf, positions), ...], tree)
    return _select_on_device(tree, positions)


def _within(leaf: Any, positions: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(at * int(size > 1) for at, size in zip(positions, leaf.shape, strict=False))


@compiled
def _select_on_device(tree: object, positions: tuple[Position, ...]) -> PyTree:
    def rows(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        if not sharding.mesh.explicit_axes:
            return leaf[_within(leaf, positions)]
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(rows, out_sharding=jax.P())(leaf)

    return jax.tree.map(rows, tree)
