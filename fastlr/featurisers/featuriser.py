"""`Featuriser`, the step from rows to features; and `Matrix`, for rows that are features already.

Training calls `decide`, `tune`, `fit_count`, `weightings` and `fit_factors`, in that order. Each
returns a new featuriser that knows more, and by default learns nothing. Features are made in two
steps, so that several weightings can be tried on rows that were read once: `count`, then `weigh`.

Featurisers import their kernels on first use, so that a model can be described without Numba.
"""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastlr.data.corpus import Corpus
from fastlr.data.dataset import Dataset, OnDisk, in_memory
from fastlr.data.packing import packed_rows, unpacked
from fastlr.data.vocabulary import Census, Frequencies, Subset, counted
from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.archive import Arrays
from fastlr.spec.arrays import Rows
from fastlr.spec.plan import Plan

Notes = Counter[str]  # what the user should hear of, under messages with {} for the count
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


class Featuriser(ABC):
    kind: ClassVar[str]  # the name of its module, which the model file records
    # Models of features that fastlr makes get the defaults for text: C is searched, probabilities
    # are calibrated, weights are pruned and features are named.
    makes_features: ClassVar[bool] = True
    is_rounded: bool = False  # its values are those that packed rows can hold

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    def dtype(self) -> Any:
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
        """With another `folder`, `threads` or `cache` for its encoder, if it has one."""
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

    @property
    def unfilled(self) -> Sequence[str]:
        """The columns that it ignores only because training had one value in them, or none."""
        return ()

    def typed_row(self, text: str) -> Records:
        """Parse one row as a user types it on the command line."""
        return Records.of([text])

    # Learning

    def decide(self, corpus: Corpus, plan: Plan, say: Say) -> Self:
        """Settle how the rows are read, from `corpus.sample` or from sums over the parts."""
        return self

    def nonzeros(self, corpus: Corpus, plan: Plan) -> float:
        """An estimate of the corpus's nonzeros, which decides between a flat model and a tree."""
        return corpus.data.total(_nonzeros, self)[0]

    def tune(self, corpus: Corpus, plan: Plan, loss: Loss, say: Say) -> Self:
        """Choose the settings that need trial fits, on a sample."""
        return self

    def with_vocabulary(self, census: Census) -> tuple[Self, Subset]:
        """Learn the vocabulary. Also returns which of the features so far are in it."""
        return self, Subset(np.arange(self.n_features, dtype=np.int32), self.n_features)

    def with_text_vocabularies(self, data: Dataset[Any]) -> Self:
        """Learn any vocabularies that need a pass of their own."""
        return self

    def _counts(self, data: Dataset[Any], notes: Notes) -> tuple[Dataset[Batch], Census]:
        return counted(data, self.count_noting, self.n_features, notes)

    def fit_count(self, data: Dataset[Any], notes: Notes) -> tuple[Self, Dataset[Batch]]:
        """Count all rows and learn the vocabulary, in one pass. Return the counts of it too."""
        counts, census = (ready := self.with_text_vocabularies(data))._counts(data, notes)
        fitted, kept = ready.with_vocabulary(census)
        in_place = isinstance(counts, OnDisk)  # each part that it reads is a fresh copy
        return fitted, counts.view(kept.select, in_place)

    def fit_transform(self, sample: Any, threads: int) -> tuple[Any, Batch]:
        """Learn from some rows, without their labels, and turn them into features."""
        fitted, counts = self.fit_count(in_memory(sample.runs(), threads, sys.maxsize), Counter())
        return fitted, next(counts.mixed().each(fitted.weigh_batch, threads))

    def weightings(self, plan: Plan, *, binary: bool) -> list[Self]:
        """A featuriser for each way to weigh the counts. Held-out rows choose among them."""
        return [self]

    @property
    def uses_labels(self) -> bool:
        """Whether `fit_factors` uses labels, and so must never see the held-out rows."""
        return False

    @property
    def leans_on_rare_features(self) -> bool:
        """If so, even an idf that has seen the held-out rows would mislead the calibration."""
        return False

    def fit_factors(self, frequencies: Frequencies) -> Self:
        """Learn what `weigh` multiplies by. Returns `self` if that changes nothing."""
        return self

    def restricted(self, features: np.ndarray) -> tuple[Self, Subset]:
        """One that is smaller to store, and has at least these sorted features. Also returns which
        it has."""
        return self, Subset(np.arange(self.n_features, dtype=np.int32), self.n_features)

    def frozen(self, sample: Corpus, buckets: int, plan: Plan) -> Self | None:
        """Return one that hashes into at most so many buckets, with factors from a sample; or None
        if it needs a vocabulary, or has values that cannot be packed."""
        return None

    def rounded(self) -> Self:
        return replace(self, is_rounded=True)  # type: ignore[type-var]

    def word_ranges(self) -> np.ndarray:
        """For each text, the first and the end of its words' features, and those of their pairs.
        Other features are like words with no order."""
        return np.array([[0, self.n_features, 0, 0]])

    # Learning from a stream, whose vocabulary grows

    def without_vocabulary(self) -> Self:
        """The same settings, as they were before `with_vocabulary`."""
        return self

    @property
    def uses_frequencies(self) -> bool:
        """Whether a feature's value depends on how many rows have it."""
        return False

    def weigh_by(self, counts: Rows, frequencies: np.ndarray, rows: int, threads: int) -> Rows:
        """`weigh`, with no vocabulary: so many of the `rows` have the feature of each entry. One
        that would be dropped gets 0. It may overwrite `frequencies`."""
        return self.weigh(counts, threads)

    # Making features

    def adapted(self, first_rows: Any, notes: Notes) -> Self:
        """The featuriser for a file or table of new rows that starts with these."""
        return self

    @abstractmethod
    def count(self, part: Any, notes: Notes) -> Rows:
        """The features before any weighting. Those of a row depend on that row alone."""

    @property
    def weighs(self) -> bool:
        """Whether `weigh` changes the counts."""
        return False

    def weigh(self, counts: Rows, threads: int = 1) -> Rows:
        return counts

    def features(self, part: Any, notes: Notes) -> Rows:
        """Frozen features may come packed already."""
        return self.weigh(self.count(part, notes))

    def _as_batch(self, part: Any, rows: Rows) -> Batch:
        """The features as a batch, with the rows' metadata and passthrough columns."""
        others = None if part.columns is None else part.columns.without(self.inputs)
        return Batch.of(part, rows, self.n_features, columns=others)

    def keyed(self, part: Any) -> Any:
        """Give the rows keys that do not depend on their order, where that can be done."""
        return part

    def count_noting(self, part: Any) -> tuple[Batch, Notes]:
        """The counts as a batch for training, and the notes on them."""
        notes: Notes = Counter()
        return self._as_batch(part, self.count(part, notes)), notes

    def weigh_batch(self, counts: Batch, threads: int = 1) -> Batch:
        return Batch.of(counts, self.weigh(counts.arrays, threads), counts.n_features)

    def transform(self, part: Any, notes: Notes | None = None) -> Batch:
        rows = self.features(part, Counter() if notes is None else notes)
        return unpacked(self._as_batch(part, packed_rows(rows) if self.is_rounded else rows))

    def packed(self, part: Any) -> tuple[Batch, Notes]:
        """`transform_noting` in half the room, if it `is_rounded`."""
        notes: Notes = Counter()
        return self._as_batch(part, packed_rows(self.features(part, notes))), notes

    def transform_noting(self, part: Any) -> tuple[Batch, Notes]:
        """`transform`, with new notes: threads cannot share one counter."""
        notes: Notes = Counter()
        return self.transform(part, notes), notes

    # Describing and storing it

    @abstractmethod
    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        """Find how the rows of `data` spell these sorted features."""

    def names(self, data: Dataset[Records], features: np.ndarray, rows: int) -> list[str]:
        """The spellings that a model of so many `rows` may store, and `UNNAMED` for the others."""
        return [
            x.text if x.rows >= ROWS_TO_SPELL or (x.is_word and rows < FEW_ROWS) else UNNAMED
            for x in self.spellings(data, features)
        ]

    def account(self) -> str:
        """What was chosen for the user, in words, and the flags that set it."""
        return ""

    def facts(self) -> dict[str, Any]:
        """Its entries in `fastlr info`."""
        return {"vectorizer": self.settings() or None}

    def settings(self) -> Any:
        """Its settings as JSON values, for the model file."""
        return {}

    def stored(self) -> Arrays:
        """The arrays that it has learnt, under names that no scorer uses."""
        return {}

    @classmethod
    def restored(cls, settings: Any, arrays: Arrays) -> Self:
        """Rebuild it from `settings` and `stored`, checking all that a kernel will trust."""
        return cls(**settings)

    def exported(self) -> Exported:
        raise InputError(f"a model with the featuriser {self.kind!r} cannot be exported")


def _nonzeros(part: Any, featuriser: Featuriser) -> tuple[int]:
    return (int(featuriser.count(part, Counter()).indptr[-1]),)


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
    def dtype(self) -> Any:
        return self.value_type

    def typed_row(self, text: str) -> Records:
        raise InputError("this model was not trained on text; leave the text out")

    def fit_count(self, data: Dataset[Any], notes: Notes) -> tuple[Self, Dataset[Batch]]:
        return self, data

    def count(self, part: Batch, notes: Notes) -> Rows:
        return part.arrays

    def spellings(self, data: Dataset[Records], features: np.ndarray) -> list[Spelling]:
        return [Spelling(f"feature {feature}", ROWS_TO_SPELL) for feature in features.tolist()]

    def settings(self) -> None:
        return None

    def exported(self) -> Exported:
        return {"width": self.width}, {}
