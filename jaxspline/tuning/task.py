"""The arguments of `validation_loss` and `tune`, and the held-out loss of each curve."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import AdditiveBasis, TensorBasis
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.lengths import padded
from jaxspline.data.observations import Observations
from jaxspline.data.origin import Points
from jaxspline.data.sample import Data, Sample
from jaxspline.data.tables import match_table, split_table
from jaxspline.fitters.additive import model_of_terms, observe_terms, read_lams
from jaxspline.fitters.batches import map_curves
from jaxspline.fitters.method import Method
from jaxspline.fitters.on_basis import OnBasis, data_for, read_penalty
from jaxspline.fitters.options import read_objective
from jaxspline.fitters.penalized import read_shape
from jaxspline.fitters.smoothing import Smoothing
from jaxspline.likelihoods.exposure import per_exposure
from jaxspline.likelihoods.losses import Tilted
from jaxspline.likelihoods.objective import Cases, Objective
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import nan_unless, safe_divide, safe_sqrt, stop_gradient_unless
from jaxspline.support.batching import Shape, batch_shape
from jaxspline.support.compiling import under_trace
from jaxspline.support.devices import Argument
from jaxspline.support.float64 import as_precision, widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import PyTree
from jaxspline.terms.reading import AskedTerms
from jaxspline.tuning.folds import (
    MAX_FOLDS,
    Folds,
    HeldOut,
    Validation,
    ValidationSet,
    read_validation,
)
from jaxspline.tuning.predictions import Predictor, is_linear, predictor

# From predictions and observations to one value for each.
Score = Callable[[Array, Array], Array]
# What `basis` may be: None for the smoothing spline, one basis, a surface's, or a list of terms.
Bases = Basis | TensorBasis | Sequence[Any] | None


class Task(Pytree):
    """A model, its data and what is held out, checked and ready for compiled code."""

    model: Method
    data: Data
    smoothness: Smoothness
    objective: Objective | None
    validation: Validation
    score: Score | None = static()
    # The caller's own x64 mode, in which their functions run.
    x64: bool = static()
    # Whether the caller is tracing, so that their functions may close over traced values.
    traced: bool = static()

    @classmethod
    def of(
        cls,
        model: Method,
        observations: Observations,
        data: Data,
        smoothness: Smoothness,
        validation: object,
        key: Array | None,
        objective: Objective | None = None,
        score: Score | None = None,
        exposure: Callable[[Observations], Observations] = lambda own: own,
    ) -> Self:
        """From a model and its data. `exposure` turns a validation set's counts into rates."""
        read_set = partial(_read_set, model, exposure)
        held_out = read_validation(validation, key, observations, data, read_set)
        if score is None and isinstance(held_out, ValidationSet):
            held_out = padded(held_out, model, data, smoothness)
        if held_out.count > MAX_FOLDS and not (held_out.singly and is_linear(model, objective)):
            raise ValueError(
                f"validation has {held_out.count} folds, each of which takes a fit of its own "
                f"here, and the most is {MAX_FOLDS}. Give a number of folds, such as 10."
            )
        caller = jax.config.read("jax_enable_x64"), under_trace()
        task = cls(model, data, smoothness, objective, held_out, score, *caller)
        task.batch_shape  # noqa: B018 (which checks that the shapes agree)
        return task

    @property
    def batch_shape(self) -> Shape:
        def of_all(arguments: list[Argument]) -> Shape:
            return np.broadcast_shapes(*(shape for _, shape in arguments))

        return batch_shape(
            data=of_all(self.data.arguments()),
            basis=self.model.batch_shape,
            lam=self.smoothness.shape,
            loss=self.objective.batch_shape if self.objective else (),
            validation=of_all(self.validation.arguments()),
        )

    def call(self, function: Callable[..., Array], *arguments: object) -> Array:
        """Call a function of the user's, in their precision and their x64 mode."""
        arguments = as_precision(arguments, self.data.precision)
        with jax.enable_x64(self.x64):
            result = jnp.asarray(function(*arguments))
        return result.astype(float)

    def map[Result](
        self,
        function: Callable[..., Result],
        *arguments: Argument,
        share: bool = False,
        calls_user: bool = False,
    ) -> Result:
        """`function(problem, *arguments)` for each curve.

        Args:
            share: as in `map_curves`.
            calls_user: whether the function calls one of the user's, besides any score.
        """

        def one(sample: Sample, model: Method, smoothness: Smoothness, *rest: PyTree) -> Result:
            objective, *rest = rest  # type: ignore[assignment]
            extra, own = rest[: len(arguments)], rest[len(arguments) :]
            return function(Problem.of(self, sample, model, smoothness, objective, own), *extra)

        objective = widened(self.objective), self.objective.batch_shape if self.objective else ()
        return map_curves(
            one,
            self.model,
            self.data,
            widened(self.smoothness),
            objective,
            *arguments,
            *self.validation.arguments(),
            copies=1 if self.validation.singly else self.validation.count,
            share=share,
            groupable=not (self.traced and (calls_user or self.score)),
        )


