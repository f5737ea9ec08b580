"""Learnable splines of each feature: a Kolmogorov-Arnold layer, and an activation."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.origin import Points
from jaxspline.models import contraction
from jaxspline.models.featurewise import Featurewise
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.support.arrays import matmul, nan_unless
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants

# The size of the random bends that a layer starts with, beside its straight part.
BEND = 0.1


class SplineLayer(Featurewise):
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

    def __call__(self, x: ArrayLike) -> Array:
        """A row with a NaN gives NaN, and adds nothing to any gradient."""
        return _apply_layer(self, self._points(x, rank=3))


class SplineActivation(Featurewise):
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

    def __call__(self, x: ArrayLike) -> Array:
        return _apply_activation(self, self._points(x, rank=2))


def _centres(basis: Basis) -> Array:
    """Where each function of one basis has its weight, from -1 to 1 over the knots."""
    knots = basis.offsets
    if basis.periodic or not basis.degree:
        return jnp.linspace(-1, 1, basis.size + 1, dtype=knots.dtype)[:-1] + 1 / basis.size
    return basis._power_coefficients(2)[:, 1] - basis._standardized((knots[0] + knots[-1]) / 2)


@partial(compiled, static_argnames="outputs")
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


@sends_constants
def _nearest_coef(basis: Basis, function: Callable[[Array, Basis], Array]) -> Array:
    """By way of a broken line, fine enough to be the function to a few digits."""
    x = jnp.linspace(basis.offsets[:, 0], basis.offsets[:, -1], 64 * basis.size, axis=1)
    y = function(x, basis).astype(x.dtype)
    slopes = jnp.pad(jnp.diff(y) / jnp.diff(x), ((0, 0), (1, 1)), mode="edge")
    line = PiecewisePolynomial(x, jnp.stack([jnp.c_[y[:, :1], y], slopes], axis=-1))
    return line._replace(origin=basis.origin._replace(period_error=None)).project(basis).working


@compiled
def _apply_layer(layer: SplineLayer, points: Points) -> Array:
    basis, even, coef, x, valid = layer._inputs(points)
    sums = nan_unless(
        valid.all(axis=1, keepdims=True), contraction.spline_sums(basis, even, coef, x)
    )
    return sums.reshape(*points.shape[:-1], layer.coef.shape[-1])


@compiled
def _apply_activation(activation: SplineActivation, points: Points) -> Array:
    basis, even, coef, x, valid = activation._inputs(points)
    return nan_unless(valid, contraction.splines(basis, even, coef, x)).reshape(points.shape)
