"""What `tune` returns."""

from typing import Self

import jax
from jax import Array

from jaxspline.data.origin import Origin
from jaxspline.fitters.fit import Fit, exponential
from jaxspline.support.batching import Shape
from jaxspline.support.indexing import Batched, select
from jaxspline.support.pytree import Pytree
from jaxspline.support.types import Numbers, Position


class History(Pytree):
    """The path of the descent, with the steps on the first axis after any batch axes.

    What a batch shares has no batch axes. Once the descent has converged, the last step repeats.

    Attributes:
        loss: the held-out loss, or the objective.
    """

    loss: Array
    log_lam: Array
    # With several columns, these two have an item for each.
    offsets: Array | tuple[Array, ...]
    origin: Origin | tuple[Origin, ...]

    @property
    def lam(self) -> Numbers:
        """With several columns, the last axis runs over them."""
        return exponential(self.log_lam)

    @property
    def knots(self) -> Numbers | tuple[Numbers, ...]:
        """With several columns, a tuple with those of each."""
        return jax.tree.map(lambda own, origin: origin.restore(own), self.offsets, self.origin)

    def _describe(self) -> str:
        return f"{self.loss.shape[-1]} steps of loss, lam and knots"


class Tuned(Batched):
    """The result of `tune`.

    Attributes:
        fit: the fit to all of x and y at the best step's lam and knots.
        loss: the held-out loss at that step. A batch that shares lam or knots has one, the mean.
        history: `loss`, `lam` and `knots` at every step.
    """

    fit: Fit
    loss: Array
    history: History

    @property
    def batch_shape(self) -> Shape:
        return self.fit.batch_shape

    def _select(self, positions: tuple[Position, ...]) -> Self:
        path, several = self.history, isinstance(self.history.offsets, tuple)
        loss, losses = select((self.loss, path.loss), positions[: self.loss.ndim])
        log_lam = select(path.log_lam, positions[: path.log_lam.ndim - 1 - several])
        rank = jax.tree.leaves(path.offsets)[0].ndim - 2
        history = History(losses, log_lam, *select((path.offsets, path.origin), positions[:rank]))
        return self._replace(fit=self.fit._select(positions), loss=loss, history=history)
