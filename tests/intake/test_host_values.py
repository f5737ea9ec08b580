"""Data whose digits float32 would destroy give the same curves as clean data."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxspline as js
from tests.helpers import close, sample

STEPS = np.random.default_rng(0).permutation(60) * 7
Y = np.sin(STEPS / 70) + sample()[1] / 5
START = np.datetime64("2026-03-01T12:00:00")
SECOND = np.timedelta64(1, "s")
FORMS = {
    "epoch seconds": lambda steps: 1.7e9 + steps,
    "integer seconds": lambda steps: 1_700_000_000 + steps,
    "integer nanoseconds": lambda steps: 1_700_000_000_123_456_789 + steps,
    "nanoseconds over years": lambda steps: 1_700_000_000 * 10**9 + steps * 10**15,
    "julian days": lambda steps: 2_460_000.5 + steps / 1024,
    "tiny": lambda steps: steps * 1e-12,
    "seconds": lambda steps: START + SECOND * steps,
    "days": lambda steps: np.datetime64("1850-01-01") + np.timedelta64(1, "D") * steps,
    "time zone": lambda steps: pd.DatetimeIndex(START + SECOND * steps, tz="UTC").tz_convert(
        "Asia/Tokyo"
    ),
    "durations": lambda steps: steps.astype("timedelta64[ms]"),
    "picoseconds": lambda steps: (8 * 10**18 + 1000 * steps).astype("datetime64[ps]"),
    "timestamps": lambda steps: [pd.Timestamp(START, tz="CET") + pd.Timedelta(n) for n in steps],
    "list": lambda steps: steps.tolist(),
}
FITTERS = {
    "smoothing": js.smoothing_spline,
    "penalized": js.penalized_spline,
    "given knots": lambda x, y: js.penalized_spline(
        x, y, js.BSplineBasis(js.quantile_knots(x, 36))
    ),
}


@pytest.mark.parametrize("fitter", FITTERS)
@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_x_gives_the_same_curve(form, fitter, pick):
    if fitter == "given knots" and form in ("integer nanoseconds", "picoseconds", "timestamps"):
        pytest.skip("knots are float64 or nanoseconds, too coarse to lie between these x")
    fit, at = FITTERS[fitter], np.arange(0, 400, 13)
    expected, actual = fit(STEPS * 1.0, Y), fit(FORMS[form](STEPS), Y)
    close(expected(at), np.sin(at / 70), 0.2)
    close(actual(FORMS[form](at)), expected(at), pick(1e-7, 1e-4))
    close(actual.se(FORMS[form](at)), expected.se(at), pick(1e-7, 1e-3))


@pytest.mark.parametrize("fitter", [js.smoothing_spline, js.penalized_spline])
def test_y_on_a_large_offset_keeps_its_slopes_and_noise(fitter):
    expected, actual = fitter(STEPS * 1.0, Y), fitter(STEPS * 1.0, Y + 1e9)
    close(actual(STEPS, 1), expected(STEPS, 1), 1e-4)
    close(actual.sigma, expected.sigma, 1e-4)
    close(actual(STEPS), 1e9 + np.asarray(expected(STEPS), float), 1e-7)


def test_absent_rows_do_not_set_the_origin():
    x, weights = np.where(STEPS > 0, 1.7e9 + STEPS, 0), (STEPS > 0) * 1.0
    fit = js.smoothing_spline(x, np.where(STEPS > 0, Y + 1e8, -9999), weights=weights)
    expected = js.smoothing_spline(STEPS * 1.0, Y, weights=weights)
    close(fit(1.7e9 + STEPS, 1), expected(STEPS, 1), 1e-4)


def test_host_queries_keep_their_digits_when_the_fit_is_traced():
    x = FORMS["integer nanoseconds"](STEPS)
    fit = js.smoothing_spline(x, Y)
    close(jax.jit(lambda fit: fit(x))(fit), fit(x), 1e-5)
    gradient = jax.grad(lambda curve: curve(x).sum())(fit.spline)
    assert not np.any(jax.tree.leaves((gradient.origin, gradient.level)))


@pytest.mark.quick
def test_each_curve_has_its_own_origin():
    x = np.stack([1.7e9 + STEPS, STEPS - 3e8])
    values = js.smoothing_spline(x, Y)(x)
    close(values[0], values[1], 1e-5)


def test_lam_may_be_too_large_for_float32():
    x = FORMS["nanoseconds over years"](STEPS)
    fit = js.smoothing_spline(x, Y)
    assert 1e45 < fit.lam < np.inf
    close(js.smoothing_spline(x, Y, lam=fit.lam).df, fit.df, 1e-4)


def test_dates_count_in_days_and_come_back_as_dates():
    x = START + SECOND * STEPS * 3600
    line = js.smoothing_spline(x, STEPS * 1.0, lam=np.inf)
    close(line(x[0], 1), 24, 1e-5)
    assert abs(line.spline.knots[0] - START) < np.timedelta64(1, "s")
    knots = js.uniform_knots(START, START + np.timedelta64(120, "s"), 1)
    assert list(knots.astype("datetime64[s]")) == [
        START,
        START + np.timedelta64(60, "s"),
        START + np.timedelta64(120, "s"),
    ]
    with pytest.raises(TypeError, match="dates"):
        js.smoothing_spline(1.7e9 + STEPS, Y)(x)


def test_masked_entries_and_missing_values_are_absent():
    hidden = STEPS % 5 == 0
    expected = js.smoothing_spline(STEPS * 1.0, np.where(hidden, np.nan, Y))
    for y in (
        np.ma.array(Y + 99 * hidden, mask=hidden),
        pd.Series(Y, dtype="Float64").mask(hidden),
    ):
        close(js.smoothing_spline(STEPS, y)(STEPS), expected(STEPS), 1e-6)
    dates = np.where(hidden, np.datetime64("NaT", "s"), START + SECOND * STEPS)
    assert js.smoothing_spline(dates, Y).n == expected.n == (~hidden).sum()


@pytest.mark.quick
def test_masks_survive_in_lists_at_any_depth():
    hidden = STEPS % 5 == 0
    y, options = np.ma.array(Y - 9999 * hidden, mask=hidden), {"x": STEPS, "lam": 1e4}
    expected = js.smoothing_spline(y=np.where(hidden, np.nan, Y), **options)(STEPS)
    close(js.smoothing_spline(y=list(y), **options)(STEPS), expected, 1e-6)
    nested = js.smoothing_spline(y=[(Y, y), (y, y)], **options)
    assert nested.n.tolist() == [[60, 48], [48, 48]]
    close(nested(STEPS)[0, 1], expected, 1e-5)


@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
@pytest.mark.parametrize(
    ("unit", "days"),
    [("W", 7), ("6h", 0.25), ("ns", 1 / 864e11), ("ps", 1 / 864e14), ("fs", 1 / 864e17)],
)
def test_every_resolution_counts_in_days(kind, unit, days):
    times = np.array([-3, 2, "NaT"], f"{kind}[{unit}]")
    close(js.Shift(times)(times), [0, 5 * days, np.nan], 1e-6, nan=True)


def test_a_far_date_survives_beside_nanoseconds():
    dates = [np.datetime64("3000-01-01"), np.datetime64("2000-01-01", "ns")]
    close(js.Shift(dates)(dates), [365_243, 0], 0)


def test_scalar_times_keep_their_nanoseconds():
    for first in (pd.Timestamp(START), pd.Timestamp(START, tz="Japan"), pd.Timedelta(days=3)):
        times = pd.Series(first + pd.to_timedelta([0, 100], "ns"))
        line, at = js.interpolating_spline(times, [0, 100]), first + pd.Timedelta(37, "ns")
        close(line(at), 37, 1e-5)
        close(line([at, None, at.to_numpy()]), [37, np.nan, 37], 1e-5, nan=True)


@pytest.mark.parametrize(
    "options", [{"loss": "robust"}, {"loss": js.Asymmetric(0.5), "lam": 1e4}, {"family": "poisson"}]
)
@pytest.mark.quick
def test_only_outliers_have_weight_zero(options):
    y, weights = Y + 2, np.ones(60)
    y[[3, 7]], weights[9] = (np.nan, 50), 0
    fit = js.smoothing_spline(STEPS, y, weights=weights, **options)
    assert np.flatnonzero(np.isnan(fit.weights)).tolist() == [3, 9]
    assert np.flatnonzero(fit.weights == 0).tolist() == [7] * ("robust" in options.values())
    close(fit.leverage(STEPS, fit.weights).sum(), fit.df, 1e-3)


def test_float32_stays_float32_when_float64_is_on(float64):
    x, y, _ = map(np.float32, sample())
    assert js.smoothing_spline(x, y, lam=0.1)(0.5).dtype == np.float32
    assert js.smoothing_spline(x, y, lam=0.1)(np.float64([0.5])).dtype == np.float64
    assert (
        js.Spline(js.BSplineBasis(np.float32([0, 1])), np.float32([0, 1, 2, 3]))(0.5).dtype
        == np.float32
    )


def test_padding_does_not_set_the_origin_when_y_is_traced():
    x, y = np.where(STEPS > 0, 1.7e9 + STEPS, 0), np.where(STEPS > 0, Y, np.nan)
    close(jax.jit(lambda y: js.smoothing_spline(x, y).df)(y), js.smoothing_spline(x, y).df, 1e-4)


@pytest.mark.parametrize("period", [60, 0.1])
def test_periodic_curves_keep_their_phase_many_periods_out(period):
    knots, at = period * np.linspace(0, 1, 5), period * np.array([0.123, 0.83])
    for curve in (
        js.Spline(js.PeriodicBasis(knots), [0, 1, 0, -1]),
        js.interpolating_spline(knots, [0, 1, 0, -1, 0], bc="periodic"),
    ):
        far = at + period * 30_000_000
        close(curve(far), curve(at), 1e-5)
        close(jax.jit(lambda curve, far=far: curve(far))(curve), curve(at), 1e-5)


def test_folds_follow_x_and_not_its_phase():
    options = {"basis": js.PeriodicBasis([0, 50, 100, 150]), "lam": 1.0, "validation": js.Blocks(3)}
    on_device = js.validation_loss(jax.numpy.asarray(STEPS), Y, **options)
    close(js.validation_loss(STEPS, Y, **options), on_device, 1e-5)


def test_a_loss_that_would_see_only_rounding_is_refused():
    with pytest.raises(ValueError, match="Subtract the offset"):
        js.validation_loss(STEPS, Y + 1e8, lam=1.0, score=lambda prediction, y: abs(prediction - y))


def test_coefficients_survive_units_that_float32_cannot_cube():
    x = np.arange(5) * 2e16
    curve = js.interpolating_spline(x, Y[:5])
    close(curve.to_scipy()(x + 7e15), curve(x + 7e15), 1e-5)
    ramp = js.PiecewisePolynomial([0, 2], [[1e9 + 1, 0], [1e9 + 1, 1], [1e9 + 3, 0]])
    close(ramp.solve(1e9 + 1.5), [0.5], 1e-6)


def test_python_and_pandas_objects():
    times = pd.Series(START + SECOND * STEPS).dt.tz_localize("Europe/Paris")
    fit = js.smoothing_spline([pd.NaT, *times[1:]], np.array([*Y[:-1], pd.NA], object))
    assert fit.n == 58
    assert np.isnan(fit(pd.NaT))
    elapsed = js.smoothing_spline((times - times.min())[1:-1], Y[1:-1])
    close(elapsed(pd.Timedelta(seconds=70)), fit(times.min() + pd.Timedelta(seconds=70)), 1e-4)
    with pytest.raises(TypeError, match="plain numbers"):
        fit(1.0)


def test_values_that_float32_would_flush_to_zero_are_refused():
    with pytest.raises(ValueError, match="too small for float32"):
        js.smoothing_spline(STEPS, Y * 1e-50)


@pytest.mark.parametrize("form", ["integer nanoseconds", "julian days", "time zone", "durations"])
def test_shift_keeps_the_digits_through_the_users_jit(form):
    x = FORMS[form](STEPS)
    shift = js.Shift(x)
    close(fitted(shift(x), Y), js.smoothing_spline(STEPS * 1.0, Y)(STEPS), 1e-4)
    if form == "time zone":
        assert abs(shift.undo(shift(x)) - (START + SECOND * STEPS)).max() < np.timedelta64(1, "us")
    with pytest.raises(TypeError, match="lost its digits"):
        js.Shift(jax.numpy.zeros(3))


@jax.jit
def fitted(x, y):
    return js.smoothing_spline(x, y)(x)


@pytest.mark.parametrize("fitter", [js.smoothing_spline, js.interpolating_spline])
def test_numbers_of_any_kind_give_the_same_curve(fitter):
    x, y = STEPS // 7, (Y > 0)
    expected, index = fitter(x * 1.0, y * 1.0)(x * 1.0), STEPS.astype(str)
    for own_x, own_y in [
        (x.astype(np.uint8), y),
        (x.astype(np.int16), y.tolist()),
        (x.astype(np.uint64) + np.uint64(2**63), y.astype(np.float16)),
        (pd.Series(x, index, "Int8"), pd.Series(y, index[::-1], "boolean")),
        (pd.Series(x, dtype=object), pd.Series(y * 1, dtype="category")),
        (pd.Series(pd.to_timedelta(x, "h")), np.ma.array(y)),
        (pd.DatetimeIndex(START + SECOND * x).tz_localize("Europe/Oslo").to_series(), y),
        (pd.DatetimeIndex(START + SECOND * x).to_pydatetime().tolist(), y),
    ]:
        close(fitter(own_x, own_y)(own_x), expected, 1e-4)


def test_series_of_many_lengths_compile_once(compilations):
    def use(n):
        x, y, _ = sample(n)
        smooth = js.smoothing_spline(x, y, loss="robust")
        curve, on_basis = js.interpolating_spline(x, y), js.penalized_spline(x, y)
        assert smooth.n == on_basis.n == len(curve.knots) == len(curve.coef) - 1 == n
        results = [smooth.weights, *smooth.interval(x), curve(x), on_basis(x), on_basis.leverage(x)]
        assert [result.shape for result in results] == [(n,)] * 6

    use(101)
    compilations.clear()
    for n in (102, 257, 500):
        use(n)
    assert not compilations


def test_padding_keeps_broadcasting_and_devices():
    fit, device = js.smoothing_spline(STEPS, Y), jax.devices()[1]
    assert fit.leverage([0.5], [1, 2, 3]).shape == (3,)
    assert js.smoothing_spline(STEPS, Y, lam=[1, 2]).spline.knots.shape == (2, 60)
    elsewhere = js.smoothing_spline(STEPS, jax.device_put(Y, device))
    assert elsewhere(STEPS).devices() == {device}
    close(elsewhere(STEPS), fit(STEPS), 1e-6)


def test_sizes_that_cannot_work_are_refused_at_once():
    x = np.arange(100_000.0)
    huge = js.BSplineBasis(x)
    for call, words in [
        (lambda: huge(x), "basis.local"),
        (huge.penalty, "roughness"),
        (lambda: js.penalized_spline(x, x, huge), "smoothing_spline"),
        (lambda: js.BSplineBasis([0, 1], 500), "from 0 to 15"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
