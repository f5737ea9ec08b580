"""Differentiable splines in pure-functional JAX."""

from jaxspline.bases.basis import Basis
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.knots import knots_from_logits, knots_to_logits, quantile_knots, uniform_knots
from jaxspline.bases.spline import Spline
from jaxspline.fitting.fit import Fit
from jaxspline.fitting.penalized import penalized_spline
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.support.status import Status
from jaxspline.tuning.loss import validation_loss
from jaxspline.tuning.tune import History, Tuned, tune
from jaxspline.fitting.smoothing import smoothing_spline
