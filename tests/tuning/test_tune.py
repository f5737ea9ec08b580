import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxspline as js
from tests.helpers import AT, KNOTS, check_derivatives, close, sample

X, Y, W = sample()
HELD_OUT = sample(40, seed=1)[:2]
both = pytest.mark.parametrize("knots", [KNOTS, None], ids=["basis", "smoother"])


def basis_on(knots):
    return None if knots is None else js.BSplineBasis(knots)


def fit_on(knots, x, y, **options):
    if knots is None:
        return js.smoothing_spline(x, y, **options)
    return js.penalized_spline(x, y, basis_on(knots), **options)


@both
@pytest.mark.parametrize("validation", [4, js.Blocks(4)])
def test_folds_are_refits_without_each_fold(knots, validation, pick):
    x, y = np.round(X * 32) / 32, np.where(np.arange(60) < 2, np.nan, Y)
    order = 2 + np.argsort(x[2:], kind="stable")
    folds = [order[k::4] for k in range(4)] if validation == 4 else np.array_split(order, 4)
    total = 0
    for rows in folds:
        fit = fit_on(knots, x, y, lam=0.01, weights=W * ~np.isin(np.arange(60), rows))
        total += W[rows] @ (np.asarray(fit(x))[rows] - y[rows]) ** 2
    loss = js.validation_loss(x, y, basis_on(knots), lam=0.01, weights=W, validation=validation)
    close(loss, total / W[2:].sum(), pick(1e-10, 1e-4))


@both
@pytest.mark.quick
def test_a_validation_set_with_weights_and_its_own_loss(knots, pick):
    x, y, weights = sample(40, seed=1)
    y[0] = np.nan

    def relative(prediction, y):
        return abs(prediction - y) / y

    options = {"lam": 0.01, "weights": W, "loss": relative, "validation": (x, y + 100, weights)}
    errors = relative(np.asarray(fit_on(knots, X, Y + 100, lam=0.01, weights=W)(x)), y + 100)
    expected = np.average(errors[1:], weights=weights[1:])
    close(js.validation_loss(X, Y + 100, basis_on(knots), **options), expected, pick(1e-10, 1e-4))


def test_a_key_makes_the_folds_random():
    losses = [js.validation_loss(X, Y, lam=0.01, key=jax.random.key(seed)) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2]


@both
@pytest.mark.parametrize("validation", [3, HELD_OUT], ids=["folds", "set"])
def test_the_loss_is_differentiable(knots, validation, float64):
    def loss(x, y, weights, log_lam, knots=None):
        options = {"lam": jnp.exp(log_lam), "weights": weights, "validation": validation}
        return js.validation_loss(x, y, basis_on(knots), **options)

    order = 2 if knots is not None and validation == 3 else 1
    check_derivatives(loss, (X, Y, W, -5.0, *([] if knots is None else [knots])), order)


@both
def test_tune_reaches_the_best_loss_of_a_fine_grid(knots, pick):
    grid = js.validation_loss(X, Y, basis_on(knots), lam=np.logspace(-8, 3, 300))
    for start in (None, 100.0):
        tuned = js.tune(X, Y, basis_on(knots), lam=start, learn=("lam",))
        assert tuned.loss == tuned.history.loss.min() <= grid.min() * (1 + pick(1e-7, 1e-5))
    close(tuned.history.lam[0], 100, 1e-5)
    close(tuned.fit(AT), fit_on(knots, X, Y, lam=tuned.fit.lam)(AT), pick(1e-10, 1e-5))


def test_learned_knots_find_a_sharp_feature_in_any_units(pick):
    def truth(x):
        return np.sin(6 * x) + 2 * np.exp(-(((x - 0.6) / 0.02) ** 2))

    random = np.random.default_rng(0)
    x, at, knots = random.random(600), np.linspace(0, 1, 600), js.uniform_knots(0, 1, 10)
    y = truth(x) + 0.05 * random.normal(size=600)
    even = np.mean((np.asarray(fit_on(knots, x, y)(at)) - truth(at)) ** 2)
    for shift, stretch, scale in [(0, 1, 1), (1.7e9, 3600, 1e-15)]:
        tuned = js.tune(shift + stretch * x, scale * y, js.BSplineBasis(shift + stretch * knots))
        learned = np.asarray(tuned.fit(shift + stretch * at)) / scale
        assert np.mean((learned - truth(at)) ** 2) < even / 4
        path = np.asarray(tuned.history.knots)
        assert path.shape == (200, 12)
        assert (np.diff(path) > 0).all()
        assert (path[:, [0, -1]] == [shift, shift + stretch]).all()


