"""The features of Vowpal Wabbit's lines. Files are hashed as they are read, and the featuriser
keeps the buckets that training saw. In the library, a text is one such line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.vocabulary import Subset
from fastlr.errors import InputError
from fastlr.featurise.featuriser import ROWS_TO_SPELL, Exported, Featuriser, NoteCounts, Spelling
from fastlr.kernels.arrays import Rows
from fastlr.parts.batch import Batch
from fastlr.parts.records import TEXT_COLUMN, Records
from fastlr.runtime import archive
from fastlr.settings.limits import HASHED_FEATURES, SPARE_HASH_BITS


def _lines(records: Records) -> bytes:
    lines = [records.texts.text(row).strip() for row in range(len(records))]
    for row, line in enumerate(lines):
        if "|" not in line or "\n" in line:
            raise InputError(
                f"row {row} is not one line in Vowpal Wabbit's format, such as '|f a b:2'"
            )
    return "\n".join([*lines, ""]).encode()


def _hashed(records: Records) -> Batch:
    from fastlr.parse import vw_lines

    text = _lines(records)

    def refusal(offset: int, problem: str) -> InputError:
        row = text.count(b"\n", 0, offset)
        return InputError(f"row {row}: {problem}")

    return vw_lines.rows_of(text, refusal, labelled=False)[0]


@dataclass(frozen=True)
class Namespaces(Featuriser):
    kind = "namespaces"

    vocabulary: Subset | None = None  # None keeps every bucket
    first_lines: bytes = b""  # of the training file, to name features by; not saved

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Namespaces, (self.vocabulary,)

    @property
    def n_features(self) -> int:
        return HASHED_FEATURES if self.vocabulary is None else len(self.vocabulary)

    @property
    def _buckets(self) -> Subset:
        assert self.vocabulary is not None
        return self.vocabulary

    @property
    def inputs(self) -> Sequence[str]:
        return (TEXT_COLUMN,)

    def count(self, part: Batch | Records, notes: NoteCounts) -> Rows:
        rows = (_hashed(part) if isinstance(part, Records) else part).arrays
        return rows if self.vocabulary is None else self.vocabulary.select_rows(rows)

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        from fastlr.parse import vw_lines

        lines = self.first_lines or b"".join(data.each(_lines))  # the library's rows are lines
        found = vw_lines.spellings(lines, self._buckets.ids[features], ROWS_TO_SPELL)
        return [Spelling(text, rows, text.rpartition("^")[2].isalpha()) for text, rows in found]

    def stored(self) -> archive.Arrays:
        return {"vocabulary": self._buckets.gaps()}

    @classmethod
    def restored(cls, settings: Any, arrays: archive.Arrays) -> Self:
        vocabulary = Subset.from_gaps(arrays, "vocabulary", HASHED_FEATURES)
        archive.check(vocabulary is not None, "vocabulary")
        return cls(vocabulary)

    def exported(self) -> Exported:
        return {"spare_bits": SPARE_HASH_BITS}, {"vocabulary": self._buckets.ids}
