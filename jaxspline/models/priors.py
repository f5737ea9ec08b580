"""A basis rewritten for regression and Bayesian models, fixed by the x of the data."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis, at_points
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import Spline, assemble_spline, check_basis
from jaxspline.data.arrays import ArrayLike, Host, cast, precision, read
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Origin, Points
from jaxspline.data.sample import Data
from jaxspline.fitters.fit import exponential, raise_if_failed
from jaxspline.fitters.on_basis import OnBasis, data_for
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.penalized import System
from jaxspline.support import dense
from jaxspline.support.arrays import common_precision, matmul, nan_unless, safe_divide, take
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.float64 import as_precision, in_float64
from jaxspline.support.pytree import Pytree
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import EitherArray, Numbers, PyTree


class CentredBasis(Pytree):
    """The curves of a basis whose weighted mean over x is zero, so that an intercept is identified.

    It has one function fewer than the basis. The centring is a constant to derivatives.

    >>> x = np.linspace(0, 1, 20)
    >>> centred = js.CentredBasis(js.BSplineBasis(js.uniform_knots(0, 1, 3)), x)
    >>> centred(x).shape, bool(abs(centred(x).mean(axis=0)).max() < 1e-6)
    ((20, 6), True)
    """

    basis: Basis
    # The working coefficients of each function, in columns.
    columns: Array

    def __init__(self, basis: Basis, x: ArrayLike, *, weights: ArrayLike | None = None) -> None:
        self._set(
            basis=basis, columns=_on_data(_centre, basis, Penalty("difference", 1), x, weights)
        )

    @property
    def size(self) -> int:
        return self.columns.shape[-1]

    def __call__(self, x: ArrayLike, deriv: int = 0) -> Array:
        """The design matrix at any x, of shape x.shape + (size,)."""
        return _design(
            self.basis, self.columns, self.basis._locate(x), whole_number(deriv, "deriv")
        )

    def penalty(self, order: int = 2) -> Array:
        """The matrix P with `coef @ P @ coef` = the integral of the squared derivative."""
        return _penalty(self.basis, self.columns, Penalty.checked("derivative", order, self.basis))

    def spline(self, coef: ArrayLike) -> Spline:
        """The curve with these coefficients. Leading axes, such as draws, make a batch."""
        return _spline(self.basis, _combine(self.columns, coef, "coef"))


class SmoothPrior(Pytree):
    """A roughness penalty as a prior with independent normal coefficients.

    With `free, penalized = prior(x)`, the centred curve is `free @ b + scale * penalized @ z`.
    Give b a flat or wide prior and z a standard normal one, and add your own intercept. Over the
    x given here all columns are orthogonal, the free ones have mean square one, and `scale` is the
    prior's root mean square of the rest. The smoothest columns come first.

    Args:
        basis, x, weights, penalty, order: as in `penalized_spline`. The order is at least 1.

    >>> x = np.linspace(0, 1, 20)
    >>> prior = js.SmoothPrior(js.BSplineBasis(js.uniform_knots(0, 1, 3)), x)
    >>> [part.shape for part in prior(x)]
    [(20, 1), (20, 5)]
    """

    basis: Basis
    # The working coefficients of each function, in columns.
    free: Array
    penalized: Array
    # Of the lam at which `scale` equals the noise.
    log_unit_lam: Array

    def __init__(
        self,
        basis: Basis,
        x: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        penalty: str = "derivative",
        order: int = 2,
    ) -> None:
        measure = Penalty.checked(penalty, whole_number(order, "order", 1), check_basis(basis))
        free, penalized, log_lam = _on_data(_separate, basis, measure, x, weights)
        self._set(basis=basis, free=free, penalized=penalized, log_unit_lam=log_lam)

    def __call__(self, x: ArrayLike, deriv: int = 0) -> tuple[Array, Array]:
        """The free and the penalized columns at any x."""
        points, deriv = self.basis._locate(x), whole_number(deriv, "deriv")
        free, penalized = (
            _design(self.basis, own, points, deriv) for own in (self.free, self.penalized)
        )
        return free, penalized

    def spline(self, free: ArrayLike, penalized: ArrayLike) -> Spline:
        """The curve with b and `scale * z`. Leading axes, such as draws, make a batch."""
        parts = _combine(self.free, free, "free"), _combine(self.penalized, penalized, "penalized")
        return _spline(self.basis, sum(jnp.broadcast_arrays(*common_precision(parts))))

    @sends_constants
    def lam(self, sigma: ArrayLike, scale: ArrayLike) -> Numbers:
        """The lam of `penalized_spline` that gives the posterior mean, at this noise and scale."""
        ratio = jnp.asarray(sigma, self.free.dtype) / jnp.asarray(scale, self.free.dtype)
        return exponential(self.log_unit_lam + 2 * jnp.log(ratio))


def _on_data(
    function: Callable[..., PyTree],
    basis: Basis,
    penalty: Penalty,
    x: ArrayLike,
    weights: ArrayLike | None,
) -> PyTree:
    x = read(x, "x", dates=True)
    # The design does not depend on y, so any will do.
    observations = Observations.read(x, Host(np.zeros(x.shape[-1:])), weights)
    if check_basis(basis).batch_shape or observations.batch_shape:
        raise ValueError("give one basis and one-dimensional x and weights, or use jax.vmap.")
    data = data_for(basis, observations, "zero")
    result, status = in_float64(function, OnBasis(data.precision, basis, penalty), data)
    raise_if_failed(status, observations.on_host)
    return result


def _system(model: OnBasis, data: Data) -> tuple[System, Array, Array]:
    """The model's system, the log of its unit of lam, and a status."""
    model, data = stop_gradient((model.set_up(), data))
    posed = model.pose(model.clean(data), Smoothness("lam", jnp.ones(())), first_fault())
    system = posed.method.solver(posed.sample).system
    too_few = (system.aliased.any(), Status.TOO_FEW_X)
    return system, posed.log_unit, first_fault((posed.status != 0, posed.status), too_few)


