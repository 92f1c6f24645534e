"""Finding, as the rows of large data go by, those that repeat a held-out row.

A row has a few signatures: a hash of all its features, of each half of its words if they are few,
and of some of its passages. Those of the held-out rows are put in a table, if they are too rare to
be met by chance. docs/method.md states the rules.
"""

import math

import numpy as np

from fastlr.data import passages_kernel
from fastlr.data.packing import unpacked
from fastlr.data.passages_kernel import Signatures
from fastlr.parts.batch import Batch

_SURE = 2  # times the bits that it takes to name one row among all
_FEWEST_RECURRING = 4


class HeldOutIndex:
    def __init__(self, held_out: Batch, ranges: np.ndarray, all_rows: float) -> None:
        """Index the rows. `ranges` has, for each text, the features of its words and of their
        pairs."""
        self._ranges, rows = ranges, len(held_out)
        features, counts = np.unique(unpacked(held_out).indices, return_counts=True)
        rarity = np.zeros(held_out.n_features, np.float32)  # untouched pages cost nothing
        rarity[features] = np.log2(rows / counts)
        hashes, indptr, bits = self._signatures(held_out, rarity)
        bits[indptr[:-1]] = np.inf
        is_rare = bits[: indptr[-1]] >= _SURE * math.log2(all_rows)
        hashes, owners = hashes[: indptr[-1]][is_rare], np.repeat(range(rows), np.diff(indptr))
        # What over √all_rows rows have is no accident: new rows will have it too.
        _, distinct, times = np.unique(hashes, return_inverse=True, return_counts=True)
        is_kept = times[distinct] <= max(rows / math.sqrt(all_rows), _FEWEST_RECURRING)
        hashes, self._owners = hashes[is_kept], owners[is_rare][is_kept]
        size = 2 << len(hashes).bit_length()
        kinds = np.uint64, np.uint8, bool
        self._index = passages_kernel.Index(*(np.zeros(size, kind) for kind in kinds))
        self._places = np.empty(len(hashes), int)
        passages_kernel.insert(hashes, self._index, self._places)
        self._rows = rows

    def _signatures(self, batch: Batch, rarity: np.ndarray) -> Signatures:
        room = batch.nonzeros + len(batch) * (1 + passages_kernel.HALVES * len(self._ranges)) + 1
        bits = np.empty(room if len(rarity) else 0, np.float32)
        found = Signatures(np.empty(room, np.uint64), np.empty(len(batch) + 1, np.int64), bits)
        passages_kernel.sign(batch.rows, self._ranges, rarity, found)
        return found

    def look_up(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return which rows repeat a held-out one, and for each row a key that its equals share.
        Any thread may call it."""
        found = self._signatures(batch, np.zeros(0, np.uint8))
        repeats = np.zeros(len(batch), bool)
        passages_kernel.look_up(found, self._index, repeats)
        return repeats, (found.hashes[found.indptr[:-1]] >> np.uint64(32)).astype(np.uint32)

    @property
    def copied_share(self) -> float:
        """The share of the held-out rows that some row has repeated so far."""
        return len(np.unique(self._owners[self._index.is_met[self._places]])) / self._rows
