"""The wait for a first answer follows the size of the programs, so each has a budget."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import AT, close, sample

BASIS, FEW = (js.BSplineBasis(js.uniform_knots(0, 1, count)) for count in (36, 6))
# Each call, and the most operations that its program may have. That is a tenth more than it needs.
BUDGETS = {
    "smoothing": (lambda x, y: js.smoothing_spline(x, y).interval(AT), 3410),
    "penalized": (lambda x, y: js.penalized_spline(x, y, BASIS).interval(AT), 3450),
    "poisson": (lambda x, y: js.penalized_spline(x, y, BASIS, family="poisson")(AT), 3970),
    "additive": (lambda x, y: js.additive_model(x.reshape(100, 3), y[:100]).df, 6080),
    "batch": (lambda x, y: js.penalized_spline(x, y[:, None] * y[None], BASIS)(AT), 6800),
    "tune": (lambda x, y: js.tune(x, y, FEW).fit(AT), 11000),
    "free knots": (lambda x, y: js.free_knot_spline(x, y)(AT), 8090),
    "gradient": (jax.grad(lambda y, x: (js.penalized_spline(x, y, BASIS)(AT) ** 2).sum()), 4990),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_the_programs_stay_within_their_budgets(name):
    (function, budget), data = BUDGETS[name], jax.ShapeDtypeStruct((300,), np.float32)
    text = jax.jit(function).lower(data, data).as_text()
    count = len(re.findall(r"stablehlo\.(?!constant|return)", text))
    assert 0.7 * budget < count <= budget


@pytest.mark.quick
@pytest.mark.parametrize(
    "fitter",
    [js.penalized_spline, lambda x, y, basis: js.additive_model(np.c_[x, x**2 % 0.1], y, basis)],
    ids=["penalized", "additive"],
)
@pytest.mark.parametrize(("basis", "passes"), [(BASIS, 1), (None, 2)], ids=["named", "default"])
def test_a_new_length_compiles_only_the_passes_over_the_data(fitter, basis, passes, compilations):
    """A default basis takes a second pass, to see whether it should grow."""
    jax.clear_caches()
    fitter(*sample(300)[:2], basis)
    compilations.clear()
    fit = fitter(*sample(1500)[:2], basis)
    assert len(compilations) == passes
    close(fit.sigma, 0.2, 0.05)


def test_a_second_process_finds_its_programs_in_the_disk_cache(tmp_path):
    root = Path(__file__).parent.parent
    settings = re.findall(r"jax\.config\.update.*", (root / "docs/fitting.md").read_text("utf-8"))
    program = [
        "import jax, jaxspline as js",
        *settings,
        "jax.monitoring.register_event_listener(lambda event, **_: print(event))",
        "js.smoothing_spline(range(9), range(9)), js.penalized_spline(range(9), range(9))(0.5)",
    ]

    def events():
        command, path = [sys.executable, "-c", "\n".join(program)], {"PYTHONPATH": str(root)}
        printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | path, text=True)
        return printed.count("cache_misses"), printed.count("cache_hits")

    (misses, _), second = events(), events()
    assert misses > 0
    assert second == (0, misses)
