"""What a model needs from the step before its scorer."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, ClassVar, Self

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.archive import Arrays


class Featuriser(ABC):
    kind: ClassVar[str]  # the name of its module, which the model file records

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    def fits_version_1(self) -> bool:
        """Whether the first release would make the same features from its file."""
        return False

    @abstractmethod
    def transform(self, records: Records) -> Batch:
        """The same rows, with all their metadata but the columns that became features."""

    def transform_noting(self, records: Records) -> tuple[Batch, Counter[str]]:
        """Also the counts of what the user should hear of, under messages with {} for the count."""
        return self.transform(records), Counter()

    @abstractmethod
    def names(self, records: Dataset[Records], features: np.ndarray) -> list[str]:
        """Readable names for these sorted features, each of which occurs in `records`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """As JSON values, for the model file and for `fastlr info`."""

    @abstractmethod
    def stored(self) -> Arrays:
        """What it has learnt, under names that no scorer uses."""

    @classmethod
    @abstractmethod
    def restored(cls, settings: Any, arrays: Arrays) -> Self:
        """From `settings` and `stored`, after checking all that a kernel will trust."""
