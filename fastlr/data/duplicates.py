"""Finding duplicate and near-duplicate rows, so that no split parts them.

Each row gets sketches of 32 slots: a MinHash of its words (Broder 1997), and a hash of its cells.
Rows that agree in a band of slots are compared, and a value counts by how rare it is (Fellegi and
Sunter 1969). Alike rows are duplicates only if their labels agree too; otherwise they are separate
observations, as a customer's orders are. Rows that share a passage are found in the same pass.
docs/method.md states the rules.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlr.data import duplicates_kernel
from fastlr.data.duplicates_kernel import COUNT, NO_ITEM, ORDER, SLOTS, Passages
from fastlr.data.groups import Groups, largest_group
from fastlr.data.survey import keys_of_texts
from fastlr.kernels.arrays import Rows, offsets
from fastlr.parse.cell_values import hashes_of
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Strings, are_vectors
from fastlr.parts.part import Part, keys_of
from fastlr.parts.records import PANDAS_INDEX, TEXT_COLUMN, Records
from fastlr.runtime.threads import in_threads

_BLANKS_OF_PROSE = 3
_EIGHTHS = 8  # information is counted in eighths of a bit
_COUNTED_ROWS = 1 << 15
_MOST_CHANGED_SLOTS, _SLOTS_A_STEP = 15, 4  # that many differ if a third of the words do
_MOST_CHANGED_CELLS, _SURE_BITS = 4, 3  # with these to spare, one row in 8 has a twin by chance
# How often the labels of duplicates may differ, as a share of chance, at each step of distance.
_MOST_DISAGREEMENT = 0.4, 0.4, 0.4, 0.15, 0.15, 0.15
_DOUBTFUL, _MANY_DUPLICATED = (
    5,
    0.4,
)  # the last step counts only if this share of rows has a duplicate
_TOPIC_BITS = 2  # of a word's rarity, which the words beside it foretell
_CLOSE_STEPS = 2
_MUCH, _NEAR = 0.05, 32  # of a text's passages; rows apart
FEWEST_SAMPLED_COPIES = 10
_MOSTLY_DISTINCT = 0.6  # of the rows
_ROWS_FOR_THREADS, _NONZEROS_A_TASK = 1 << 13, 1 << 19

_FACTORS = keys_of(np.arange(2 * SLOTS)).view(np.uint64) | np.uint64(1)
_SLOT: Any = np.arange(SLOTS)
_WORD_BANDS = [k == _SLOT // 3 for k in range(SLOTS // 3)]
# The first bands each leave out an eighth of the cells. Of the others, one leaves out any two.
_LEFT_OUT = list(itertools.combinations(range(7), 4))[:SLOTS]
_CELL_BANDS = [k != _SLOT % 8 for k in range(8)]
_CELL_BANDS += [np.array([k not in bands for bands in _LEFT_OUT]) for k in range(7)]


class Sketched(NamedTuple):
    labels: np.ndarray  # equal for equal sets of labels
    words: np.ndarray  # (rows, slots), all 0 for a row with none
    cells: np.ndarray | None  # None for plain texts
    checks: np.ndarray  # more bits to tell a table's equal cells by, or else 0
    passages: Passages

    @staticmethod
    def joined(parts: Iterable["Sketched"]) -> "Sketched":
        labels, words, cells, checks, passages = zip(*parts, strict=True)
        firsts = offsets(np.array(list(map(len, labels)))).tolist()
        moved = [x._replace(rows=x.rows + k) for x, k in zip(passages, firsts, strict=False)]
        return Sketched(
            np.concatenate(labels),
            np.concatenate(words),
            None if cells[0] is None else np.concatenate(cells),
            np.concatenate(checks),
            _joined(moved),
        )


def _joined(parts: Sequence[Passages]) -> Passages:
    none = Passages(np.zeros(0, np.uint64), np.zeros(0, np.int32))
    return Passages(*map(np.concatenate, zip(none, *parts, strict=True)))


@functools.cache
def _cases(count: int) -> np.ndarray:
    """Return each of the first characters in lower case. Latin-1's punctuation is a blank."""
    kept = (x if x.isalnum() or x > "\xff" else " " for x in map(chr, range(count)))
    return np.array([ord(x.casefold()[0]) for x in kept], np.uint16)


