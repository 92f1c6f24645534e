"""`Records`: rows as the user gave them, before a featuriser makes them a `Batch`."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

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
        """Labelled texts get keys from their content, so that the order of a file changes nothing
        and a repeated text is never on both sides of a split."""
        encoded = [text.encode(errors="replace") for text in texts]
        keys = None if labels is None else np.fromiter(map(zlib.crc32, encoded), np.uint32)
        arrays = {name: Strings.of(cells).to_arrow() for name, cells in (others or {}).items()}
        arrays[TEXT] = Strings.joining(encoded).to_arrow()
        return Records(columns=Columns(arrays), labels=labels, keys=keys)

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def texts(self) -> Strings:
        return self.columns.strings(TEXT)
