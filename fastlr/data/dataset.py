"""A data set is whatever can apply a function to its parts again and again.

Everything above this layer is written against `Dataset`, which is why memory, disk and cluster
give the same model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from fastlr.parts.labels import Labels
from fastlr.parts.part import Part

P = TypeVar("P", bound=Part)
Q = TypeVar("Q", bound=Part)
Result = TypeVar("Result")
Group = TypeVar("Group")
Places = slice | np.ndarray


def add_up(results: Iterable[Sequence[Any]]) -> list[Any]:
    """Field by field, in order, and in place of the first."""
    remaining = iter(results)
    totals = list(next(remaining))
    for result in remaining:
        for k, value in enumerate(result):
            totals[k] += value
    return totals


def _on_labels(part: Part, function: Callable[[Labels], Result]) -> Result:
    return function(part.known_labels)


def _size(part: Part) -> tuple[int, int]:
    return len(part), part.nbytes


class Dataset(ABC, Generic[P]):
    """Functions are called as `function(part, *arguments)`, and must be pure and picklable."""

    memory: int  # bytes that may be spent on data and solver state
    threads: int  # for the kernels that run on one part

    @abstractmethod
    def each(self, function: Callable[..., Result], *arguments: Any) -> Iterator[Result]:
        """The result for each part, in order."""

    @abstractmethod
    def store(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, computed once and kept."""

    @abstractmethod
    def view(self, function: Callable[..., Q], *arguments: Any) -> "Dataset[Q]":
        """The changed parts, for a change that keeps the rows and is cheap to repeat."""

    @abstractmethod
    def mixed(self) -> "Dataset[P]":
        """The same rows in a few large parts, each a fair sample of the whole."""

    @abstractmethod
    def regrouped(
        self,
        pick: Callable[[P, Group], P],
        work: Callable[[P, Group], Iterable[Result]],
        groups: Sequence[Group],
    ) -> Iterator[Result]:
        """All that `work(rows, group)` yields for each group. `rows` is what `pick(part, group)`
        takes from every part, joined in the order of the files."""

    @property
    def groups_at_once(self) -> int:
        return 1

    @property
    def group_memory(self) -> int:
        """Bytes that the work on one group may spend."""
        return self.memory

    def each_of_labels(self, function: Callable[[Labels], Result]) -> Iterator[Result]:
        """As `each`, where the rest of the rows need not be read."""
        return self.each(_on_labels, function)

    def size(self) -> tuple[int, int]:
        """In rows and in bytes."""
        rows, size = self.total(_size)
        return rows, size

    def total(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> list[Any]:
        return add_up(self.each(function, *arguments))


class LocalDataset(Dataset[P]):
    """Its parts can be brought to this process, which per-example solvers need."""

    @abstractmethod
    def dealt(self, rng: np.random.Generator | None = None) -> Iterator[tuple[Places, P]]:
        """All rows, a part at a time, with the places that they have in every deal.

        `rng` groups the rows anew. With the same groups in each epoch, SDCA takes twice the epochs.
        """
