import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxspline as js
from jaxspline.models import contraction
from tests.helpers import KNOTS, check_derivatives, close, scipy_basis, scipy_penalty, single

EVEN = js.uniform_knots(0, 1, 3)
X = single(np.r_[np.random.default_rng(0).uniform(-0.4, 1.4, (29, 3)), [[0, 0.25, 1]]])


def layer_on(basis, outputs=4, **options):
    layer = js.SplineLayer(basis, 3, outputs, key=jax.random.key(0), **options)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: jnp.asarray(0.5 * random.normal(size=leaf.shape)), layer)


@pytest.mark.parametrize(("knots", "outputs"), [(EVEN, 4), (KNOTS, 4), (EVEN, 1)])
@pytest.mark.quick
def test_a_layer_is_a_sum_of_scipy_splines(knots, outputs, pick):
    layer = layer_on(js.BSplineBasis(knots), outputs)
    coef, inside, basis = np.asarray(layer.coef), X.clip(0, 1), scipy_basis(knots)
    design = basis(inside) + (X - inside)[..., None] * basis(inside, 1)
    close(layer(X), np.einsum("nij,ijo->no", design, coef), pick(1e-13, 1e-5))
    close(
        layer.roughness(),
        np.einsum("ijo,jk,iko", coef, scipy_penalty(knots), coef),
        pick(1e-12, 1e-5),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: js.NaturalBasis(EVEN),
        lambda: js.PeriodicBasis(EVEN, 2),
        lambda: js.PeriodicBasis(KNOTS),
        lambda: js.TruncatedPowerBasis(EVEN, 2),
        lambda: js.BSplineBasis(EVEN, 1, extrapolate="zero"),
        lambda: js.BSplineBasis(EVEN, 4, extrapolate="constant"),
        lambda: js.BSplineBasis(EVEN, 0, extrapolate="nan"),
        lambda: js.BSplineBasis(np.stack([EVEN, 2 * EVEN - 0.5, EVEN / 2])),
    ],
)
def test_on_any_basis_it_equals_its_splines(make):
    layer = layer_on(make())
    close(layer(X), layer.splines(X.T).sum(axis=1).T, 2e-5, nan=layer.basis.extrapolate == "nan")


def test_epoch_times_keep_their_digits():
    close(
        layer_on(js.BSplineBasis(1.7e9 + 64 * KNOTS))(1.7e9 + 64 * X),
        layer_on(js.BSplineBasis(KNOTS))(X),
        1e-5,
    )


@pytest.mark.parametrize(("knots", "learn"), [(EVEN, False), (KNOTS, True)])
def test_gradients_in_chunks(knots, learn, float64, monkeypatch):
    monkeypatch.setattr(contraction, "DESIGN_ENTRIES", 200)
    leaves, structure = jax.tree.flatten(layer_on(js.BSplineBasis(knots), learn_knots=learn))
    check_derivatives(
        lambda x, *own: structure.unflatten(own)(x), (X[:29], *leaves), 1 if learn else 2
    )


def test_a_nan_row_adds_nothing_to_gradients():
    layer, x = (
        layer_on(js.BSplineBasis(EVEN)),
        np.where(np.arange(30)[:, None] == 4, [np.nan, 0, 0], X),
    )
    assert np.isnan(layer(x)).any(axis=1).tolist() == (np.arange(30) == 4).tolist()
    gradient = jax.grad(lambda layer, x: (layer(x) ** 2).sum())
    close(gradient(layer, x).coef, gradient(layer, np.delete(X, 4, axis=0)).coef, 1e-5)


def test_optimisers_leave_fixed_knots_alone_and_learned_ones_in_order():
    fixed, optimizer = layer_on(js.BSplineBasis(KNOTS)), optax.adamw(1.0, weight_decay=0.5)
    with jax.numpy_dtype_promotion("standard"):
        updates = optimizer.update(fixed, optimizer.init(fixed), fixed)[0]
    assert (optax.apply_updates(fixed, updates).knots == np.tile(KNOTS, (3, 1))).all()
    wild = jax.tree.map(lambda leaf: 1e4 * leaf, layer_on(js.BSplineBasis(KNOTS), learn_knots=True))
    assert (np.diff(wild.knots) > 0).all()
    assert (wild.knots[:, np.array([0, -1])] == np.array([[0.0, 1.0]])).all()


