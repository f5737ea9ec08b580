"""Which observations are held out: folds, each point in turn, or a validation set."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import stop_gradient

from jaxspline.data.arrays import ArrayLike, Host, unrounded
from jaxspline.data.factors import read_factor
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Origin, Points
from jaxspline.data.rows import row_faults, usable_rows
from jaxspline.data.sample import Data, Sample
from jaxspline.fitters.method import Method
from jaxspline.likelihoods.objective import Cases
from jaxspline.polynomial.spans import find_piece
from jaxspline.support.arrays import only_if, out_of_reach, take
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.devices import Argument
from jaxspline.support.float64 import widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.sorting import device_order, host_order, stable_order
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import Numbers, PyTree

# The most fits that one held-out loss may take.
MAX_FOLDS = 1000


@dataclasses.dataclass(frozen=True)
class Blocks:
    """As `validation`, this many folds that are contiguous in x.

    With correlated noise, interleaved folds reward following the noise; these do not.
    """

    count: int = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Folds:
    """As `validation`, your own folds: the points that share a label are held out together.

    Args:
        labels: a number or a name for each point, on the last axis. A point labelled -1, or with
            a missing label, is always fitted and never scored. They must not be traced.

    >>> x, ends_stay = np.arange(5), js.Folds([-1, 0, 1, 0, -1])
    >>> round(float(js.validation_loss(x, 2 * x, lam=1, validation=ends_stay)), 6)
    0.0
    """

    labels: ArrayLike


class HeldOut(NamedTuple):
    """One curve's held-out observations. One that is not scored has weight zero."""

    columns: tuple[Array, ...]
    # Measured from the sample's origin.
    y: Array
    weights: Array
    # The fold of each row, or the number of folds if it is in none. None for a validation set.
    fold: Array | None
    status: Array


class Validation(Pytree):
    """A way to hold observations out."""

    # The number of folds, and whether each is a single point.
    count: int = static()
    singly: bool = static()

    def arguments(self) -> list[Argument]:
        """Its arrays, with their batch shapes."""
        raise NotImplementedError

    def hold_out(self, sample: Sample, model: Method, *own: PyTree) -> HeldOut:
        """For one curve, given its share of the `arguments`."""
        raise NotImplementedError


class Dealt(Validation):
    """Folds dealt out like cards, in the order of x or in a random one, or cut into blocks."""

    contiguous: bool = static()
    # The order of the first column, if it is known before compiled code runs.
    order: Numbers | None
    shuffle: Array | None

    def arguments(self) -> list[Argument]:
        return [
            (self.order, () if self.order is None else self.order.shape[:-1]),
            (self.shuffle, ()),
        ]

    def hold_out(self, sample: Sample, model: Method, *own: PyTree) -> HeldOut:
        (order, shuffle), present = own, sample.present
        order = device_order(sample.columns[0], present) if order is None else order
        turns = order if shuffle is None else shuffle
        rank = jnp.cumsum(take(present, turns), dtype=jnp.int32)
        dealt = (rank - 1) % self.count
        if self.contiguous:  # the first `spare` blocks are one longer
            length, spare = jnp.divmod(rank[-1], self.count)
            dealt = jnp.maximum(
                (rank - 1) // (length + 1), (rank - 1 - spare) // jnp.maximum(length, 1)
            )
        fold = jnp.zeros_like(rank).at[turns].set(jnp.maximum(dealt, 0), unique_indices=True)
        return _in_folds(sample, model, fold, present, order)


class Labelled(Validation):
    """The user's folds, numbered from zero."""

    fold: Numbers

    def arguments(self) -> list[Argument]:
        return [(self.fold, self.fold.shape[:-1])]

    def hold_out(self, sample: Sample, model: Method, *own: PyTree) -> HeldOut:
        return _in_folds(sample, model, own[0], sample.present & (own[0] < self.count), None)


class ValidationSet(Validation):
    """Observations that are never fitted."""

    columns: tuple[Points, ...]
    y: Points
    weights: Numbers | None

    def arguments(self) -> list[Argument]:
        return [
            (self.columns, self.columns[0].shape[:-1]),
            *((own, () if own is None else own.shape[:-1]) for own in (self.y, self.weights)),
        ]

    def hold_out(self, sample: Sample, model: Method, *own: PyTree) -> HeldOut:
        points, y, weights = widened(own)
        columns, y = model.offsets(points), sample.units.origin.offsets(y)
        usable = usable_rows(columns, y, weights)
        fault = row_faults(columns, y, weights, usable).max()
        pairs = zip(columns, sample.ranges, strict=True)
        return HeldOut(
            tuple(jnp.where(usable, x, lo) for x, (lo, _) in pairs),
            jnp.where(usable, y, 0),
            jnp.where(usable, 1.0 if weights is None else weights, 0),
            None,
            first_fault((fault != 0, fault), (~usable.any(), Status.NO_VALIDATION_DATA)),
        )


