"""The GPU's algorithms, run on the CPU, and the programs that a GPU would be given."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir
from scipy.interpolate import CubicSpline, make_lsq_spline

import jaxspline as js
from jaxspline.polynomial import sums
from jaxspline.solvers.kalman import filters
from jaxspline.support import loops, regions
from tests.helpers import (
    AT,
    KNOTS,
    check_derivatives,
    close,
    known,
    sample,
    scipy_basis,
    scipy_penalty,
)
from tests.kinds import KINDS

BASIS = js.BSplineBasis(KNOTS)
CPU_ONLY = "callback|infeed|outfeed|lapack|xla_cpu_small_call = .true"


@pytest.fixture
def as_on_gpu(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, cpu, default: default(*given))
    monkeypatch.setattr(loops, "UNROLL", 2)  # the same sums, and far less to compile
    mlir.register_lowering(regions._region, regions._lowering(cpu=False), platform="cpu")
    yield
    mlir.register_lowering(regions._region, regions._lowering(cpu=True), platform="cpu")
    jax.clear_caches()


@pytest.fixture
def tiny_blocks(as_on_gpu, monkeypatch):
    monkeypatch.setattr(filters, "SHORT", 2)
    monkeypatch.setattr(filters, "GPU_BLOCK", 3)


def test_blocks_give_the_exact_answers_on_hard_inputs(tiny_blocks, pick):
    cases = known("hard_inputs")
    x, y, weights, at = (
        js.pad_curves(np.array(case[name], float) for case in cases.values())
        for name in ("x", "y", "weights", "at")
    )
    fits = js.smoothing_spline(x, y, weights=weights, lam=[case["lam"] for case in cases.values()])
    for deriv, name in enumerate(["value", "slope", "curvature"]):
        for found, own, case in zip(np.asarray(fits(at, deriv)), x, cases.values(), strict=True):
            size = np.ptp(case["value"]) / (np.nanmax(own) - np.nanmin(own)) ** deriv
            close(found[: len(case["at"])], case[name], pick(1e-9, 1e-4), size)


def test_blocks_choose_the_same_lam_on_long_data(request):
    x, y, weights = sample(20_001)

    def outputs():
        fit = js.smoothing_spline(x, y, weights=weights)
        return [np.asarray(part) for part in (fit(AT), fit.se(AT), fit.df, fit.reml)]

    expected = outputs()
    request.getfixturevalue("as_on_gpu")
    for ours, theirs in zip(outputs(), expected, strict=True):
        close(ours, theirs, 2e-4)


def test_gradients_through_blocks(tiny_blocks, float64):
    x, y, weights = sample(20)
    y[3] = np.nan

    def outputs(x, weights, log_lam):
        fit = js.smoothing_spline(x, y, weights=weights, lam=jnp.exp(log_lam))
        return fit(AT) + fit.df

    check_derivatives(outputs, (x, weights, -6.0))


def test_sums_and_interpolation_equal_scipy(as_on_gpu, float64):
    x, y, _ = sample(7001)
    x, y = np.unique(x), y[np.unique(x, return_index=True)[1]]
    expected = make_lsq_spline(x, y, np.pad(KNOTS, 3, "edge"))
    close(js.regression_spline(x, y, BASIS).spline.coef, expected.c, 1e-10)
    gradient = jax.grad(lambda coef: js.Spline(BASIS, coef)(x) @ y)(expected.c)
    close(gradient, y @ scipy_basis(KNOTS)(x), 1e-12)
    close(
        js.interpolating_spline(x, y, bc="not-a-knot")(AT[1:-1]), CubicSpline(x, y)(AT[1:-1]), 1e-9
    )


@pytest.mark.parametrize("ftz", [True, False], ids=["flushed", "kept"])
def test_subnormal_weights_count_as_zero(ftz, as_on_gpu, pick):
    """A Gaussian window's weights pass through the subnormal numbers, which only a GPU keeps."""
    x, y, _ = sample(400)
    weights = pick(np.float64, np.float32)(np.exp(-(((x - 0.1) / 0.025) ** 2)))
    tiny = np.finfo(weights.dtype).tiny
    assert ((weights > 0) & (weights < tiny)).any()

    @partial(jax.jit, compiler_options={"xla_cpu_ftz": ftz})
    def outputs(weights):
        fit = js.penalized_spline(x, y, BASIS, weights=weights, lam=1e-6)
        return fit.spline.coef, fit.df, fit.n

    coef, df, n = outputs(weights)
    design, penalty = scipy_basis(KNOTS)(x), scipy_penalty(KNOTS)
    gram = design.T @ (weights[:, None] * design)
    assert int(n) == (weights >= tiny).sum()
    close(df, np.trace(np.linalg.solve(gram + 1e-6 * penalty, gram)), pick(1e-8, 1e-4))
    expected = np.linalg.solve(gram + 1e-6 * penalty, design.T @ (weights * y))
    close(coef, expected, pick(1e-7, 1e-3))


