"""Batches large enough for groups and shared work, where each row must still be its own fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspline as js
from jaxspline.fitters import parts
from tests.helpers import AT, KNOTS, check_derivatives, close, sample

X, Y, W = sample()
BASIS = js.BSplineBasis(KNOTS)
ROWS = [0, 1, 2, 3, 500, 1002]


def curves(x, count=1003):
    random = np.random.default_rng(1)
    frequency, noise = random.uniform(1, 25, (count, 1)), 10 ** random.uniform(-2, 0, (count, 1))
    y = np.sin(frequency * x) + noise * random.normal(size=(count, x.shape[-1]))
    y[1], y[2] = 3 * np.broadcast_to(x, y.shape)[1] - 1, 1e4 + y[2]
    return y


def assert_rows_are_single_fits(batch, single, tolerance):
    values = np.asarray(batch(AT))
    for row in ROWS:
        own = single(row)
        close(values[row], own(AT), tolerance)
        close(batch[row].df, own.df, 30 * tolerance)


def test_curves_with_their_own_x_and_gaps(pick):
    random = np.random.default_rng(0)
    x = random.random((1003, 60))
    y = np.where(random.random(x.shape) < 0.2, np.nan, curves(x))
    x[3, 20:], y[4] = np.nan, np.nan
    batch = js.smoothing_spline(x, y, weights=W)
    assert "1002 OK, 1 NO_DATA" in repr(batch)
    assert_rows_are_single_fits(
        batch, lambda row: js.smoothing_spline(x[row], y[row], weights=W), pick(1e-8, 1e-4)
    )
    close(batch.se(AT)[500], batch[500].se(AT), pick(1e-10, 1e-4))


@pytest.mark.parametrize(
    ("fitter", "options", "x64"),
    [
        (js.smoothing_spline, {}, False),
        (js.smoothing_spline, {"lam": "gcv"}, True),
        (js.penalized_spline, {}, True),
    ],
)
def test_sharing_x_changes_no_answer(fitter, options, x64):
    x, weights = np.round(X * 128) / 128, np.where(X < 0.9, W, 0)
    y = curves(x)
    y[:, 5] = np.nan
    with jax.enable_x64(x64):
        shared = fitter(x, y, weights=weights, **options)
        y[0, 6] = np.nan  # now the rows differ, and nothing is shared
        apart = fitter(x, y, weights=weights, **options)
        for name in ("df", "gcv", "sigma"):
            ours, theirs = (np.asarray(getattr(fit, name))[3:] for fit in (shared, apart))
            # Two minima may tie to within what the grid can tell.
            assert np.isclose(ours, theirs, rtol=1e-7 if x64 else 2e-3, atol=0).mean() > 0.995
        close(shared.gcv[3:] / apart.gcv[3:], np.ones(1000), 1e-3)
        close(shared(AT)[1:3], apart(AT)[1:3], 1e-8 if x64 else 1e-5)
        close(shared.df[1], 2, 1e-5)
        assert apart.n[0] == shared.n[0] - 1


def test_choosing_the_number_of_knots_for_a_large_batch(float64):
    y = curves(X, 200)
    batch = js.regression_spline(X, y, max_interior=3)
    y[0, 6] = np.nan
    apart = js.regression_spline(X, y, max_interior=3)
    close(batch.selection.scores[2:], apart.selection.scores[2:], 1e-9)
    close(batch(AT)[3:], apart(AT)[3:], 1e-9)


def test_vmap_joins_the_batch_and_gradients_pass_through_groups(float64):
    y, lams = curves(X, 501), np.array([1e-3, 0.1])

    def values(y, lam):
        return js.smoothing_spline(X, y, lam=lam)(0.5)

    pulls = np.asarray(values(np.eye(60), lams[:, None]))
    mapped = jax.vmap(values, (None, 0))
    close(mapped(y, lams), pulls @ y.T, 1e-12)
    scale = np.arange(501.0)[None]
    gradient = jax.grad(lambda y: (scale * mapped(y, lams)).sum())(y)
    close(gradient, scale.T * pulls.sum(axis=0), 1e-12)


@pytest.mark.parametrize(
    ("fitter", "criterion"),
    [
        (js.smoothing_spline, "gcv"),
        (lambda *data, **k: js.penalized_spline(*data, BASIS, **k), "reml"),
    ],
    ids=["smoother", "basis"],
)
def test_a_joint_lam_minimises_the_summed_score(fitter, criterion, float64):
    x = X * np.linspace(0.5, 1, 8)[:, None]
    y = np.sin(6 * x) + np.random.default_rng(0).normal(size=x.shape) * np.arange(1, 9)[:, None] / 9
    y[1], y[2, 2:], y[3, 30:] = np.nan, np.nan, np.nan
    fit = fitter(x, y, lam=criterion, joint_lam=True)
    assert fit.ok.tolist() == [True, False] + 6 * [True]
    assert len(set(fit.lam[fit.ok].tolist())) == 1
    rivals = fitter(
        x, y, lam=float(fit.lam[0]) * np.r_[1, 0.999, 1.001, np.logspace(-6, 6, 8)][:, None]
    )
    scores = (
        np.asarray(rivals.reml)
        if criterion == "reml"
        else np.asarray(rivals.n) * np.log(rivals.gcv)
    )
    assert np.delete(scores, [1, 2], axis=1).sum(axis=1).argmin() == 0


def test_a_joint_df_is_the_mean_and_has_gradients(float64):
    x = X[:20] * np.array([[1], [3], [np.nan]])

    def fit(y, df):
        return js.smoothing_spline(x, y, df=df, joint_lam=True)

    close(fit(Y[:20], 6.0).df[:2].mean(), 6, 1e-9)
    close(fit(Y[:20], 2.0).df[:2], [2, 2], 1e-9)
    assert fit(Y[:20], 21.0).status.tolist() == [js.Status.BAD_DF] * 2 + [js.Status.NO_DATA]
    check_derivatives(lambda df: fit(Y[:20], df)(0.5)[:2], [6.0])
    with pytest.raises(ValueError, match="joint_lam chooses lam"):
        js.smoothing_spline(X, Y, lam=1.0, joint_lam=True)


def test_a_batch_is_indexed_like_an_array():
    coef = np.random.default_rng(0).normal(size=(2, 3, 10))
    batches = [
        js.smoothing_spline(np.stack([X, X**2])[:, None], Y + np.zeros((3, 1)), weights=W),
        js.Spline(BASIS, coef),
        js.Spline(js.BSplineBasis(np.stack([KNOTS, KNOTS**2])[:, None]), coef[0]),
    ]
    for batch in batches:
        values = np.asarray(batch(0.3))
        for index in [1, (-1, 2), (..., slice(1, None)), jnp.asarray(values > values.mean())]:
            close(batch[index](0.3), values[index], 1e-5)
        assert [row.batch_shape for row in batch] == [(3,)] * len(batch) == [(3,), (3,)]
        for index in (2, (0, 0, 0), np.ones(3, bool)):
            with pytest.raises(IndexError):
                batch[index]
        with pytest.raises(TypeError, match="not a batch"):
            batch[0, 0][0]
    close(jax.jit(lambda batch, i: batch[i, 0](0.3))(batch, 1), values[1, 0], 1e-5)


def test_a_huge_host_batch_goes_in_parts(monkeypatch):
    x, y, lam = 1.7e9 + np.stack([X, 2 * X])[:, None], curves(X, 7), np.logspace(-4, 0, 7)
    whole = js.smoothing_spline(x, y, lam=lam)
    monkeypatch.setattr(parts, "PART_POINTS", 360)
    in_parts = js.smoothing_spline(x, y, lam=lam)
    for ours, expected in zip(*map(jax.tree.leaves, (in_parts, whole)), strict=True):
        close(ours, np.asarray(expected), 1e-5)  # some leaves are rightly zero
    close(in_parts(x), whole(x), 1e-5)


def test_working_memory_does_not_grow_with_the_batch():
    y = jax.ShapeDtypeStruct((1_000_003, 200), np.float32)
    program = jax.jit(jax.vmap(lambda x, y: js.smoothing_spline(x, y, lam=1.0))).lower(y, y)
    assert program.compile().memory_analysis().temp_size_in_bytes < 5e7
