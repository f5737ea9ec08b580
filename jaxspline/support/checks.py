"""Checks of options, which run at trace time."""

import numbers
from collections.abc import Collection


def whole_number(value: object, name: str, least: int = 0, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a Python integer, found {value!r}. It sets array shapes, so under "
            "jit make it a static argument."
        )
    number = int(value)
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {allowed}, found {number}.")
    return number


def one_of(value: object, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, found {value!r}.")
    return value
