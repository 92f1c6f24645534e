"""A column of a table as a model uses it."""

import math
from dataclasses import dataclass

from fastlr.spec.checks import require

TEXT, CATEGORY, NUMBER, DATE, VECTOR, IGNORE = KINDS = (
    "text",
    "category",
    "number",
    "date",
    "vector",
    "ignore",
)
CYCLES = "weekday", "month", "hour"


def check_kind(name: object, kind: object) -> None:
    require(kind in KINDS, f"the kind of column {name!r}", kind, f"one of {', '.join(KINDS)}")


@dataclass(frozen=True)
class Field:
    name: str
    kind: str
    weight: float = 1.0  # the value of its features; the length of a text's or a vector's
    knots: tuple[float, ...] = ()  # of a number or date: the least, the bins' edges, the largest
    spelling: str | None = None  # how training wrote its numbers or dates, where that can differ
    cycles: tuple[str, ...] = ()  # of a date
    centre: tuple[float, ...] = ()  # of a vector
    spread: float = 1.0  # its mean distance from that

    def __post_init__(self) -> None:
        check_kind(self.name, self.kind)
        numbers = self.weight, self.spread, *self.knots, *self.centre
        is_sound = all(map(math.isfinite, numbers)) and self.spread > 0
        is_sound &= (len(self.knots) > 1) == (self.kind in (NUMBER, DATE))
        is_sound &= bool(self.centre) == (self.kind == VECTOR) and set(self.cycles) <= set(CYCLES)
        require(is_sound, "column", self.name, "described in full")
