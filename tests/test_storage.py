"""tests/data/saved holds files of each format, which every later release must open."""

import io
import itertools
import json
import math
import re
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspline as js
from jaxspline.storage import files, schema
from tests.helpers import close
from tests.kinds import KINDS

SAVED = Path(__file__).parent / "data" / "saved"
FILES = sorted(SAVED.glob("*.npz"))


def use(item, query):
    """What a user can get from an object. The file holds the answers that it first gave."""
    if isinstance(item, js.Tuned):
        return [*use(item.fit, query), item.history.loss, item.history.knots]
    if isinstance(item, js.Fit):
        terms = [term.df for term in getattr(item, "terms", [])]
        return [*item.interval(query), item.df, item.log_lam, item.status, *terms]
    return jax.tree.leaves(item(query))


def same(actual, expected):
    """With NaN where the release gave it: for a failed curve, or an undefined statistic."""
    expected = np.asarray(expected, float)
    assert np.shape(actual) == expected.shape
    size = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * size)


def manifest(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(np.load(path)["jaxspline"].tobytes(), parse_constant=refuse)


def assert_identical(new, old):
    assert jax.tree.structure(new) == jax.tree.structure(old)
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        assert (type(a), np.asarray(a).tobytes()) == (type(b), np.asarray(b).tobytes())


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.quick
def test_released_files_open_and_are_saved_again_unchanged(path, tmp_path):
    with jax.enable_x64("float64" in path.stem):
        saved = js.load(path)
        for entry in saved.get("entries", [saved]):
            answers = use(entry["item"], entry["query"])
            assert np.isfinite(answers[0]).any()
            for actual, expected in zip(answers, entry["answers"], strict=True):
                same(actual, expected)
            for name, expected in entry.get("statistics", {}).items():
                same(getattr(entry["item"], name), expected)
        js.save(tmp_path / "copy", saved)
        assert manifest(tmp_path / "copy")["version"] == files.VERSION
        assert_identical(js.load(tmp_path / "copy"), saved)


def test_format_1_keeps_the_statistics_of_a_robust_fit():
    saved = js.load(SAVED / "format1_robust_on_dates.npz")
    assert set(saved["statistics"]) == {"n", "sigma", "gcv", "reml", "weights"}
    assert np.flatnonzero(saved["item"].weights == 0).tolist() == [4, 7]  # absent, and an outlier


@pytest.mark.quick
def test_every_kind_is_documented_and_has_a_released_file():
    text = json.dumps(manifest(SAVED / f"format{files.VERSION}_every_kind.npz"))
    page = (SAVED.parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
    rows = [line.split("|")[1:3] for line in page.splitlines() if line.startswith("| `")]
    for name, kind in schema.KINDS.items():
        assert f'"kind": "{name}"' in text
        (fields,) = [fields for kinds, fields in rows if f"`{name}`" in kinds]
        assert set(re.findall(r"`(\w+)`", fields)) == set(kind.fields)


def test_a_class_may_gain_a_field(monkeypatch):
    class Later(js.Fit):
        dispersion: object = None

    monkeypatch.setitem(schema.KINDS, "fit", schema.KINDS["fit"]._replace(holder=Later))
    saved = js.load(SAVED / "format1_counts.npz")
    assert saved["item"].dispersion is None
    same(saved["item"].interval(saved["query"])[0], saved["answers"][0])


@pytest.mark.parametrize("name", ["smoothing", "robust", "baseline", "additive", "interpolating"])
def test_a_function_of_a_fit_can_be_exported(name):
    kind = KINDS[name]
    fit = kind.fit(kind.x, kind.y)

    def band(fit, at):
        return fit(at) + (fit.se(at) if isinstance(fit, js.Fit) else 0), fit

    serialised = jax.export.export(jax.jit(band))(fit, kind.at).serialize()
    values, again = jax.export.deserialize(serialised).call(fit, kind.at)
    close(values, band(fit, kind.at)[0], 1e-5)
    assert kind.miss(again(kind.at)) < kind.error
    assert not re.search(rb"jaxspline\.[a-z]", serialised)


def test_an_export_of_the_last_release_still_knows_its_arguments():
    exported = jax.export.deserialize(bytearray((SAVED / "exported_by_0.2.0.bin").read_bytes()))
    basis = js.BSplineBasis(js.uniform_knots(0, 1, 2))
    layer = js.SplineLayer(basis, 2, 2, key=jax.random.key(0))
    model = [layer, js.MonotoneSpline(basis), js.Spline(js.Categorical(2), [1.0, 2.0])]
    close(exported.call(model), layer.coef.sum(), 1e-5)


def test_any_name_and_any_number_can_be_saved(tmp_path):
    path, contents = (
        tmp_path / ("温" * 83 + ".npz"),
        {"z": -math.inf, "float": "inf", "a": math.inf},
    )
    js.save(path, [contents, math.nan])
    assert manifest(path)["object"]["list"][1] == {"float": "nan"}
    assert repr(js.load(path)) == repr([contents, math.nan])


@pytest.mark.parametrize("written_by", ["format 1", "save"])
def test_no_flipped_bit_goes_unnoticed(written_by, tmp_path):
    """Some bytes of a zip, such as its dates, mean nothing. Any other must give `ValueError`."""
    path = tmp_path / "file.npz"
    js.save(path, {"long": np.arange(5000, dtype=np.float32), "basis": js.NaturalBasis([0, 1])})
    if written_by == "format 1":
        path.write_bytes((SAVED / "format1_shift.npz").read_bytes())
    whole, expected, refused = path.read_bytes(), js.load(path), 0
    places = sorted({*range(300), *range(len(whole))[-700:]})
    for place, bit in itertools.product(places, (1, 4, 128)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        try:
            assert_identical(js.load(path), expected)
        except ValueError:
            refused += 1
    assert refused > len(places)


def test_precision_is_never_lost(tmp_path):
    with jax.enable_x64(True):
        js.save(tmp_path / "a", js.BSplineBasis([1.7e9, 1.7e9 + 0.1]))
        assert js.load(tmp_path / "a").knots[1] == 1.7e9 + 0.1
    for path in (tmp_path / "a", SAVED / "format1_float64.npz"):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            js.load(path)
    js.save(tmp_path / "b", [np.array([0.1]), jnp.ones(2, jnp.bfloat16), "007", (None, 2**70)])
    double, half, *plain = js.load(tmp_path / "b")
    assert (double[0], half.dtype, plain) == (0.1, jnp.bfloat16, ["007", (None, 2**70)])


def test_damaged_and_foreign_files_get_a_clear_error(tmp_path):
    def archive(**arrays):
        np.savez(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()

    def with_manifest(node, version=1, **arrays):
        text = json.dumps({"version": version, "object": node}).encode()
        return archive(jaxspline=np.frombuffer(text, np.uint8), **arrays)

    whole, path = FILES[0].read_bytes(), tmp_path / "file.npz"
    flipped = bytearray(whole)
    flipped[zipfile.ZipFile(FILES[0]).infolist()[1].header_offset - 1] ^= 1
    pickled = with_manifest({"array": "0", "jax": False}, **{"0": np.array([{}], object)})
    unknown = with_manifest({"kind": "os.system", "fields": {}})
    incomplete = with_manifest({"kind": "spline", "fields": {}}, 2)
    foreign = [
        archive(x=[1]),
        pickled,
        unknown,
        incomplete,
        with_manifest([1]),
        with_manifest(1, 0),
    ]
    for content in (b"", b"text", whole[:-40], bytes(flipped), *foreign):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not written by js\.save, or has been cut short"):
            js.load(path)
    path.write_bytes(with_manifest(None, files.VERSION + 1))
    with pytest.raises(ValueError, match="newer jaxspline"):
        js.load(path)


def test_a_family_from_a_later_release_is_named(tmp_path):
    fit = js.smoothing_spline([0, 1, 2, 3], [0, 1, 0, 1], lam=1)
    js.save(tmp_path / "a", fit._replace(family="tweedie"))
    with pytest.raises(ValueError, match="family 'tweedie', which this jaxspline lacks"):
        js.load(tmp_path / "a")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    js.save(tmp_path / "a", 1)
    with pytest.raises(TypeError, match="cannot hold a set"):
        js.save(tmp_path / "a", [{1}])

    def disk_full(file, **arrays):
        file.write(b"PK")
        raise OSError("no space")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        js.save(tmp_path / "a", 2)
    assert [js.load(path) for path in tmp_path.iterdir()] == [1]
