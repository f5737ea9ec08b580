"""From the records of format 1 to those of format 2. Neither changes, so this uses no class.

Format 1 named each record after a class of release 0.2.0, and stored that class's fields.
"""

import itertools
import json

import numpy as np

from jaxspline.storage.nodes import Record
from jaxspline.support.types import Stored

_KNOTS, _COEF, _ROOT = {"offsets": "knots"}, {"working": "coef"}, {"covariance_root": "root"}
_FIT = {
    "spline": "curve",
    "count": "n",
    "code": "status",
    "posterior": "band",
    "weight_scale": "weight_unit",
}
# For each kind, its name in format 2 and the fields that have another name there.
_RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    "Origin": ("origin", {}),
    "Shift": ("shift", {}),
    "BSplineBasis": ("bspline_basis", _KNOTS),
    "NaturalBasis": ("natural_basis", _KNOTS),
    "PeriodicBasis": ("periodic_basis", _KNOTS),
    "TruncatedPowerBasis": ("truncated_power_basis", _KNOTS),
    "Line": ("line", _KNOTS),
    "Categorical": ("factor", _KNOTS),
    "TensorBasis": ("tensor_basis", {}),
    "AdditiveBasis": ("additive_basis", {}),
    "Spline": ("spline", _COEF),
    "Surface": ("surface", _COEF),
    "PiecewisePolynomial": ("piecewise_polynomial", {}),
    "Fit": ("fit", _FIT),
    "AdditiveFit": ("additive_fit", _FIT),
    "CoefficientPosterior": ("covariance", _ROOT | {"limit": "ceiling"}),
    "TermPosterior": ("term_covariance", _ROOT),
    "ChainPosterior": ("smoothing_band", {}),
    "RefitPosterior": ("penalized_band", {}),
    "Selection": ("knot_scores", {"best": "n_interior"}),
    "KnotChoice": ("knot_choice", {"count": "n_interior"}),
    "Tuned": ("tuned", {}),
    "History": ("history", _KNOTS),
    "SplineLayer": ("layer", {}),
    "SplineActivation": ("activation", {}),
    "MonotoneSpline": ("monotone_spline", {}),
    "CentredBasis": ("centred_basis", {"columns": "coef"}),
    "SmoothPrior": ("smooth_prior", {}),
}
# These only ever stood inside another record, which takes over their fields.
_ABSORBED = ("Pieces", "Frame", "OnBasis", "Penalty")


def migrate(record: Record) -> Record:
    """One record in format 2, given that those within it already are."""
    if record.kind in _ABSORBED:
        return record
    kind, names = _RENAMED[record.kind]
    fields = {names.get(name, name): value for name, value in record.fields.items()}
    match kind:
        case "periodic_basis" | "truncated_power_basis":
            del fields["extrapolate"]
        case "natural_basis" | "line":
            del fields["extrapolate"], fields["degree"]
        case "factor":
            fields = {"knots": fields["knots"], "origin": fields["origin"], "labels": None}
        case "tensor_basis" | "additive_basis":
            axes = iter(fields.pop("axes"))
            fields["terms"] = [tuple(itertools.islice(axes, own)) for own in fields.pop("groups")]
        case "piecewise_polynomial":
            fields |= fields.pop("pieces").fields
            frame = fields.pop("frame").fields
            fields |= {"centres": frame["anchor"], "scales": frame["scale"]}
        case "fit" | "additive_fit":
            fields["widening"] = None
        case "smoothing_band":
            del fields["log_balance"]  # it follows from the knots and the weights
        case "penalized_band":  # its basis was a copy of the curve's
            penalty = fields.pop("method").fields["penalty"].fields
            fields |= {"penalty": penalty["kind"], "order": penalty["order"]}
        case "layer" | "activation" | "monotone_spline":
            fields["basis"] = _basis_from_text(fields.pop("grid"))
    return Record(kind, fields)


def _basis_from_text(text: str) -> Record:
    name, degree, extrapolate, dated, origin, knots = json.loads(text)
    high = np.asarray(origin, np.float64)
    zero = np.zeros_like(high)
    error = zero if extrapolate == "periodic" else None
    fields: dict[str, Stored] = {
        "offsets": np.asarray(knots, np.float64),
        "origin": Record(
            "origin", {"high": high, "low": zero, "dated": dated, "period_error": error}
        ),
        "degree": degree,
        "extrapolate": extrapolate,
    }
    return migrate(Record(name, fields))
