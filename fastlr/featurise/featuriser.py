"""`Featuriser`, the step from rows to features; and `Matrix`, for rows that are features already.

Features are made in two steps, so that several weightings can be tried on rows that were read once:
`count`, then `weigh`. A featuriser is immutable: `choose` makes one, and `fitting` returns a copy
with a vocabulary and factors.

Featurisers import their kernels on first use, so that a model can be described without Numba.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.dataset import Dataset
from fastlr.data.packing import packed_rows, unpacked
from fastlr.errors import InputError
from fastlr.kernels.arrays import Rows
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.parts.records import Records
from fastlr.runtime.archive import Arrays

NoteCounts = Counter[str]  # what the user should hear of, under messages with {} for the count
Say = Callable[[str], None]
Loss = Callable[[Batch], float]  # the held-out loss of a model of these labelled rows
Exported = tuple[dict[str, Any], Arrays]  # the facts and arrays that `export.standalone` reads

UNNAMED = "(a rare value)"
# A feature is spelt only if so many distinct rows have it, since a model is shared more widely than
# its rows. Among few rows nearly all words are rare, so those of letters alone are spelt too.
ROWS_TO_SPELL, FEW_ROWS = 3, 100


class Spelling(NamedTuple):
    text: str
    rows: int  # distinct ones that have it, counted up to `ROWS_TO_SPELL`
    is_word: bool = False  # of letters alone

    def name(self, rows: int) -> str:
        """Return the text if a model of so many `rows` may store it, and else `UNNAMED`."""
        is_safe = self.rows >= ROWS_TO_SPELL or (self.is_word and rows < FEW_ROWS)
        return self.text if is_safe else UNNAMED


class Featuriser(ABC):
    kind: ClassVar[str]  # which the model file records
    # Models of features that fastlr makes get the defaults for text: C is searched, probabilities
    # are calibrated, weights are pruned and features are named.
    makes_features: ClassVar[bool] = True
    is_rounded: bool = False  # its values are those that packed rows can hold

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    def dtype(self) -> DTypeLike:
        return np.float32

    @property
    def weight(self) -> float:
        """What a union that has it multiplies its features by."""
        return 1.0

    @property
    def encoder(self) -> Any:
        """Its `SentenceEncoder`, or None."""
        return None

    def with_encoder(self, **changes: Any) -> Self:
        """Return a copy whose encoder, if it has one, has another `folder`, `threads` or
        `cache`."""
        return self

    @property
    def without_encoder(self) -> "Featuriser":
        """The part that makes its first features, which are all that have names."""
        return self

    # What it reads

    @property
    def inputs(self) -> Sequence[str]:
        """The columns of `Records` that become features."""
        return ()

    @property
    def text_columns(self) -> Sequence[str]:
        """Those of the `inputs` that are texts."""
        return ()

    @property
    def kinds(self) -> dict[str, str | None] | None:
        """The kind of each column, if it takes a table."""
        return None

    # Making features

    def adapted(self, first_rows: Any, notes: NoteCounts) -> Self:
        """Return the featuriser for a file or table of new rows that starts with these."""
        return self

    @abstractmethod
    def count(self, part: Any, notes: NoteCounts) -> Rows:
        """Return the features before any weighting. Those of a row depend on that row alone."""

    @property
    def weighs(self) -> bool:
        """Whether `weigh` changes the counts."""
        return False

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        return counts

    def features(self, part: Any, notes: NoteCounts) -> Rows:
        """Count and weigh. Frozen features may come packed already."""
        return self.weigh(self.count(part, notes))

    def keyed(self, part: Any) -> Any:
        """Give the rows keys that do not depend on their order, where that can be done."""
        return part

    def count_noting(self, part: Part) -> tuple[Batch, NoteCounts]:
        """Return the counts as a batch for training, and the notes on them."""
        notes: NoteCounts = Counter()
        return _as_batch(self, part, self.count(part, notes)), notes

    def weigh_batch(self, counts: Batch, threads: int = 1) -> Batch:
        return Batch.of(counts, self.weigh(counts.arrays, threads), counts.n_features)

    def transform(self, part: Part, notes: NoteCounts | None = None) -> Batch:
        rows = self.features(part, Counter() if notes is None else notes)
        return unpacked(_as_batch(self, part, packed_rows(rows) if self.is_rounded else rows))

    def packed(self, part: Part) -> tuple[Batch, NoteCounts]:
        """Transform the rows into half the room, if it `is_rounded`. Return their notes too."""
        notes: NoteCounts = Counter()
        return _as_batch(self, part, packed_rows(self.features(part, notes))), notes

    def transform_noting(self, part: Part) -> tuple[Batch, NoteCounts]:
        """Transform the rows, and return notes of their own: threads cannot share one counter."""
        notes: NoteCounts = Counter()
        return self.transform(part, notes), notes

    # Describing and storing it

    @abstractmethod
    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        """Find how the rows of `data` spell these sorted features."""

    def settings(self) -> Any:
        """Return its settings as JSON values, for the model file."""
        return {}

    def stored(self) -> Arrays:
        """Return the arrays that it has learnt, under names that no scorer uses."""
        return {}

    @classmethod
    def restored(cls, settings: Any, arrays: Arrays) -> Self:
        """Rebuild it from `settings` and `stored`, checking all that a kernel will trust."""
        return cls(**settings)

    def exported(self) -> Exported:
        raise InputError(f"a model with the featuriser {self.kind!r} cannot be exported")


def _as_batch(featuriser: Featuriser, part: Part, rows: Rows) -> Batch:
    """Return the features as a batch, with the rows' metadata and passthrough columns."""
    others = None if part.columns is None else part.columns.without(featuriser.inputs)
    return Batch.of(part, rows, featuriser.n_features, columns=others)


@dataclass(frozen=True)
class Matrix(Featuriser):
    """The featuriser that does nothing, for rows that are features already."""

    kind = "matrix"
    makes_features = False

    width: int
    value_type: Any = np.float64

    @property
    def n_features(self) -> int:
        return self.width

    @property
    def dtype(self) -> DTypeLike:
        return self.value_type

    def count(self, part: Batch, notes: NoteCounts) -> Rows:
        return part.arrays

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        return [Spelling(f"feature {feature}", ROWS_TO_SPELL) for feature in features.tolist()]

    def settings(self) -> None:
        return None

    def exported(self) -> Exported:
        return {"width": self.width}, {}
