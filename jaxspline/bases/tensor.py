"""Bases for functions of several inputs: sums of tensor products of bases for one."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis, Lookup, check_dense
from jaxspline.bases.penalties import scatter_rows
from jaxspline.bases.spline import check_basis
from jaxspline.polynomial.sums import map_chunks, rows_at
from jaxspline.support.arrays import common_precision, frozen, matmul, nan_unless, take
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

Orders = tuple[int, ...]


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
        columns, names = read_columns(X, "X")
        if len(columns) != len(self.axes):
            raise ValueError(
                f"X must have {len(self.axes)} columns on its last axis, found {len(columns)}."
            )
        if names and self.names:  # JAX sorts a dict's keys, so their order cannot be relied on
            if set(names) != set(self.names):
                raise ValueError(f"X has the columns {names}, but the fit had {self.names}.")
            columns = (
                [columns[names.index(name)] for name in self.names]
                if names != self.names
                else columns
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

    def _lookups(self) -> "Lookups":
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


def by_term(groups: Sequence[int], items: Any) -> list[Any]:
    """One item a column, cut into terms."""
    return [items[a:b] for a, b in itertools.pairwise(itertools.accumulate(groups, initial=0))]


def row_products(left: Array, right: Array) -> Array:
    """The Kronecker product of each row with the other's."""
    return (left[..., :, None] * right[..., None, :]).reshape(*left.shape[:-1], -1)


class LiveTerm(NamedTuple):
    # For each point, its cell of the knots' grid and the values of the functions live there.
    cell: Array
    values: Array


class Lookups(Pytree):
    """One row of an `AdditiveBasis`, ready for many points. Those are flat arrays of offsets."""

    axes: tuple[Lookup, ...]
    groups: tuple[int, ...] = static()

    @property
    def size(self) -> int:
        return sum(
            math.prod(axis.size for axis in term) for term in by_term(self.groups, self.axes)
        )

    def indices(self) -> list[Array]:
        """For each term, the live coefficients of each cell."""
        tables, start = [], 0
        for term in by_term(self.groups, self.axes):
            table = term[0].indices
            for axis in term[1:]:
                pairs = table[:, None, :, None] * axis.size + axis.indices[None, :, None, :]
                table = pairs.reshape(len(table) * len(axis.indices), -1)
            tables.append(table + start)
            start += math.prod(axis.size for axis in term)
        return tables

    def _each_axis(self, x: Sequence[Array], deriv: Orders | None) -> tuple[list[Any], Array]:
        deriv = deriv or (0,) * len(x)
        found = [axis.at(own, order) for axis, own, order in zip(self.axes, x, deriv, strict=True)]
        terms = []
        for axes, own, orders in zip(
            *(by_term(self.groups, part) for part in (self.axes, found, deriv)), strict=True
        ):
            # A term is constant in the columns of the others.
            constant = sum(orders) < sum(deriv)
            pairs = zip(axes, own, strict=True)
            terms.append([(a, piece, 0 * v if constant else v) for a, (piece, v, _) in pairs])
        return terms, functools.reduce(jnp.logical_and, [valid for _, _, valid in found])

    def live(self, x: Sequence[Array], deriv: Orders | None = None) -> tuple[list[LiveTerm], Array]:
        """The sparse design, and where it is defined."""
        terms, valid = self._each_axis(x, deriv)
        live = []
        for (_, cell, values), *others in terms:
            for axis, piece, own in others:
                cell, values = cell * len(axis.indices) + piece, row_products(values, own)
            live.append(LiveTerm(cell, values))
        return live, valid

    def rows(self, x: Sequence[Array], deriv: Orders | None = None) -> tuple[Array, Array]:
        """The dense design, and where it is defined."""
        terms, valid = self._each_axis(x, deriv)
        dense = [
            [scatter_rows(take(axis.indices, piece), own, axis.size) for axis, piece, own in term]
            for term in terms
        ]
        return jnp.concatenate([functools.reduce(row_products, rows) for rows in dense], -1), valid

    def values(self, coef: Array, x: Sequence[Array], deriv: Orders | None = None) -> Array:
        """NaN where the basis, or a live coefficient, is undefined."""
        tables = [take(coef, indices) for indices in self.indices()]
        known = [jnp.isfinite(table).all(axis=1) for table in tables]
        tables = [jnp.where(jnp.isfinite(table), table, 0) for table in tables]

        def on_chunk(*x: Array) -> Array:
            terms, valid = self.live(x, deriv)
            total = jnp.zeros_like(x[0])
            for (cell, values), table, finite in zip(terms, tables, known, strict=True):
                total += (rows_at(table, cell) * values).sum(axis=-1)
                valid &= take(finite, cell)
            return nan_unless(valid, total)

        return map_chunks(on_chunk, *x)

    def variance(
        self, root: Array, x: Sequence[Array], deriv: Orders | None = None, unit: Any = 1.0
    ) -> Array:
        """Of `unit` times the values, if the coefficients' covariance is `root @ root.T`."""

        def on_chunk(*x: Array) -> Array:
            rows, valid = self.rows(x, deriv)
            return nan_unless(valid, (matmul(rows * unit, root) ** 2).sum(axis=-1))

        return map_chunks(on_chunk, *x)

    def unit(self, deriv: Orders) -> Array:
        """What takes the units of x out of this derivative."""
        ranges = [frozen(axis.knots[-1] - axis.knots[0]) for axis in self.axes]
        return functools.reduce(jnp.multiply, map(operator.pow, ranges, deriv))


@functools.partial(jax.jit, static_argnames="deriv")
def _design(basis: AdditiveBasis, table: Table, deriv: Orders) -> Array:
    def one(basis: AdditiveBasis, table: Table) -> Array:
        rows, valid = basis._lookups().rows(basis._offsets(table), deriv)
        return nan_unless(valid[..., None], rows)

    basis, table = common_precision((basis, table))
    return map_batch(one, (basis, basis.batch_shape), *with_queries(basis.batch_shape, table))
