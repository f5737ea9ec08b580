"""`validation_loss`: the error on held-out data, as a plain differentiable function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.lengths import padded
from jaxspline.data.observations import Observations
from jaxspline.data.sample import Data, Sample
from jaxspline.fitters.batches import map_curves
from jaxspline.fitters.fit import raise_if_failed
from jaxspline.fitters.on_basis import centring_for, data_for, read_penalty
from jaxspline.selection.smoothness import Smoothness
from jaxspline.support.arrays import (
    nan_unless,
    safe_divide,
    stop_gradient_unless,
)
from jaxspline.support.batching import batch_shape
from jaxspline.support.compiling import compiled
from jaxspline.support.devices import Argument
from jaxspline.support.float64 import as_precision, in_float64, widened
from jaxspline.support.pytree import Pytree, static
from jaxspline.support.status import Status, first_fault
from jaxspline.support.types import PyTree
from jaxspline.tuning.held_out import HeldOut, Validation, ValidationSet, read_validation
from jaxspline.tuning.models import Model, Trial, TunedBasis, TunedSmoothing

Loss = Callable[[Array, Array], Array]


def validation_loss(
    x: ArrayLike,
    y: ArrayLike,
    basis: Basis | None = None,
    *,
    lam: ArrayLike,
    validation: object = 5,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: str = "derivative",
    order: int = 2,
    key: Array | None = None,
) -> Array:
    """The weighted mean loss of the penalized fit on observations that it has not seen.

    The coefficients are solved exactly, and gradients pass through that solution to lam, the
    knots and the data.

    Args:
        x, y, weights, penalty, order: as in `penalized_spline`.
        basis: the basis of a penalized fit, or None for the smoothing spline.
        lam: a number, or one for each curve.
        validation: a number of folds, `js.Blocks(k)`, `(x_val, y_val)` or
            `(x_val, y_val, weights_val)`. Folds are interleaved by rank in x.
        loss: `loss(prediction, y)` gives one value a point. By default, the squared error.
        key: a JAX random key, which makes the folds random.

    >>> x = np.linspace(0, 1, 50)
    >>> basis = js.BSplineBasis(js.uniform_knots(0, 1, 8))
    >>> slope = jax.grad(lambda lam: js.validation_loss(x, np.sin(6 * x), basis, lam=lam))
    >>> bool(slope(0.01) > 0)
    True
    """
    if lam is None or isinstance(lam, str):
        raise TypeError(f"lam must be a number here, found {lam!r}. js.tune chooses one for you.")
    task = Task.read(x, y, basis, lam, weights, validation, loss, penalty, order, key)
    value, status = in_float64(_loss_of_batch, task)
    raise_if_failed(status, task.on_host)
    return value


class Task(Pytree):
    """The arguments of `validation_loss` or `tune`, checked and ready for compiled code."""

    model: Model
    data: Data
    smoothness: Smoothness
    validation: Validation
    loss: Loss | None = static()
    on_host: bool = static()
    # The caller's own x64 mode, in which their functions run.
    x64: bool = static()

    @staticmethod
    def read(
        x: ArrayLike,
        y: ArrayLike,
        basis: Basis | None,
        lam: object,
        weights: ArrayLike | None,
        validation: object,
        loss: Loss | None,
        penalty: str,
        order: int,
        key: Array | None,
    ) -> Task:
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function of (prediction, y), found {loss!r}.")
        observations = Observations.read(x, y, weights)
        # Random folds depend on the length, and a loss may hold a value for each point.
        if key is None and loss is None:
            observations = padded(observations, lam, basis, validation)
        model: Model
        if basis is None:
            if Penalty.checked(penalty, order, None) != ("derivative", 2):
                raise ValueError(
                    "penalty and order need a basis: the smoothing spline's are fixed."
                )
            model, data = TunedSmoothing.of(observations)
        else:
            measure = read_penalty(penalty, order, basis, lam)
            data = data_for(basis, observations, centring_for(basis, measure))
            model = TunedBasis(data.precision, basis, measure)
        smoothness = Smoothness.read(lam, None, np.dtype(data.precision))
        return Task.of(model, observations, data, smoothness, validation, loss, key)

    @staticmethod
    def of(
        model: Model,
        observations: Observations,
        data: Data,
        smoothness: Smoothness,
        validation: object,
        loss: Loss | None,
        key: Array | None,
    ) -> Task:
        held_out = read_validation(
            validation, observations, data, model.points, key, isinstance(model, TunedSmoothing)
        )
        if loss is None and isinstance(held_out, ValidationSet):
            held_out = padded(held_out, model, data, smoothness)
        batch_shape(
            data=observations.batch_shape,
            basis=model.batch_shape,
            lam=smoothness.shape,
            validation=jnp.broadcast_shapes(*(shape for _, shape in held_out.arguments())),
        )
        x64 = jax.config.read("jax_enable_x64")
        return Task(model, data, smoothness, held_out, loss, observations.on_host, x64)

    def map[Result](
        self,
        function: Callable[..., Result],
        *arguments: Argument,
        share: bool = False,
        groupable: bool = True,
    ) -> Result:
        """`function(problem, *arguments)` for each curve. The options are as in `map_curves`."""
        task = self._replace(smoothness=widened(self.smoothness))

        def one(unsorted: Sample, model: Model, smoothness: Smoothness, *rest: PyTree) -> Result:
            extra, rest = rest[: len(arguments)], rest[len(arguments) :]
            safe, sample, _, log_unit, status = model.pose(
                unsorted, smoothness, smoothness.lam_status()
            )
            held_out = task.validation.hold_out(sample, safe.place, *rest)
            status = first_fault(
                (status != 0, status),
                (held_out.status != 0, held_out.status),
                (safe.undefined_at(held_out.x), Status.OUTSIDE_KNOTS),
                (task.loss is not None and _swamped(sample), Status.LOSS_WITHOUT_DIGITS),
            )
            inputs = stop_gradient_unless(status == 0, (safe, smoothness, sample, held_out))
            options = (task.validation.count, task.loss, task.x64)
            return function(Problem(*inputs, unsorted, log_unit, status, *options), *extra)

        others = [*arguments, *task.validation.arguments()]
        options: Any = {
            "copies": task.validation.count,
            "share": share,
            "groupable": groupable and not task.loss,
        }
        return map_curves(one, task.model, task.data, task.smoothness, *others, **options)


def _swamped(sample: Sample) -> Array:
    """Whether y, back on its offset, is rounded by more than a thousandth of its spread."""
    rounding = float(np.finfo(sample.precision).eps) * abs(sample.units.level.add_to(0 * sample.n))
    return (rounding > 1e-3 * sample.units.y_scale) & (sample.y != 0).any()


class Problem(NamedTuple):
    """One curve's task, safe to compute with even if the status is not OK."""

    model: Model
    smoothness: Smoothness
    sample: Sample
    held_out: HeldOut
    # The sample before the model posed it, from which a `Fit` is made.
    unsorted: Sample
    # The user's log lam less the solver's.
    log_unit: Array
    status: Array
    folds: int
    loss: Loss | None
    x64: bool

    def call(self, function: Callable[..., Array], *arguments: object) -> Array:
        """Call a function of the user's, in their precision and their x64 mode."""
        arguments = as_precision(arguments, self.sample.precision)
        with jax.enable_x64(self.x64):
            result = jnp.asarray(function(*arguments))
        return result.astype(float)

    def trial(self, model: Model) -> Trial:
        return model.trial(self.sample, self.held_out, self.folds)

    def score(self, prediction: Array) -> Array:
        return self.mean(self.losses(prediction))

    def mean(self, values: Array) -> Array:
        """Over the held-out points."""
        weights = self.held_out.weights.astype(values.dtype)
        return safe_divide((weights * values).sum(), weights.sum())

    def losses(self, prediction: Array) -> Array:
        """One a point. The squared error is in the solver's units until `in_user_units`."""
        y, weights, units = self.held_out.y, self.held_out.weights, self.sample.units
        present = weights.astype(bool)
        if self.loss is None:
            losses = jnp.where(present, prediction - y, 0) ** 2
        else:
            # An absent row repeats a real one, since the loss may not be defined elsewhere.
            pair = (jnp.where(present, part, part[present.argmax()]) for part in (prediction, y))
            losses = self.call(
                self.loss, *(units.level.add_to(units.y_scale * part) for part in pair)
            )
            if jnp.shape(losses) != y.shape:
                raise ValueError(
                    f"loss must give one value a point, shape {y.shape}, found shape "
                    f"{jnp.shape(losses)}. Leave the averaging to us."
                )
        return losses.astype(y.dtype)

    def in_user_units(self, score: Array) -> Array:
        scale = self.sample.units.y_scale
        return nan_unless(self.status == 0, score if self.loss else scale * score * scale)


def least(scores: Array) -> Array:
    return jnp.argmin(jnp.where(jnp.isnan(scores), jnp.inf, scores))


@compiled
def _loss_of_batch(task: Task) -> tuple[Array, Array]:
    def one(problem: Problem) -> tuple[Array, Array]:
        log_lam = problem.smoothness.given_to_solver(problem.log_unit)
        score = problem.score(problem.trial(problem.model).predict(log_lam))
        status = first_fault(
            (problem.status != 0, problem.status), (jnp.isnan(score), Status.BAD_LOSS)
        )
        return problem.in_user_units(score).astype(task.data.precision), status

    return task.map(one)
