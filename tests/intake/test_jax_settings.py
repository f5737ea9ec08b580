"""JAX's checks stay quiet on clean data, and its transformations find what they need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspline as js
from jaxspline.support import exporting
from jaxspline.support.compiling import aligned_empty
from tests.helpers import close
from tests.kinds import AT, BASIS, KINDS, X, Y


def use(fit, at):
    """Every query, and every statistic that any fit has."""
    results = [fit(at)]
    if isinstance(fit, js.Fit):
        results += [fit.mean(at), fit.leverage(at), fit.df, fit.lam, fit.n, fit.status, fit.ok]
    if isinstance(fit, js.AdditiveFit):
        results += [fit.intercept, *(term.df for term in fit.terms)]
    return results


@pytest.mark.parametrize("name", KINDS)
def test_debug_nans_and_the_transfer_guard_stay_quiet(name):
    kind = KINDS[name]
    with jax.debug_nans(True):
        expected = use(kind.fit(kind.x, kind.y), kind.at)
    x, y, at = jax.device_put((kind.x, kind.y, kind.at))
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        fit = kind.fit(x, y)
        actual = use(fit, at)
        if name not in ("interpolating", "unpenalized smoothing"):
            low, high = fit.interval(at)
            assert (low < high).all()
            assert np.all(np.asarray(fit.sigma) > 0)
            assert fit.weights is None or np.all(np.asarray(fit.weights) >= 0)
    assert kind.miss(actual[0]) < kind.error
    close(actual[0], expected[0], 1e-3)


KEY, RAMP = jax.random.key(0), np.float32(np.arange(12))
CALLS = {
    "design": lambda x: BASIS(x),
    "sparse design": lambda x: BASIS.local(x)[1],
    "penalty": lambda x: js.BSplineBasis(js.quantile_knots(x, 3)).penalty(),
    "even knots": lambda x: js.uniform_knots(x.min(), x.max(), 3),
    "logits": lambda x: js.knots_to_logits(js.knots_from_logits(x, 0, 1)),
    "bounded basis": lambda x: js.Spline(js.BSplineBasis([0, 1], extrapolate="nan"), RAMP[:4])(x),
    "periodic": lambda x: js.Spline(js.PeriodicBasis(BASIS.knots), x)(x),
    "integral": lambda x: js.Spline(BASIS, RAMP).derivative().antiderivative().integrate(0, x),
    "roots": lambda x: js.Spline(BASIS, RAMP).solve(x, size=1),
    "coefficients": lambda x: js.Spline(js.NaturalBasis(x), x).project(BASIS).coef,
    "surface": lambda x: js.Surface(js.TensorBasis(js.NaturalBasis(x)), x)(x.reshape(9, 1)),
    "one of a batch": lambda x: js.Spline(BASIS, np.stack([RAMP, -RAMP]))[1](x),
    "one of many fits": lambda x: js.smoothing_spline(x, x * x, lam=[1, 2])[1](x),
    "validation loss": lambda x: js.validation_loss(x, x * x, lam=1.0, validation=(x, x)),
    "layer": lambda x: js.SplineLayer(BASIS, 9, 2, key=KEY, learn_knots=True)(x),
    "activation": lambda x: js.SplineActivation(BASIS, 9)(x),
    "monotone": lambda x: js.MonotoneSpline(BASIS).inverse(x),
    "prior": lambda x: js.SmoothPrior(BASIS, x)(x)[1],
    "prior's lam": lambda x: js.SmoothPrior(BASIS, x).lam(x, 2),
    "centred curve": lambda x: js.CentredBasis(BASIS, x).spline(RAMP[1:])(x),
    "repeated knots": lambda x: js.BSplineBasis(x, continuity=0).knots,
    "truncated powers": lambda x: js.Spline(js.TruncatedPowerBasis(x, 1), x).coef,
    "tensor penalty": lambda x: js.TensorBasis(BASIS, js.NaturalBasis(x)).penalties()[1],
    "surface's coef": lambda x: js.Surface(js.TensorBasis(js.NaturalBasis(x)), x).coef,
    "new grid": lambda x: js.SplineActivation(BASIS, 1).adapt(x.reshape(9, 1)).refine().roughness(),
    "random folds": lambda x: js.validation_loss(x, x * x, lam=1.0, key=KEY),
}


@pytest.mark.parametrize("name", CALLS)
def test_they_stay_quiet_for_bases_curves_and_layers(name):
    x = jax.device_put(AT)
    with jax.debug_nans(True), jax.transfer_guard("disallow"):
        actual = CALLS[name](x)
    with jax.debug_nans(True):
        close(actual, CALLS[name](AT), 1e-3)


@pytest.mark.parametrize("name", ["smoothing", "penalized", "interpolating", "robust", "additive"])
def test_debug_nans_stays_quiet_for_gradients(name):
    kind = KINDS[name]
    with jax.debug_nans(True):
        pull = jax.grad(lambda y: kind.fit(kind.x, y)(kind.at).mean())(kind.y)
    close(pull.sum(), 1, 1e-3)  # adding one to all y adds one to the curve


def test_rows_without_weight_or_trials_do_not_trip_debug_nans():
    trials = jnp.asarray(np.where(X < 0.1, 0, 400), np.float32)
    y = KINDS["binomial"].y * (X >= 0.1)
    with jax.debug_nans(True):
        fit = js.penalized_spline(X, y, BASIS, family="binomial", trials=trials)
    assert (np.isnan(fit.weights) == (X < 0.1)).all()


def test_statistics_are_constants_to_a_later_trace():
    fit = js.smoothing_spline(X, np.where(X < 0.1, np.nan, Y), loss=js.Quantile(0.5))
    sigma, gcv, absent = jax.jit(
        lambda: (float(fit.sigma), float(fit.gcv), np.isnan(fit.weights).sum())
    )()
    assert (0.1 < sigma < 0.2, np.isnan(gcv), absent) == (True, True, 24)


def test_no_two_of_our_types_share_a_name_in_exports():
    assert (
        max(n for name, n in exporting._definitions.items() if name.startswith("jaxspline.")) == 1
    )


def test_a_subclass_can_be_defined_again():
    def define():
        class Quadratic(js.BSplineBasis):
            def middle(self):
                return self(0.5)

        return Quadratic([0, 1], 2)

    for basis in (define(), define()):
        exported = jax.export.export(jax.jit(lambda basis: basis.middle()))(basis)
        close(jax.export.deserialize(exported.serialize()).call(basis), [0.25, 0.5, 0.25], 1e-6)


@pytest.mark.parametrize("on_device", ["x", "y", "nothing"])
def test_buffers_may_be_refilled_as_soon_as_a_call_returns(on_device):
    def aligned(values):
        """JAX reads such an array in place."""
        room = aligned_empty(values.shape, values.dtype)
        room[:] = values
        return room

    x = np.linspace(0, 1, 250_000, dtype=np.float32)
    given = {"x": x, "y": np.sin(6 * x), "weights": 1 + x, "lam": np.float32([1]), "at": x}

    def run(x, y, weights, lam, at):
        return js.smoothing_spline(x, y, weights=weights, lam=lam)(at)

    expected = np.asarray(run(**given))
    for _ in range(3):
        buffers = {name: aligned(values) for name, values in given.items() if name != on_device}
        actual = run(**({name: jnp.array(values) for name, values in given.items()} | buffers))
        for buffer in buffers.values():
            buffer[:] = 7
        close(actual, expected, 1e-5)


def test_a_buffer_may_be_refilled_before_the_backward_pass():
    weights, level = 1 + X, np.float32([0.5])
    loss = js.Asymmetric(level)

    def value(y):
        return js.smoothing_spline(X, y, weights=weights, lam=1e-3)(0.5)

    expected, pull_back = np.asarray(jax.grad(value)(Y)), jax.vjp(value, Y)[1]
    weights[::2], level[0] = 50, 0.9
    close(pull_back(np.float32(1))[0], expected, 1e-6)
    assert loss.level[0] == 0.5
