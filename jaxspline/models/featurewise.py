"""What layers and activations share: learnable splines of each input, on a grid of their own."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline
from jaxspline.data.arrays import ArrayLike, cast, precision, read
from jaxspline.data.origin import Origin, Points
from jaxspline.models import grid
from jaxspline.support.arrays import is_traced, matmul
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.types import Numbers


class Featurewise(Pytree):
    """Splines of each input, with coefficients of shape (inputs, size, ...)."""

    coef: Array
    # For each input, the log of the factor on each gap between its knots; None if they are fixed.
    knot_moves: Array | None
    grid: str = static()

    @sends_constants
    def _start(self, basis: Basis, inputs: int, learn_knots: bool) -> Basis:
        """Set all but the coefficients, and return a basis with a row for each input."""
        self._set(grid=grid.freeze(basis, inputs))
        dtype, gaps = precision(basis.offsets), basis.offsets.shape[-1] - 1
        self._set(knot_moves=jnp.zeros((inputs, gaps), dtype) if learn_knots else None)
        return grid.for_each(grid.thaw(self.grid, dtype), inputs)

    @property
    @sends_constants
    def basis(self) -> Basis:
        """As it now is, with a row of knots for each input."""
        fixed = grid.thaw(self.grid, self.coef.dtype)
        return grid.for_each(grid.moved(fixed, self.knot_moves), len(self.coef))

    @property
    def knots(self) -> Numbers:
        return self.basis.knots

    @property
    @sends_constants
    def splines(self) -> Spline:
        """All the curves, as a batch whose last axis is the input."""
        coef = jnp.moveaxis(self.coef, (0, 1), (-2, -1))
        return assemble_spline(self.basis, coef, Origin.zero(coef.shape[:-1], coef.dtype))

    def roughness(self, order: int = 2) -> Array:
        """The sum over all the splines of the integral of the squared `order`-th derivative."""
        return _roughness(self, Penalty.checked("derivative", order, self.basis))

    @sends_constants
    def regrid(self, basis: Basis) -> Self:
        """On another basis, with the nearest function: the same one, if the knots are all kept.

        Shapes change, so start the optimiser afresh.
        """
        new = self._replace()
        rows = new._start(basis, len(self.coef), self.knot_moves is not None)
        nearest = self.splines.project(rows).working.astype(self.coef.dtype)
        moves = None if new.knot_moves is None else new.knot_moves.astype(nearest.dtype)
        return new._replace(coef=jnp.moveaxis(nearest, (-2, -1), (0, 1)), knot_moves=moves)

    def refine(self, factor: int = 2) -> Self:
        """The same function, with each span cut into `factor` equal ones."""
        basis, parts = self._host_basis(), whole_number(factor, "factor", 1)
        return self.regrid(
            basis._replace(offsets=grid.subdivided(np.asarray(basis.offsets, float), parts))
        )

    @sends_constants
    def adapt(self, x: ArrayLike, n_interior: int | None = None) -> Self:
        """The nearest function on knots near the quantiles of each input, over its range.

        An input with no spread keeps its range, and so does a periodic one.
        """
        basis, points = self._host_basis(), self._points(x, self.coef.ndim)
        if is_traced(points):
            raise TypeError(
                "x is traced, but adapt changes the layer's structure. Call it outside jit."
            )
        gaps = basis.offsets.shape[1] - 1
        count = gaps - 1 if n_interior is None else whole_number(n_interior, "n_interior")
        knots = grid.adapted(basis, np.asarray(_offsets(basis, points), float).T, count)
        return self.regrid(basis._replace(offsets=knots))

    def _host_basis(self) -> Basis:
        if is_traced(self):
            raise TypeError("a new grid changes the layer's structure. Make it outside jit.")
        return self.basis

    def _points(self, x: ArrayLike, rank: int) -> Points:
        values, inputs = read(x, "x", dates=True), len(self.coef)
        if self.coef.ndim != rank:
            raise ValueError(
                f"this is a stack of layers, with coef of shape {self.coef.shape}. Use jax.vmap."
            )
        if values.shape[-1:] != (inputs,):
            raise ValueError(
                f"x must have {inputs} inputs on its last axis, found shape {values.shape}."
            )
        dtype = precision(self.coef, values)
        origin = grid.thaw(self.grid, dtype).origin
        if origin.high.any():
            return Points.exactly(origin.checked(values), dtype)
        return Points((cast(origin.checked(values), dtype),), True)

    def _inputs(self, points: Points) -> tuple[Basis, bool, Array, Array, Array]:
        """The basis, whether it is even, coef, finite rows of x and where they are valid."""
        dtype = points.terms[0].dtype
        own = jax.tree.map(lambda leaf: leaf.astype(dtype), self)
        basis, even = own.basis, self.knot_moves is None and grid.is_even(own.basis)
        x, lo, hi = _offsets(basis, points), basis.offsets[None, :, 0], basis.offsets[None, :, -1]
        valid = (x >= lo) & (x <= hi) if basis.extrapolate == "nan" else jnp.isfinite(x)
        return basis, even and basis.degree > 0, own.coef, jnp.where(valid, x, lo), valid

    def _describe(self) -> str:
        basis = grid.thaw(self.grid, self.coef.dtype)
        return (
            f"coef of shape {self.coef.shape}, learn_knots={self.knot_moves is not None}, {basis!r}"
        )


def _offsets(basis: Basis, points: Points) -> Array:
    rows = jax.tree.map(lambda term: term.reshape(-1, term.shape[-1]), points)
    return jax.tree.map(lambda leaf: leaf[None], basis.origin).offsets(rows)


@partial(compiled, static_argnames="penalty")
def _roughness(splines: Featurewise, penalty: Penalty) -> Array:
    def one(basis: Basis, coef: Array) -> Array:
        return (matmul(penalty.root(basis, 1.0), coef) ** 2).sum()

    return jax.vmap(one)(splines.basis, splines.coef).sum()
