"""Checking a user's settings, and JSON values against the types that annotations name."""

import dataclasses
import functools
import types
import typing
from numbers import Integral, Real
from typing import Any

from fastlr.errors import InputError

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    types.NoneType: "null",
}
_FAMILIES: dict[type, type] = {int: Integral, float: Real}
_hints = functools.cache(typing.get_type_hints)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_flag(value: object) -> bool:
    return not isinstance(value, str) and value in (True, False)


def is_probability(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {wanted}, not {value!r}")


def _refusal(place: str, wanted: str, value: object) -> InputError:
    return InputError(f"{place} must be {wanted}, not {value!r:.40}")


def _is(kind: type, value: object) -> bool:
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, _FAMILIES.get(kind, kind))


def fields_of(kind: Any, value: object, place: str) -> dict[str, Any]:
    """Check that `value` is an object whose keys fit the dataclass or TypedDict `kind`."""
    if not isinstance(value, dict):
        raise _refusal(place, "an object", value)
    if unknown := value.keys() - _hints(kind).keys():
        raise InputError(f"{place} has the unknown key {min(unknown)!r:.40}")
    required: set[str] = getattr(kind, "__required_keys__", set())
    if missing := required - value.keys():
        raise InputError(f"{place} lacks the key {min(missing)!r}")
    return value


def _union(kinds: tuple[Any, ...], value: object, place: str) -> Any:
    if any(kind in _NOUNS and _is(kind, value) for kind in kinds):
        return value
    if nested := [kind for kind in kinds if kind not in _NOUNS]:
        return parse(nested[0], value, place)
    raise _refusal(place, " or ".join(_NOUNS[kind] for kind in kinds), value)


def _sequence(kind: Any, value: object, place: str) -> Any:
    items = typing.get_args(kind)
    if not isinstance(value, list | tuple):
        raise _refusal(place, "a list", value)
    types = set(map(type, value))  # a list of numbers may have one for each class
    if (kind == list[int] and types <= {int}) or (kind == list[float] and types <= {int, float}):
        return list(value)
    if len(items) == 1 or items[1] is ...:
        items = items[:1] * len(value)
    if len(items) != len(value):
        raise _refusal(place, f"a list of {len(items)}", value)
    return typing.get_origin(kind)(parse(*pair, place) for pair in zip(items, value, strict=True))


def parse(kind: Any, value: Any, place: str) -> Any:
    """Convert a JSON value to the type `kind`. A class may do that itself, in `from_json`."""
    if kind in _NOUNS:
        if not _is(kind, value):
            raise _refusal(place, _NOUNS[kind], value)
        return float(value) if kind is float else value
    if hasattr(kind, "from_json"):
        return kind.from_json(value, place)
    if dataclasses.is_dataclass(kind) or typing.is_typeddict(kind):
        fields = fields_of(kind, value, place).items()
        return kind(**{key: parse(_hints(kind)[key], x, f"{place}.{key}") for key, x in fields})
    if typing.get_origin(kind) in (list, tuple):
        return _sequence(kind, value, place)
    return _union(typing.get_args(kind), value, place)


def is_plain(value: object) -> bool:
    """Return whether it comes back from JSON as the very same types."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return all(map(is_plain, value)) if type(value) is list else type(value) in _NOUNS


def size_in_words(size: float) -> str:
    """Write a size such as 1.5M, in the units that --memory and --max-size take."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f}{'KMGT'[power - 1]}" if power else f"{size:.0f} bytes"
