"""A basis for several inputs, at many points."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.penalties import scatter_rows
from jaxspline.bases.tables import Lookup
from jaxspline.polynomial.sums import map_chunks
from jaxspline.support.arrays import matmul, nan_unless, take
from jaxspline.support.pytree import Pytree, static

# Of a derivative, in each column.
Orders = tuple[int, ...]


def by_term(groups: Sequence[int], items: Any) -> list[Any]:
    """One item a column, cut into terms."""
    return [items[a:b] for a, b in itertools.pairwise(itertools.accumulate(groups, initial=0))]


def term_sizes(groups: Sequence[int], axes: Sequence[Any]) -> list[int]:
    """The number of functions in each term, from a basis or a lookup for each column."""
    return [math.prod(axis.size for axis in term) for term in by_term(groups, axes)]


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
    def sizes(self) -> list[int]:
        """The number of functions in each term."""
        return term_sizes(self.groups, self.axes)

    @property
    def size(self) -> int:
        return sum(self.sizes)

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
        axes = []
        for index, term in enumerate(by_term(self.groups, self.axes)):
            if len(term) == 1:  # a curve is far quicker to evaluate than its functions
                whole = (term[0].polynomials * tables[index][:, :, None]).sum(1, keepdims=True)
                term = [term[0]._replace(polynomials=whole)]
                tables[index] = jnp.ones_like(tables[index][:, :1])
            axes += term

        def on_chunk(*x: Array) -> Array:
            terms, valid = self._replace(axes=tuple(axes)).live(x, deriv)
            total = jnp.zeros_like(x[0])
            for (cell, values), table, finite in zip(terms, tables, known, strict=True):
                total += (take(table, cell) * values).sum(axis=-1)
                valid &= take(finite, cell)
            return nan_unless(valid, total)

        return map_chunks(on_chunk, *x)

    def variance(
        self,
        root: Array,
        x: Sequence[Array],
        deriv: Orders | None = None,
        unit: Array | float = 1.0,
    ) -> Array:
        """Of `unit` times the values, if the coefficients' covariance is `root @ root.T`."""

        def on_chunk(*x: Array) -> Array:
            rows, valid = self.rows(x, deriv)
            return nan_unless(valid, (matmul(rows * unit, root) ** 2).sum(axis=-1))

        return map_chunks(on_chunk, *x)

    def unit(self, deriv: Orders) -> Array:
        """What takes the units of x out of this derivative."""
        ranges = [stop_gradient(axis.knots[-1] - axis.knots[0]) for axis in self.axes]
        return functools.reduce(jnp.multiply, map(operator.pow, ranges, deriv, strict=True))
