"""A default basis grows until it no longer limits the fit.

Each fit is followed by a look at its residuals. If they hold detail that the knots are too coarse
for, the host fits again with more. Where it cannot, a fit that has clearly missed some is a fault.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxspline.bases.basis import Basis
from jaxspline.bases.lookups import Lookups, by_term
from jaxspline.data.sample import Data, clean
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.residuals import working_residuals
from jaxspline.likelihoods.objective import Objective
from jaxspline.selection.detail import Detail, find_detail
from jaxspline.solvers.cells import Scattered
from jaxspline.support.arrays import nan_unless, out_of_reach, safe_divide
from jaxspline.support.batching import map_alike
from jaxspline.support.compiling import FEW_NUMBERS, compiled, fetch
from jaxspline.support.float64 import in_float64, widened
from jaxspline.support.groups import map_in_groups
from jaxspline.support.status import Status
from jaxspline.support.types import EitherArray, PyTree

# Growth stops at this many functions, which take some seconds, and at this many entries in all the
# covariances of a batch.
MOST_FUNCTIONS, MOST_ENTRIES = 2500, 2**28

# The spans of each column's default basis, or None if the basis is the user's.
Spans = tuple[int | None, ...]


def grown[AnyFit: Fit](
    fit_on: Callable[[Spans], tuple[AnyFit, Array | None]],
    spans: Spans,
    together: bool = False,
    most: int = MOST_FUNCTIONS,
) -> AnyFit:
    """Fit on more and more spans. Each curve of a batch keeps the first fit that suffices.

    Args:
        fit_on: gives what `examined` does, or None for halvings if the basis is not to grow.
        together: whether all curves must have the same spans, as for a joint lam.
    """
    fit, halvings = fit_on(spans)
    owed = np.zeros(1, np.int32)
    while halvings is not None and not out_of_reach(halvings):
        wanted = np.where(owed.any(axis=-1, keepdims=True), owed, fetch(halvings))
        if not wanted.any():
            break
        # Curves of one column that want less go first, so that each gets the knots it would alone.
        step = wanted.reshape(-1, len(spans)).max(axis=0)
        step = step if together or len(spans) > 1 else wanted[wanted > 0].min(keepdims=True)
        room = min(most, math.isqrt(MOST_ENTRIES // math.prod(fit.batch_shape)))
        finer = _finer(fit, spans, step, room)
        if finer == spans:
            break
        spans, (larger, halvings), owed = finer, fit_on(finer), np.maximum(wanted - step, 0)
        if halvings is not None and not (together or wanted.any(axis=-1).all()):
            larger, halvings = _merge_grown(wanted.any(axis=-1), larger, halvings, fit)
        fit = larger
    return fit


def _axes(fit: Fit) -> tuple[Sequence[Basis], tuple[int, ...]]:
    basis = fit.spline.basis
    return ((basis,), (1,)) if isinstance(basis, Basis) else (basis.axes, basis.groups)


def _finer(fit: Fit, spans: Spans, halvings: np.ndarray, room: int) -> Spans:
    """As many more spans as there is room for."""
    (axes, groups), now = _axes(fit), np.array([own or 0 for own in spans])
    for share in np.linspace(1, 0.1, 10):
        more = np.round(now * 2.0 ** (share * halvings)).astype(int) - now
        if sum(map(np.prod, by_term(groups, more + [axis.size for axis in axes]))) <= room:
            return tuple(own and own + int(extra) for own, extra in zip(spans, more, strict=True))
    return spans


@compiled
def _merge_grown[AnyFit: Fit](
    unsettled: EitherArray, larger: AnyFit, halvings: Array, fit: AnyFit
) -> tuple[AnyFit, Array]:
    """The settled curves keep their fits, on knots that are padded with copies of the last."""
    (old, groups), new, rank = _axes(fit), _axes(larger)[0], len(fit.batch_shape)
    kept = [np.arange(axis.size) < own.size for own, axis in zip(old, new, strict=True)]
    terms = [np.prod(np.meshgrid(*own, indexing="ij"), axis=0) for own in by_term(groups, kept)]
    places = np.flatnonzero(np.concatenate([own.ravel() for own in terms]))

    def embedded(small: Array, large: Array) -> Array:
        """Coefficients go to their places. The columns of a covariance's root may go anywhere."""
        if small.shape == large.shape:
            return small
        index = (slice(None),) * rank + (places, *map(slice, small.shape[rank + 1 :]))
        return jnp.zeros_like(large).at[index].set(small)

    def padded(small: Basis, large: Basis) -> Basis:
        widths = [(0, 0)] * rank + [(0, large.size - small.size)]
        return small._replace(offsets=jnp.pad(small.offsets, widths, mode="edge"))

    def widen(small: PyTree, large: PyTree) -> PyTree:
        return padded(small, large) if isinstance(small, Basis) else embedded(small, large)

    def choose(first: Array, second: Array) -> Array:
        return jnp.where(jnp.expand_dims(unsettled, range(rank, first.ndim)), first, second)

    fit = jax.tree.map(widen, fit, larger, is_leaf=lambda node: isinstance(node, Basis))
    return jax.tree.map(choose, (larger, halvings), (fit, 0 * halvings))


