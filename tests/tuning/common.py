"""The data and the two kinds of model that the tests of tuning share."""

import pytest

import jaxspline as js
from tests.helpers import KNOTS, sample

X, Y, W = sample()
HELD_OUT = sample(40, seed=1)[:2]
both = pytest.mark.parametrize("knots", [KNOTS, None], ids=["basis", "smoother"])


def basis_on(knots):
    return None if knots is None else js.BSplineBasis(knots)


def fit_on(knots, x, y, **options):
    if knots is None:
        return js.smoothing_spline(x, y, **options)
    return js.penalized_spline(x, y, basis_on(knots), **options)
