"""Learnable splines of each feature: a Kolmogorov-Arnold layer, and an activation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.knots import quantile_knots
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline
from jaxspline.models import contraction, grid
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.support.arrays import is_traced, matmul, nan_unless
from jaxspline.support.checks import whole_number
from jaxspline.support.host import ArrayLike, cast, precision, read
from jaxspline.support.origin import Origin, Points
from jaxspline.support.pytree import Pytree, static

# The size of the random bends that a layer starts with, beside its straight part.
BEND = 0.1
# Adapted knots are this part even, so that no stretch of the range is left without any.
EVEN_SHARE = 0.1


class _Splines(Pytree):
    """Splines of each input, with coefficients of shape (inputs, size, ...)."""

    coef: Array
    # For each input, the log of the factor on each gap between its knots; None if they are fixed.
    knot_moves: Array | None
    grid: str = static()

    def _start(self, basis: Basis, inputs: int, learn_knots: bool) -> Basis:
        """Set all but the coefficients, and return a basis with a row for each input."""
        self._set(grid=grid.freeze(basis, inputs))
        dtype, gaps = precision(basis.offsets), basis.offsets.shape[-1] - 1
        self._set(knot_moves=jnp.zeros((inputs, gaps), dtype) if learn_knots else None)
        return grid.for_each(grid.thaw(self.grid, dtype), inputs)

    @property
    def basis(self) -> Basis:
        """As it now is, with a row of knots for each input."""
        fixed = grid.thaw(self.grid, self.coef.dtype)
        return grid.for_each(grid.moved(fixed, self.knot_moves), len(self.coef))

    @property
    def knots(self) -> Any:
        return self.basis.knots

    @property
    def splines(self) -> Spline:
        """All the curves, as a batch whose last axis is the input."""
        coef = jnp.moveaxis(self.coef, (0, 1), (-2, -1))
        return assemble_spline(self.basis, coef, Origin.zero(coef.shape[:-1], coef.dtype))

    def roughness(self, order: int = 2) -> Array:
        """The sum over all the splines of the integral of the squared `order`-th derivative."""
        return _roughness(self, Penalty.checked("derivative", order, self.basis))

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
        knots = np.asarray(basis.offsets, float)
        steps = np.diff(knots)[..., None] * (np.arange(parts) / parts)
        finer = np.c_[(knots[:, :-1, None] + steps).reshape(len(knots), -1), knots[:, -1]]
        if (np.diff(knots) == 0).all(axis=0).any():  # a repeated knot is repeated no further
            finer = finer[
                :,
                np.r_[
                    ((np.diff(knots) > 0).any(axis=0)[:, None] | (np.arange(parts) == 0)).ravel(),
                    True,
                ],
            ]
        return self.regrid(basis._replace(offsets=finer))

    def adapt(self, x: ArrayLike, n_interior: int | None = None) -> Self:
        """The nearest function on knots near the quantiles of each input, over its range.

        An input with no spread keeps its range, and so does a periodic one.
        """
        basis, points = self._host_basis(), self._points(x)
        if is_traced(points):
            raise TypeError(
                "x is traced, but adapt changes the layer's structure. Call it outside jit."
            )
        old = np.asarray(basis.offsets, float)
        count = old.shape[1] - 2 if n_interior is None else whole_number(n_interior, "n_interior")
        columns = np.asarray(_offsets(basis, points), float).T
        columns = np.where(np.isfinite(columns), columns, np.nan)
        if basis.periodic:
            columns = np.c_[
                old[:, :1] + (columns - old[:, :1]) % np.ptp(old, axis=1)[:, None], old[:, [0, -1]]
            ]
        width = np.fmax.reduce(columns, axis=1) - np.fmin.reduce(columns, axis=1)
        spread = width > 64 * (count + 1) * np.finfo(self.coef.dtype).eps * np.fmax.reduce(
            abs(columns), axis=1
        )
        even = np.linspace(old[:, 0], old[:, -1], count + 2, axis=1)
        knots = np.where(
            spread[:, None], quantile_knots(np.c_[columns, np.nan * width], count), even
        )
        knots += EVEN_SHARE * (np.linspace(knots[:, 0], knots[:, -1], count + 2, axis=1) - knots)
        return self.regrid(basis._replace(offsets=knots))

    def _host_basis(self) -> Basis:
        if is_traced(self):
            raise TypeError("a new grid changes the layer's structure. Make it outside jit.")
        return self.basis

    def _points(self, x: ArrayLike) -> Points:
        values, inputs = read(x, "x", dates=True), len(self.coef)
        if self.coef.ndim != self._rank:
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

    @property
    def _rank(self) -> int:
        raise NotImplementedError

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


class SplineLayer(_Splines):
    """Each output is a sum of one learned spline of each input: shape (..., n_in) to (..., n_out).

    It starts as a random linear map with slight bends, scaled so that inputs within the knots give
    outputs of the same spread. So a stack of layers on one basis, centred on zero, trains at depth.

    Args:
        basis: any basis, with one set of knots or one for each input. Outside the knots the
            splines follow its rule; the default goes straight on, so gradients stay useful.
        key: a JAX random key.
        learn_knots: give each input its own trainable interior knots. No step can disorder them.
            Otherwise the knots are not leaves, and no optimiser can move or decay them.

    >>> basis = js.BSplineBasis(js.uniform_knots(-1, 1, 4))
    >>> layer = js.SplineLayer(basis, 3, 5, key=jax.random.key(0))
    >>> layer(np.zeros((7, 3))).shape, layer.coef.shape
    ((7, 5), (3, 8, 5))
    """

    def __init__(
        self, basis: Basis, n_in: int, n_out: int, *, key: Array, learn_knots: bool = False
    ) -> None:
        n_in, n_out = whole_number(n_in, "n_in", 1), whole_number(n_out, "n_out", 1)
        self._set(coef=_random_coef(self._start(basis, n_in, learn_knots), n_out, key))

    @property
    def _rank(self) -> int:
        return 3

    def __call__(self, x: ArrayLike) -> Array:
        """A row with a NaN gives NaN, and adds nothing to any gradient."""
        return _apply_layer(self, self._points(x))


class SplineActivation(_Splines):
    """A learned spline for each feature: shape (..., features) to the same.

    Args:
        basis, learn_knots: as in `SplineLayer`.
        start: the function that each spline starts nearest to.

    >>> basis = js.BSplineBasis(js.uniform_knots(-3, 3, 10))
    >>> activation = js.SplineActivation(basis, 2, start=jax.numpy.tanh)
    >>> np.asarray(activation([0.0, 1.0]), float).round(2).tolist()[1]
    0.76
    """

    def __init__(
        self,
        basis: Basis,
        features: int,
        *,
        start: Callable[[Array], Array] = jax.nn.silu,
        learn_knots: bool = False,
    ) -> None:
        rows = self._start(basis, whole_number(features, "features", 1), learn_knots)
        self._set(coef=_nearest_coef(rows, lambda x, basis: start(basis.origin.add_to(x))))

    @property
    def _rank(self) -> int:
        return 2

    def __call__(self, x: ArrayLike) -> Array:
        return _apply_activation(self, self._points(x))


def _centres(basis: Basis) -> Array:
    """Where each function of one basis has its weight, from -1 to 1 over the knots."""
    knots = basis.offsets
    if basis.periodic or not basis.degree:
        return jnp.linspace(-1, 1, basis.size + 1, dtype=knots.dtype)[:-1] + 1 / basis.size
    return basis._power_coefficients(2)[:, 1] - basis._standardized((knots[0] + knots[-1]) / 2)


@partial(jax.jit, static_argnames="outputs")
def _random_coef(basis: Basis, outputs: int, key: Array) -> Array:
    """The bends are a few slow waves, so that a fine grid starts as smooth as a coarse one."""
    place, (linear_key, bend_key) = jax.vmap(_centres)(basis), jax.random.split(key)
    inputs, dtype = len(place), place.dtype
    # Orthogonal, because products of plain random matrices lose most directions.
    linear = jax.nn.initializers.orthogonal()(linear_key, (inputs, outputs), dtype)
    linear *= math.sqrt(max(outputs / inputs, 1))
    angles = math.pi * place[..., None] * jnp.arange(1, 3, dtype=dtype)[None, None]
    waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    waves /= math.pi * jnp.array([1, 2, 1, 2], dtype)[None, None]
    bends = matmul(waves, jax.random.normal(bend_key, (inputs, 4, outputs), dtype)) / math.sqrt(
        inputs
    )
    straight = jnp.sin(angles[..., 0]) / 2 if basis.periodic else place
    half = (basis.offsets[:, -1] - basis.offsets[:, 0]) / 2
    # Knots in other units, such as years, should not give outputs in thousands.
    return (straight[..., None] * linear[:, None] + BEND * bends) * jnp.where(half < 10, half, 1)[
        :, None, None
    ]


def _nearest_coef(basis: Basis, function: Callable[[Array, Basis], Array]) -> Array:
    """By way of a broken line, fine enough to be the function to a few digits."""
    x = jnp.linspace(basis.offsets[:, 0], basis.offsets[:, -1], 64 * basis.size, axis=1)
    y = function(x, basis).astype(x.dtype)
    slopes = jnp.pad(jnp.diff(y) / jnp.diff(x), ((0, 0), (1, 1)), mode="edge")
    line = PiecewisePolynomial(x, jnp.stack([jnp.c_[y[:, :1], y], slopes], axis=-1))
    return line._replace(origin=basis.origin._replace(period_error=None)).project(basis).working


@jax.jit
def _apply_layer(layer: SplineLayer, points: Points) -> Array:
    *inputs, valid = layer._inputs(points)
    sums = nan_unless(valid.all(axis=1, keepdims=True), contraction.spline_sums(*inputs))
    return sums.reshape(*points.shape[:-1], layer.coef.shape[-1])


@jax.jit
def _apply_activation(activation: SplineActivation, points: Points) -> Array:
    *inputs, valid = activation._inputs(points)
    return nan_unless(valid, contraction.splines(*inputs)).reshape(points.shape)


@partial(jax.jit, static_argnames="penalty")
def _roughness(splines: _Splines, penalty: Penalty) -> Array:
    def one(basis: Basis, coef: Array) -> Array:
        return (matmul(penalty.root(basis, 1.0), coef) ** 2).sum()

    return jax.vmap(one)(splines.basis, splines.coef).sum()
