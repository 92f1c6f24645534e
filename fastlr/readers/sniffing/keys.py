"""Which keys to read, where rows are objects with named, typed fields: JSON Lines and Parquet."""

from typing import Any, NamedTuple

from fastlr.readers.request import Cells, Request
from fastlr.readers.sniffing.roles import Sample
from fastlr.readers.source import Source
from fastlr.spec.layout import Layout


class Keys(NamedTuple):
    label: str | None
    texts: list[str]
    carried: list[str]

    def cells(self, row: dict[str, Any]) -> Cells:
        texts = [str(text) for key in self.texts if (text := row.get(key)) is not None]
        cells = None if self.label is None else row.get(self.label), "\n".join(texts)
        return (*cells, *(_cell(row.get(key)) for key in self.carried)) if self.carried else cells


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return "" if value is None else str(value)


def choose_keys(
    source: Source, layout: Layout, request: Request, names: list[str], rows: list[dict[str, Any]]
) -> tuple[Layout, Keys, bool]:
    """The layout, the keys to read, and whether the labels are lists."""
    sample = Sample(source.name, names, [[_cell(row.get(name)) for row in rows] for name in names])
    choice = sample.choose(request)
    label = None if choice.label is None else names[choice.label]
    keys = Keys(label, [names[k] for k in choice.texts], [names[k] for k in choice.carried])
    lists = label is not None and any(isinstance(row.get(label), list) for row in rows)
    return sample.described(layout, choice), keys, lists


def is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict | list) for item in value)
    return isinstance(value, dict)
