"""The one pass over the rows: each block is read and featurised by one thread, from start to end.

Some rows of the sample are held out before it. They wait until the model has scored them, and so
does every row that repeats one of them.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastlr.data.corpus import Corpus, check_labels
from fastlr.data.dataset import InMemory, reading_threads
from fastlr.data.duplicates import FEWEST_SAMPLED_COPIES
from fastlr.data.groups import groups_of
from fastlr.data.passages import HeldOutIndex
from fastlr.data.sampling import ReadBlock, joined
from fastlr.data.survey import LabelCounts
from fastlr.errors import warn_of
from fastlr.featurise.featuriser import Featuriser, NoteCounts, Say
from fastlr.featurise.ngrams import Ngrams
from fastlr.featurise.union import Union
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.runtime.memory import default_memory
from fastlr.runtime.threads import in_threads, shared
from fastlr.settings.plan import Plan
from fastlr.training.splits import Grouped, one_fold, unjudged, with_keys

USUAL_MEMORY = 2 << 30
_WEIGHTS_SHARE = 1 / 2  # of the budget
_NONZEROS_A_PART, _MOST_SPLITS, _LOOKED_AT = 1 << 20, 16, 1000
_BLOCKS_AHEAD = 4  # for each thread, so that none waits while the learner takes its turn
_MOST_WAITING = 0.5  # of the rows; a model of fewer says little of the model of all

Featurise = Callable[[Part], tuple[Batch, NoteCounts]]


def weights_budget(plan: Plan) -> int:
    return int((plan.memory or min(default_memory(), USUAL_MEMORY)) * _WEIGHTS_SHARE)


def waits(batch: Batch) -> np.ndarray:
    """Return which rows of the pass must not be learnt until the held-out ones are scored."""
    return (batch.row_keys & 1).astype(bool)


def _marked(batch: Batch, keys: np.ndarray, waiting: np.ndarray | bool) -> Batch:
    return batch.with_metadata(keys=keys & ~np.uint32(1) | waiting, columns=None)


def _shuffled(parts: Sequence[Part], size: float, rng: np.random.Generator) -> Iterator[Part]:
    """Deal the rows at random into parts of at most about `size` bytes."""
    rows, total = sum(map(len, parts)), sum(part.nbytes for part in parts)
    count = min(math.ceil(total / size - 0.25), _MOST_SPLITS, rows)
    if count <= 1:
        yield from [parts[0].concatenate(parts)] if rows else []
        return
    places = np.split(rng.permutation(rows) % count, np.cumsum([len(x) for x in parts])[:-1])
    for place in range(count):
        taken = [part.take(own == place) for part, own in zip(parts, places, strict=True)]
        yield from _shuffled([taken[0].concatenate(taken)], size, rng)


def _word_ranges(featuriser: Featuriser) -> np.ndarray:
    """For each text, return the first and the end of its words' features, and those of their pairs.
    Other features are like words with no order."""
    if isinstance(featuriser, Union):
        return np.vstack([_word_ranges(member) + first for member, first, _ in featuriser.spans()])
    if not isinstance(featuriser, Ngrams):
        return np.array([[0, featuriser.n_features, 0, 0]])
    grams = featuriser.recipe.grams
    return np.array(
        [[0, grams.unigram_end, grams.unigram_end if grams.words > 1 else 0, grams.word_end]]
    )


class OnePass:
    def __init__(
        self, corpus: Corpus, featuriser: Featuriser, featurise: Featurise, plan: Plan, say: Say
    ) -> None:
        """Hold some rows out. `corpus` is a sample and the rest, or all rows, and `featurise` makes
        a part into a batch."""
        self._featurise, self._plan, self._say = featurise, plan, say
        self._threads = reading_threads(corpus.data.memory, corpus.data.threads)
        self._notes: NoteCounts = Counter()
        self._rows = self._waiting = 0
        self._fold = self._index = self.held_out = None
        self._corpus, self._groups = corpus, np.zeros(0, np.uint64)  # those that are held out
        if not (plan.holds_rows_out and plan.is_judged):
            return
        if corpus.scale == 1 or corpus.has_groups:
            corpus, self._plan = with_keys(
                corpus, featuriser.keyed, plan, say if corpus.scale == 1 else lambda _: None
            )
        else:
            corpus = replace(corpus, data=corpus.data.view(featuriser.keyed))
        self._corpus = corpus
        self._fold = fold = one_fold(corpus, plan.options.random_state)
        parts = corpus.data.each(lambda part: part.take(fold.holds_out(part)))
        if (rows := joined(list(parts))) is None:
            return
        self._groups = np.setdiff1d(groups_of(rows), np.zeros(1, np.uint64))
        made = in_threads(featurise, rows.runs(), self._threads)
        self.held_out = Batch.concatenate([self._noted(*pair) for pair in made])
        self.held_out = replace(self.held_out, keys=rows.row_keys, columns=None)
        # Rows of cells or numbers are often alike by nature. The sample tells whether they are.
        if corpus.scale > 1 and (
            featuriser.text_columns or corpus.sampled_duplicates.copied >= FEWEST_SAMPLED_COPIES
        ):
            all_rows = corpus.size[0] * corpus.likely_scale
            self._index = HeldOutIndex(self.held_out, _word_ranges(featuriser), all_rows)

    def _noted(self, batch: Batch, notes: NoteCounts) -> Batch:
        self._notes.update(notes)
        return batch

    def _sample_blocks(self) -> Iterator[ReadBlock]:
        """Yield the sample without the held-out rows. For the online solver it is shuffled."""
        data, fold, options = self._corpus.data, self._fold, self._plan.options
        parts: Iterator[Part] = data.each(lambda part: part)
        if options.is_online and options.shuffle and isinstance(data, InMemory):
            some = max(data.held, key=len).run(0, _LOOKED_AT)
            size = _NONZEROS_A_PART * some.nbytes / (self._featurise(some)[0].nonzeros + len(some))
            parts = _shuffled(data.held, size, np.random.default_rng(options.random_state))

        def read(part: Part) -> Part:
            return self._corpus.named(part if fold is None else part.take(~fold.holds_out(part)))

        return (functools.partial(read, part) for part in parts)

    def _block(self, read: ReadBlock) -> tuple[Batch, NoteCounts, LabelCounts] | None:
        if (part := read()) is None or not len(part):
            return None
        counts = LabelCounts.of(part)
        if counts.unlabelled and not self._corpus.multilabel:
            part = part.take(part.known_labels.per_row > 0)
        batch, notes = self._featurise(part)
        repeats, keys = (
            (False, batch.row_keys) if self._index is None else self._index.look_up(batch)
        )
        if len(self._groups):
            repeats = repeats | np.isin(groups_of(part), self._groups)
        return _marked(batch, keys, repeats), notes, counts

    def _batches(self, blocks: Iterator[ReadBlock], labels: list[LabelCounts]) -> Iterator[Batch]:
        made = shared(self._block, blocks, self._threads, _BLOCKS_AHEAD)
        for batch, notes, counts in filter(None, made):
            labels[:] = [LabelCounts.joined([*labels, counts])]
            self._rows, self._waiting = self._rows + len(batch), self._waiting + waits(batch).sum()
            if len(batch):
                yield self._noted(batch, notes)

    def batches(self) -> Iterator[Batch]:
        """Yield all rows but the held-out ones. Their labels have names, which may be new."""
        corpus = self._corpus
        labels = [] if corpus.unchecked is None else [corpus.unchecked]
        yield from self._batches(self._sample_blocks(), [])
        yield from self._batches(iter(corpus.rest), labels)
        warn_of(self._notes)
        if corpus.unchecked is not None:
            check_labels(labels[0], multilabel=corpus.multilabel or labels[0].has_several)

    def all_batches(self) -> Iterator[Batch]:
        held = [] if self.held_out is None else [self._corpus.named(self.held_out)]
        return itertools.chain(self.batches(), (_marked(x, x.row_keys, True) for x in held))

    def final_plan(self) -> Plan:
        """Tell of the duplicates that the pass has found, and return the plan as they leave it."""
        if self._waiting > _MOST_WAITING * self._rows:
            share = self._waiting / self._rows
            return unjudged(
                self._plan, f"{share:.0%} of the rows share a passage with a held-out row"
            )
        if self._index is not None:
            Grouped(self._corpus, self._index.copied_share).report(self._say)
        return self._plan
