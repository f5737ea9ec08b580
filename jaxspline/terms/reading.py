"""Which term each column of X belongs to, and the basis that each then gets."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxspline.bases.basis import Basis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.tensor import AdditiveBasis, TensorBasis
from jaxspline.bases.unpenalized import Categorical, Line
from jaxspline.data.arrays import Values, read
from jaxspline.data.factors import Factor, is_factor, read_factor
from jaxspline.data.observations import Centring, Observations
from jaxspline.data.origin import Origin
from jaxspline.data.sample import Data
from jaxspline.data.tables import Table
from jaxspline.support.arrays import out_of_reach
from jaxspline.terms.default_basis import Placement, bsplines_on, place_knots

# The spans that a default term starts with, by its columns. They give 20, 144 and 216 coefficients.
DEFAULT_SPANS = {1: 17, 2: 9, 3: 3}
# Unless asked for, a factor of more than a few levels may have at most this many for each row.
FEW_LEVELS, MOST_DISTINCT = 10, 0.75


class AskedTerms(NamedTuple):
    """The terms of a model, before the data have set their knots."""

    # For each column: None, "linear", "categorical" or a basis.
    asked: list[Any]
    # The number of columns in each term.
    groups: list[int]
    table: Table
    # Each column as numbers, or as a `Factor` whose levels are yet to be chosen.
    columns: list[Values | Factor]

    @staticmethod
    def read(bases: object, table: Table) -> AskedTerms:
        asked, groups = parse_bases(bases, len(table.columns))
        alone = np.repeat(groups, groups) == 1
        columns: list[Values | Factor] = []
        for place, (item, column) in enumerate(zip(asked, table.columns, strict=True)):
            title = table.title(place)
            if isinstance(item, Basis):
                columns.append(item._read(column, title))
            elif item == "categorical" or (item is None and alone[place] and is_factor(column)):
                if out_of_reach(column):
                    raise TypeError(
                        '"categorical" cannot see traced values. Give js.Categorical(levels).'
                    )
                columns.append(read_factor(column, title))
            else:
                columns.append(read(column, title, dates=True))
        return AskedTerms(asked, groups, table, columns)

    def numbered_columns(self) -> list[Values]:
        """The columns as numbers, with a factor's levels numbered in order."""
        return [
            own.recoded(range(len(own.levels))) if isinstance(own, Factor) else own
            for own in self.columns
        ]

    def with_levels(self, observations: Observations) -> tuple[AskedTerms, Observations]:
        """Give each factor a basis of the levels that some row in use has."""
        asked, columns = list(self.asked), list(observations.columns)
        for place, factor in enumerate(self.columns):
            if isinstance(factor, Factor):
                title = self.table.title(place)
                codes = factor.codes[(factor.codes >= 0) & observations.used(place)]
                levels = [factor.levels[code] for code in np.unique(codes)]
                _check_levels(len(levels), len(codes), title, by_default=asked[place] is None)
                asked[place] = Categorical(levels)
                columns[place] = factor.recoded(asked[place]._numbers_of(factor.levels, title))
        return self._replace(asked=asked), dataclasses.replace(observations, columns=tuple(columns))

    def default_spans(self) -> tuple[int | None, ...]:
        """For each column, those of its default basis, or None if it has another."""
        widths = np.repeat(self.groups, self.groups).tolist()
        pairs = zip(self.asked, widths, strict=True)
        return tuple(DEFAULT_SPANS.get(width, 1) if item is None else None for item, width in pairs)

    def placed(
        self,
        observations: Observations,
        dtype: np.dtype,
        penalty: Penalty,
        centring: Centring,
        spans: Sequence[int | None],
    ) -> tuple[AdditiveBasis, Data]:
        """The model's basis, with default knots among the rows in use, and the data against it."""
        origins, columns, placements = [], [], []
        for place, count in enumerate(spans):
            item, placement = self.asked[place], None
            if isinstance(item, Basis):
                if item._takes_penalty:
                    Penalty.checked(*penalty, item)
                title = self.table.title(place)
                origin, x = item.origin, item._points(observations.columns[place], dtype, title)
            else:
                origin, x = observations.own_origin(place, dtype)
                placement = Placement((count or 1) + 1, penalty.kind == "difference" or not count)
            origins.append(origin)
            columns.append(x)
            placements.append(placement)
        data = observations.to_data(columns, dtype, centring)
        knots = place_knots(data, placements) if any(placements) else placements
        axes = [_axis(*own, penalty) for own in zip(self.asked, origins, knots, strict=True)]
        kind = TensorBasis if len(self.groups) == 1 else AdditiveBasis
        return kind._of(axes, self.groups, self.table.names), data


def parse_bases(bases: object, count: int) -> tuple[list[Any], list[int]]:
    """What was asked for each column, and the number of columns in each term."""
    if not isinstance(bases, Sequence) or isinstance(bases, str):
        bases = [bases] * (1 if isinstance(bases, TensorBasis) else count)
    asked: list[Basis | str | None] = []
    groups = []
    for term in bases:
        own = (
            term.axes
            if isinstance(term, TensorBasis)
            else term
            if isinstance(term, tuple)
            else (term,)
        )
        kinds = (None, "linear", "categorical")[: 3 if len(own) == 1 else 1]
        for item in own:
            named = (item is None or isinstance(item, str)) and item in kinds
            if not (named or (isinstance(item, Basis) and (len(own) == 1 or item._takes_penalty))):
                raise TypeError(
                    'each item of bases must be None, a basis, "linear", "categorical", '
                    "js.Categorical(levels), or for a tensor term a js.TensorBasis or a tuple of "
                    f"None and smooth bases; found {item!r}."
                )
            if isinstance(item, Basis) and item.extrapolate == "zero":
                raise ValueError(
                    'a basis with extrapolate="zero" cannot be a term, which is centred.'
                )
        asked += own
        groups.append(len(own))
    if len(asked) != count:
        raise ValueError(
            f"bases covers {len(asked)} columns, but X has {count} on its last axis. Each row of X "
            "is one observation, and a tensor term takes one column for each of its axes."
        )
    return asked, groups


def _axis(asked: Any, origin: Origin, knots: Any, penalty: Penalty) -> Basis:
    if isinstance(asked, Basis):
        return asked
    if asked == "linear":
        return Line._assemble(**vars(bsplines_on(origin, knots, 1)))
    return bsplines_on(origin, knots, max(3, penalty.order))


def _check_levels(levels: int, rows: int, title: str, by_default: bool) -> None:
    if not levels:
        raise ValueError(f"{title} has no level in any row that is present.")
    if by_default and levels > max(FEW_LEVELS, MOST_DISTINCT * rows):
        raise ValueError(
            f"{title} is a factor with {levels} levels in {rows} rows, so a fit would say nothing "
            "of other rows. If it holds numbers or dates as text, convert it; if it names the "
            'rows, drop it. To fit it all the same, give "categorical" as its term.'
        )
