"""Plots, scikit-learn, and the other libraries' conventions for lam."""

import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxspline as js
from tests.helpers import close, r_case, sample
from tests.test_storage import SAVED

X, Y, _ = sample()
DAYS = pd.Timestamp("2026-01-01", tz="UTC") + pd.to_timedelta(300 * X, "D")


@pytest.fixture
def canvas():
    matplotlib.use("Agg")
    yield
    for number in matplotlib.pyplot.get_fignums():
        matplotlib.pyplot.figure(number).canvas.draw()
    matplotlib.pyplot.close("all")


def saved(name):
    return js.load(SAVED / f"format1_{name}.npz")["item"]


def test_a_fit_is_drawn_on_dates_without_its_spikes_setting_the_limits(canvas):
    y = Y + 1e6 * np.eye(60)[7]
    fit = js.smoothing_spline(DAYS, y, loss="robust")
    ax = js.plot.fit(fit, DAYS, y)
    curve, kept, rejected = ax.lines
    assert curve.get_xdata().dtype.kind == "M"
    close(curve.get_ydata(), fit(curve.get_xdata()), 1e-6)
    assert (len(kept.get_xdata()), len(rejected.get_xdata())) == (59, 1)
    assert ax.get_ylim()[1] < 3


def test_the_criterion_is_least_at_the_mark(canvas):
    scores, mark = js.plot.criterion(X, Y).lines
    close(mark.get_xydata()[0], scores.get_xydata()[scores.get_ydata().argmin()], 1e-4)


def test_the_other_pictures(canvas):
    lines = js.plot.basis(saved("natural_basis")).lines
    close(sum(line.get_ydata() for line in lines), np.ones(500), 1e-5)
    (line,) = js.plot.batch(saved("batch")).lines
    close(line.get_ydata(), saved("batch")(line.get_xdata())[saved("batch").ok][0], 1e-5)
    tuned = saved("tuned")
    close(js.plot.history(tuned)[0].lines[0].get_ydata(), tuned.history.loss, 0)
    assert [ax.get_xlabel() for ax in js.plot.terms(saved("additive"))] == ["a", "c", "d", "e"]
    with pytest.raises(TypeError, match=r"plot\.batch"):
        js.plot.fit(saved("batch"))


@pytest.mark.parametrize("name", ["SplineRegressor", "SplineTransformer"])
def test_scikit_learn_checks(name):
    check_estimator(getattr(js.sklearn, name)(), on_skip=None)


def test_pipelines_and_grid_search():
    x, y = 1.7e9 + X[:, None], np.sin(6 * X)
    features = make_pipeline(js.sklearn.SplineTransformer(), LinearRegression())
    search = GridSearchCV(features, {"splinetransformer__n_interior": [0, 6]}, cv=3).fit(x, y)
    assert search.best_params_ == {"splinetransformer__n_interior": 6}
    model = make_pipeline(StandardScaler(), js.sklearn.SplineRegressor())
    search = GridSearchCV(model, {"splineregressor__lam": [1e3, "reml"]}, cv=3).fit(x, y)
    close(search.predict(x), y, 1e-3)
    alone = js.sklearn.SplineRegressor().fit(x, y)
    close(pickle.loads(pickle.dumps(alone)).predict(x), alone.predict(x), 0)


def test_a_loss_goes_with_a_line_or_a_factor():
    group, noise = np.arange(60) % 3, (Y - np.sin(6 * X)) / 10 + 1e3 * np.eye(60)[7]
    for bases, x, truth in [("linear", X, 3 * X), ("categorical", group, group**2)]:
        model = js.sklearn.SplineRegressor(bases=bases, loss="robust").fit(
            x[:, None], truth + noise
        )
        close(model.predict(x[:, None]), truth, 0.005)
        close(model.fit_.df, 2 if bases == "linear" else 3, 1e-6)


def test_levels_and_names_are_drawn_as_plain_text(canvas):
    table = pd.DataFrame({"$_$": np.where(X < 0.5, r"$\nope$", "b")})
    (ax,) = js.plot.terms(js.additive_model(table, Y, lam=1), table)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == [r"$\nope$", "b"]


def test_lam_converts_to_that_of_scipy_csaps_and_r(float64):
    from csaps import csaps
    from scipy.interpolate import make_smoothing_spline

    x, y, lam = np.sort(40 * X), Y[X.argsort()], 3.0
    ours = js.smoothing_spline(x, y, lam=lam)(x)
    close(ours, make_smoothing_spline(x, y, lam=lam)(x), 1e-6)
    close(ours, csaps(x, y, x, smooth=1 / (1 + lam)), 1e-6)
    # R 4.2.2: smooth.spline(times, accel, all.knots=TRUE, lambda=1e-4)$df
    times, accel, _ = r_case("mcycle_smoothing_reml")
    close(js.smoothing_spline(times, accel, lam=1e-4 * np.ptp(times) ** 3).df, 12.538924, 1e-4)
    # smooth.spline(0:9, y, w, all.knots=TRUE, lambda=1e-3), and predict(lm(y ~ bs(0:9, df=4)))
    x, y, w = (
        np.arange(10),
        [1, 3, 2, 5, 4, 8, 6, 7, 12, 9],
        np.array([1, 2, 0, 1, 3, 0, 2, 1, 1, 4]),
    )
    fit = js.smoothing_spline(x, y, weights=w, lam=1e-3 * 9**3 * w[w > 0].mean())
    close([fit.df, *fit([9, 18])], [4.270448, 9.401163, 11.476653], 1e-4)
    bs = js.regression_spline(x, y, js.BSplineBasis([0, 4.5, 9], extrapolate="polynomial"))
    close(bs([9, 18]), [9.807242, -70.183082], 1e-7)
    curve = js.smoothing_spline(x, y, lam=1).spline
    cubic_tails = curve.project(js.BSplineBasis(curve.knots, extrapolate="polynomial"))
    close(cubic_tails([-3, 18]), csaps(x, y, [-3, 18], smooth=0.5), 1e-7)
