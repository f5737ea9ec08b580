"""Which observations are held out: k folds, or a validation set."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.data.arrays import Host, unrounded
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Origin, Points
from jaxspline.data.rows import row_faults, usable_rows
from jaxspline.data.sample import Data, Sample
from jaxspline.support.batching import Shape
from jaxspline.support.checks import whole_number
from jaxspline.support.float64 import widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.sorting import device_order, host_order, stable_order
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import Numbers, PyTree

MAX_FOLDS = 1000
# As `validation`, where an objective replaces the held-out loss. The training rows stand in.
NEVER_SCORED = object()


@dataclasses.dataclass(frozen=True)
class Blocks:
    """As `validation`, this many folds that are contiguous in x.

    With correlated noise, interleaved folds reward following the noise; these do not.
    """

    count: int = 5


class HeldOut(NamedTuple):
    """One curve's held-out observations, cleaned and scaled like its sample."""

    x: Array
    y: Array
    weights: Array
    # The fold of each observation, or None for a validation set.
    fold: Array | None
    status: Array


class DealtFolds(Pytree):
    """Folds dealt out like cards, in the order of x or in a random one, or cut into blocks."""

    count: int = static()
    contiguous: bool = static()
    # The order of dealing, if it is known before compiled code runs.
    order: Numbers | None

    def arguments(self) -> list[tuple[PyTree, Shape]]:
        return [(self.order, () if self.order is None else self.order.shape[:-1])]

    def hold_out(self, sample: Sample, place: Callable[[Points], Array], order: Array) -> HeldOut:
        order = device_order(sample.x, sample.present) if order is None else order
        present = sample.present
        rank = jnp.cumsum(present[order], dtype=jnp.int32)
        dealt = (rank - 1) % self.count
        if self.contiguous:  # the first `spare` blocks are one longer
            length, spare = jnp.divmod(rank[-1], self.count)
            dealt = jnp.maximum(
                (rank - 1) // (length + 1), (rank - 1 - spare) // jnp.maximum(length, 1)
            )
        fold = jnp.zeros_like(rank).at[order].set(jnp.maximum(dealt, 0), unique_indices=True)
        status = first_fault((rank[-1] < 2, Status.NO_VALIDATION_DATA))
        return HeldOut(sample.x, sample.y, sample.weights, fold, status)


class ValidationSet(Pytree):
    x: Points
    y: Points
    weights: Numbers | None

    @property
    def count(self) -> int:
        return 1

    def arguments(self) -> list[tuple[PyTree, Shape]]:
        parts = (self.x, self.y, self.weights)
        return [(part, () if part is None else part.shape[:-1]) for part in parts]

    def hold_out(self, sample: Sample, place: Callable[[Points], Array], *own: PyTree) -> HeldOut:
        own = widened(own)
        x, weights = place(own[0]), own[2]
        y = sample.units.origin.offsets(own[1]) - sample.units.centre
        usable = usable_rows([x], y, weights)
        fault = row_faults([x], y, weights, usable).max()
        status = first_fault((fault != 0, fault), (~usable.any(), Status.NO_VALIDATION_DATA))
        return HeldOut(
            jnp.where(usable, x, sample.lo),
            jnp.where(usable, y, 0) / sample.units.y_scale,
            usable if weights is None else jnp.where(usable, weights, 0),
            None,
            status,
        )


Validation = DealtFolds | ValidationSet


def read_validation(
    validation: Any,
    observations: Observations,
    data: Data,
    locate: Callable[..., Points],
    key: Array | None,
    presorted: bool,
) -> Validation:
    def as_set(held_out: Observations) -> ValidationSet:
        dtype = held_out.precision(np.zeros(0, data.precision))
        weights = None if held_out.weights is None else unrounded(held_out.weights, dtype)
        y = data.level.locate(
            held_out.y, np.dtype(float) if isinstance(held_out.y, Host) else dtype
        )
        return ValidationSet(locate(held_out.x, dtype), y, weights)

    if validation is NEVER_SCORED:
        return as_set(observations)
    if isinstance(validation, tuple | list):
        if len(validation) not in (2, 3):
            raise ValueError(
                "validation must be a number of folds, (x_val, y_val) or (x_val, y_val, "
                f"weights_val), found a sequence of {len(validation)} items."
            )
        x, y, weights = (*validation, None)[:3]
        return as_set(Observations.read(x, y, weights, "_val"))
    contiguous = isinstance(validation, Blocks)
    if contiguous and key is not None:
        raise ValueError("key makes the folds random, so it cannot go with js.Blocks.")
    count = whole_number(
        validation.count if contiguous else validation,
        "validation, if not (x_val, y_val),",
        2,
        MAX_FOLDS,
    )
    if key is not None:
        return DealtFolds(count, False, jax.random.permutation(key, data.y.shape[-1]))
    if presorted:
        return DealtFolds(count, contiguous, None)
    # From x as it was given, since a periodic basis may have wrapped it.
    if isinstance(x := observations.x, Host):
        return DealtFolds(count, contiguous, stable_order(Origin.split(x, np.dtype(float))[1]))
    return DealtFolds(count, contiguous, host_order(x))
