"""tests/data/saved holds files of each format, which every later release must open."""

import io
import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspline as js
from jaxspline import storage
from tests.helpers import close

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


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_released_files_open_and_are_saved_again_unchanged(path, tmp_path):
    saved = js.load(path)
    for actual, expected in zip(use(saved["item"], saved["query"]), saved["answers"], strict=True):
        close(actual, expected, 1e-4)
    js.save(tmp_path / "copy", saved)
    again = js.load(tmp_path / "copy")
    assert jax.tree.structure(again) == jax.tree.structure(saved)
    for new, old in zip(jax.tree.leaves(again), jax.tree.leaves(saved), strict=True):
        assert (type(new), np.asarray(new).tobytes()) == (type(old), np.asarray(old).tobytes())


def test_every_kind_has_a_released_file():
    text = "".join(np.load(path)["jaxspline"].tobytes().decode() for path in FILES)
    assert [kind for kind in storage._KINDS if f'"kind": "{kind}"' not in text] == []


def test_precision_is_never_lost(tmp_path):
    with jax.enable_x64(True):
        js.save(tmp_path / "a", js.BSplineBasis([1.7e9, 1.7e9 + 0.1]))
        assert js.load(tmp_path / "a").knots[1] == 1.7e9 + 0.1
    with pytest.raises(ValueError, match="jax_enable_x64"):
        js.load(tmp_path / "a")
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
    for content in (b"", b"text", whole[:-40], bytes(flipped), archive(x=[1]), pickled, unknown):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"not written by js\.save, or has been cut short"):
            js.load(path)
    path.write_bytes(with_manifest(None, storage.VERSION + 1))
    with pytest.raises(ValueError, match="newer jaxspline"):
        js.load(path)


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
