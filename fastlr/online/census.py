"""The census of a stream. Its memory depends on the buckets, and not on the rows."""

import numpy as np

from fastlr.data.vocabulary import Census
from fastlr.kernels.arrays import Rows
from fastlr.online import census_kernel
from fastlr.online.census_kernel import Slots

_LONGEST_TABLE = 1 << 26  # buckets; past this, those that occur are numbered by a search


def with_room(array: np.ndarray, size: int) -> np.ndarray:
    """Return the array, or a longer copy that ends in zeros. Pages that stay untouched cost
    nothing."""
    if size <= len(array):
        return array
    longer = np.zeros(max(size, 2 * len(array)), array.dtype)
    longer[: len(array)] = array
    return longer


class RunningCensus:
    """Counts the rows that have each bucket, and gives slots to the buckets that need weights."""

    def __init__(self) -> None:
        self._table = Slots(np.zeros(0, np.int32), np.zeros(1, np.int32))
        self._wide: tuple[np.ndarray, np.ndarray] | None = None  # sorted buckets, and their places
        self.given = 0

    @staticmethod
    def of(census: Census, with_slots: np.ndarray, buckets: int) -> "RunningCensus":
        """Go on from a census. The buckets `with_slots` get the slots from 1, in their order."""
        running = RunningCensus()
        places = running._places(census.ids, buckets)
        running._table.of_bucket[places] = -census.frequencies.clip(max=2**31 - 1)
        rows = Rows(np.zeros(1, np.int64), with_slots, np.ones(len(with_slots), np.float32))
        running.assign(rows, buckets, np.zeros(len(with_slots), np.int32), len(with_slots))
        return running

    def _places(self, indices: np.ndarray, buckets: int) -> np.ndarray:
        """Return where each of these buckets is in the table, which grows to hold them."""
        of_bucket = self._table.of_bucket
        if self._wide is None and buckets > _LONGEST_TABLE:
            ids = np.flatnonzero(of_bucket)
            self._wide, of_bucket = (ids, np.arange(len(ids), dtype=np.int32)), of_bucket[ids]
        if self._wide is not None:
            (ids, places), (own, inverse) = self._wide, np.unique(indices, return_inverse=True)
            at = np.searchsorted(ids, own)
            is_new = np.append(ids, -1)[at] != own if len(ids) else np.ones(len(own), bool)
            buckets, at = len(ids) + int(is_new.sum()), at[is_new]
            places = np.insert(places, at, np.arange(len(ids), buckets))
            self._wide = (ids := np.insert(ids, at, own[is_new])), places
            indices = places[np.searchsorted(ids, own)][inverse]
        self._table = self._table._replace(of_bucket=with_room(of_bucket, buckets))
        return indices

    def _input(self, rows: Rows, buckets: int) -> Rows:
        return rows._replace(indices=self._places(rows.indices, buckets)).as_input()

    def add(self, rows: Rows, buckets: int) -> None:
        census_kernel.count(self._input(rows, buckets), self._table)

    def look_up(self, rows: Rows, buckets: int, tells: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the slot of each entry, or 0; and, if it `tells`, its bucket's frequency."""
        size, found = len(rows.indices), self._input(rows, buckets)
        slots, frequencies = np.empty(size, np.int32), np.empty(size if tells else 0, np.float32)
        census_kernel.look_up(found, self._table, slots, frequencies)
        return slots, frequencies

    def assign(self, rows: Rows, buckets: int, slots: np.ndarray, most: int) -> int:
        """Fill in the `slots` of the entries that have a value, and give new ones up to `most` in
        all. Return how many entries got none."""
        found, room = self._input(rows, buckets), min(self.given + len(slots), most) + 1
        self._table = self._table._replace(frequencies=with_room(self._table.frequencies, room))
        self.given, refused = census_kernel.assign(found, self._table, self.given, most, slots)
        return refused

    def census(self, rows: int, among: np.ndarray | None = None) -> tuple[Census, np.ndarray]:
        """Return the buckets that have occurred, or those `among` some; and the slot of each, or
        0."""
        of_bucket = self._table.of_bucket
        if self._wide is not None:
            ids, places = self._wide
            wanted = slice(None) if among is None else np.isin(ids, among)
            ids, found = ids[wanted], of_bucket[places[wanted]]
        else:
            ids = (
                np.flatnonzero(of_bucket != 0).astype(np.int32)
                if among is None
                else np.unique(among)
            )
            found = of_bucket[ids := ids[ids < len(of_bucket)]]
        ids, found = ids[found != 0].astype(np.int32), found[found != 0]
        slots = found.clip(min=0)
        frequencies = np.where(found > 0, self._table.frequencies[slots], -found)
        return Census(ids, frequencies, rows), slots
