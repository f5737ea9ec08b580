"""Every docstring example, code block and example program runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

import jaxspline as js
from tests.helpers import close, peak

ROOT = Path(__file__).parent.parent
MODULES = [module.name for module in pkgutil.walk_packages(js.__path__, "jaxspline.")]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.fixture(autouse=True)
def _as_users_run_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def test_docstring_examples():
    names = {"js": js, "np": np, "jax": jax}
    results = [
        doctest.testmod(importlib.import_module(name), globs=dict(names)) for name in MODULES
    ]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert "js" in names
    for fit in names.values():
        assert not isinstance(fit, js.Fit) or fit.ok.any()
        if type(fit) is js.Fit and not fit.batch_shape:
            levels = getattr(getattr(fit.spline, "basis", None), "levels", None)
            assert 0 < peak(fit(fit.spline.knots if levels is None else levels)) < np.inf


def test_the_motorcycle_example(tmp_path):
    names = runpy.run_path(str(ROOT / "examples/motorcycle.py"))
    assert names["tuned"].loss < names["history"].loss[0]
    assert names["resampled"].ok.sum() == 1000
    assert np.std(names["fit"](names["x"]) - names["y"]) < 23  # the data's own is 48
    assert (tmp_path / "motorcycle.png").exists()


def test_the_wage_example(tmp_path):
    names = runpy.run_path(str(ROOT / "examples/wage.py"))
    assert [round(float(fit.df)) for fit in names["fits"].values()][:4] == [5, 4, 7, 5]
    close(names["error"], np.std(names["wage"][names["held_out"]]), 0.1)
    assert names["error"] < np.std(names["wage"][names["held_out"]])
    assert (tmp_path / "wage.png").exists()


def test_the_fertility_example(tmp_path):
    names = runpy.run_path(str(ROOT / "examples/fertility.py"))
    fits, years, births = names["fits"], names["years"], names["births"]
    counts = np.isfinite(births).sum(axis=1)
    assert (births.shape, np.isnan(births).sum(), (counts == 3).sum()) == ((219, 54), 1542, 3)
    assert "210 OK, 9 NO_DATA" in repr(fits)
    for values, margins in names["curves"]:
        assert (np.isfinite(np.asarray(values + margins)).all(axis=1) == (counts > 0)).all()
    values = np.asarray(fits(years))
    for row in np.flatnonzero(counts):
        close(values[row], js.smoothing_spline(years, births[row])(years), 1e-3)
    assert (tmp_path / "fertility.png").exists()


def test_the_learned_knots_example(tmp_path):
    even, quantile, *learned = runpy.run_path(str(ROOT / "examples/learned_knots.py"))[
        "errors"
    ].values()
    assert max(learned) < 0.165 < 0.2 < min(even, quantile)
    assert (tmp_path / "learned_knots.png").exists()


def test_the_quantiles_example(tmp_path):
    close(example("quantiles")["below"], [0.1, 0.25, 0.5, 0.75, 0.9], 0.03)
    assert (tmp_path / "quantiles.png").exists()


def test_the_additive_example(tmp_path):
    age, _, education = example("wage_terms")["model"].terms
    assert 4 < age.df < 8
    assert (np.diff(education(education.spline.basis.levels)) > 0).all()
    assert (tmp_path / "wage_terms.png").exists()


@pytest.mark.quick
def test_the_api_reference_is_current():
    text = runpy.run_path(str(ROOT / "docs/make_api.py"))["reference"]()
    assert text == (ROOT / "docs/api.md").read_text(encoding="utf-8"), "run docs/make_api.py"


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))


def test_the_network_example():
    assert example("kolmogorov_arnold")["rmse"] < 1e-3


def test_the_equinox_example():
    assert example("with_equinox")["loss"] < 1e-3


def test_the_flax_example():
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        pytest.skip(f"this Flax does not work with this JAX: {error}")
    assert example("with_flax")["loss"] < 1e-3


def test_the_numpyro_example():
    assert example("with_numpyro")["distance"] < 1


def test_the_spectra_example():
    try:
        names = example("spectra")
    finally:
        jax.config.update("jax_enable_x64", False)
    assert abs(float(names["params"]["lam"]) - 3) > 0.5
    assert float(names["smoothed"]) < float(names["raw"])