def examined[AnyFit: Fit](
    fit: AnyFit, data: Data, objective: Objective | None, spans: Spans
) -> tuple[AnyFit, Array]:
    """The fit, unless it has clearly missed detail, and the halvings that each column wants."""
    grows = tuple(own is not None for own in spans)
    return in_float64(_examined, fit, data, objective, grows=grows)


@partial(compiled, brief_up_to=8 * FEW_NUMBERS, static_argnames="grows")
def _examined[AnyFit: Fit](
    fit: AnyFit, data: Data, objective: Objective | None, grows: tuple[bool, ...]
) -> tuple[AnyFit, Array]:
    def one(fit: AnyFit, objective: Objective | None, *fields: PyTree) -> tuple[AnyFit, Array]:
        halvings, missed = _detail(*stop_gradient((fit, data.curve(*fields), objective)), grows)
        return _refused_if(missed & fit.ok, fit), jnp.where(fit.ok, halvings, 0).astype(np.int32)

    settings = (fit, fit.batch_shape), (objective, objective.batch_shape if objective else ())
    return map_in_groups(one, 4 * data.y.shape[-1], *settings, *data.arguments())


def _refused_if[AnyFit: Fit](missed: Array, fit: AnyFit) -> AnyFit:
    return fit._replace(
        spline=fit.spline._nan_unless(~missed),
        **nan_unless(
            ~missed, {name: getattr(fit, name) for name in ("log_lam", "df", "posterior")}
        ),
        statistics=jax.tree.map(partial(jnp.where, missed, -jnp.inf), fit.statistics),
        code=jnp.where(missed, float(Status.BASIS_TOO_SMALL), fit.code),
    )


def _detail(fit: Fit, data: Data, objective: Objective | None, grows: tuple[bool, ...]) -> Detail:
    """For each column, the halvings that it wants alone or as part of a surface."""
    (axes, groups), fit = _axes(fit), widened(fit)
    offsets = [
        axis.origin.offsets(x, axis._cycle) for axis, x in zip(axes, data.columns, strict=True)
    ]
    sample, axes = clean(data, offsets), widened(axes)
    lookups = Lookups(tuple(axis._lookup() for axis in axes), groups)
    grid = sample.along_axes(data.grid)
    # For one pass over scattered rows, a dense design would not repay its making.
    design = (
        Scattered.of(lookups, sample.columns, grid) if grid else Scattered(lookups, sample.columns)
    )
    fitted, residuals, weights = working_residuals(fit, sample, design, widened(objective))
    weights, unit = (
        safe_divide(weights, weights.max()),
        sample.units.y_scale if not objective else 1,
    )
    centred = fitted + residuals - safe_divide((weights * fitted).sum(), weights.sum())
    total, residuals = (weights * (centred / unit) ** 2).sum(), residuals / unit

    def look(item: tuple[list[Array], list[Array]]) -> Detail:
        return find_detail(*item, residuals, weights, total)

    places = [[i] for i, own in enumerate(grows) if own]
    places += [
        own
        for own in by_term(groups, list(range(len(axes))))
        if own[1:] and any(grows[i] for i in own)
    ]
    found = map_alike(
        look, [([axes[i].offsets for i in own], [sample.columns[i] for i in own]) for own in places]
    )
    member = np.array([[grows[i] and i in own for i in range(len(axes))] for own in places])
    halvings, missed = (jnp.stack(own) for own in zip(*found, strict=True))
    return Detail(jnp.where(member, halvings[:, None], 0).max(axis=0), missed.any())
