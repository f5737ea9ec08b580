"""What every fitter promises."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, sample

X, Y, W = sample()


def on_basis(x, y, knots=KNOTS, **options):
    return js.penalized_spline(x, y, js.BSplineBasis(knots), **options)


both = pytest.mark.parametrize("fitter", [on_basis, js.smoothing_spline], ids=["basis", "smoother"])
with_own_knots = pytest.mark.parametrize("fitter", [js.penalized_spline, js.smoothing_spline])


@both
def test_infinite_lam_gives_the_least_squares_line(fitter, pick):
    fit = fitter(X, Y, lam=np.inf, weights=W)
    close(fit(AT), np.polyval(np.polyfit(X, Y, 1, w=np.sqrt(W)), AT), pick(1e-12, 1e-5))
    close(fit.df, 2, pick(1e-12, 1e-5))


@both
@pytest.mark.quick
def test_bands_of_the_line_are_the_textbooks_at_any_level(fitter, pick):
    fit = fitter(X, Y, lam=np.inf, weights=W)
    coef, covariance = np.polyfit(X, Y, 1, w=np.sqrt(W), cov=True)
    for deriv, rows in enumerate([np.c_[AT, AT**0], np.c_[AT**0, 0 * AT]]):
        error = np.sqrt(np.einsum("ij,jk,ik->i", rows, covariance, rows))
        for level in (0.5, 0.99):
            expected = norm.interval(level, rows @ coef, error)
            close(fit.interval(AT, level, deriv), expected, pick(1e-9, 1e-4))


@both
def test_df_sets_lam(fitter, pick):
    for df in (2, 2.001, 3.5, 9.9, 10):
        close(fitter(X, Y, df=df, weights=W).df, df, pick(1e-8, 1e-4))
    for df in (1.5, 61, np.nan):
        with pytest.raises(ValueError, match="df is out of reach"):
            fitter(X, Y, df=df, weights=W)


@with_own_knots
@pytest.mark.parametrize("lam", ["reml", "gcv"])
def test_a_chosen_lam_gives_the_same_curve_in_any_units(fitter, lam, pick):
    expected = fitter(X, Y, lam=lam, weights=W)(AT)
    for a, b, c in [
        *(10.0 ** (6 * sign * np.eye(3)[i]) for sign in (-1, 1) for i in range(3)),
        (1, 1e25, 1),
    ]:
        fit = fitter(a * X, b * Y, lam=lam, weights=c * W)
        close(np.asarray(fit(a * AT), float) / b, expected, pick(1e-8, 1e-4))


@with_own_knots
@pytest.mark.parametrize("lam", ["reml", "gcv", "loocv"])
def test_the_search_copes_with_data_that_have_no_noise(fitter, lam, pick):
    for y in (3 * X - 1, 0 * X, 0 * X + 7):
        fit = fitter(X, y, lam=lam, weights=W)
        close(fit(X), y, pick(1e-12, 1e-5))
        close(fit.df, 2, 1e-3)
    close(fitter(X, np.sin(6 * X), lam=lam, weights=W)(X), np.sin(6 * X), 1e-3)


@with_own_knots
@pytest.mark.parametrize("lam", [0.0, 1.0, "reml", "gcv"])
def test_two_distinct_x_give_a_line_and_one_a_constant(fitter, lam, pick):
    x = np.where(X < 0.5, 0.25, 0.75)
    line = np.polyval(np.polyfit(x, Y, 1, w=np.sqrt(W)), AT)
    close(fitter(x, Y, lam=lam, weights=W)(AT), line, pick(1e-10, 1e-5))
    for weights in (W * (X < 0.5), np.eye(60)[3]):
        fit = fitter(x, Y, lam=lam, weights=weights)
        close(fit(AT), np.full(41, np.average(Y, weights=weights)), pick(1e-10, 1e-5))
        close(fit.df, 1, 1e-5)


def outputs(fitter):
    def total(x, y, weights):
        fit = fitter(x, y, weights=weights)
        return fit(AT).sum() + fit.sigma + fit.reml, fit.n

    return jax.jit(jax.value_and_grad(total, (0, 1, 2), has_aux=True))


@with_own_knots
def test_absent_rows_and_order_change_nothing(fitter, float64):
    junk = np.array([[np.nan, 1, 1], [-5, np.nan, 1], [9, 1, np.nan], [np.inf, -np.inf, 0]]).T
    order = np.random.default_rng(0).permutation(64)
    (value, n), gradients = outputs(fitter)(*np.c_[[X, Y, W], junk][:, order])
    (expected, _), expected_gradients = outputs(fitter)(X, Y, W)
    assert n == 60
    close(value, expected, 1e-9)
    close(gradients, np.pad(expected_gradients, ((0, 0), (0, 4)))[:, order], 1e-7)
    assert not np.asarray(gradients)[:, order >= 60].any()


@both
def test_each_curve_of_a_batch_is_its_own_fit(fitter, pick):
    x, y = np.stack([X, X**2])[:, None], Y + np.outer([0, 1, 2], np.sin(15 * X))
    batch = fitter(x, y, weights=W)
    assert batch.lam.shape == batch(0.5).shape == (2, 3)
    assert "6 OK" in repr(batch)
    for i, j in np.ndindex(2, 3):
        own = fitter(x[i, 0], y[j], weights=W)
        close(batch(AT)[i, j], own(AT), pick(1e-9, 1e-4))
        close(batch.se(AT, 1)[i, j], own.se(AT, 1), pick(1e-9, 1e-3))


@both
def test_vmap_gives_what_broadcasting_does(fitter):
    lams = np.array([0, 0.01, np.inf])
    mapped = jax.vmap(lambda lam: fitter(X, Y, lam=lam))(lams)
    close(mapped(AT), fitter(X, Y, lam=lams)(AT), 1e-5)
    close(jax.vmap(lambda fit: fit(AT))(mapped), mapped(AT), 1e-5)


@both
def test_a_failed_curve_harms_nothing(fitter):
    y, weights, lam = np.tile(Y, (6, 1)), np.tile(W, (6, 1)), np.ones(6)
    y[1], y[2, 0], weights[3, 0], lam[4:] = np.nan, np.inf, -1, (-1, np.nan)

    def loss(x, scale, y, weights, lam):
        fit = fitter(x, y, weights=weights, lam=scale * jnp.asarray(lam))
        return (fit(AT) ** 2).sum() + (fit.se(AT) ** 2).sum() + (fit.df**2).sum(), fit

    gradient, fit = jax.grad(loss, has_aux=True)(X, 0.01, y, weights, lam)
    names = ["OK", "NO_DATA", "INFINITE_DATA", "NEGATIVE_WEIGHT", "BAD_LAM", "BAD_LAM"]
    assert [js.Status(int(code)).name for code in fit.status] == names
    assert fit.ok.tolist() == np.isfinite(fit(0.5)).tolist() == [True] + 5 * [False]
    assert np.isnan([fit.df[1:], fit.sigma[1:], fit.lam[1:], fit.se(0.5)[1:]]).all()
    alone = jax.grad(loss, has_aux=True)(X, 0.01, y[[0] * 6], weights[[0] * 6], lam[[0] * 6])[0]
    close(gradient, alone / 6, 1e-3)


def everything(fitter, rule, x, y, weights, amount, *knots):
    options = (
        {"lam": amount / 100}
        if rule == "lam"
        else {"df": amount + 4}
        if rule == "df"
        else {"lam": rule}
    )
    fit, at = fitter(x, y, *knots, weights=weights, **options), np.array([-0.2, 0.1, 0.47, 0.9])
    numbers = [fit.df, fit.sigma, fit.gcv, fit.reml, fit.log_lam]
    return jnp.concatenate(
        [fit(at), fit.se(at), jnp.stack(numbers)] if rule == "lam" else [fit(at)]
    )


@both
@pytest.mark.parametrize(
    ("rule", "order"), [("lam", 2), ("reml", 2), ("gcv", 1), ("loocv", 1), ("df", 1)]
)
def test_gradients_match_finite_differences(fitter, rule, order, float64):
    point = (1.2 * X - 0.1, Y, W, 0.3, *([KNOTS] if fitter is on_basis else []))
    check_derivatives(partial(everything, fitter, rule), point, order)


@both
def test_float32_gradients_follow_float64(fitter):
    def loss(x, y, weights, lam):
        return (fitter(x, y, weights=weights, lam=lam)(x) ** 3).sum()

    def gradients(lam):
        return gradient(*map(jnp.asarray, (X, Y, W, lam)))

    gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3)))
    for lam in (1e-6, 1e-3, 10.0, np.inf):
        with jax.enable_x64(True):
            expected = jax.device_get(gradients(lam))
        for actual, exact in zip(gradients(lam), expected, strict=True):
            close(actual, exact, 5e-3, 1e-3)
    assert all(np.isfinite(part).all() for part in gradients(0.0))


def test_gradients_through_long_data(float64):
    x, y, weights = sample(5000)
    check_derivatives(lambda x, y, w: on_basis(x, y, weights=w, lam=0.1)(AT), (x, y, weights))


@both
def test_new_values_do_not_recompile(fitter, compilations):
    def use(x, y, lam, knots):
        fit = fitter(x, y, *([knots] if fitter is on_basis else []), lam=lam)
        return fit(x), fit.se(x), fit.lam, fit.ok

    use(X, Y, 0.1, KNOTS)
    compilations.clear()
    use(1.7e9 + np.sort(X), np.where(X < 0.2, np.nan, Y + 1e6), np.inf, 1.7e9 + KNOTS)
    values, *_ = use(np.round(X, 1), -Y, 0, KNOTS**2)
    assert not compilations
    close(np.mean(np.asarray(values)), -Y.mean(), 1e-4, 1)


@both
def test_repr_reads_well(fitter):
    assert repr(fitter(X, Y, df=5, weights=W)).startswith("Fit(n=60, df=5, lam=0.0")
    assert "NO_DATA" in repr(fitter(X, jnp.full(60, jnp.nan), df=5, weights=W))


@both
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"y": Y[:, None]}, ValueError, "a column"),
        ({"x": X[:, None], "y": Y[:, None]}, ValueError, "a column"),
        ({"y": np.c_[Y, Y]}, ValueError, "Transpose"),
        ({"y": Y[:-1]}, ValueError, "same length"),
        ({"weights": [1.0]}, ValueError, "same length"),
        ({"y": np.stack([Y, Y]), "lam": np.ones(3)}, ValueError, "lam has"),
        ({"y": [[1, 2], [3]]}, ValueError, "ragged"),
        ({"x": [], "y": [], "weights": []}, ValueError, "no data"),
        ({"y": Y * np.nan}, ValueError, "no data"),
        ({"y": np.where(X < 0.5, Y, np.inf)}, ValueError, "infinite"),
        ({"weights": -W}, ValueError, "negative"),
        ({"lam": -1}, ValueError, "lam is negative"),
        ({"lam": "aic"}, ValueError, "'reml', 'gcv', 'loocv'"),
        ({"df": 4}, ValueError, "not both"),
        ({"y": Y * 1j}, TypeError, "real numbers"),
        ({"x": X.astype(str)}, TypeError, "text"),
    ],
)
@pytest.mark.quick
def test_faults(fitter, change, error, words):
    with pytest.raises(error, match=words):
        fitter(**{"x": X, "y": Y, "weights": W, "lam": 1.0, **change})


def test_every_status_has_a_message():
    assert len({status.message for status in js.Status}) == len(js.Status)


@both
def test_gradients_survive_large_y_and_a_heavy_point(fitter):
    """Adding one to all y adds one to the curve."""

    def value(y, weights, log_lam):
        return fitter(X, y, weights=weights, lam=jnp.exp(log_lam))(0.5)

    for scale, heavy in [(1e12, 1), (1, 1e9)]:
        weights = np.where(np.arange(60) == 20, heavy, W)
        gradients = jax.grad(value, (0, 1, 2))(scale * Y, weights, -8.0)
        close(gradients[0].sum(), 1, 1e-4)
        assert all(np.isfinite(part).all() for part in gradients)


@pytest.mark.parametrize(
    ("fitter", "far"),
    [(js.smoothing_spline, 999_999), (js.penalized_spline, 999_999)],
)
def test_one_far_x_does_not_spoil_float32(fitter, far):
    x = np.where(X.max() == X, far, X)
    with jax.enable_x64(True):
        expected = np.asarray(fitter(x, Y, weights=W)(AT[:36]))
    close(fitter(x, Y, weights=W)(AT[:36]), expected, 1e-5)
