"""Why a curve failed, as data that passes through `jit` and `vmap`."""

import enum

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """The values of `fit.status`. `Status(int(fit.status)).message` says what to do."""

    OK = 0
    NO_DATA = 1
    INFINITE_DATA = 2
    NEGATIVE_WEIGHT = 3
    BAD_LAM = 4
    BAD_DF = 5
    BAD_KNOTS = 6
    REPEATED_KNOTS = 7
    OUTSIDE_KNOTS = 8
    NOT_FINITE = 9
    NO_VALIDATION_DATA = 10
    BAD_LOSS = 11
    CONFLICTING_DATA = 12
    NOT_PERIODIC = 13
    BAD_SLOPES = 14
    LOSS_WITHOUT_DIGITS = 15
    TOO_FEW_X = 16
    NOT_CONVERGED = 17
    BAD_COUNTS = 18
    NO_EVENTS = 19
    BAD_LEVEL = 20
    KNOTS_FORBID_SHAPE = 21
    UNKNOWN_CATEGORY = 22
    SWINGS_TOO_WIDE = 23
    BAD_DISPERSION = 24
    BASIS_TOO_SMALL = 25
    FOLD_HAS_ALL_EVENTS = 26

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "the fit succeeded.",
    Status.NO_DATA: (
        "there is no data: no row has an x, a y and a positive weight. NaN, masked entries and "
        "zero weights all mark a row as absent."
    ),
    Status.INFINITE_DATA: (
        "x, y or weights holds an infinite value, or one too large for the precision in use. "
        "Mark a row that should be ignored with NaN."
    ),
    Status.NEGATIVE_WEIGHT: "weights holds a negative value. Use zero to leave a row out.",
    Status.BAD_LAM: "lam is negative or NaN. Give a number from 0 to inf, or a criterion's name.",
    Status.BAD_DF: (
        "df is out of reach. It must lie between the size of the penalty's null space (2 for a "
        "line) and the number of coefficients that the distinct x can determine."
    ),
    Status.BAD_KNOTS: (
        "knots must be finite and nondecreasing, and the last must be greater than the first. "
        "Sort them and drop any NaN. A natural basis cannot repeat an end knot."
    ),
    Status.REPEATED_KNOTS: (
        "a knot is repeated more than degree - order + 1 times, so the derivative to be penalized "
        'does not exist there. Use penalty="difference" or a lower order.'
    ),
    Status.OUTSIDE_KNOTS: (
        'x has values outside the knots, where a basis with extrapolate="nan" is undefined. '
        "Widen the knots or choose another extrapolation."
    ),
    Status.NOT_FINITE: (
        "the computation overflowed. Rescale the data, narrow the range of the weights or use "
        "float64."
    ),
    Status.NO_VALIDATION_DATA: (
        "there is nothing to validate on: no usable row is held out, or all rows are in one fold, "
        "or so are all the rows of each level of a factor."
    ),
    Status.CONFLICTING_DATA: (
        "y has different values at one x (or at x too close for the precision in use to tell "
        "apart), so no curve passes through them all. js.smoothing_spline(x, y, lam=0) passes "
        "through their mean."
    ),
    Status.NOT_PERIODIC: (
        'bc="periodic" needs the same y at the least and the greatest x. Append the first point '
        "again, one period later."
    ),
    Status.LOSS_WITHOUT_DIGITS: (
        "y lies on an offset so large that score would see little but rounding error. Subtract "
        "the offset from y, or use float64."
    ),
    Status.TOO_FEW_X: "x has fewer distinct values than the penalty leaves functions free.",
    Status.NOT_CONVERGED: (
        "the fit did not converge. Try another lam. With a family the usual cause is "
        "separation: the curve can part the zeros from the rest, and so grows without bound."
    ),
    Status.BAD_COUNTS: (
        'y is out of range. With a family it must not be negative, and with family="binomial" '
        "it must lie from 0 to trials, which is 1 by default."
    ),
    Status.NO_EVENTS: (
        "all counts are zero, or all trials have the same outcome, so the curve is infinite. "
        "If failures are merely very rare, count them in place of the successes."
    ),
    Status.BAD_LEVEL: "the q of js.Quantile or the p of js.Asymmetric is not between 0 and 1.",
    Status.KNOTS_FORBID_SHAPE: (
        "shape needs knots whose ends are not repeated, with no knot repeated more than "
        "degree + 1 times, or degree times for a convex or concave curve."
    ),
    Status.UNKNOWN_CATEGORY: "a categorical column of X holds a value that is not a level.",
    Status.SWINGS_TOO_WIDE: (
        "the curve swings so far between clusters of x that rounding swamps its values at the "
        "data. Use a penalty, fewer functions or float64."
    ),
    Status.BAD_DISPERSION: "dispersion must be positive and finite, or None to estimate it.",
    Status.BASIS_TOO_SMALL: (
        "the data have detail that the default basis is too small for, and it cannot grow under "
        "jit or vmap, or past its limit. Give a basis with more knots, such as "
        "js.BSplineBasis(js.quantile_knots(x, 200)), or for one column use js.smoothing_spline. "
        "If the detail is only correlated noise, give lam."
    ),
    Status.FOLD_HAS_ALL_EVENTS: (
        "one fold holds all the events, or all the failures, so the fit without it is infinite. "
        "Give js.Folds that spread them out, or let a fitter choose lam."
    ),
    Status.BAD_SLOPES: "slopes must be finite.",
    Status.BAD_LOSS: (
        "the held-out loss, or objective, was not finite. A score must be defined for every "
        "prediction, negative ones included, and the other points must determine each one."
    ),
}


def first_fault(*checks: tuple[Array | bool, Status | Array]) -> Array:
    """The status of the first `(failed, status)` pair that failed, or OK."""
    status = jnp.int32(Status.OK)
    for failed, fault in reversed(checks):
        status = jnp.where(failed, jnp.asarray(fault, jnp.int32), status)
    return status
