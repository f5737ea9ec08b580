"""What each kind of object stores, and how it is made from that again.

The kinds and the names of their fields are the format, and docs/format.md lists them. The classes
are not: when one changes, only its conversion here does.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxspline.bases.basis import MAX_DEGREE, Basis
from jaxspline.bases.bspline import EXTRAPOLATIONS, BSplineBasis
from jaxspline.bases.lookups import by_term
from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.periodic import PeriodicBasis
from jaxspline.bases.spline import Spline
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import AdditiveBasis, TensorBasis
from jaxspline.bases.truncated import TruncatedPowerBasis
from jaxspline.bases.unpenalized import Categorical, Line
from jaxspline.data.origin import Origin
from jaxspline.data.shift import Shift
from jaxspline.fitters.additive_fit import AdditiveFit, TermPosterior
from jaxspline.fitters.baselines import RefitPosterior
from jaxspline.fitters.fit import Fit, Selection
from jaxspline.fitters.on_basis import CoefficientPosterior
from jaxspline.fitters.smoothing import ChainPosterior
from jaxspline.fitters.statistics import Statistics
from jaxspline.knots.free_knots import KnotChoice
from jaxspline.likelihoods.families import FAMILIES
from jaxspline.models import grid
from jaxspline.models.layers import SplineActivation, SplineLayer
from jaxspline.models.monotone import MonotoneSpline
from jaxspline.models.priors import CentredBasis, SmoothPrior
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.polynomial.pieces import Pieces
from jaxspline.polynomial.spans import Frame
from jaxspline.selection.widening import Widening
from jaxspline.storage.nodes import Record, Refusal, map_records, unrounded
from jaxspline.support.checks import one_of, whole_number
from jaxspline.support.pytree import Pytree
from jaxspline.support.types import EitherArray, PyTree, Stored
from jaxspline.tuning.results import History, Tuned

Fields = dict[str, Stored]


class Kind(NamedTuple):
    """The class that holds a kind of record today, and the conversions between them."""

    holder: type
    # Each stored field, and the attribute that shows it.
    attributes: dict[str, str]
    # From those attributes to the class's own fields, where they differ or need a check.
    restore: Callable[..., Fields] = dict
    # Each stored field that no attribute shows, and how it is found.
    derived: Mapping[str, Callable[[PyTree], object]] = {}

    @property
    def fields(self) -> list[str]:
        return [*self.attributes, *self.derived]


def describe(value: object) -> Record:
    """The record of one object. Any objects within it are left as they are."""
    for name, kind in KINDS.items():
        if type(value) is kind.holder:
            shown = {field: getattr(value, own) for field, own in kind.attributes.items()}
            return Record(
                name, shown | {field: find(value) for field, find in kind.derived.items()}
            )
    raise TypeError(
        f"js.save cannot hold a {type(value).__name__}. It takes bases, curves, fits, layers, "
        "arrays, numbers and text, and lists, tuples and dicts of them."
    )


def rebuild(contents: Stored) -> Stored:
    """With an object for each record."""

    def whole(record: Record) -> object:
        return jax.tree.map(unrounded, map_records(_build, record))

    return map_records(whole, contents, inner=False)


def _build(record: Record) -> object:
    kind = KINDS[record.kind]
    if set(record.fields) != set(kind.fields):
        raise ValueError(f"a {record.kind} has the fields {kind.fields}")
    fields = {kind.attributes.get(name, name): value for name, value in record.fields.items()}
    make = kind.holder._assemble if issubclass(kind.holder, Pytree) else kind.holder
    return make(**kind.restore(**fields))


def _fields(*same: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in same} | renamed


def _basis(holder: type[Basis], *stored: str, **fixed: object) -> Kind:
    """A kind of basis stores only the options that are not the same for all of that kind."""

    def restore(**fields: Stored) -> Fields:
        if "degree" in stored:
            whole_number(fields["degree"], "degree", most=MAX_DEGREE)
        if "extrapolate" in stored:
            one_of(fields["extrapolate"], "extrapolate", EXTRAPOLATIONS)
        return fields | fixed

    return Kind(holder, _fields("origin", *stored, knots="offsets"), restore)


def _terms(holder: type[AdditiveBasis]) -> Kind:
    def restore(names: tuple[str, ...] | None, terms: list[tuple[Basis, ...]]) -> Fields:
        return {"names": names, "axes": sum(terms, ()), "groups": tuple(map(len, terms))}

    return Kind(
        holder, _fields("names"), restore, {"terms": lambda own: by_term(own.groups, own.axes)}
    )


def _polynomials() -> Kind:
    def restore(
        knots: EitherArray,
        centres: EitherArray,
        scales: EitherArray,
        coef: EitherArray,
        drift: EitherArray,
        **rest: Stored,
    ) -> Fields:
        return {"pieces": Pieces(knots, Frame(centres, scales), coef, drift), **rest}

    derived = {name: attrgetter(f"pieces.{name}") for name in ("knots", "coef", "drift")}
    derived["centres"] = attrgetter("pieces.frame.anchor")
    derived["scales"] = attrgetter("pieces.frame.scale")
    return Kind(PiecewisePolynomial, _fields("origin", "level"), restore, derived)


def _fit(holder: type[Fit]) -> Kind:
    def restore(
        sigma: Array, gcv: Array, reml: Array, weights: Array | None, family: str, **rest: Stored
    ) -> Fields:
        statistics = Statistics.of(sigma=sigma, gcv=gcv, reml=reml, weights=weights)
        if family not in FAMILIES:
            raise Refusal(f"holds a fit of the family {family!r}, which this jaxspline lacks.")
        return {"statistics": statistics, "family": family, **rest}

    shown = _fields(
        "family", "log_lam", "df", "sigma", "gcv", "reml", "weights", "selection", "widening"
    )
    own = _fields(curve="spline", n="count", status="code", band="posterior")
    return Kind(holder, shown | own | {"weight_unit": "weight_scale"}, restore)


def _penalized_band(penalty: str, order: int, **rest: Stored) -> Fields:
    penalty, order = Penalty.checked(penalty, order, None)
    return {"penalty": penalty, "order": order, **rest}


def _on_fixed_knots(holder: type, *fields: str) -> Kind:
    """A part of a model, whose basis is no leaf and so has every digit in any precision."""

    def restore(basis: Basis, **rest: Stored) -> Fields:
        return {"grid": grid.freeze(basis, *basis.batch_shape or (1,)), **rest}

    def basis(part: PyTree) -> Basis:
        return grid.thaw(part.grid, np.dtype(np.float64))

    return Kind(holder, _fields(*fields), restore, {"basis": basis})


KINDS = {
    "origin": Kind(Origin, _fields("high", "low", "dated", "period_error")),
    "shift": Kind(Shift, _fields("high", "low", "dated")),
    # Bases.
    "bspline_basis": _basis(BSplineBasis, "degree", "extrapolate"),
    "natural_basis": _basis(NaturalBasis, degree=3, extrapolate="linear"),
    "periodic_basis": _basis(PeriodicBasis, "degree", extrapolate="periodic"),
    "truncated_power_basis": _basis(TruncatedPowerBasis, "degree", extrapolate="polynomial"),
    "line": _basis(Line, degree=1, extrapolate="linear"),
    "factor": _basis(Categorical, "labels", degree=0, extrapolate="nan"),
    "tensor_basis": _terms(TensorBasis),
    "additive_basis": _terms(AdditiveBasis),
    # Curves.
    "spline": Kind(Spline, _fields("basis", "level", coef="working")),
    "surface": Kind(Surface, _fields("basis", "level", coef="working")),
    "piecewise_polynomial": _polynomials(),
    # Fits, and what their bands are computed from.
    "fit": _fit(Fit),
    "additive_fit": _fit(AdditiveFit),
    "covariance": Kind(CoefficientPosterior, _fields(root="covariance_root", ceiling="limit")),
    "term_covariance": Kind(TermPosterior, _fields("term_df", "means", root="covariance_root")),
    "smoothing_band": Kind(ChainPosterior, _fields("weights", "log_lam")),
    "penalized_band": Kind(
        RefitPosterior, _fields("x", "weights", "log_lam", "penalty", "order"), _penalized_band
    ),
    "widening": Kind(Widening, _fields("factor", "sites")),
    # Choices of knots and lam.
    "knot_scores": Kind(Selection, _fields("scores", n_interior="best")),
    "knot_choice": Kind(KnotChoice, _fields("basis", "share", n_interior="count")),
    "tuned": Kind(Tuned, _fields("fit", "loss", "history")),
    "history": Kind(History, _fields("loss", "log_lam", "origin", knots="offsets")),
    # Parts of models.
    "layer": _on_fixed_knots(SplineLayer, "coef", "knot_moves"),
    "activation": _on_fixed_knots(SplineActivation, "coef", "knot_moves"),
    "monotone_spline": _on_fixed_knots(MonotoneSpline, "params", "keep_ends"),
    "centred_basis": Kind(CentredBasis, _fields("basis", coef="columns")),
    "smooth_prior": Kind(SmoothPrior, _fields("basis", "free", "penalized", "log_unit_lam")),
}