def read_task(
    x: ArrayLike,
    y: ArrayLike,
    basis: Bases,
    *,
    lam: ArrayLike | str | None,
    validation: object,
    weights: ArrayLike | None,
    loss: str | Tilted,
    family: str,
    offset: ArrayLike | None,
    trials: ArrayLike | None,
    dispersion: ArrayLike | None,
    shape: str | None,
    score: Score | None,
    penalty: str,
    order: int,
    key: Array | None,
    may_pad: bool = True,
) -> tuple[Task, int, bool]:
    """The task, the number of observations before any padding, and whether they are host data."""
    if callable(loss):
        raise TypeError(
            'loss names what the fit minimises: "squared", "robust", js.Quantile(q) or '
            "js.Asymmetric(p). To score the held-out points by a function of (prediction, y), "
            "give that function as score=."
        )
    if score is not None and not callable(score):
        raise TypeError(f"score must be a function of (prediction, y), found {score!r}.")
    terms = None
    if not (basis is None or isinstance(basis, Basis)):
        terms = AskedTerms.read(basis, split_table(x))
    if shape is not None and not isinstance(basis, Basis):
        raise ValueError("shape needs one basis for one column of x, such as js.BSplineBasis.")
    observations = observe_terms(terms, y, weights) if terms else Observations.read(x, y, weights)
    exposure = partial(per_exposure, family=family, offset=offset, trials=trials)
    observations, length = exposure(observations), observations.length
    if isinstance(validation, tuple | list) and (np.ndim(offset) or np.ndim(trials)):  # type: ignore[arg-type]
        raise ValueError(
            "a validation set has no offset or trials of its own. Put its rows with the others, "
            "and give validation=js.Folds(labels) with 0 for those rows and -1 for the rest."
        )

    bases = terms.asked if terms else [basis]
    dtype = observations.precision(*(own.offsets for own in bases if isinstance(own, Basis)))
    smoothness = read_lams(lam, len(bases), dtype) if terms else Smoothness.read(lam, None, dtype)
    # With no lam, a loss that cannot choose one starts from a grid.
    chosen = smoothness if lam is not None else Smoothness.read(1.0, None, dtype)
    objective = read_objective(loss, family, dispersion, chosen)
    centring = objective.centring if objective else "used"
    if terms:
        terms, observations = terms.with_levels(observations)
    # Random folds depend on the length, and labels and a score may have a value for each point.
    if may_pad and key is None and score is None and not isinstance(validation, Folds | str):
        observations = padded(observations, lam, bases, validation)

    model: Method
    if terms:
        measure = Penalty.checked(penalty, order, None)
        spans = terms.default_spans()
        model, data = model_of_terms(terms, observations, dtype, measure, centring, spans)
    elif isinstance(basis, Basis):
        measure = read_penalty(penalty, order, basis, lam)
        data = data_for(basis, observations, read_shape(shape, basis, measure, objective))
        model = OnBasis(data.precision, basis, measure, shape=shape)
    elif Penalty.checked(penalty, order, None) != ("derivative", 2):
        raise ValueError("penalty and order need a basis: the smoothing spline's are fixed.")
    else:
        model, data = Smoothing.of(observations, centring)
    options = (validation, key, objective, score, exposure)
    return Task.of(model, observations, data, smoothness, *options), length, observations.on_host


