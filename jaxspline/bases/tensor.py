"""Bases for functions of several inputs: sums of tensor products of bases for one."""

import functools
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis, check_dense
from jaxspline.bases.lookups import Lookups, Orders, by_term
from jaxspline.bases.spline import check_basis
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
from jaxspline.support.host import ArrayLike, precision, read_columns
from jaxspline.support.indexing import Batched
from jaxspline.support.lengths import at_round_length
from jaxspline.support.origin import Points
from jaxspline.support.pytree import Pytree, static


class Table(Pytree):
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
    def _of(cls, axes: Sequence[Basis], groups: Sequence[int], names: Any = None) -> Self:
        batch = batch_shape(**{f"basis {i}": axis.batch_shape for i, axis in enumerate(axes)})

        def spread(axis: Basis) -> Basis:
            def repeat(leaf: Any) -> Any:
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
        table = self._locate(X)
        check_dense(table.shape, self.size, "Evaluate a js.Surface, which never forms it")
        return at_round_length(
            functools.partial(_design, deriv=self._read_deriv(deriv)), self, table
        )

    def _term_sizes(self) -> list[int]:
        return [math.prod(axis.size for axis in term) for term in by_term(self.groups, self.axes)]

    def _locate(self, X: ArrayLike, batch: Shape | None = None, *others: Any) -> Table:
        if self.names and hasattr(X, "keys") and all(name in X for name in self.names):
            X = OrderedDict((name, X[name]) for name in self.names)  # a table, or one row of it
        columns, names = read_columns(X, "X")
        if names and self.names and names != self.names:
            raise ValueError(f"X has the columns {names}, but the fit had {self.names}.")
        if len(columns) != len(self.axes):
            raise ValueError(
                f"X must have {len(self.axes)} columns on its last axis, found {len(columns)}."
            )
        query_batch(self.batch_shape if batch is None else batch, columns[0].shape, "a column of X")
        dtype = precision(*columns, *(axis.offsets for axis in self.axes), *others)
        pairs = zip(self.axes, columns, strict=True)
        return Table(tuple(axis._points(column, dtype, "X") for axis, column in pairs))

    def _read_deriv(self, deriv: int | Orders) -> Orders:
        if isinstance(deriv, int) and (not deriv or len(self.axes) == 1):
            deriv = (deriv,) * len(self.axes)
        if not isinstance(deriv, tuple | list) or len(deriv) != len(self.axes):
            raise ValueError(
                f"deriv must give an order for each of the {len(self.axes)} columns, found {deriv}."
            )
        return tuple(whole_number(order, "deriv") for order in deriv)

    def _offsets(self, table: Table) -> tuple[Array, ...]:
        pairs = zip(self.axes, table.columns, strict=True)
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


@functools.partial(jax.jit, static_argnames="deriv")
def _design(basis: AdditiveBasis, table: Table, deriv: Orders) -> Array:
    def one(basis: AdditiveBasis, table: Table) -> Array:
        rows, valid = basis._lookups().rows(basis._offsets(table), deriv)
        return nan_unless(valid[..., None], rows)

    basis, table = common_precision((basis, table))
    return map_batch(one, (basis, basis.batch_shape), *with_queries(basis.batch_shape, table))
