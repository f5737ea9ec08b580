"""Ways to break the package on purpose: `pytest --fault=NAME` must fail.

Each fault wraps public names only, so it outlives changes to the code behind them.
"""

import functools

import jax
import numpy as np

import jaxspline as js

CURVES = [(kind, "__call__") for kind in (js.Spline, js.PiecewisePolynomial, js.Surface)]
PARTS = [(kind, "__call__") for kind in (js.SplineLayer, js.SplineActivation, js.MonotoneSpline)]
ERRORS = [(js.Fit, "se")]
FITTERS = [
    (js, name)
    for name in (
        "smoothing_spline",
        "penalized_spline",
        "regression_spline",
        "free_knot_spline",
        "additive_model",
        "grid_spline",
    )
]


def of_result(change):
    return lambda call, *args, **options: jax.tree.map(change, call(*args, **options))


def of_option(name, change):
    def broken(call, *args, **options):
        if options.get(name) is not None and not isinstance(options[name], str):
            options[name] = change(options[name])
        return call(*args, **options)

    return broken


def without(*names):
    def broken(call, *args, **options):
        return call(*args, **{key: value for key, value in options.items() if key not in names})

    return broken


def of_y(change):
    def broken(call, *args, **options):
        if len(args) > 1 and type(args[1]) is np.ndarray and args[1].dtype.kind == "f":
            args = (args[0], change(args[1]), *args[2:])
        return call(*args, **options)

    return broken


def times(factor):
    return lambda value: value * factor if hasattr(value, "dtype") else np.multiply(value, factor)


FAULTS = {
    "nan": (CURVES + ERRORS + PARTS, of_result(times(np.nan))),
    "zero": (CURVES + ERRORS + PARTS, of_result(times(0))),
    "biased-curves": (CURVES, of_result(times(1.001))),
    "biased-layers": (PARTS, of_result(times(1.001))),
    "wide-errors": (ERRORS, of_result(times(1.01))),
    "no-gradient": (CURVES + PARTS, of_result(jax.lax.stop_gradient)),
    "heavy-leverage": ([(js.Fit, "leverage")], of_result(times(1.01))),
    "one-level": ([(js.Fit, "interval")], lambda call, fit, x, *_, **__: call(fit, x)),
    "no-link": ([(js.Fit, "mean")], lambda call, fit, x: fit(x)),
    "squared-weights": (FITTERS, of_option("weights", lambda weights: weights**2)),
    "larger-lam": (FITTERS, of_option("lam", times(1.05))),
    "no-exposure": (FITTERS, without("offset", "trials")),
    "no-loss": (FITTERS, without("loss")),
    "no-shape": (FITTERS, without("shape")),
    "missing-as-zero": (FITTERS, of_y(lambda y: np.where(np.isnan(y), 0, y))),
    "rounded-y": (FITTERS, of_y(lambda y: y.astype(np.float32).astype(y.dtype))),
}


def inject(name, patch, calls):
    """Apply a fault with a `MonkeyPatch`. Each call of a broken function is added to `calls`."""
    targets, broken = FAULTS[name]

    def wrap(original):
        @functools.wraps(original)
        def wrapper(*args, **options):
            calls.append(original)
            return broken(original, *args, **options)

        return wrapper

    for owner, attribute in targets:
        patch.setattr(owner, attribute, wrap(getattr(owner, attribute)))