def _add_words(texts: Strings, fewest_blanks: int, least: np.ndarray, share: float) -> Passages:
    room = int(np.diff(texts.indptr).max(initial=0)) * duplicates_kernel.FOLDED_BYTES + 128
    cases = _cases(duplicates_kernel.FIRST_UNCASED if texts.utf8.max(initial=0) > 0x7F else 0x80)
    work = cases, np.empty(room, np.uint8), np.empty(room, np.uint32)
    words = len(texts.utf8) // 2 + texts.rows + 1  # pages that stay untouched cost nothing
    found, limit = (
        Passages(np.empty(words, np.uint64), np.empty(words, "i4")),
        np.uint64(int(share * 2**64) - 1),
    )
    count = duplicates_kernel.sketch_words(
        texts.utf8, texts.indptr, fewest_blanks, *work, least, limit, found
    )
    return Passages(*(x[:count] for x in found))


def _cells(records: Records, checks: np.ndarray) -> tuple[np.ndarray, list[Strings]]:
    """Return the sketches of the cells, and the columns that may hold prose."""
    prose = []
    sums = np.zeros((SLOTS, len(records)), np.uint16)
    arrays = records.columns.arrays
    for k, array in enumerate(arrays[name] for name in arrays if not PANDAS_INDEX.fullmatch(name)):
        checks += (hashes := keys_of(hashes_of(array) + np.uint64(k)))
        sums[k % SLOTS] += hashes.astype(np.uint16)
        if not are_vectors(array) and (texts := Strings.from_arrow(array)).may_have_phrases:
            prose.append(texts)
    return np.ascontiguousarray(sums.T), prose


