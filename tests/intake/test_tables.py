"""Tables of pandas, polars and pyarrow: names, dates, nulls and factors."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxspline as js
from tests.helpers import close

RANDOM = np.random.default_rng(0)
CITIES = np.array(["Bergen", "Oslo", "Tromsø"])
DOSE, DAY, CITY = RANDOM.random(120), RANDOM.integers(0, 400, 120), RANDOM.integers(0, 3, 120)
Y = 2 * DOSE + DAY / 200 + CITY**2 + 0.1 * RANDOM.normal(size=120)
DATES = np.datetime64("2026-01-01") + DAY.astype("m8[D]")
COLUMNS = {"dose": DOSE, "day": DATES, "city": CITIES[CITY].tolist()}
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "pyarrow": pa.table}
TERMS = ["linear", "linear", None]
DESIGN = np.c_[DOSE, DAY, np.eye(3)[CITY]]

each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def least_squares(rows=slice(None), design=DESIGN):
    return design @ np.linalg.lstsq(design[rows], Y[rows])[0]


def fit(table, terms=TERMS, **options):
    return js.additive_model(table, Y, terms, lam=1, **options)


@each_library
@pytest.mark.quick
def test_columns_go_by_name_and_levels_by_their_text(make, pick):
    model, tolerance = fit(make(COLUMNS)), pick(1e-9, 1e-4)
    some = CITY == 2
    query = {name: np.asarray(COLUMNS[name])[some].tolist() for name in ("city", "day", "dose")}
    for other in LIBRARIES.values():
        close(
            model(other({"unused": ["?"] * some.sum(), **query})), least_squares()[some], tolerance
        )
    row = {"city": CITIES[CITY[0]], "day": DATES[0], "dose": DOSE[0]}
    for one in (row, pd.Series(row), [row[name] for name in COLUMNS]):
        close(model(one), least_squares()[0], tolerance)
    with pytest.raises(ValueError, match="but the fit had"):
        model(make({"dose": DOSE, "day": DATES, "town": COLUMNS["city"]}))


def test_dates_of_any_resolution_or_zone_are_the_same_dates():
    table = pl.DataFrame(COLUMNS)
    model, day = fit(table), pl.col("day")
    in_tokyo = day.cast(pl.Datetime("ms")).dt.replace_time_zone("UTC").dt.convert_time_zone("Japan")
    for same in (day.cast(pl.Datetime("ns")), in_tokyo):
        other = table.with_columns(same)
        for query in (other, other.to_arrow(), other.to_pandas(use_pyarrow_extension_array=True)):
            close(model(query), least_squares(), 1e-4)
    with pytest.raises(TypeError, match="'day' of X holds plain numbers"):
        model(table.with_columns(day.cast(pl.Int32)))


def with_gaps(values):
    return [None if row % 9 == 0 else value for row, value in enumerate(np.array(values).tolist())]


FACTORS = {
    "pandas text": lambda: pd.Series(with_gaps(CITIES[CITY])),
    "pandas objects": lambda: pd.Series(with_gaps(CITIES[CITY]), dtype=object),
    "pandas integers": lambda: pd.Series(with_gaps(5 * CITY - 1), dtype="category"),
    "pandas long ids": lambda: pd.Series(with_gaps(2**60 + CITY), dtype="Int64").astype("category"),
    "pandas sparse ids": lambda: pd.Series(with_gaps(CITY + 10**9 * (CITY > 1)), dtype="category"),
    "pandas intervals": lambda: pd.cut(pd.Series(with_gaps(CITY)), [-1, 0, 1, 2, 3]),
    "pandas dates": lambda: pd.Series(with_gaps(DATES[CITY]), dtype="M8[ns]").astype("category"),
    "pandas ordered floats": lambda: pd.Series(with_gaps(CITY / 10), dtype="f4").astype(
        pd.CategoricalDtype(np.float32([0.2, 0, 0.1]), ordered=True)
    ),
    "polars text": lambda: pl.Series(with_gaps(CITIES[CITY])),
    "polars enum": lambda: pl.Series(with_gaps(CITIES[CITY]), dtype=pl.Enum([*CITIES[::-1], "Å"])),
    "polars categorical": lambda: pl.Series(with_gaps(CITIES[CITY]), dtype=pl.Categorical),
    "pyarrow text": lambda: pa.array(with_gaps(CITIES[CITY])),
    "pyarrow dictionary": lambda: pa.array(with_gaps(7 * CITY)).dictionary_encode(),
}


@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_is_the_default_and_a_missing_level_is_an_absent_row(name):
    table = LIBRARIES[name.split()[0]](COLUMNS | {"city": FACTORS[name]()})
    model, present = fit(table), np.arange(120) % 9 > 0
    expected = np.where(present, least_squares(present), np.nan)
    assert model.n == present.sum()
    close(model(table), expected, 1e-4, nan=True)
    close(model(table[1:3]), expected[1:3], 1e-4)
    effect = model.terms[2]
    assert np.isfinite(effect(effect.spline.basis.levels)).tolist() == [True] * 3


@each_library
def test_booleans_are_factors(make):
    table, present = make(COLUMNS | {"city": with_gaps(CITY > 0)}), np.arange(120) % 9 > 0
    model, design = fit(table), np.c_[DOSE, DAY, CITY > 0, CITY == 0]
    assert model.spline.basis.axes[2].levels.tolist() == [0, 1]
    close(model(table[1:9]), least_squares(present, design)[1:9], 1e-4)


def test_levels_are_those_in_use_in_their_declared_order():
    city = pd.Categorical(CITIES[CITY], ["Tromsø", "Bodø", "Bergen", "Oslo"], ordered=True)
    model = fit(pd.DataFrame(COLUMNS | {"city": city}), weights=CITY != 1)
    effect = model.terms[2]
    assert effect.spline.basis.levels.tolist() == ["Tromsø", "Bergen"]
    assert np.isnan(effect(["Oslo", "Bodø", None, np.nan, "Bergen"])).tolist() == [True] * 4 + [
        False
    ]
    close(effect("Tromsø") - effect("Bergen"), 4, 0.02)


def test_codes_cannot_be_mistaken_for_levels():
    table = pd.DataFrame(COLUMNS)
    model = fit(table)
    with pytest.raises(TypeError, match="holds 0, but its levels are 'Bergen'"):
        model(table.assign(city=table.city.astype("category").cat.codes))
    with pytest.raises(TypeError, match="Close over the column"):
        jax.jit(model.terms[2])(CITY)
    slope = jax.grad(lambda dose: model({"dose": dose, "day": DATES[0], "city": "Oslo"}))(0.5)
    close(slope, np.linalg.lstsq(DESIGN, Y)[0][0], 1e-4)


def test_levels_that_are_numbers_stay_numbers():
    hours = np.array([0, 12, 24], "timedelta64[h]")
    for levels, expected in [(hours, [0, 0.5, 1]), ([10**9, 0, 1], [0, 1, 10**9])]:
        assert js.Categorical(levels).levels.tolist() == expected
    model = js.additive_model(hours[CITY, None], Y, "categorical", lam=1)
    close(model(hours[:, None].astype("m8[ns]")), [Y[own == CITY].mean() for own in range(3)], 1e-5)
    with pytest.raises(TypeError, match="Python integer"):
        js.Categorical(np.array(3))


def test_given_levels_and_traced_y():
    table, terms = pd.DataFrame(COLUMNS), ["linear", "linear", js.Categorical(CITIES[::-1])]
    close(fit(table, terms)(table), least_squares(), 1e-4)
    with pytest.raises(ValueError, match="not a level"):
        fit(table.replace("Oslo", "Bodø"), terms)
    traced = jax.jit(lambda y: js.additive_model(table, y, TERMS, lam=1))(Y)
    close(jax.jit(lambda model: model(table))(traced), least_squares(), 1e-4)


def test_a_repeated_column_can_be_queried():
    y, terms = (
        np.sin(DAY / 30) + DAY / 100,
        ["linear", js.PeriodicBasis(np.linspace(0, 60 * np.pi, 9))],
    )
    bare = np.c_[DAY, DAY]
    expected = js.additive_model(bare, y, terms, lam=1)(bare)
    once = pd.DataFrame({"day": DAY, "dose": DOSE})
    for table in (once[["day", "day"]], pa.table(once).select([0, 0])):
        model = js.additive_model(table, y, terms, lam=1)
        for query in (table, once, once[["dose", "day", "day"]]):
            close(model(query), expected, 1e-6)
        close(model(once[["day", "day"]].iloc[3]), expected[3], 1e-6)
    with pytest.raises(ValueError, match="but the fit had"):
        fit(once, "linear")(once[["day", "dose", "day"]])


def test_a_surface_among_the_terms_goes_by_name():
    table = pd.DataFrame(COLUMNS)
    surface = fit(table, [(None, None), None]).terms[0]
    plane = least_squares() - CITY**2
    close(surface(table[["city", "day", "dose"]]), plane - plane.mean(), 0.1)


def test_a_query_may_be_held_in_any_way():
    ids, edges = np.array([20200101, 20200103, 20200104]), [-1, 0, 1, 2]
    masked = np.ma.array([*CITIES, "Oslo"], mask=[0, 0, 0, 1])
    effects = np.linalg.lstsq(DESIGN, Y)[0][2:]
    for column, query in [
        (ids[CITY], jax.numpy.asarray([*ids, 20200102])),
        (1001.1 * (1 + CITY / 100), jax.numpy.asarray(1001.1 * (1 + np.arange(4) / 100))),
        (2**60 + CITY, pd.array([2**60, 2**60 + 1, 2**60 + 2, None], "Int64")),
        (pd.cut(CITY, edges), pd.cut([0, 1, 2, 7], edges)),
        (CITIES[CITY], [masked]),
    ]:
        model = fit(pd.DataFrame(COLUMNS | {"city": column}), ["linear", "linear", "categorical"])
        values = model({"dose": 0, "day": np.datetime64("2026-01-01"), "city": query})
        close(values.ravel(), [*effects, np.nan], 1e-4, nan=True)


def test_columns_named_by_numbers_go_by_name_too():
    table = pd.DataFrame({2025: DOSE, 2024: DAY, 1: CITIES[CITY]})
    close(fit(table)(table[[1, 2024, 2025]]), least_squares(), 1e-4)
    numbered = table.set_axis([0, 1, 2], axis=1)
    swapped = numbered[[1, 0, 2]]
    for known, query in [(numbered, swapped), (swapped, numbered), (table, numbered)]:
        close(fit(known)(query), least_squares(), 1e-4)


def test_dates_beside_numbers_are_no_array():
    with pytest.raises(TypeError, match="both dates and plain numbers"):
        js.quantile_knots(pl.DataFrame({"a": DATES, "b": DOSE}), 2)


@pytest.mark.parametrize(
    ("table", "terms", "error", "words"),
    [
        (pd.DataFrame(COLUMNS), "linear", TypeError, "'city' of X .* text"),
        (pd.DataFrame({"a": [*DAY[1:], "n/a"]}), None, TypeError, "'a' of X .* text"),
        (pd.DataFrame({"a": DOSE.astype(str)}), None, ValueError, "numbers or dates as text"),
        (pl.DataFrame({"a": [None] * 120}, {"a": pl.String}), None, ValueError, "no level"),
        (pl.DataFrame({"a": [datetime.time(1)] * 120}), None, TypeError, "real numbers"),
        (np.r_[CITY[1:], np.inf][:, None], "categorical", ValueError, "infinite"),
        (pl.LazyFrame(COLUMNS), None, TypeError, "LazyFrame"),
        (pa.record_batch(COLUMNS), None, TypeError, "RecordBatch"),
    ],
)
def test_faults(table, terms, error, words):
    with pytest.raises(error, match=words):
        fit(table, terms)


@each_library
def test_one_column_keeps_its_digits_beside_nulls(make):
    ticks = with_gaps(1_700_000_000_123_456_789 + DAY)
    column = make({"t": pd.array(ticks, "Int64") if make is pd.DataFrame else ticks})["t"]
    expected = js.smoothing_spline(np.array(with_gaps(DAY), float), Y, lam=1e4)
    with_nan = [np.nan if tick is None else tick for tick in ticks]
    decimals = pl.Series(ticks).cast(pl.Decimal(20, 0))
    for x in (column, pa.array(ticks), pd.array(ticks, "Int64"), with_nan, decimals):
        close(js.smoothing_spline(x, Y, lam=1e4)(x[1:9]), expected(DAY[1:9]), 1e-5)
