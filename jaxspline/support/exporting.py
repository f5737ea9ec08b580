"""The names under which `jax.export` serialises our types. They do not follow module paths."""

import json
from collections import Counter
from collections.abc import Callable, Hashable

import jax

from jaxspline.support.types import Json

# Functions exported with release 0.2.0 name each type after one of these modules.
_RELEASED_IN = {
    "AdditiveBasis": "bases.tensor",
    "Asymmetric": "objectives.losses",
    "BSplineBasis": "bases.bspline",
    "Categorical": "additive.terms",
    "CentredBasis": "models.priors",
    "History": "tuning.tune",
    "KnotChoice": "tuning.free_knots",
    "Line": "additive.terms",
    "MonotoneSpline": "models.monotone",
    "NaturalBasis": "bases.natural",
    "Origin": "support.origin",
    "PeriodicBasis": "bases.periodic",
    "Quantile": "objectives.quantile",
    "Selection": "fitting.fit",
    "Shift": "support.shift",
    "SmoothPrior": "models.priors",
    "Spline": "bases.spline",
    "SplineActivation": "models.layers",
    "SplineLayer": "models.layers",
    "Surface": "bases.surface",
    "TensorBasis": "bases.tensor",
    "TruncatedPowerBasis": "bases.truncated",
}
_definitions: Counter[str] = Counter()


def exportable[Kind: type](kind: Kind) -> Kind:
    """Let a named tuple be an argument or a result of an exported function."""
    return jax.export.register_namedtuple_serialization(kind, serialized_name=_name(kind))  # type: ignore[return-value]


def register_pytree(
    kind: type, unflatten: Callable[..., object], defaults: tuple[object, ...]
) -> None:
    """The same for a pytree whose static fields JSON can hold.

    Args:
        defaults: for each static field, the value that it has in exports made before it existed.
    """

    def read_options(text: bytes) -> tuple[Hashable, ...]:
        options = _as_tuples(json.loads(text))
        return options + defaults[len(options) :]

    def register(own: type, name: str) -> None:
        jax.export.register_pytree_node_serialization(
            own,
            serialized_name=name,
            serialize_auxdata=lambda options: json.dumps(options).encode(),
            deserialize_auxdata=read_options,
            from_children=unflatten,
        )

    name = _name(kind)
    register(kind, name)
    if module := _RELEASED_IN.get(name.removeprefix("jaxspline.")):
        # JAX takes one name for each type, so the old name gets an empty type of its own.
        register(type(kind.__name__, (), {}), f"jaxspline.{module}.{kind.__name__}")


def _name(kind: type) -> str:
    """A user's subclass goes by its full name, with a count if it is defined again."""
    ours = kind.__module__.startswith("jaxspline.")
    name = f"{'jaxspline' if ours else kind.__module__}.{kind.__qualname__}"
    _definitions[name] += 1
    return name if _definitions[name] == 1 else f"{name}#{_definitions[name]}"


def _as_tuples(value: Json) -> Json:
    """Static fields, as they were before JSON made lists of them."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
