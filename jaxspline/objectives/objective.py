"""The contract of an objective: it turns a curve into the next weighted least-squares problem."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.observations import Centring
from jaxspline.data.sample import Sample
from jaxspline.solvers.summary import Sizes, Summary
from jaxspline.support.batching import Shape
from jaxspline.support.pytree import Pytree
from jaxspline.support.status import first_fault


class Cases(NamedTuple):
    """One curve's observations. An absent one has weight zero and a finite y."""

    y: Array
    weights: Array
    n: Array
    # Whatever the objective has measured of them.
    spread: Any = None

    @property
    def present(self) -> Array:
        return self.weights > 0

    def mean(self, values: Array) -> Array:
        return (self.weights * values).sum() / self.weights.sum()

    def largest(self, values: Array) -> Array:
        return jnp.where(self.present, abs(values), 0).max()


class Guess(NamedTuple):
    """What the rounds settle, and what derivatives flow through."""

    fitted: Array
    scale: Array


class Working(NamedTuple):
    """A least-squares problem."""

    y: Array
    weights: Array
    # The noise at unit weight, if it is known. With several lam, one for each.
    sigma: Array | None = None


class Found(NamedTuple):
    """Its solution."""

    fitted: Array
    df: Array
    # The part of df that each lam acts on.
    penalized_df: Array
    # How fast the log determinant rises with each log lam by way of the weights, given the
    # derivative of each weight's logarithm in its fitted value.
    drift: Callable[[Array], Array]


class Objective(Pytree):
    """A loss or a likelihood. Its `memory` is whatever else it passes from round to round."""

    # The ways to choose lam that it supports.
    rules: ClassVar[tuple[str, ...]] = ("df", "reml")
    # Of the data: a key of `families.LINKS`.
    family: ClassVar[str] = "gaussian"
    # What may set the origin of y. By default, no outlier.
    centring: ClassVar[Centring] = "typical"
    # The user's lam over that of the least-squares problems.
    lam_factor: ClassVar[float] = 1.0

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def batch_shape(self) -> Shape:
        return ()

    def fault(self, cases: Cases) -> Array:
        return first_fault()

    def prepare(self, sample: Sample, cases: Cases) -> tuple["Objective", Cases]:
        """Whatever is done once, and is differentiated."""
        return self, cases

    def start(self, cases: Cases, lams: Shape) -> tuple[Guess, Any]:
        raise NotImplementedError

    def working(self, cases: Cases, guess: Guess, memory: Any) -> Working:
        raise NotImplementedError

    def advance(
        self, cases: Cases, guess: Guess, memory: Any, found: Found
    ) -> tuple[Guess, Any, Array]:
        """The next guess and memory, and the size of the change, which is about one at first."""
        raise NotImplementedError

    def statistics(self, cases: Cases, guess: Guess, memory: Any, last: "Last") -> dict[str, Array]:
        """The fields of the last least-squares `Fit` that mean something else here."""
        return {}

    def sequel(self, cases: Cases, guess: Guess, df: Array) -> tuple["Objective", Any] | None:
        """An objective that is to finish the curve at the lam found, and its memory."""
        return None


class Last(NamedTuple):
    fit: Any
    summary: Summary
    sizes: Sizes
    # The user's `rss` over the summary's.
    unit: Array