def test_tune_under_vmap_with_a_failed_curve():
    def tune(y):
        return js.tune(X, y, js.BSplineBasis(KNOTS), lam=0.01, validation=HELD_OUT, steps=10)

    tuned = jax.vmap(tune)(np.stack([Y, Y * np.nan]))
    assert tuned.fit.ok.tolist() == [True, False]
    close(tuned.history.loss[0], tune(Y).history.loss, 1e-3)
    assert np.isnan(tuned.history.loss[1]).all()


def test_a_fixed_lam_and_repeated_knots_stay_as_they_are(compilations):
    def tune(y, knots):
        return js.tune(X, y, js.BSplineBasis(knots), lam=0.01, learn=("knots",), steps=20)

    tuned = tune(Y, [0, 0.3, 0.3, 0.6, 1])
    knots = tuned.fit.spline.knots
    assert knots[1] == knots[2] != np.float32(0.3)
    close(tuned.history.lam, np.full(20, 0.01), 1e-5)
    compilations.clear()
    tune(2 * Y, [0, 0.2, 0.3, 0.6, 1])
    assert not compilations


@pytest.mark.parametrize("kind", [js.NaturalBasis, js.PeriodicBasis, js.TruncatedPowerBasis])
def test_every_basis_can_be_tuned(kind):
    tuned = js.tune(X, Y, kind(KNOTS), lam=1e-3, steps=30)
    assert type(tuned.fit.spline.basis) is kind
    assert tuned.loss < 0.99 * tuned.history.loss[0]


def test_the_search_gives_a_better_start_and_noise_does_not():
    basis, random = js.BSplineBasis(js.uniform_knots(0, 1, 4)), np.random.default_rng(0)
    x, noise = np.linspace(0, 1, 100), 0.1 * random.normal(size=(9, 100))
    truth = np.stack([np.sin(4 * x) + 2 * (x > 0.87), *8 * [np.sin(4 * x)]])
    tuned = js.tune(x, truth + noise, basis, steps=30)
    close(tuned.history.knots[:, 0], np.tile(basis.knots, (9, 1)), 1e-6)
    assert abs(tuned[0].history.knots[1, 1:-1] - 0.87).max() < 0.1
    even = js.penalized_spline(x, truth + noise, basis)
    ours, theirs = (((np.asarray(fit(x)) - truth) ** 2).mean(axis=1) for fit in (tuned.fit, even))
    assert ours[0] < theirs[0] / 3
    assert ours[1:].mean() < 1.3 * theirs[1:].mean()


def test_a_downstream_objective_with_progress(capsys, float64):
    def objective(fit):
        return (fit(0.25, deriv=1) - 0.3) ** 2 + (fit.df - 5) ** 2

    tuned = js.tune(X, Y, objective=objective, steps=70, progress=True)
    assert "70/70" in capsys.readouterr().err
    close(tuned.loss, objective(tuned.fit), 1e-6)
    grid = js.smoothing_spline(X, Y, lam=np.logspace(-5, 0, 300))
    assert tuned.loss <= objective(grid).min()
    close(tuned.history.loss, js.tune(X, Y, objective=objective, steps=70).history.loss, 1e-6)


def test_any_optax_optimiser():
    tuned = js.tune(X, Y, lam=1e-2, optimizer=optax.lbfgs(), steps=15)
    close(tuned.loss, js.tune(X, Y).loss, 1e-4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: js.tune(X, Y, learn=("knots",)), ValueError, "needs a basis"),
        (lambda: js.tune(X, Y, learn=("degree",)), ValueError, "learn"),
        (lambda: js.tune(X, Y, optimizer=0.1), TypeError, "optax"),
        (lambda: js.tune(X, Y, steps=0), ValueError, "steps"),
        (lambda: js.tune(X, Y, validation=1), ValueError, "validation"),
        (lambda: js.tune(X, Y, validation=(X, Y[:3])), ValueError, "y_val"),
        (lambda: js.tune(X, Y, loss=lambda p, y: (p - y).sum()), ValueError, "one value a point"),
        (lambda: js.tune(X, Y, loss=lambda p, y: p * jnp.nan), ValueError, "not finite"),
        (lambda: js.validation_loss(X, Y, lam="gcv"), TypeError, "must be a number"),
        (
            lambda: js.validation_loss(X, Y, lam=1, validation=(X, Y * np.nan)),
            ValueError,
            "nothing",
        ),
    ],
)
def test_faults(call, error, words):
    with pytest.raises(error, match=words):
        call()
