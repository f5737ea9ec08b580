"""Fits work in float64 inside a float32 program, and nothing of that shows outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxspline as js
from jaxspline.support import loops
from tests.helpers import AT, KNOTS, close, sample

X, Y, W = sample()


def loss(log_lam, y):
    fit = js.penalized_spline(X, y, js.BSplineBasis(KNOTS), lam=jnp.exp(log_lam))
    return (fit(0.3) ** 2 + fit.df).sum()


def in_scan(log_lam, y):
    return lax.scan(lambda total, row: (total + loss(log_lam, row), None), 0 * log_lam, y)[0]


def in_cond(log_lam, y):
    return lax.cond(log_lam < 0, loss, lambda log_lam, _: log_lam, log_lam, y)


WAYS = {
    "hessian": jax.hessian(loss),
    "reverse twice": jax.grad(jax.grad(loss)),
    "forward": jax.jacfwd(loss, 1),
    "mixed": jax.jacrev(jax.jacfwd(loss), 1),
    "vmap of grad": jax.vmap(jax.grad(loss), (None, 0)),
    "grad of vmap": jax.grad(lambda *point: jax.vmap(loss, (None, 0))(*point).sum()),
    "scan": jax.grad(in_scan),
    "cond": jax.grad(in_cond),
    "checkpoint": jax.grad(jax.checkpoint(loss)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WAYS)
def test_every_transformation_gives_the_float64_answer_in_float32(name):
    def result():
        return jax.jit(WAYS[name])(jnp.asarray(-6.0, float), jnp.stack([Y, Y**2]))

    with jax.enable_x64(True):
        expected = np.asarray(result())
    assert result().dtype == np.float32
    close(result(), expected, 2e-5)


def test_numpy_digits_pass_through_a_trace():
    """The data are constants here, which must not leave a marked call with unused arguments."""
    y = 1e9 + Y
    traced = jax.jit(lambda lam: js.smoothing_spline(X, y, lam=lam)(AT, deriv=1))(0.01)
    close(traced, js.smoothing_spline(X, Y, lam=0.01)(AT, deriv=1), 1e-5)


def test_the_users_functions_run_in_their_own_mode():
    seen = set()

    def score(prediction, y):
        seen.add(
            (jax.config.read("jax_enable_x64"), prediction.dtype.name, jnp.zeros(()).dtype.name)
        )
        return abs(prediction - y)

    assert js.validation_loss(X, Y, lam=0.01, score=score).dtype == np.float32
    assert seen == {(False, "float32", "float32")}


def test_a_fit_can_be_exported_for_two_platforms():
    def fit(y):
        return js.smoothing_spline(X, y, lam=0.01).se(AT)

    exported = jax.export.export(jax.jit(fit), platforms=["cpu", "cuda"])(np.float32(Y))
    close(jax.export.deserialize(exported.serialize()).call(np.float32(Y)), fit(Y), 1e-6)


def test_a_band_can_be_exported_for_any_number_of_points():
    fit, points = js.smoothing_spline(X, Y), jax.export.symbolic_shape("points")
    exported = jax.export.export(jax.jit(fit.se))(jax.ShapeDtypeStruct(points, np.float32))
    close(exported.call(np.float32(AT)), fit.se(AT), 1e-6)


def test_the_filters_are_one_kernel_or_else_a_plain_scan(monkeypatch):
    def run():
        jax.clear_caches()
        program = jax.jit(lambda y: js.smoothing_spline(X, y, lam=0.01)(AT)).lower(Y).compile()
        return 'xla_cpu_small_call="true"' in program.as_text(), np.asarray(program(Y))

    marked, values = run()
    assert marked == loops.HONOURS_MARK
    monkeypatch.setattr(loops, "HONOURS_MARK", False)
    close(run()[1], values, 1e-6)
    jax.clear_caches()
