"""What tuning needs of a model: its knots, and the range of its lam."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.lookups import by_term
from jaxspline.bases.tensor import AdditiveBasis
from jaxspline.data.origin import Points
from jaxspline.data.sample import Sample
from jaxspline.fitters.smoothing import Smoothing
from jaxspline.fitters.term_model import TermModel
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.float64 import nearest_in, widened

Model = TermModel | Smoothing
# The offsets of each column's knots. The smoothing spline has none to learn.
Knots = tuple[Array, ...]


def axes_of(model: Model) -> Sequence[Basis]:
    """The basis of each column."""
    return () if isinstance(model, Smoothing) else model._axes()[0]


def knots_of(model: Model) -> Knots:
    return widened(tuple(axis.offsets for axis in axes_of(model)))


def with_knots(model: Model, knots: Knots) -> Model:
    """The same model on other knots, which may be a batch.

    They are rounded as the result's will be, but stay in float64, where gradients cannot overflow.
    """
    if isinstance(model, Smoothing):
        return model

    def moved(axis: Basis, offsets: Array) -> Basis:
        origin = jax.tree.map(lambda own: jnp.broadcast_to(own, offsets.shape[:-1]), axis.origin)
        offsets = nearest_in(widened(offsets), model.precision)
        return widened(axis._replace(offsets=offsets, origin=origin))

    axes, basis = tuple(map(moved, axes_of(model), knots, strict=True)), model.basis
    basis = basis._replace(axes=axes) if isinstance(basis, AdditiveBasis) else axes[0]
    return model._replace(basis=basis, terms=None)


def offsets_of(model: Model, columns: Sequence[Points]) -> tuple[Array, ...]:
    """Further points of one curve, measured as its data are."""
    if isinstance(model, Smoothing):
        return (widened(model.origin).offsets(columns[0]),)
    pairs = zip(widened(axes_of(model)), columns, strict=True)
    return tuple(axis.origin.offsets(x, axis._cycle) for axis, x in pairs)


def lams_of(smoothness: Smoothness) -> Array:
    """The given log lams, on a last axis even if there is only one."""
    log_lam = smoothness.given_log_lam()
    return log_lam if smoothness.several else log_lam[..., None]


def at_log_lam(log_lam: Array) -> Smoothness:
    """The inverse of `lams_of`."""
    several = log_lam.shape[-1] > 1
    return Smoothness("log_lam", log_lam if several else log_lam[..., 0], several=several)


def log_lam_range(model: Model, sample: Sample) -> Array:
    """For each lam, in two rows, the logs between which one curve's fit changes."""
    posed = model.pose(sample, Smoothness("default", jnp.zeros(())), jnp.int32(0))
    if isinstance(model, Smoothing):
        solver = model.solver(posed.sample)
        return jnp.stack([solver.log_roughest, solver.log_flattest()])[:, None] + posed.log_unit
    axes, groups = model._axes()
    sizes = np.array([axis.size for axis in axes], float)
    in_term = np.repeat([own.prod() for own in by_term(groups, sizes)], groups)
    # At the balance, data and penalty weigh the same on a typical coefficient.
    balance = jnp.log(sample.weights.astype(float).sum() / in_term) + posed.log_unit
    balance -= model.ready.measures().log_typical
    return jnp.stack([balance - 10, balance + 2 * model.penalty.order * np.log(sizes) + 6])
