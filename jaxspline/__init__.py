"""Differentiable splines in pure-functional JAX."""

import importlib
from types import ModuleType

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.knots import knots_from_logits, knots_to_logits, quantile_knots, uniform_knots
from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.periodic import PeriodicBasis
from jaxspline.bases.spline import Spline
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import TensorBasis
from jaxspline.bases.truncated import TruncatedPowerBasis
from jaxspline.bases.unpenalized import Categorical
from jaxspline.data.chunks import in_chunks
from jaxspline.data.padding import pad_curves, pad_table
from jaxspline.data.shift import Shift
from jaxspline.fitters.additive import additive_model, grid_spline, surface_spline
from jaxspline.fitters.additive_fit import AdditiveFit
from jaxspline.fitters.fit import Fit
from jaxspline.fitters.interpolating import interpolating_spline
from jaxspline.fitters.penalized import penalized_spline
from jaxspline.fitters.smoothing import smoothing_spline
from jaxspline.knots.free_knots import free_knot_spline
from jaxspline.likelihoods.losses import Asymmetric
from jaxspline.likelihoods.quantile import Quantile
from jaxspline.models.layers import SplineActivation, SplineLayer
from jaxspline.models.monotone import MonotoneSpline
from jaxspline.models.priors import CentredBasis, SmoothPrior
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.storage.files import load, save
from jaxspline.support.status import Status
from jaxspline.tuning.folds import Blocks, Folds
from jaxspline.tuning.loss import validation_loss
from jaxspline.tuning.regression import regression_spline
from jaxspline.tuning.results import History, Tuned
from jaxspline.tuning.tune import tune

__version__ = "0.3.0"
__all__ = [
    "AdditiveFit",
    "Asymmetric",
    "BSplineBasis",
    "Basis",
    "Blocks",
    "Categorical",
    "CentredBasis",
    "Fit",
    "Folds",
    "History",
    "MonotoneSpline",
    "NaturalBasis",
    "PeriodicBasis",
    "PiecewisePolynomial",
    "Quantile",
    "Shift",
    "SmoothPrior",
    "Spline",
    "SplineActivation",
    "SplineLayer",
    "Status",
    "Surface",
    "TensorBasis",
    "TruncatedPowerBasis",
    "Tuned",
    "additive_model",
    "free_knot_spline",
    "grid_spline",
    "in_chunks",
    "interpolating_spline",
    "knots_from_logits",
    "knots_to_logits",
    "load",
    "pad_curves",
    "pad_table",
    "penalized_spline",
    "quantile_knots",
    "regression_spline",
    "save",
    "smoothing_spline",
    "surface_spline",
    "tune",
    "uniform_knots",
    "validation_loss",
]


def __getattr__(name: str) -> ModuleType:
    """`js.plot` and `js.sklearn` need extras, so they are imported on first use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
