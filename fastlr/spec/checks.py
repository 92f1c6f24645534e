"""Checking a setting that a user gave."""

from numbers import Integral, Real
from typing import Any

from fastlr.errors import InputError


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_flag(value: Any) -> bool:
    return not isinstance(value, str) and value in (True, False)


def is_probability(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {wanted}, not {value!r}")