def test_a_deep_stack_keeps_its_signal_and_gradient():
    basis, x = (
        js.BSplineBasis(js.uniform_knots(-1, 1, 15)),
        np.random.default_rng(0).uniform(-1, 1, (64, 16)),
    )
    layers = [
        js.SplineLayer(basis, 16, 16, key=key) for key in jax.random.split(jax.random.key(0), 20)
    ]

    def network(x):
        for layer in layers:
            x = layer(x)
        return x

    output, pull_back = jax.vjp(network, jnp.asarray(x))
    assert 0.5 < output.std(axis=0).mean() / x.std() < 2
    assert 0.5 < pull_back(jnp.asarray(x))[0].std() / x.std() < 2


def test_new_grids_keep_the_function():
    layer = layer_on(js.BSplineBasis(EVEN), learn_knots=True)
    finer = layer.refine(3)
    assert finer.knot_moves.shape == (3, 12)
    close(finer(X), layer(X), 1e-4)
    # Two clusters with a void between, a constant input and a missing one.
    x = np.c_[np.r_[0:0.1:15j, 0.9:1:15j], np.full(30, 0.3), np.full(30, np.nan)]
    smooth = js.SplineLayer(js.BSplineBasis(EVEN), 3, 4, key=jax.random.key(0))
    adapted, inside = smooth.adapt(x, 11), X.clip(0, 1)
    assert (np.asarray(adapted.knots[0]) < 0.15).sum() >= 5
    # The new knots leave out two of the old, so they cannot hold the function exactly. The nearest
    # one is 1.3e-3 away with 11 knots, and that falls about eightfold as their number doubles.
    for count, tolerance in [(11, 1.5e-3), (23, 2.5e-4)]:
        close(smooth.adapt(x, count)(np.nan_to_num(x)), smooth(np.nan_to_num(x)), tolerance)
    close(adapted(inside), smooth(inside), 5e-2)


def test_an_activation_starts_as_its_function_and_learns_for_each_feature():
    basis = js.BSplineBasis(js.uniform_knots(-2, 2, 9))
    activation = js.SplineActivation(basis, 3)
    close(activation(X), X / (1 + np.exp(-X)), 1e-3)
    gradient = jax.grad(lambda own: own(X)[:, 1].sum())(activation).coef
    close(
        gradient,
        np.outer([0, 1, 0], scipy_basis(np.asarray(basis.knots))(X[:, 1]).sum(axis=0)),
        1e-5,
    )


def test_a_model_survives_export_with_any_batch_size():
    basis = js.BSplineBasis(KNOTS)
    model = (
        layer_on(basis, learn_knots=True),
        js.SplineActivation(basis, 4),
        js.MonotoneSpline(basis, np.sin(range(10))),
    )

    def forward(model, x):
        hidden = model[1](model[0](x))
        return model[2].inverse(hidden) + model[2].log_derivative(hidden)

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float32)
    saved = jax.export.export(jax.jit(forward))(model, rows).serialize()
    close(jax.export.deserialize(saved).call(model, np.float32(X)), forward(model, X), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: layer_on(js.BSplineBasis(EVEN))(X.T), ValueError, "3 inputs on its last axis"),
        (lambda: layer_on(js.BSplineBasis(np.stack([EVEN] * 2))), ValueError, "each of 3 inputs"),
        (
            lambda: jax.jit(lambda knots: layer_on(js.BSplineBasis(knots)))(EVEN),
            TypeError,
            "learn_knots",
        ),
        (
            lambda: jax.jit(lambda own: own.refine())(layer_on(js.BSplineBasis(EVEN))),
            TypeError,
            "outside jit",
        ),
    ],
)
def test_faults(call, error, words):
    with pytest.raises(error, match=words):
        call()
