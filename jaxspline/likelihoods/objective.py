"""The contract of a loss or a family: it turns a curve into the next least-squares problem."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxspline.data.observations import Centring
from jaxspline.data.sample import Sample
from jaxspline.selection.criteria import Noise
from jaxspline.selection.outcome import Outcome, Scores
from jaxspline.support.batching import Shape
from jaxspline.support.pytree import Pytree
from jaxspline.support.status import first_fault
from jaxspline.support.types import PyTree

# Any tree of arrays that an objective passes from one step to the next. It has no derivatives.
Memory = PyTree


class Cases(NamedTuple):
    """One curve's observations. An absent one has weight zero and a finite y."""

    y: Array
    weights: Array
    n: Array
    # Whatever the objective has measured of them.
    measured: Memory = None

    @staticmethod
    def of(sample: Sample) -> Cases:
        """With the user's weights, and y measured from its origin."""
        weights = sample.weights.astype(float) * sample.units.weight_scale
        return Cases(jnp.where(sample.present, sample.given.y.astype(float), 0), weights, sample.n)

    @property
    def present(self) -> Array:
        return self.weights > 0

    def mean(self, values: Array) -> Array:
        return (self.weights * values).sum() / self.weights.sum()

    def largest(self, values: Array) -> Array:
        return jnp.where(self.present, abs(values), 0).max()


class Iterate(NamedTuple):
    """The fitted values and the scale, which IRLS updates and derivatives flow through."""

    fitted: Array
    scale: Array


class WorkingData(NamedTuple):
    """The response and the weights of one step's least-squares problem."""

    y: Array
    weights: Array
    # What is known of the variance at unit weight.
    noise: Noise | None = None


class Regression(NamedTuple):
    """The fitted values and the effective df of one IRLS step."""

    fitted: Array
    df: Array
    # The part of df that each lam acts on.
    penalized_df: Array
    # How fast the log determinant rises with each log lam by way of the weights, given the
    # derivative of each weight's logarithm in its fitted value.
    drift: Callable[[Array], Array]


class ExactStage(NamedTuple):
    """An objective that is to finish the curve at the lam found, and its first memory."""

    objective: Objective
    memory: Memory
    # Whether the default does better to keep the curve that it has.
    keep_smooth: Array


class Objective(Pytree):
    """A loss or a likelihood, as the IRLS loop sees it."""

    # The ways to choose lam that it supports.
    rules: ClassVar[tuple[str, ...]] = ("df", "default", "reml")
    # The name that the fit reports, by which it finds its inverse link.
    family: ClassVar[str] = "gaussian"
    # What may set the origin of y. By default, no outlier.
    centring: ClassVar[Centring] = "typical"
    # The user's lam over that of the least-squares problems.
    lam_factor: ClassVar[float] = 1.0
    # The share of the result's digits that the loop is to find.
    digits: ClassVar[float] = 0.75

    @property
    def name(self) -> str:
        """The argument that asks for it, for messages."""
        raise NotImplementedError

    @property
    def batch_shape(self) -> Shape:
        return ()

    def fault(self, cases: Cases) -> Array:
        """A status that says whether the data suit it."""
        return first_fault()

    def prepare(self, sample: Sample, cases: Cases) -> tuple[Objective, Cases]:
        """Do whatever is done once and has derivatives."""
        return self, cases

    def start(self, cases: Cases, lams: Shape) -> tuple[Iterate, Memory]:
        """The first iterate, for a lam of this shape."""
        raise NotImplementedError

    def working(self, cases: Cases, point: Iterate, memory: Memory) -> WorkingData:
        """The least-squares problem whose solution improves on this iterate."""
        raise NotImplementedError

    def update(
        self, cases: Cases, point: Iterate, memory: Memory, found: Regression
    ) -> tuple[Iterate, Memory, Array]:
        """The next iterate and memory, and the size of the change, which is about one at first."""
        raise NotImplementedError

    def scores(
        self, cases: Cases, point: Iterate, memory: Memory, last: Outcome, plain: Scores
    ) -> Scores:
        """The statistics of the fit, given the `plain` ones of its last least-squares step."""
        return plain

    def residuals(self, y: Array, fitted: Array, sigma: Array) -> Array:
        """Those of the working data, which have mean zero where the curve is right."""
        return y - fitted

    def loss(self, y: Array, fitted: Array, scale: Array) -> Array:
        """What each observation adds to the objective at unit weight. It scores held-out points."""
        raise NotImplementedError

    def loss_scale(self, sample: Sample) -> Array:
        """The scale that `loss` is given. It must not depend on the fit, which it is to judge."""
        return jnp.ones(())

    def exact_stage(
        self, cases: Cases, point: Iterate, memory: Memory, df: Array
    ) -> ExactStage | None:
        """The second stage, if there is one."""
        return None
