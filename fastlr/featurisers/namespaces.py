"""The features of Vowpal Wabbit's lines that training saw. A text is one such line."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.subset import Subset
from fastlr.errors import InputError
from fastlr.featurisers.featuriser import Featuriser
from fastlr.parts.batch import Batch
from fastlr.parts.records import TEXT, Records
from fastlr.runtime import archive
from fastlr.spec.limits import HASHED_FEATURES


def _lines(records: Records) -> bytes:
    lines = [records.texts.text(row).strip() for row in range(len(records))]
    for row, line in enumerate(lines):
        if "|" not in line or "\n" in line or "\r" in line:
            raise InputError(
                f"row {row} is not one line in Vowpal Wabbit's format, such as '|f a b:2'"
            )
    return "\n".join([*lines, ""]).encode()


@dataclass(frozen=True)
class Namespaces(Featuriser):
    kind = "namespaces"

    vocabulary: Subset

    @property
    def n_features(self) -> int:
        return len(self.vocabulary)

    def transform(self, records: Records) -> Batch:
        from fastlr.data import vw_lines

        text = _lines(records)

        def refusal(offset: int, problem: str) -> InputError:
            return InputError(f"row {len(text[: offset + 1].splitlines()) - 1}: {problem}")

        rows = self.vocabulary.select_rows(
            vw_lines.rows_of(text, refusal, labelled=False)[0].arrays
        )
        return Batch.of(records, rows, self.n_features, columns=records.columns.without(TEXT))

    def names_in(self, lines: bytes, features: np.ndarray) -> list[str]:
        from fastlr.data import vw_lines

        return vw_lines.spellings(lines, self.vocabulary.ids[features])

    def names(self, records: Dataset[Records], features: np.ndarray) -> list[str]:
        return self.names_in(b"".join(records.each(_lines)), features)

    def settings(self) -> dict[str, Any]:
        return {}

    def stored(self) -> archive.Arrays:
        return {"vocabulary": self.vocabulary.gaps()}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        vocabulary = Subset.from_gaps(arrays, "vocabulary", HASHED_FEATURES)
        archive.check(vocabulary is not None, "vocabulary")
        assert vocabulary is not None
        return cls(vocabulary)
