import numpy as np
import pandas as pd
import pytest

import jaxspline as js
from tests.helpers import close, sample

X, Y, W = sample()


def test_padding_keeps_values_dates_and_digits():
    rows = [[1, 2], [], np.ma.array([3.0, 4, 5], mask=[0, 1, 0]), pd.array([6, None], "Int64")]
    nan = np.nan
    close(js.pad_curves(rows), [[1, 2, nan], [nan] * 3, [3, nan, 5], [6, nan, nan]], 0, nan=True)
    ticks = np.arange(3).astype("datetime64[ps]")
    assert (js.pad_curves([ticks[:1], ticks])[1] == ticks).all()
    times = pd.date_range("2024-03-01 00:00:00.000000001", periods=3, freq="7h", tz="Asia/Tokyo")
    padded = js.pad_curves([times[:1], times])
    assert js.pad_curves([ticks, times])[1, 0] == padded[1, 0]
    assert (padded[1] == times.tz_convert(None).to_numpy()).all()
    assert np.isnat(padded[0, 1:]).all()
    old, new = np.array(["1500-01-01"], "M8[D]"), np.array(["2020-01-01"], "M8[D]")
    assert (js.pad_curves([new, old]) == [new, old]).all()
    ticks = 1_700_000_000_000_000_000 + np.arange(3)
    assert js.pad_curves([ticks[:1], ticks]).tolist() == [[ticks[0], None, None], ticks.tolist()]


def test_a_long_table_becomes_one_row_for_each_id():
    ids = np.random.default_rng(0).choice(["b", "a", "c"], 60)
    table = pd.DataFrame({"id": ids, "x": X, "y": Y}, index=np.arange(60)[::-1])
    names, x, y = js.pad_table(table.id, table.x, table.y)
    assert names.tolist() == ["a", "b", "c"]
    for name, *rows in zip(names, x, y, strict=True):
        for row, column in zip(rows, (X, Y), strict=True):
            assert row[~np.isnan(row)].tolist() == column[ids == name].tolist()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: js.pad_curves([]), "no data"),
        (lambda: js.pad_curves([1.0, 2.0]), "one-dimensional"),
        (lambda: js.pad_curves([np.ones(10**5), *[[1.0]] * 2000]), "batch of their own"),
        (lambda: js.pad_table([1, 2], [1.0]), "one entry a row"),
        (lambda: js.pad_table(["a", None], [1, 2]), "missing"),
        (lambda: js.pad_table(np.array([1, np.nan]), [1, 2]), "missing"),
        (lambda: js.in_chunks(np.add, X, np.ones((3, 60))), "same number of rows"),
        (lambda: js.in_chunks(np.sum, X, progress=False), "a row for each"),
        (lambda: js.in_chunks(np.sin, X, out=np.ones(61), progress=False), "out must have"),
    ],
)
def test_faults(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_later_chunk_may_need_more_digits():
    knots = np.array([[0.0, 1], [1.7e9 + 1, 1.7e9 + 11]])
    close(
        js.in_chunks(lambda rows: js.BSplineBasis(rows).knots, knots, size=1, progress=False),
        knots,
        0,
    )


def test_pandas_takes_a_curve_for_a_function():
    line = js.Spline(js.BSplineBasis([0, 1], degree=1), [0, 2])
    assert [float(value) for value in pd.Series([0.25, 0.5]).apply(line)] == [0.5, 1]


def test_chunks_of_a_memmap_compile_once_and_show_progress(tmp_path, compilations, capsys):
    y = np.memmap(tmp_path / "y", float, "w+", shape=(11, 60))
    y[:] = Y + np.arange(11)[:, None]

    def smooth(y):
        fit = js.smoothing_spline(X, y, lam=0.1)
        return fit(X), fit

    expected = np.asarray(smooth(np.asarray(y[:4]))[0])[0] + np.arange(11)[:, None]
    compilations.clear()
    values, fits = js.in_chunks(smooth, y, size=4)
    js.in_chunks(lambda y: smooth(y)[0], y, size=4, out=y, progress=False)
    assert not compilations
    assert "11/11" in capsys.readouterr().err
    close(values, expected, 1e-5)
    close(y[:8], expected[:8], 1e-5)
    close(y[8:], expected[8:], 1e-5)
    close(fits[10](X), expected[10], 1e-5)