@compiled
def _centre(model: OnBasis, data: Data) -> tuple[Array, Array]:
    """Each function but the one that the data weigh most, less its mean."""
    model, data = stop_gradient((model.set_up(), data))
    sample, size = model.clean(data), model.basis.size
    posed = model.pose(sample, Smoothness("lam", jnp.ones(())), first_fault())
    totals = model.rows(sample).design.moments(sample.response).gram.sum(axis=1)
    kept = jnp.delete(jnp.eye(size), totals.argmax(), axis=1, assume_unique_indices=True)
    columns = kept - matmul(totals / totals.sum(), kept)[None, :]
    return nan_unless(posed.status == 0, columns.astype(model.precision)), posed.status


@compiled
def _separate(model: OnBasis, data: Data) -> tuple[tuple[Array, Array, Array], Array]:
    system, log_unit, status = _system(model, data)
    null_space, count = system.null_space, system.null_space.rows.shape[1]
    free, total = matmul(system.columns, null_space.unknowns), jnp.linalg.norm(system.design[:, 0])
    design, columns = system.design[:, count:], system.columns[:, count:]
    # Adding free curves changes no roughness, and turning z keeps it standard normal.
    overlap = matmul(null_space.rows.T, design)
    sizes, rotation = dense.singular(design - matmul(null_space.rows, overlap))
    unit = safe_divide(total, jnp.linalg.norm(sizes))
    unit = jnp.where(unit > 0, unit, 1)
    penalized = unit * matmul(columns - matmul(free, overlap), rotation.T)
    parts = (total * free[:, 1:], penalized, log_unit - 2 * jnp.log(unit))
    return as_precision(nan_unless(status == 0, parts), model.precision), status


@partial(compiled, static_argnames="deriv")
def _design(basis: Basis, columns: Array, points: Points, deriv: int) -> Array:
    indices, values = at_points(lambda basis, x: basis._live_at(x, deriv), basis, points)
    return (values[..., None] * take(columns.astype(values.dtype), indices)).sum(axis=-2)


@partial(compiled, static_argnames="penalty")
def _penalty(basis: Basis, columns: Array, penalty: Penalty) -> Array:
    basis, columns = common_precision((basis, columns))
    rows = matmul(penalty.root(basis, 1.0), columns)
    return nan_unless(penalty.exists(basis), matmul(rows.T, rows))


@sends_constants
def _combine(columns: Array, coef: ArrayLike, name: str) -> Array:
    values = read(coef, name)
    if values.shape[-1:] != columns.shape[1:]:
        size = columns.shape[1]
        raise ValueError(f"{name} must have {size} entries on its last axis, found {values.shape}.")
    dtype = precision(columns, values)
    return matmul(cast(values, dtype), columns.T.astype(dtype))


def _spline(basis: Basis, working: EitherArray) -> Spline:
    return assemble_spline(basis, working, Origin.zero(working.shape[:-1], working.dtype))
