"""Immutable pytrees whose constructors may validate, since JAX never calls them."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, Self, dataclass_transform

import jax

from jaxspline.support.exporting import register_pytree


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as part of the tree's structure: a new value of it recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """A frozen dataclass that is a JAX pytree and hashes by identity, so that it can be jitted."""

    # Whether it has, or inherits, a constructor that is more than a list of its fields.
    _has_constructor = False

    def __init_subclass__(cls) -> None:
        cls._has_constructor |= "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not cls._has_constructor)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Self) -> tuple[list[object], tuple[Hashable, ...]]:
            options = tuple(getattr(tree, name) for name in fixed)
            return [getattr(tree, name) for name in leaves], options

        def flatten_with_keys(
            tree: Self,
        ) -> tuple[list[tuple[Hashable, object]], tuple[Hashable, ...]]:
            children, options = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, leaves), children, strict=True)), options

        def unflatten(options: Iterable[Hashable], children: Iterable[object]) -> Pytree:
            return cls._assemble(**dict(zip(fixed + leaves, (*options, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        register_pytree(cls, unflatten, tuple(getattr(cls, name, None) for name in fixed))

    def _set(self, **fields: object) -> None:
        vars(self).update(fields)

    @classmethod
    def _assemble(cls, **fields: object) -> Self:
        """Build from ready fields, without conversions or checks. Defaults may be left out."""
        tree = object.__new__(cls)
        tree._set(**fields)
        return tree

    def _replace(self, **fields: object) -> Self:
        return self._assemble(**{**vars(self), **fields})

    def _describe(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self).items())

    def __repr__(self) -> str:
        try:
            return f"{type(self).__name__}({self._describe()})"
        except AttributeError, TypeError, ValueError, IndexError:  # leaves that are not arrays
            return f"{type(self).__name__}({Pytree._describe(self)})"
