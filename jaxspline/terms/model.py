"""The unknowns of a whole model, whose terms are products of smooths, with a lam for each smooth.

A penalized spline is the model of one term with one smooth.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag
from numpy.typing import NDArray

from jaxspline.bases.basis import Basis
from jaxspline.bases.lookups import Lookups, by_term
from jaxspline.bases.penalties import Penalty
from jaxspline.support.batching import map_alike
from jaxspline.support.compiling import under_trace
from jaxspline.support.pytree import Pytree, static
from jaxspline.terms.smooth import Measure, Motion, Smooth, set_up


class Penalties(NamedTuple):
    """The columns and the penalties of a model, as functions of its knots.

    Penalties of different terms do not overlap, so they share a matrix. There is one such layer
    for each smooth of the largest term.
    """

    columns: Array
    layers: Array


class Terms(Pytree):
    """The smooths of a model, and how many of them make up each term."""

    smooths: tuple[Smooth, ...]
    groups: tuple[int, ...] = static()

    @staticmethod
    def of(bases: Sequence[Basis], groups: tuple[int, ...], penalty: Penalty) -> Terms:
        def one(item: tuple[Basis, tuple[None, ...]]) -> Smooth:
            return set_up(item[0], penalty, bool(item[1]))

        # The mark is part of the tree's structure, so only smooths of one kind go side by side.
        marks = [(None,) * (width > 1) for width in groups for _ in range(width)]
        items = list(zip(bases, marks, strict=True))
        return Terms(tuple(map_alike(one, items) if under_trace() else map(one, items)), groups)

    @property
    def each(self) -> list[Sequence[Smooth]]:
        return by_term(self.groups, self.smooths)

    def lookups(self) -> Lookups:
        return Lookups(tuple(smooth.lookup for smooth in self.smooths), self.groups)

    def columns(self) -> Array:
        """The coefficients of each unknown."""
        return block_diag(*(_kron([smooth.columns for smooth in term]) for term in self.each))

    def free(self) -> NDArray[np.intp]:
        """The places of the unknowns that no penalty touches."""
        masks = [[np.arange(own.basis.size) < own.free for own in term] for term in self.each]
        return np.flatnonzero(np.concatenate([functools.reduce(np.kron, own) for own in masks]))

    def stiffness(self) -> Array:
        """The diagonal of each smooth's penalty, in rows."""

        def diagonal(term: Sequence[Smooth], bent: Smooth) -> Array:
            return _kron([own.stiffness if own is bent else own.stiffness**0 for own in term])

        return block_diag(*(jnp.stack([diagonal(term, own) for own in term]) for term in self.each))

    def measures(self) -> Measure:
        """The size of each smooth's penalty. In a tensor it is integrated over the other axes."""

        def across(term: Sequence[Smooth], bent: Smooth) -> Array:
            parts = [own.roughness if own is bent else own.mass for own in term]
            return functools.reduce(jnp.add, (jnp.stack(part) for part in parts if part))

        return Measure(*jnp.stack([across(term, own) for term in self.each for own in term], 1))

    def log_sizes(self) -> Array:
        def add(left: Array, right: Array) -> Array:
            return (left[:, None] + right[None, :]).ravel()

        sizes = [[own.log_sizes for own in term] for term in self.each]
        return jnp.concatenate([functools.reduce(add, term) for term in sizes])

    def owners(self) -> NDArray[np.float64]:
        """For each layer, lam and unknown, 1 if that lam acts there and otherwise 0."""
        sizes = [np.prod([own.basis.size for own in term]) for term in self.each]
        term_of_unknown = np.repeat(np.arange(len(sizes)), sizes)
        term_of_lam = np.repeat(np.arange(len(sizes)), self.groups)
        layer_of_lam = np.concatenate([np.arange(width) for width in self.groups])
        in_layer = np.arange(max(self.groups))[:, None] == layer_of_lam
        return (in_layer[:, :, None] & (term_of_lam[:, None] == term_of_unknown)).astype(float)

    def penalties(self) -> Penalties:
        terms = by_term(self.groups, map_alike(Smooth.motion, self.smooths))

        def block(term: Sequence[Motion], layer: int) -> Array:
            parts = [own.penalty if i == layer else own.mass for i, own in enumerate(term)]
            return _kron(parts) * float(layer < len(term))

        layers = [block_diag(*(block(own, i) for own in terms)) for i in range(max(self.groups))]
        columns = block_diag(*(_kron([own.columns for own in term]) for term in terms))
        return Penalties(columns, jnp.stack(layers))


def _kron(parts: Sequence[Array]) -> Array:
    return functools.reduce(jnp.kron, parts)
