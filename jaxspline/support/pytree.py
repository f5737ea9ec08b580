"""Immutable pytrees whose constructors may validate, since JAX never calls them."""

import dataclasses
import json
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as part of the tree's structure: a new value of it recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


def as_tuples(value: Any) -> Any:
    """Static fields, as they were before JSON made lists of them."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """A frozen dataclass that is a JAX pytree and hashes by identity, so that it can be jitted."""

    def __init_subclass__(cls) -> None:
        has_own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not has_own_init)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Self) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(tree)
            return [values[name] for name in leaves], tuple(values[name] for name in fixed)

        def flatten_with_keys(tree: Self) -> tuple[list[Any], tuple[Any, ...]]:
            children, options = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), options

        def unflatten(options: Any, children: Any) -> Any:
            return cls._assemble(**dict(zip(fixed + leaves, (*options, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__qualname__}",
            serialize_auxdata=lambda options: json.dumps(options).encode(),
            deserialize_auxdata=lambda text: as_tuples(json.loads(text)),
        )

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    @classmethod
    def _assemble(cls, **fields: Any) -> Self:
        """Build from ready fields, without the constructor's conversions and checks."""
        tree = object.__new__(cls)
        tree._set(**fields)
        return tree

    def _replace(self, **fields: Any) -> Self:
        return self._assemble(**{**vars(self), **fields})

    def _describe(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self).items())

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({self._describe()})"
        except (AttributeError, TypeError, ValueError, IndexError):  # leaves that are not arrays
            return f"{type(self).__name__}({Pytree._describe(self)})"
