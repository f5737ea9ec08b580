"""Batches sharded over the four CPU devices that conftest asks for."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxspline as js
from tests.helpers import AT, KNOTS, close, sample

X, Y, _ = sample()
CURVES = np.float32(Y + np.linspace(0, 2, 8)[:, None] * np.sin(15 * X))
CURVES[5, 10:], CURVES[6] = np.nan, np.nan


def smoother(y):
    return js.smoothing_spline(X, y)


def on_basis(y):
    return js.penalized_spline(X, y, js.BSplineBasis(KNOTS), lam=1e-3)


def counts(y):
    return js.smoothing_spline(X, y * y, lam=1e-3, family="poisson")


def sharded(values, kind):
    mesh = jax.make_mesh((4,), ("curves",), axis_types=(kind,))
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("curves")))


def run_without_communication(function, y):
    program = jax.jit(function).lower(y).compile()
    assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", program.as_text())
    result = program(y)
    assert result.sharding.is_equivalent_to(y.sharding, result.ndim)
    return result


@pytest.mark.parametrize(
    ("fitter", "way"),
    [
        (smoother, "explicit"),
        (smoother, "shard_map"),
        (smoother, "vmap"),
        (counts, "explicit"),
        (counts, "shard_map"),
        (on_basis, "automatic"),
        (on_basis, "shard_map"),
    ],
)
def test_each_device_fits_its_own_curves(fitter, way):
    def band(y):
        fit = fitter(y)
        return fit(AT) + fit.se(AT)

    y = sharded(CURVES, AxisType.Auto if way == "automatic" else AxisType.Explicit)
    spec = y.sharding.spec
    function = {
        "shard_map": jax.shard_map(band, mesh=y.sharding.mesh, in_specs=spec, out_specs=spec),
        "vmap": jax.vmap(band),
    }.get(way, band)
    actual = run_without_communication(function, y)
    close(actual, band(CURVES), 1e-4, nan=True)
    assert np.flatnonzero(np.isnan(actual).any(axis=1)).tolist() == [6]


def test_groups_within_each_device():
    y = np.tile(CURVES[:4], (901, 1))
    fits = js.smoothing_spline(X, sharded(y, AxisType.Explicit), lam=1e-3)
    assert fits.df.sharding.spec == jax.P("curves")
    close(fits[3603](AT), js.smoothing_spline(X, y[3603], lam=1e-3)(AT), 1e-5)


def test_a_shared_gradient_adds_up_across_devices():
    slope = jax.jit(jax.grad(lambda lam, y: js.smoothing_spline(X, y, lam=lam)(0.5).sum()))
    close(slope(1e-3, sharded(CURVES, AxisType.Explicit)), slope(1e-3, CURVES), 1e-4)


def test_two_processes_on_loopback(monkeypatch):
    root = Path(__file__).parent.parent
    monkeypatch.setenv("PYTHONPATH", str(root))
    command = [sys.executable, root / "examples/two_processes.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    assert "process 0: 100 curves, mean 1.0, overall 1.5" in output
    assert "process 1: 100 curves, mean 2.0, overall 1.5" in output