def _read_set(
    model: Method,
    exposure: Callable[[Observations], Observations],
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None,
) -> tuple[Observations, tuple[Points, ...]]:
    axes, basis = model.axes, getattr(model, "basis", None)
    if isinstance(basis, AdditiveBasis):
        table = match_table(x, basis.names, len(axes))
        pairs = zip(axes, table.columns, strict=True)
        columns = [axis._read(own, "a column of x_val") for axis, own in pairs]
        held_out = Observations.of(columns, y, weights, suffix="_val")
    else:
        held_out = Observations.read(x, y, weights, "_val")
    dtype = held_out.precision(np.zeros(0, model.precision))
    return exposure(held_out), model.locate(held_out.columns, dtype)


class Scored(NamedTuple):
    """The held-out loss of one curve. It is NaN if the status is not OK."""

    loss: Array
    # About how much the loss falls by chance for each parameter that is fitted to it. For squared
    # normal errors that is their variance over their number.
    chance: Array
    status: Array


class Problem(NamedTuple):
    """One curve's task, safe to compute with even if the status is not OK."""

    model: Method
    smoothness: Smoothness
    objective: Objective | None
    sample: Sample
    held_out: HeldOut
    # The scale of the noise, for a loss that needs one.
    scale: Array
    status: Array
    # Only its static fields may be used.
    task: Task

    @staticmethod
    def of(
        task: Task,
        sample: Sample,
        model: Method,
        smoothness: Smoothness,
        objective: Objective | None,
        own: Sequence[Array],
    ) -> Problem:
        model = model.for_refits(sample)
        held_out = task.validation.hold_out(sample, model, *own)
        faults = [model.pose(sample, smoothness, smoothness.lam_status()).status, held_out.status]
        faults.append(model.fault_at(held_out.columns, held_out.weights > 0))
        if objective:
            fault = objective.fault(Cases(held_out.y, held_out.weights, sample.n))
            faults.insert(1, objective.fault(Cases.of(sample)))
            faults.append(jnp.where(fault == Status.BAD_COUNTS, fault, 0))
        status = first_fault(
            *((fault != 0, fault) for fault in faults),
            (task.score is not None and _swamped(sample), Status.LOSS_WITHOUT_DIGITS),
        )
        model, smoothness, objective, sample, held_out = stop_gradient_unless(
            status == 0, (model, smoothness, objective, sample, held_out)
        )
        scale = objective.loss_scale(sample) if objective else jnp.ones(())
        return Problem(model, smoothness, objective, sample, held_out, scale, status, task)

    @property
    def share(self) -> Array:
        """Each held-out point's share of their total weight."""
        return safe_divide(self.held_out.weights, self.held_out.weights.sum())

    def predictor(self, model: Method) -> Predictor:
        return predictor(model, self.objective, self.sample, self.held_out, self.task.validation)

    def scored(self, predictions: Array, fault: Array) -> Scored:
        """The weighted mean loss of these predictions, whose fits had this status."""
        share = self.share
        losses = jnp.where(self.held_out.weights > 0, self._losses(predictions), 0)
        mean = (share * losses).sum()
        # Squared normal errors scatter by sqrt(2) times their mean, which is the noise's variance.
        chance = safe_sqrt((share * (losses - mean) ** 2).sum() / 2) * (share**2).sum()
        status = first_fault(
            (self.status != 0, self.status), (fault != 0, fault), (jnp.isnan(mean), Status.BAD_LOSS)
        )
        return Scored(*nan_unless(status == 0, (mean, chance)), status)

    def _losses(self, predictions: Array) -> Array:
        # A row that is not scored repeats one that is, since the loss may not be defined elsewhere.
        scored = self.held_out.weights > 0
        fitted, y = (
            jnp.where(scored, a, a[scored.argmax()]) for a in (predictions, self.held_out.y)
        )
        if self.task.score is None:
            return (
                self.objective.loss(y, fitted, self.scale) if self.objective else (y - fitted) ** 2
            )
        losses = self.task.call(self.task.score, *map(self.sample.units.origin.add_to, (fitted, y)))
        if losses.shape != y.shape:
            raise ValueError(
                f"score must give one value a point, shape {y.shape}, found shape "
                f"{losses.shape}. Leave the averaging to us."
            )
        return losses

    def at_given_lam(self) -> Scored:
        return self.scored(*self.predictor(self.model)(self.smoothness))


def _swamped(sample: Sample) -> Array:
    """Whether y, back on its offset, is rounded by more than a thousandth of its spread."""
    rounding = float(np.finfo(sample.precision).eps) * abs(sample.units.level.add_to(0 * sample.n))
    return (rounding > 1e-3 * sample.units.y_scale) & (sample.y != 0).any()
