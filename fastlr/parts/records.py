"""`Records`: rows as the user gave them, before a featuriser makes them a `Batch`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastlr.parts.columns import Columns, Strings
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part

TEXT = ""  # the column that holds each row's text; no column of a file can be asked for by this


@dataclass(frozen=True, kw_only=True)
class Records(Part):
    columns: Columns

    @staticmethod
    def of(
        texts: Sequence[str],
        labels: Labels | None = None,
        others: Mapping[str, Sequence[str]] | None = None,
    ) -> "Records":
        cells = {**(others or {}), TEXT: texts}
        arrays = {name: Strings.of(strings).to_arrow() for name, strings in cells.items()}
        return Records(columns=Columns(arrays), labels=labels)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def texts(self) -> Strings:
        return self.columns.strings(TEXT)
