"""Containers, arrays and records as the nodes of a JSON manifest. Every format shares these."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxspline.support.arrays import out_of_reach
from jaxspline.support.types import EitherArray, Json, Numbers, Stored


@dataclasses.dataclass(frozen=True)
class Record:
    """One object as a file describes it. Its fields may hold further records."""

    kind: str
    fields: dict[str, Stored]


class Refusal(Exception):
    """The file is sound, but cannot be opened here."""


def encode(value: Stored, arrays: dict[str, Numbers], describe: Callable[[Stored], Record]) -> Json:
    """The node for a value. Its arrays are added to `arrays`, and `describe` sees its objects."""

    def each(items: Mapping[str, object]) -> dict[str, Json]:
        return {key: encode(item, arrays, describe) for key, item in items.items()}

    kind = type(value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(value, arrays)
    if kind in (list, tuple):
        return {kind.__name__: [encode(item, arrays, describe) for item in value]}
    if kind is dict:
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"js.save needs text for a dict's keys, found {list(value)[:5]}.")
        return {"dict": each(value)}
    if kind is float and not math.isfinite(value):  # JSON has no such number
        return {"float": str(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    record = describe(value)
    return {"kind": record.kind, "fields": each(record.fields)}


def decode(node: Json, arrays: Mapping[str, np.ndarray]) -> Stored:
    """The value of a node, with a `Record` for each object."""

    def each(items: Mapping[str, Json]) -> dict[str, Stored]:
        return {key: decode(item, arrays) for key, item in items.items()}

    match node:
        case None | bool() | int() | float() | str():
            return node
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"array": name, "jax": on_device}:
            array = arrays[name]
            array = array.astype(jnp.dtype(node["dtype"])) if "dtype" in node else array
            return jax.device_put(unrounded(array)) if on_device else array
        case {"list": [*items]}:
            return [decode(item, arrays) for item in items]
        case {"tuple": [*items]}:
            return tuple(decode(item, arrays) for item in items)
        case {"dict": items}:
            return each(items)
        case {"kind": kind, "fields": fields}:
            return Record(kind, each(fields))
    raise ValueError(f"unknown node {str(node)[:50]}")


def map_records(
    function: Callable[[Record], object], value: Stored, *, inner: bool = True
) -> Stored:
    """Replace each record by a function of it: the inner ones first, or else only the outermost."""

    def visit(item: Stored) -> Stored:
        return map_records(function, item, inner=inner)

    if isinstance(value, Record):
        return function(Record(value.kind, visit(value.fields)) if inner else value)
    if type(value) is dict:  # JAX's own tree functions would sort its keys
        return {key: visit(item) for key, item in value.items()}
    return type(value)(map(visit, value)) if type(value) in (list, tuple) else value


def unrounded(array: Numbers) -> Numbers:
    """The same array, or a refusal if JAX would drop some of its digits."""
    if hasattr(array, "dtype") and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Refusal(
            f"holds {array.dtype}, which JAX would round, since its x64 mode is off. Turn that "
            'on first: jax.config.update("jax_enable_x64", True).'
        )
    return array


def _encode_array(value: EitherArray, arrays: dict[str, Numbers]) -> Json:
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
