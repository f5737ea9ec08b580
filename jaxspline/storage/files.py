"""`save` and `load`: a zip of NumPy arrays, with a manifest that says what they make up."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxspline.storage import format1, nodes, schema
from jaxspline.support.types import EitherArray, Stored

VERSION = 2
MANIFEST = "jaxspline"
# For each earlier format, what turns one of its records into one of the next format.
_MIGRATIONS = {1: format1.migrate}


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a basis, curve, fit, batch or layer to one `.npz` file, with every digit.

    Lists, tuples and dicts of these, and of arrays, numbers and text, are saved too. The file
    appears whole or not at all, under exactly the name given.

    >>> js.save("line.npz", js.interpolating_spline([0, 1], [0, 2]))
    >>> float(js.load("line.npz")(0.5))
    1.0
    """
    arrays: dict[str, EitherArray] = {}
    manifest = {"version": VERSION, "object": nodes.encode(obj, arrays, schema.describe)}
    arrays[MANIFEST] = np.frombuffer(json.dumps(manifest, allow_nan=False).encode(), np.uint8)
    target = Path(path).resolve()
    draft = target.with_name(f"{uuid.uuid4().hex}.draft")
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


def load(path: str | os.PathLike[str]) -> Stored:
    """Read what `save` wrote, in this release or an earlier one. No code in the file is run.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, or if it is in float64
            and JAX's x64 mode is off.
    """
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return _read(archive)
        except nodes.Refusal as refusal:
            raise ValueError(f"{path} {refusal}") from None
        except MemoryError:
            raise
        except Exception as error:  # each layer from zip to schema has its own ways to fail
            raise ValueError(
                f"{path} was not written by js.save, or has been cut short or damaged ({error!r})."
            ) from error


def _read(archive: Any) -> Any:
    # NumPy would trust an array's header, and may stop reading before the checksum is reached.
    if member := archive.zip.testzip():
        raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
    manifest = json.loads(archive[MANIFEST].tobytes())
    version = manifest["version"]
    if version > VERSION:
        raise nodes.Refusal(
            f"is in format {version}, from a newer jaxspline than this one, which reads up to "
            f"format {VERSION}. Upgrade jaxspline."
        )
    contents = nodes.decode(manifest["object"], archive)
    for earlier in range(version, VERSION):
        contents = nodes.map_records(_MIGRATIONS[earlier], contents)
    return schema.rebuild(contents)
