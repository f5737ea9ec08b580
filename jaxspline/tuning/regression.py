"""`regression_spline`: least squares on a basis, and the number of knots by cross-validation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxspline.bases.basis import MAX_DEGREE, Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.spline import check_basis
from jaxspline.data.arrays import ArrayLike
from jaxspline.data.observations import Observations
from jaxspline.fitters.batches import fit_curves
from jaxspline.fitters.fit import Fit, Selection, as_given
from jaxspline.fitters.on_basis import OnBasis, centring_for, data_for
from jaxspline.fitters.parts import fit_in_parts
from jaxspline.fitters.term_model import LEAST_LENGTH, MAX_SIZE
from jaxspline.selection.smoothness import Smoothness
from jaxspline.solvers.summary import noise_floor
from jaxspline.support.checks import whole_number
from jaxspline.support.compiling import compiled, sends_constants
from jaxspline.support.float64 import as_precision, in_float64
from jaxspline.terms.default_basis import Placement, bsplines_on, place_knots
from jaxspline.tuning.task import Problem, Task


@sends_constants
def regression_spline(
    x: ArrayLike,
    y: ArrayLike,
    basis: Basis | None = None,
    *,
    n_interior: int | None = None,
    df: int | None = None,
    weights: ArrayLike | None = None,
    degree: int | None = None,
    validation: object = 5,
    max_interior: int = 20,
    key: Array | None = None,
) -> Fit:
    """Ordinary or weighted least squares on a basis. A span without data is bridged smoothly.

    Give one of `basis`, `n_interior` and `df`, or none to choose the number of knots by
    cross-validation. `fit.selection` then holds the scores, and the knots are padded to
    `max_interior` with copies of the last.

    Args:
        x, y, basis, weights: as in `penalized_spline`.
        n_interior: B-splines with this many interior knots, at the quantiles of x.
        df: the same with this many coefficients, the intercept included.
        degree: of those B-splines; 3 by default.
        validation, key: as in `validation_loss`.
        max_interior: the most knots to try.

    >>> x = np.linspace(0, 1, 100)
    >>> fit = js.regression_spline(x, x**3, df=6)
    >>> round(float(fit.df)), round(float(fit(0.5)), 3)
    (6, 0.125)
    """
    sizes = {"basis": basis, "n_interior": n_interior, "df": df}
    given = [name for name, value in sizes.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"give one of basis, n_interior and df, found {' and '.join(given)}.")
    if basis is not None and degree is not None:
        raise ValueError("give basis or degree, not both: a basis has its own degree.")
    degree = whole_number(3 if degree is None else degree, "degree", most=MAX_DEGREE)
    observations = Observations.read(x, y, weights)
    penalty = Penalty.bridging(degree if basis is None else check_basis(basis).degree)
    if basis is None:
        if df is not None:
            n_interior = whole_number(df, "df", degree + 1, MAX_SIZE) - degree - 1
        name, asked = ("n_interior", n_interior) if given else ("max_interior", max_interior)
        count = whole_number(asked, name, most=MAX_SIZE - degree - 1) + 2

    def fit(observations: Observations, unpenalized: Smoothness, basis: Basis | None) -> Fit:
        if basis is not None:
            data = data_for(basis, observations, centring_for(basis, penalty))
            return fit_curves(OnBasis(data.precision, basis, penalty), data, unpenalized)
        origin, data = observations.with_own_origin()
        (knots,) = place_knots(data, [Placement(count if given else tuple(range(2, count + 1)))])
        basis = bsplines_on(origin, knots if given else knots[..., -1, :], degree)
        if given:
            return fit_curves(OnBasis(data.precision, basis, penalty), data, unpenalized)
        model = OnBasis(data.precision, basis, penalty)
        return in_float64(
            _choose_count,
            Task.of(model, observations, data, unpenalized, validation, key),
            knots,
        )

    dtype = observations.precision(None if basis is None else basis.offsets)
    whole = isinstance(validation, tuple | list)  # a validation set is not cut into parts
    least = LEAST_LENGTH if key is None else None  # random folds depend on the length
    found = fit_in_parts(
        fit, observations, Smoothness.read(0.0, None, dtype), basis, whole=whole, least=least
    )
    return as_given(found, observations.length, observations.on_host)


@compiled
def _choose_count(task: Task, candidates: Array) -> Fit:
    def one(problem: Problem, candidates: Array) -> Fit:
        def score(knots: Array) -> Array:
            return problem._replace(model=problem.model.with_knots((knots,))).at_given_lam().loss

        scores = lax.map(score, candidates)
        # Among scores that differ by rounding alone, the fewest knots win.
        rounding = (16 * noise_floor(task.data.precision) * problem.sample.units.y_scale) ** 2
        best = jnp.where(jnp.isnan(scores), jnp.inf, jnp.maximum(scores, rounding)).argmin()
        model = problem.model.with_knots((candidates[best],))
        fit = model.least_squares(problem.sample, problem.smoothness, problem.status)
        selection = Selection(scores, best.astype(scores.dtype))
        return fit._replace(selection=as_precision(selection, task.data.precision))

    return task.map(one, (candidates, candidates.shape[:-2]), share=True)
