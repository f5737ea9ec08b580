"""`save` and `load`. docs/results.md describes the format."""

import dataclasses
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.additive.fit import AdditiveFit, TermPosterior
from jaxspline.additive.terms import Categorical, Line
from jaxspline.bases.bspline import BSplineBasis
from jaxspline.bases.natural import NaturalBasis
from jaxspline.bases.penalties import Penalty
from jaxspline.bases.periodic import PeriodicBasis
from jaxspline.bases.spline import Spline
from jaxspline.bases.surface import Surface
from jaxspline.bases.tensor import AdditiveBasis, TensorBasis
from jaxspline.bases.truncated import TruncatedPowerBasis
from jaxspline.fitting.baselines import RefitPosterior
from jaxspline.fitting.fit import Fit, Selection
from jaxspline.fitting.on_basis import CoefficientPosterior, OnBasis
from jaxspline.fitting.smoothing import ChainPosterior
from jaxspline.models.layers import SplineActivation, SplineLayer
from jaxspline.models.monotone import MonotoneSpline
from jaxspline.models.priors import CentredBasis, SmoothPrior
from jaxspline.polynomial.curve import PiecewisePolynomial
from jaxspline.polynomial.pieces import Pieces
from jaxspline.polynomial.spans import Frame
from jaxspline.support.arrays import out_of_reach
from jaxspline.support.origin import Origin
from jaxspline.support.pytree import Pytree
from jaxspline.support.shift import Shift
from jaxspline.tuning.free_knots import KnotChoice
from jaxspline.tuning.tune import History, Tuned

VERSION = 1
MANIFEST = "jaxspline"

# The names and the fields of these classes are the format. To change one, raise the version and
# have `_decode` migrate the old.
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kinds in (
        (BSplineBasis, NaturalBasis, PeriodicBasis, TruncatedPowerBasis),
        (TensorBasis, AdditiveBasis, Categorical, Line),
        (Spline, PiecewisePolynomial, Surface, Pieces, Frame, Origin),
        (Fit, AdditiveFit, Tuned, History, Selection, KnotChoice),
        (CoefficientPosterior, ChainPosterior, TermPosterior, RefitPosterior, OnBasis, Penalty),
        (SplineLayer, SplineActivation, MonotoneSpline, CentredBasis, SmoothPrior),
        (Shift,),
    )
    for kind in kinds
}


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a basis, curve, fit, batch or layer to one `.npz` file, with every digit.

    Lists, tuples and dicts of these, and of arrays, numbers and text, are saved too. The file
    appears whole or not at all, under exactly the name given.

    >>> js.save("line.npz", js.interpolating_spline([0, 1], [0, 2]))
    >>> float(js.load("line.npz")(0.5))
    1.0
    """
    arrays: dict[str, Any] = {}
    manifest = json.dumps({"version": VERSION, "object": _encode(obj, arrays)})
    arrays[MANIFEST] = np.frombuffer(manifest.encode(), np.uint8)
    target = Path(path).resolve()
    draft = target.with_name(f"{target.name[:100]}.{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, in this release or an earlier one. No code in the file is run.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, or if it is in float64
            and JAX's x64 mode is off.
    """
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                manifest = json.loads(archive[MANIFEST].tobytes())
                if manifest["version"] > VERSION:
                    raise _Refusal(
                        f"is in format {manifest['version']}, from a newer jaxspline than this "
                        f"one, which reads up to format {VERSION}. Upgrade jaxspline."
                    )
                return _decode(manifest["object"], archive)
        except _Refusal as refusal:
            raise ValueError(f"{path} {refusal}") from None
        except _DAMAGE as error:
            raise ValueError(
                f"{path} was not written by js.save, or has been cut short or damaged ({error!r})."
            ) from None


class _Refusal(Exception):
    """The file is sound, but cannot be opened here."""


_DAMAGE = (
    zipfile.BadZipFile,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
)


def _field_names(kind: Any) -> list[str]:
    pytree = issubclass(kind, Pytree)
    return [field.name for field in dataclasses.fields(kind)] if pytree else list(kind._fields)


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    kind = type(value)
    if _KINDS.get(kind.__name__) is kind:
        fields = {name: _encode(getattr(value, name), arrays) for name in _field_names(kind)}
        return {"kind": kind.__name__, "fields": fields}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value, arrays)
    if kind in (list, tuple):
        return {kind.__name__: [_encode(item, arrays) for item in value]}
    if kind is dict:
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"js.save needs text for a dict's keys, found {list(value)[:5]}.")
        return {"dict": {key: _encode(item, arrays) for key, item in value.items()}}
    if value is None or kind in (bool, int, float, str):
        return value
    raise TypeError(
        f"js.save cannot hold a {kind.__name__}. It takes bases, curves, fits, layers, arrays, "
        "numbers and text, and lists, tuples and dicts of them."
    )


def _encode_array(value: Any, arrays: dict[str, Any]) -> Any:
    if out_of_reach(value):
        raise TypeError("js.save needs the values: call it outside jit, with all on this machine.")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("js.save cannot hold a masked array. Fill it with NaN.")
    array, name = np.asarray(value), str(len(arrays))
    node = {"array": name, "jax": isinstance(value, jax.Array)}
    if array.dtype.kind not in "biufcMmSU":
        if not jnp.issubdtype(array.dtype, jnp.floating):  # float32 holds bfloat16 and the like
            raise TypeError(f"js.save cannot hold an array of {array.dtype}.")
        array, node["dtype"] = array.astype(np.float32), array.dtype.name
    arrays[name] = array
    return node


def _decode(node: Any, archive: Any, ours: bool = False) -> Any:
    """`ours` is whether the node lies inside one of the library's objects."""
    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = archive[node["array"]]
        array = array.astype(jnp.dtype(node["dtype"])) if "dtype" in node else array
        if (ours or node["jax"]) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise _Refusal(
                f"holds {array.dtype}, which JAX would round, since its x64 mode is off. Turn that "
                'on first: jax.config.update("jax_enable_x64", True).'
            )
        return jnp.asarray(array) if node["jax"] else array
    if "kind" in node:
        kind = _KINDS[node["kind"]]
        fields = {name: _decode(node["fields"][name], archive, True) for name in _field_names(kind)}
        return kind._assemble(**fields) if issubclass(kind, Pytree) else kind(**fields)
    if "dict" in node:
        return {key: _decode(item, archive, ours) for key, item in node["dict"].items()}
    container = list if "list" in node else tuple
    return container(_decode(item, archive, ours) for item in node[container.__name__])