def test_a_nan_cotangent_spoils_only_its_own_piece(as_on_gpu, pick):
    x = np.linspace(0, 1, 5000)
    pulls = np.where(np.arange(5000) == 7, np.nan, 1)
    gradient = jax.grad(lambda coef: js.Spline(BASIS, coef)(x) @ pulls)(jnp.ones(BASIS.size))
    close(gradient[4:], scipy_basis(KNOTS)(x).sum(axis=0)[4:], pick(1e-12, 1e-5))


def sequential_steps(jaxpr):
    """Of one pass: a search's `while` counts once."""
    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(sequential_steps, jaxprs_in_params(equation.params)))
        if equation.primitive.name == "jaxspline_region":
            with equation.params["kind"].scope():
                ways, types = equation.params["ways"], (v.aval for v in equation.invars)
                contents = jax.jit(ways.on_gpu or ways.contents).trace(*types)
                inner = sequential_steps(contents.jaxpr)
        is_scan = equation.primitive.name == "scan"
        total += equation.params["length"] * max(inner, 1) if is_scan else inner
    return total


LONG, BATCH = (
    jax.ShapeDtypeStruct((10**7,), np.float32),
    jax.ShapeDtypeStruct((10**5, 200), np.float32),
)
PROGRAMS = {
    "smooth": (lambda x, y: js.smoothing_spline(x, y, lam=1.0)(x), LONG),
    "interpolate": (lambda x, y: js.interpolating_spline(x, y)(x), LONG),
    "fit": (lambda x, y: js.penalized_spline(x, y, BASIS).se(x), LONG),
    "pull": (jax.grad(lambda x, y: js.Spline(BASIS, x[:10])(y).sum()), LONG),
    "additive": (lambda x, y: js.additive_model(jnp.c_[x, x * y], y, BASIS).df, LONG),
    "robust": (lambda x, y: js.smoothing_spline(x, y, lam=1.0, loss="robust").df, BATCH),
    "batch": (lambda x, y: js.smoothing_spline(x[0], y).df, BATCH),
}


@pytest.mark.parametrize("name", ["smooth", "interpolate", "fit", "pull"])
def test_ten_million_points_take_under_2000_steps(name, as_on_gpu):
    function, data = PROGRAMS[name]
    steps = sequential_steps(jax.make_jaxpr(function)(data, data).jaxpr)
    assert (name != "interpolate") <= steps < 2000  # an interpolant takes one library call


def test_a_cpu_does_not_trace_the_gpu_algorithm(monkeypatch):
    monkeypatch.delattr(filters, "_forward_in_parallel")
    gradient = jax.jit(jax.grad(lambda x, y: js.smoothing_spline(x, y, lam=1.0).df))
    traced = gradient.trace(*[jax.ShapeDtypeStruct((301,), np.float32)] * 2)
    assert "xla_cpu_small_call" in traced.lower().as_text()
    with pytest.raises(NameError, match="_forward_in_parallel"):
        traced.lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("mapped", [False, True], ids=["sharded", "in shard_map"])
def test_each_gpu_of_several_is_given_the_parallel_filter(mapped):
    def smooth(y):
        return js.smoothing_spline(np.arange(3000), y, lam=1.0).df

    mesh, spec = jax.make_mesh((4,), ("curves",)), jax.P("curves")
    y = jax.ShapeDtypeStruct((32, 3000), np.float32, sharding=jax.NamedSharding(mesh, spec))
    function = jax.shard_map(smooth, mesh=mesh, in_specs=spec, out_specs=spec) if mapped else smooth
    assert (
        "_entering_from_right"
        in jax.jit(function).trace(y).lower(lowering_platforms=("cuda",)).as_text()
    )


@pytest.mark.parametrize("name", KINDS)
def test_a_large_batch_of_each_kind_lowers_for_cuda(name):
    """The GPU's algorithms are traced only here, long after the call has returned."""
    kind = KINDS[name]
    y = jax.ShapeDtypeStruct((300, *kind.y.shape[name == "batch" :]), np.float32)
    traced = jax.jit(lambda x, y: kind.fit(x, y)(kind.at)).trace(kind.x, y)
    assert not re.search(CPU_ONLY, traced.lower(lowering_platforms=("cuda",)).as_text())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cuda_program_is_exact_and_stays_on_the_device(name):
    function, data = PROGRAMS[name]
    text = jax.jit(function).trace(data, data).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(CPU_ONLY, text)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)
    # Threads that add into one slot wait for each other, so each chunk has totals of its own.
    updates = re.findall(
        r'"stablehlo.scatter".*?\}\) : \(.*?, .*?, tensor<(.*?)x?f\d+>\)', text, re.DOTALL
    )
    longest = max((int(n) for shape in updates for n in re.findall(r"\d+", shape)), default=0)
    most = {"pull": sums.CHUNK, "fit": 2 * sums.ABREAST * sums.CHUNK}  # Gram-Schmidt pools chunks
    assert name not in most or 0 < longest <= most[name]
