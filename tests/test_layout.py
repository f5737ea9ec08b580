import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxspline as js

FLOORS = [
    "support",
    "data",
    "polynomial",
    "bases",
    "terms",
    "solvers",
    "selection",
    "likelihoods",
    "fitters",
    "knots",
    "tuning",
    "models",
    "storage",
]
PACKAGE = Path(js.__file__).parent


def floor_of(path):
    return path.relative_to(PACKAGE).parts[0]


def test_no_files_import_each_other_in_a_circle():
    """Imports within functions, and those for types alone, count too."""
    imports = {}
    for path in PACKAGE.rglob("[a-z]*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        imports[".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)] = {
            name
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        }
    assert set(graphlib.TopologicalSorter(imports).static_order()) > set(imports)


@pytest.mark.quick
def test_each_floor_imports_only_from_those_below():
    files = list(PACKAGE.glob("*/**/*.py"))
    assert {floor_of(path) for path in files} == set(FLOORS)
    for path in files:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxspline"):
                floor = node.module.split(".")[1]
                assert FLOORS.index(floor) <= FLOORS.index(floor_of(path)), (path, node.module)


def test_importing_is_light_and_changes_no_setting():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jaxspline;"
        "assert before.items() <= jax.config.values.items();"
        "assert not {'optax', 'narwhals', 'tqdm', 'pandas', 'matplotlib', 'sklearn',"
        "'scipy.interpolate'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent).returncode == 0
