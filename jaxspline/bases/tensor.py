"""Bases for functions of several inputs: sums of tensor products of bases for one."""

import functools
from collections.abc import Hashable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis, check_dense
from jaxspline.bases.lookups import Lookups, Orders, by_term, term_sizes
from jaxspline.bases.spline import check_basis
from jaxspline.data.arrays import ArrayLike, precision
from jaxspline.data.lengths import at_round_length
from jaxspline.data.origin import Points
from jaxspline.data.tables import broadcast_scalars, match_table
from jaxspline.support.arrays import common_precision, nan_unless
from jaxspline.support.batching import (
    Shape,
    batch_shape,
    map_alike,
    map_batch,
    query_batch,
    with_queries,
)
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.indexing import Batched
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import Numbers


class Coordinates(Pytree):
    """Points with several coordinates, on their way into compiled code."""

    columns: tuple[Points, ...]

    @property
    def shape(self) -> Shape:
        return self.columns[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.columns[0].dtype


class AdditiveBasis(Batched):
    """One basis for each column. A term is the tensor product of some neighbouring ones."""

    axes: tuple[Basis, ...]
    # The number of columns in each term.
    groups: tuple[int, ...] = static()
    # Of the columns, if they came from a table.
    names: tuple[str, ...] | None = static(default=None)

    @classmethod
    def _of(
        cls, axes: Sequence[Basis], groups: Sequence[int], names: Sequence[Hashable] | None = None
    ) -> Self:
        batch = batch_shape(**{f"basis {i}": axis.batch_shape for i, axis in enumerate(axes)})

        def spread(axis: Basis) -> Basis:
            def repeat(leaf: Numbers) -> Numbers:
                xp = jnp if isinstance(leaf, jax.Array) else np
                return xp.broadcast_to(leaf, batch + np.shape(leaf)[len(axis.batch_shape) :])

            return axis if axis.batch_shape == batch else jax.tree.map(repeat, axis)

        return cls._assemble(axes=tuple(map(spread, axes)), groups=tuple(groups), names=names)

    @property
    def size(self) -> int:
        """The number of functions, and so of coefficients."""
        return sum(self._term_sizes())

    @property
    def batch_shape(self) -> Shape:
        return self.axes[0].batch_shape

    def __call__(self, X: ArrayLike, deriv: int | Orders = 0) -> Array:
        """The design matrix at the rows of X, of shape X.shape[:-1] + (size,).

        Args:
            deriv: the order of the derivative in each column.
        """
        points = self._locate(X)
        check_dense(points.shape, self.size, "Evaluate a js.Surface, which never forms it")
        return at_round_length(
            functools.partial(_design, deriv=self._read_deriv(deriv)), self, points
        )

    def _term_sizes(self) -> list[int]:
        return term_sizes(self.groups, self.axes)

    def _locate(self, X: ArrayLike, batch: Shape | None = None, *others: object) -> Coordinates:
        table = match_table(X, self.names, len(self.axes))
        titles = [table.title(place) for place in range(len(self.axes))]
        columns = [
            axis._read(*own) for axis, *own in zip(self.axes, table.columns, titles, strict=True)
        ]
        columns = broadcast_scalars(columns)
        query_batch(self.batch_shape if batch is None else batch, columns[0].shape, "a column of X")
        dtype = precision(*columns, *(axis.offsets for axis in self.axes), *others)
        each = zip(self.axes, columns, titles, strict=True)
        return Coordinates(
            tuple(axis._points(column, dtype, title) for axis, column, title in each)
        )

    def _read_deriv(self, deriv: int | Orders) -> Orders:
        if isinstance(deriv, int) and (not deriv or len(self.axes) == 1):
            deriv = (deriv,) * len(self.axes)
        if not isinstance(deriv, tuple | list) or len(deriv) != len(self.axes):
            raise ValueError(
                f"deriv must give an order for each of the {len(self.axes)} columns, found {deriv}."
            )
        return tuple(whole_number(order, "deriv") for order in deriv)

    def _offsets(self, points: Coordinates) -> tuple[Array, ...]:
        pairs = zip(self.axes, points.columns, strict=True)
        return tuple(axis.origin.offsets(points, axis._cycle) for axis, points in pairs)

    def _lookups(self) -> Lookups:
        return Lookups(tuple(map_alike(lambda axis: axis._lookup(), self.axes)), self.groups)

    def _describe(self) -> str:
        return ", ".join(" × ".join(map(repr, term)) for term in by_term(self.groups, self.axes))


class TensorBasis(AdditiveBasis):
    """All products of one function from each basis: a space of surfaces.

    The coefficients run with the last basis fastest, as in `coef.reshape(basis.shape)`.

    >>> line = js.BSplineBasis([0, 1], degree=1)
    >>> js.TensorBasis(line, line)([[0.5, 0.0]]).tolist()
    [[0.5, 0.0, 0.5, 0.0]]
    """

    def __init__(self, *axes: Basis) -> None:
        axes = tuple(axes[0]) if len(axes) == 1 and isinstance(axes[0], list | tuple) else axes
        if not axes:
            raise ValueError("TensorBasis needs a basis for each axis, found none.")
        self._set(**vars(self._of([check_basis(axis) for axis in axes], [len(axes)])))

    @property
    def shape(self) -> Shape:
        """The size of each basis."""
        return tuple(axis.size for axis in self.axes)

    @sends_constants
    def penalties(self, order: int = 2) -> tuple[Array, ...]:
        """For each axis, the matrix P with `coef @ P @ coef` = the integral over the knots' box of
        the squared `order`-th derivative along that axis.
        """
        masses, own = common_precision(
            [[axis.penalty(k) for axis in self.axes] for k in (0, order)]
        )
        product = jnp.vectorize(jnp.kron, signature="(a,a),(b,b)->(c,c)")
        return tuple(
            functools.reduce(product, [*masses[:i], own[i], *masses[i + 1 :]])
            for i in range(len(own))
        )


@functools.partial(compiled, static_argnames="deriv")
def _design(basis: AdditiveBasis, points: Coordinates, deriv: Orders) -> Array:
    def one(basis: AdditiveBasis, points: Coordinates) -> Array:
        rows, valid = basis._lookups().rows(basis._offsets(points), deriv)
        return nan_unless(valid[..., None], rows)

    basis, points = common_precision((basis, points))
    return map_batch(one, (basis, basis.batch_shape), *with_queries(basis.batch_shape, points))
