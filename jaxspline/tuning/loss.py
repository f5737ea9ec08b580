"""`validation_loss`: the error on held-out data, as a plain differentiable function."""

from jax import Array

from jaxspline.data.arrays import ArrayLike
from jaxspline.fitters.fit import raise_if_failed
from jaxspline.likelihoods.losses import Tilted
from jaxspline.support.compiling import compiled
from jaxspline.support.float64 import in_float64
from jaxspline.tuning.task import Bases, Problem, Score, Task, read_task


def validation_loss(
    x: ArrayLike,
    y: ArrayLike,
    basis: Bases = None,
    *,
    lam: ArrayLike,
    validation: object = 5,
    weights: ArrayLike | None = None,
    loss: str | Tilted = "squared",
    family: str = "gaussian",
    offset: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    shape: str | None = None,
    score: Score | None = None,
    penalty: str = "derivative",
    order: int = 2,
    key: Array | None = None,
) -> Array:
    """The weighted mean loss of a penalized fit on observations that it has not seen.

    Each fit is solved exactly, and gradients pass through that solution to lam, the knots and the
    data. A batch has a loss for each curve.

    Args:
        x, y, weights, loss, family, offset, trials, shape, penalty, order: as in
            `penalized_spline`. The loss, or the family's deviance, also scores the held-out points.
        basis: the basis of a penalized fit, or None for the smoothing spline. With a `TensorBasis`,
            or a list of terms as in `additive_model`, x has shape (..., n, p) or is a table.
        lam: a number, or one for each curve. With several columns its last axis runs over them.
        validation: a number of folds, which are interleaved by rank in x; `js.Blocks(k)`;
            `js.Folds(labels)`; "loocv" to leave out each point in turn; `(x_val, y_val)`; or
            `(x_val, y_val, weights_val)`.
        score: `score(prediction, y)` gives one value a point, in place of the loss's own. With a
            family the prediction is on the link's scale, and y is a rate or a proportion.
        key: a JAX random key, which makes the folds random.

    >>> x = np.linspace(0, 1, 50)
    >>> basis = js.BSplineBasis(js.uniform_knots(0, 1, 8))
    >>> slope = jax.grad(lambda lam: js.validation_loss(x, np.sin(6 * x), basis, lam=lam))
    >>> bool(slope(0.01) > 0)
    True
    """
    if lam is None or isinstance(lam, str):
        raise TypeError(f"lam must be a number here, found {lam!r}. js.tune chooses one for you.")
    task, _, on_host = read_task(
        x,
        y,
        basis,
        lam=lam,
        validation=validation,
        weights=weights,
        loss=loss,
        family=family,
        offset=offset,
        trials=trials,
        dispersion=None,
        shape=shape,
        score=score,
        penalty=penalty,
        order=order,
        key=key,
    )
    value, status = in_float64(_loss_of_batch, task)
    raise_if_failed(status, on_host)
    return value


@compiled
def _loss_of_batch(task: Task) -> tuple[Array, Array]:
    scored = task.map(Problem.at_given_lam)
    return scored.loss.astype(task.data.precision), scored.status
