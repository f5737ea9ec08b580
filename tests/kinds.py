"""One fit of each kind, for the rules that all of them keep."""

from typing import NamedTuple

import numpy as np

import jaxspline as js

RANDOM = np.random.default_rng(0)
X = np.float32(RANDOM.permutation(240) / 239)
WAVE = np.sin(6 * X)
Y = np.float32(WAVE + 0.1 * RANDOM.normal(size=240))
COUNTS = np.float32(RANDOM.poisson(100 * np.exp(WAVE)))
SUCCESSES = np.float32(RANDOM.binomial(400, 1 / (1 + np.exp(-WAVE))))
PAIRS = np.float32(np.c_[X, RANDOM.random(240)])
AXES = np.float32(np.arange(20) / 19), np.float32(np.arange(12) / 11)
IMAGE = np.float32(np.sin(6 * AXES[0])[:, None] + 0.1 * RANDOM.normal(size=(20, 12)))
BASIS = js.BSplineBasis(js.uniform_knots(0, 1, 8))
AT = np.float32(np.linspace(0.1, 0.9, 9))


class Kind(NamedTuple):
    fit: object
    x: object = X
    y: object = Y
    # The fit is within this of sin(6 x), or of that plus `offset`.
    error: float = 0.08
    offset: float = 0.0

    @property
    def at(self):
        return AT if self.x is X else np.c_[AT, AT]

    def miss(self, values):
        return abs(np.asarray(values) - np.sin(6 * AT) - self.offset).max()


def fitter(function, *arguments, **options):
    return lambda x, y: function(x, y, *arguments, **options)


KINDS = {
    "smoothing": Kind(js.smoothing_spline),
    "penalized": Kind(js.penalized_spline),
    "batch": Kind(js.smoothing_spline, y=np.tile(Y, (600, 1))),
    "unpenalized smoothing": Kind(fitter(js.smoothing_spline, lam=0), y=WAVE, error=1e-4),
    "interpolating": Kind(js.interpolating_spline, y=WAVE, error=1e-4),
    "regression": Kind(fitter(js.regression_spline, max_interior=4)),
    "free knots": Kind(fitter(js.free_knot_spline, n_interior=2)),
    "tuned": Kind(lambda x, y: js.tune(x, y, BASIS, learn="lam", steps=5).fit),
    "robust": Kind(fitter(js.smoothing_spline, loss="robust")),
    "quantile": Kind(fitter(js.smoothing_spline, loss=js.Quantile(0.75)), offset=0.067),
    "baseline": Kind(fitter(js.penalized_spline, BASIS, lam=1e-4, loss=js.Asymmetric(0.5))),
    "poisson": Kind(fitter(js.smoothing_spline, family="poisson", offset=np.log(100)), y=COUNTS),
    "binomial": Kind(
        fitter(js.penalized_spline, BASIS, family="binomial", trials=400), y=SUCCESSES
    ),
    "shape": Kind(fitter(js.penalized_spline, BASIS, shape="nonnegative"), y=Y + 1, offset=1),
    "additive": Kind(fitter(js.additive_model, [None, "linear"]), PAIRS),
    "grid": Kind(js.grid_spline, AXES, IMAGE),
}


def results(name):
    """What a plain call gives, as NumPy arrays."""
    kind = KINDS[name]
    fit = kind.fit(kind.x, kind.y)
    bands = isinstance(fit, js.Fit) and name != "unpenalized smoothing"
    return [
        np.asarray(part) for part in (fit(kind.at), *([fit.se(kind.at), fit.df] if bands else []))
    ]