def _in_folds(
    sample: Sample, model: Method, fold: Array, held: Array, order: Array | None
) -> HeldOut:
    """Score those of the rows that are held out which the other folds can say something of.

    Args:
        order: of the first column, if it is known.
    """
    axes, present = model.axes, sample.present
    scored, far = held & ~_in_one_fold(0 * fold, 1, fold, present), jnp.zeros_like(held)
    for place, x in enumerate(sample.columns):
        if axes and axes[place]._only_at_knots:
            level = find_piece(axes[place].offsets.astype(float), x)
            scored &= ~_in_one_fold(level, axes[place].offsets.size + 1, fold, present)
        elif not (axes and axes[place].periodic):
            own = device_order(x, present) if place or order is None else order
            far |= _isolated(x, present, own, fold)
    scored &= ~far | ~(scored & ~far).any()  # unless the folds are there to test extrapolation
    weights = jnp.where(scored, sample.weights.astype(float), 0)
    status = first_fault((~scored.any(), Status.NO_VALIDATION_DATA))
    return HeldOut(sample.columns, Cases.of(sample).y, weights, fold, status)


def _in_one_fold(level: Array, levels: int, fold: Array, present: Array) -> Array:
    """Whether all the rows that share each one's level are in the same fold."""
    ends = jnp.where(present[:, None], jnp.stack([fold, -fold], axis=1), np.iinfo(np.int32).min)
    ends = jax.ops.segment_max(ends, level, levels) if levels > 1 else ends.max(0, keepdims=True)
    return take(ends[:, 0] == -ends[:, 1], level)


def _isolated(x: Array, present: Array, order: Array, fold: Array) -> Array:
    """Whether a wide gap parts each point from all the points of other folds.

    Its error would be that of a long extrapolation, and would outweigh all the rest. A gap is wide
    if it exceeds the distance between the quartiles of the distinct x.
    """
    x, present = take(stop_gradient(x), order), take(present, order)
    before = lax.cummax(jnp.where(present, x, -jnp.inf))
    gap = jnp.where(present, x - jnp.pad(before[:-1], (1, 0), constant_values=-jnp.inf), 0)
    rank = jnp.cumsum(gap > 0, dtype=jnp.int32) - 1
    low, high = (x[(rank >= own).argmax()] for own in (rank[-1] // 4, rank[-1] - rank[-1] // 4))
    wide = (gap > high - low) & (rank > 0)

    def in_clusters() -> Array:
        far = _in_one_fold(jnp.cumsum(wide, dtype=jnp.int32), x.size, take(fold, order), present)
        return jnp.zeros_like(far).at[order].set(far, unique_indices=True)

    return only_if(wide.any(), in_clusters, jnp.zeros_like(wide))


def read_validation(
    validation: object,
    key: Array | None,
    observations: Observations,
    data: Data,
    read_set: Callable[..., tuple[Observations, tuple[Points, ...]]],
) -> Validation:
    """Check the argument against the observations, which may have been padded.

    Args:
        read_set: reads `(x_val, y_val, weights_val)`, and places its columns as the data's are.
    """
    length = observations.length
    if key is not None and isinstance(validation, Blocks | Folds | str):
        raise ValueError(f"key makes the folds random, so it cannot go with {validation!r}.")
    if isinstance(validation, tuple | list):
        if len(validation) not in (2, 3):
            raise ValueError(
                "validation must be a number of folds, (x_val, y_val) or (x_val, y_val, "
                f"weights_val), found a sequence of {len(validation)} items. For a label for "
                "each point, give js.Folds(labels)."
            )
        held_out, columns = read_set(*(*validation, None)[:3])
        dtype = held_out.precision(np.zeros(0, data.precision))
        weights = None if held_out.weights is None else unrounded(held_out.weights, dtype)
        wide = np.dtype(float) if isinstance(held_out.y, Host) else dtype
        return ValidationSet(1, False, columns, data.level.locate(held_out.y, wide), weights)
    if getattr(validation, "ndim", 0):
        raise TypeError(
            "validation is an array. For a label for each point, give js.Folds(labels)."
        )
    if isinstance(validation, Folds):
        return _read_labels(validation.labels, length)

    # From x as it was given, since a periodic basis may have wrapped it.
    x = observations.columns[0]
    on_host = isinstance(x, Host)
    order = stable_order(Origin.split(x, np.dtype(float))[1]) if on_host else host_order(x)  # type: ignore[arg-type]
    if isinstance(validation, str):
        one_of(validation, "validation, if it is text,", ("loocv",))
        return Dealt(length, True, False, order, None)
    blocks = validation if isinstance(validation, Blocks) else None
    name = 'validation, if not "loocv", js.Blocks, js.Folds or (x_val, y_val),'
    count = whole_number(blocks.count if blocks else validation, name, 2, MAX_FOLDS)
    shuffle = None if key is None else jax.random.permutation(key, length)
    return Dealt(count, False, bool(blocks), order, shuffle)


def _read_labels(labels: ArrayLike, length: int) -> Labelled:
    if out_of_reach(labels):
        raise TypeError("js.Folds cannot count traced labels. Close over them in place of that.")
    levels, codes = read_factor(labels, "the labels of js.Folds")
    if codes.shape[-1:] != (length,):
        raise ValueError(
            f"js.Folds needs a label for each of {length} points, found shape {codes.shape}."
        )
    held = np.array([level != -1 for level in levels] + [False])
    if not (count := int(held.sum())):
        raise ValueError("js.Folds holds nothing out: every label is -1 or missing.")
    fold = np.where(held, np.cumsum(held) - 1, count).astype(np.int32)[codes]
    ordered = np.sort(fold)
    singly = bool(((np.diff(ordered) > 0) | (ordered[..., 1:] == count)).all())
    return Labelled(count, singly, fold)