def _features(batch: Batch, least: np.ndarray, threads: int) -> np.ndarray:
    cells, (indptr, *entries) = np.zeros(len(batch) * SLOTS, np.uint16), batch.rows

    def add(edges: tuple[int, int]) -> None:
        rows, own = Rows(indptr[edges[0] : edges[1] + 1], *entries), slice(edges[0] * SLOTS, None)
        items = np.empty(np.diff(rows.indptr).max(initial=0), np.uint32)
        duplicates_kernel.sketch_features(rows, items, least[own], cells[own])

    threads = min(threads, batch.nonzeros // _NONZEROS_A_TASK + 1)
    list(in_threads(add, itertools.pairwise(batch.chunks(threads).tolist()), threads))
    return cells.reshape(-1, SLOTS)


def sketch(part: Part, threads: int = 1, share: float = 1.0) -> Sketched:
    """Sketch the rows, and list this share of their passages."""
    part, cells, passages = passthrough.without(part), None, []
    least, checks = np.full(len(part) * SLOTS, NO_ITEM), np.zeros(len(part), np.uint32)
    if not isinstance(part, Records):
        assert isinstance(part, Batch)
        cells = _features(part, least, threads)
    elif TEXT_COLUMN in part.columns.arrays:
        passages = [_add_words(part.texts, 0, least, share)]
    else:
        cells, prose = _cells(part, checks)
        passages = [_add_words(texts, _BLANKS_OF_PROSE, least, share) for texts in prose]
    words = ~least.astype(np.uint16).reshape(-1, SLOTS)
    if isinstance(part, Records) and cells is None and (bare := least[::SLOTS] == NO_ITEM).any():
        whole = ~keys_of_texts(part.take(bare).texts)  # of texts with no word
        words[bare, :ORDER] = np.tile(whole[:, None].view(np.uint16), ORDER // 2)
    labels, hashes = part.known_labels, np.zeros(len(part), np.uint32)
    np.add.at(hashes, labels.rows, keys_of(labels.ids))
    return Sketched(hashes, words, cells, checks, _joined(passages))


def _hashed(slots: np.ndarray, band: Any = True) -> np.ndarray:
    duplicates_kernel.hash_slots(slots, _FACTORS * band, hashes := np.empty(len(slots), np.uint64))
    return hashes


def _by_first_rows(slots: np.ndarray) -> None:
    """Replace each value by the first row that has it, so that its spelling changes nothing."""
    numbers, firsts = np.arange(len(slots), 0, -1).astype(np.uint16), np.empty(1 << 16, np.uint16)
    for values in (slots[:, k] for k in np.flatnonzero(slots[:SLOTS].any(axis=0))):
        firsts[values[::-1]] = numbers
        values[:] = firsts[values]


def _information(slots: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return how rare each value of each slot is among these rows, in eighths of a bit."""
    some = slots.take(rows[:: len(rows) // _COUNTED_ROWS + 1], axis=0)
    counts = np.zeros((SLOTS, min(2 << len(some).bit_length(), 1 << 16)), np.int32)
    duplicates_kernel.count_values(some, counts)
    bits = np.log2(len(some) / np.arange(len(some) + 1).clip(1))
    return (bits * _EIGHTHS).astype(np.uint8).take(counts)


def _in_order(
    hashes: np.ndarray, ties: Any = 0, tie_bits: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows by their hashes and then by `ties`, and whether each has the hash of the
    next."""
    row_bits = len(hashes).bit_length()
    both = hashes >> row_bits + tie_bits << tie_bits
    both = (both | ties) << row_bits if tie_bits else both << row_bits
    both |= np.arange(len(hashes), dtype=np.uint32)
    both.sort()  # several times as quick as argsort
    is_same = both[1:] ^ both[:-1] < 1 << row_bits + tie_bits
    return both.astype(np.int32) & (1 << row_bits) - 1, is_same


def _sharing(passages: Passages, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of rows that share a passage which does not recur, and how many each shares."""
    order, is_same = _in_order(passages.hashes)
    later = np.flatnonzero(is_same) + 1
    runs = np.cumsum(np.diff(later, prepend=-1) > 1)
    first, second = passages.rows[order[later - 1]], passages.rows[order[later]]
    is_rare = np.bincount(runs, first != second)[runs] < largest_group(rows)
    codes = (first.astype(np.int64) * rows + second)[is_rare & (first != second)]
    codes, counts = np.unique(codes, return_counts=True)
    return np.column_stack(np.divmod(codes, rows)), counts


class _Alike:
    """The pairs of rows that are alike in their words, or in their `cells`."""

    def __init__(self, sketched: Sketched, *, cells: bool) -> None:
        labels, slots = sketched.labels, sketched.cells if cells else sketched.words
        assert slots is not None
        self._slots, self._cells, self._are_texts = slots, cells, sketched.cells is None
        if cells and sketched.checks.any():
            _by_first_rows(slots)
        hashes = _hashed(slots) + sketched.checks * _FACTORS[0] if cells else _hashed(slots)
        rows, is_same = _in_order(hashes, labels % 16, 4)  # so that the rows' order is no matter
        firsts = np.flatnonzero(np.append(True, ~is_same))
        sizes = np.diff(firsts, append=len(rows))
        is_rare = (sizes <= largest_group(len(rows))) & (hashes[rows[firsts]] != 0)
        self.recurring = rows[np.repeat(~is_rare, sizes)]
        later = np.flatnonzero(is_same & np.repeat(is_rare, sizes)[1:]) + 1
        self._equal = np.column_stack([np.repeat(rows[firsts], sizes)[later], rows[later]])
        self._distinct = rows[firsts[is_rare]]
        if cells:
            self._distinct.sort()
            self._equal = self._equal[self._equal[:, 1].argsort()]

    def _distances(self, pairs: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Return how far apart each pair is, in steps from 0; or −1 if it is not alike."""
        most = _MOST_CHANGED_CELLS if self._cells else _MOST_CHANGED_SLOTS
        duplicates_kernel.compare(
            self._slots, pairs, bits, most, found := np.empty((len(pairs), 4), "i2")
        )
        changed, filled, shared, others = found.T
        enough = (math.log2(len(self._distinct)) + _SURE_BITS) * _EIGHTHS
        if self._cells:
            return np.where((shared >= enough) & (changed <= (filled + 1) // 3), changed, -1)
        # A slot stands for one word, of which a text may have more or fewer than there are slots.
        words = self._slots[pairs, COUNT].min(axis=1) / ORDER
        is_alike = (shared > others) & (shared * words >= enough)
        # Words come together by topic, so each tells less than its rarity says.
        is_sure = (shared - _TOPIC_BITS * _EIGHTHS * (ORDER - changed)) * words >= enough
        return np.where(is_alike, np.where(is_sure, changed // _SLOTS_A_STEP + 1, _DOUBTFUL), -1)

    def by_distance(self, threads: int) -> Iterator[np.ndarray]:
        """Yield the pairs at each step of distance, from 0."""
        if not len(distinct := self._distinct):
            return
        bits, equal = _information(self._slots, distinct), self._equal
        bits = bits if self._cells else bits[:ORDER]
        # Among rows that mostly differ, equal ones stand out however little they hold.
        are_few = self._cells and len(distinct) >= _MOSTLY_DISTINCT * len(self._slots)
        yield equal if self._are_texts or are_few else equal[self._distances(equal, bits) >= 0]

        def in_band(band: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            order, is_same = _in_order(_hashed(self._slots, band).take(distinct))
            firsts = np.flatnonzero(is_same)
            pairs = distinct[np.column_stack([order[firsts], order[firsts + 1]])]
            steps = self._distances(pairs, bits)
            return pairs[steps > 0], steps[steps > 0]

        bands = _CELL_BANDS if self._cells else _WORD_BANDS
        found = in_threads(in_band, bands, threads if len(distinct) > _ROWS_FOR_THREADS else 1)
        pairs, steps = map(np.concatenate, zip(*found, strict=True))
        for step in range(1, len(_MOST_DISAGREEMENT)):
            yield pairs[steps == step]


class Duplicates(NamedTuple):
    rows: int
    groups: Groups  # of duplicates
    close: int  # how many rows have a duplicate that is nearly whole
    recurring: np.ndarray  # the rows that are too common to be held out together
    chains: Groups  # of duplicates, and of rows that share a passage
    are_long: bool  # see `Groups.join_chains`
    overlaps: np.ndarray  # the pairs that share much of their texts, but not all

    @property
    def copied(self) -> int:
        return int(np.count_nonzero(self.groups.sizes > 1))

    @property
    def chained(self) -> int:
        return int(np.count_nonzero(self.chains.sizes > 1))

    def shared(self, keys: np.ndarray, *, chains: bool = True) -> np.ndarray:
        """Give the rows of each chain, or only the duplicates of each row, one of their keys."""
        keys = keys.copy()
        keys[self.recurring] = keys_of(self.recurring)
        return (self.chains if chains else self.groups).shared(keys)

    def overlapping(self, share: float, scale: float) -> float:
        """Estimate the share of all rows that overlap another. These rows are this `share` of some
        runs of rows, and all rows are `scale` times those. Neighbours are in one run."""
        are_near = np.abs(self.overlaps[:, 0] - self.overlaps[:, 1]) <= _NEAR
        near, far = (len(np.unique(self.overlaps[x])) for x in (are_near, ~are_near))
        far = far if far >= FEWEST_SAMPLED_COPIES else 0
        return (near + far * scale) / share / max(self.rows, 1)

    @staticmethod
    def among(rows: Sketched, threads: int) -> "Duplicates":
        count, labels, recurring = len(rows.labels), rows.labels, np.zeros(0, np.int32)
        groups, largest = Groups(count), largest_group(count)
        if count < 2:
            return Duplicates(count, groups, 0, recurring, groups, False, np.zeros((0, 2), int))
        is_close = np.zeros(count, bool)
        chance = 1 - ((np.unique(labels, return_counts=True)[1] / count) ** 2).sum()
        for cells in (False,) if rows.cells is None else (False, True):
            alike = _Alike(rows, cells=cells)
            recurring = alike.recurring
            for step, pairs in enumerate(alike.by_distance(threads)):
                differing = np.count_nonzero(labels[pairs[:, 0]] != labels[pairs[:, 1]])
                agree = differing < _MOST_DISAGREEMENT[step] * chance * len(pairs)
                agree &= step != _DOUBTFUL or (groups.sizes > 1).mean() >= _MANY_DUPLICATED
                is_same_text = rows.cells is None and not step
                if is_same_text or (agree and not groups.would_chain(pairs, largest)):
                    groups.join(pairs, largest)
                    is_close[pairs] |= step <= _CLOSE_STEPS
        pairs, shared = _sharing(rows.passages, count)
        are_long = (chains := copy.deepcopy(groups)).join_chains(pairs)
        recurring = recurring[chains.sizes[recurring] == 1]
        longer = np.bincount(rows.passages.rows, minlength=count)[pairs].max(axis=1, initial=0)
        overlap = (shared >= _MUCH * longer) & (shared < longer)
        return Duplicates(
            count, groups, int(is_close.sum()), recurring, chains, are_long, pairs[overlap]
        )
