"""On awkward data each fitter is right, raises a clear error or gives a status."""

import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import close


def awkward(seed):
    """Rows on a unit scale, with ties, holes and absent ones, and the units to give them in."""
    random = np.random.default_rng(seed)
    n = random.choice([1, 2, 3, 4, 6, 12, 40, 90])
    x = random.integers(0, random.choice([2, 5, 1024]), n) / 1024
    x += random.choice([0, 8]) * (x > np.median(x))
    x = (x - x.min()) / (np.ptp(x) or 1)
    y = np.sin(3 * x) + random.choice([0, 0.01, 1]) * random.normal(size=n)
    y[random.random(n) < random.choice([0, 0, 0.3])] = np.nan
    weights = random.choice([1, 1, 100]) ** random.uniform(-1, 1, n)
    return x, y, weights, 10.0 ** (random.integers(-1, 2, 3) * [12, 15, 12])


def counts(y):
    return np.round(abs(y) * 3)


def separated(x, counts):
    """Whether all events lie at one end of x. The likelihood then rises for ever with the slope."""
    events = np.unique(x[counts > 0])
    return np.ptp(x) > 0 and len(events) == 1 and events[0] in (x.min(), x.max())


FITTERS = {
    "smoothing": lambda x, y, w: js.smoothing_spline(x, y, weights=w),
    "penalized": lambda x, y, w: js.penalized_spline(x, y, weights=w),
    "regression": lambda x, y, w: js.regression_spline(x, y, n_interior=1, weights=w),
    "free knots": lambda x, y, w: js.free_knot_spline(x, y, n_interior=1, degree=1, weights=w),
    "increasing": lambda x, y, w: js.penalized_spline(x, y, weights=w, shape="increasing"),
    "additive": lambda x, y, w: js.additive_model(np.c_[x, x, x[::-1]], y, weights=w),
    "robust": lambda x, y, w: js.smoothing_spline(x, y, weights=w, loss="robust"),
    "quantile": lambda x, y, w: js.smoothing_spline(x, y, weights=w, loss=js.Quantile(0.75)),
    "poisson": lambda x, y, w: js.smoothing_spline(x, y, weights=w, family="poisson"),
}


@pytest.mark.parametrize("name", FITTERS)
def test_the_fitted_values_satisfy_the_conditions_for_a_minimum(name):
    for seed in [*range(100), 367, 607]:  # the last two swing
        check(name, seed)


def check(name, seed):
    x, y, weights, (x_unit, y_unit, weight_unit) = awkward(seed)
    if name == "poisson":
        y, y_unit, weight_unit = counts(y), 1, 1
    arguments, used = (x_unit * x, y_unit * y, weight_unit * weights), ~np.isnan(y)
    if not used.any() or (name == "poisson" and not y[used].any()):
        with pytest.raises(ValueError, match=r"no data|all counts are zero"):
            FITTERS[name](*arguments)
        return
    # On a device, so that a fit without a minimum comes back with its status.
    fit = FITTERS[name](arguments[0], jax.numpy.asarray(arguments[1]), arguments[2])
    at = arguments[0] if name != "additive" else x_unit * np.c_[x, x, x[::-1]]
    values = np.asarray(fit.mean(at), float)[used] / y_unit
    x, y, weights = x[used], y[used], weights[used]
    if not fit.ok:
        assert np.isnan(values).all()
        swings = name == "regression" and fit.status == js.Status.SWINGS_TOO_WIDE
        diverges = name == "poisson" and fit.status == js.Status.NOT_CONVERGED
        assert swings or (diverges and separated(x, y))
        return
    assert fit.n == used.sum()
    assert np.isfinite(values).all()
    assert 1 - 1e-3 < fit.df < used.sum() + 1e-2
    residual, size = y - values, abs(y).max() + 1e-9
    if name in ("regression", "free knots"):  # between far clusters the exact curve swings wide
        size += 1e-3 * abs(np.asarray(fit.spline.coef, float)).max() / y_unit
    if name == "quantile":
        slack = 1e-3 * weights.sum()
        assert weights @ (residual < -3e-3 * size) <= 0.75 * weights.sum() + slack
        assert weights @ (residual > 3e-3 * size) <= 0.25 * weights.sum() + slack
        return
    if name == "robust":
        weights = np.asarray(fit.weights, float)[used]
    if name == "increasing":
        assert np.diff(values[x.argsort()]).min(initial=0) > -1e-5 * size
    # Constants, and lines if they are allowed, cost nothing.
    lines = np.c_[x**0, x * (name != "increasing")]
    close(weights * residual @ lines / weights.sum(), [0, 0], 1e-3, size)
    assert name == "poisson" or weights @ residual**2 <= 1.001 * weights @ y**2 + 1e-12
