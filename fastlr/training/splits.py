"""Folds and samples. A row's key decides where it goes, wherever the row is stored, and rows
that belong together share one."""

import math
import operator
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.corpus import Corpus, Keyed
from fastlr.data.dataset import Dataset
from fastlr.data.duplicates import FEWEST_SAMPLED_COPIES
from fastlr.data.groups import Together, groups_of, with_groups
from fastlr.data.survey import is_drawn, is_plain_text
from fastlr.errors import DataWarning
from fastlr.featurise.featuriser import Say
from fastlr.parts.batch import Batch
from fastlr.parts.part import P, Part
from fastlr.settings.plan import Plan
from fastlr.training.examples import Examples

_KEYS = 1 << 32

_MOST_COMPARED_ROWS, _MOST_COMPARED_BYTES = 1 << 19, 256 << 20
_BYTES_A_COMPARED_ROW = 300
_WORTH_SAYING, _TOO_MANY_APART = 0.02, 0.1  # shares of the rows
_ENOUGH_ROWS, _ROWS_A_CLASS = 100_000, 1000
_FEWEST_GROUPS, _ENOUGH_HELD_GROUPS = 4, 20
_MOSTLY_OVERLAPPING = 0.5  # of the rows
_MOST_SHARE = 1 / 5
_HELD_OUT_SHARE, _MOST_FOLDS = 0.2, 5
_MOST_HELD_OUT = 30_000  # rows; more would not change the choice
_MOST_SCORES = 4_000_000  # calibrating holds several float64 copies of them
_ENOUGH_HELD_OUT = 10_000  # rows, over all folds
_WORK_FOR_FOLDS = 12_000_000  # nonzeros × blocks that more folds may cost in all
_LONG_CHAINS = "nearly all rows share passages from one to the next, as windows of a long text do"


class Grouped(NamedTuple):
    corpus: Corpus  # with its keys
    duplicated: float = 0.0  # the share of the rows that have a duplicate, or share a passage
    recurring: float = 0.0  # the share whose text is too common to be held out whole
    apart: bool = False  # whether near-duplicates may still be on both sides of a split
    obstacle: str = ""  # why held-out rows would say nothing true of new ones

    def report(self, say: Say) -> None:
        found = f"about {self.duplicated:.0%} of the rows are near-duplicates or share a passage"
        if self.duplicated >= _WORTH_SAYING and not (self.apart or self.obstacle):
            say(f"{found}; such rows are held out together")
        elif self.duplicated >= _WORTH_SAYING and not self.obstacle:
            message = f"{found}, which flatters the held-out estimate a little"
            warnings.warn(
                f"{message}; more --memory keeps them together", DataWarning, stacklevel=2
            )
        if self.recurring >= _WORTH_SAYING:
            say(
                f"a few texts fill {self.recurring:.0%} of the rows; the estimate takes it that "
                "new rows repeat them as often"
            )


def unjudged(plan: Plan, obstacle: str) -> Plan:
    """Say why there is no estimate, and return the plan without what needs one."""
    lost = "no calibration and no threshold for the target" if plan.target else "no calibration"
    if plan.is_judged and not plan.is_partial:
        mend = "fastlr calibrate makes them from new rows"
        message = f"{obstacle}, so there is no held-out estimate, {lost}; {mend}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return replace(plan, target=None, is_judged=False)


def _uncompared(corpus: Corpus, keyed: Keyed, *, thorough: bool) -> Grouped | None:
    """Return very many rows as they are, unless their sample shows that comparing them pays."""
    rows, found = corpus.size[0], corpus.sampled_duplicates
    if is_plain_text(corpus.sample) and found.rows < corpus.sample_share * rows**0.5:
        return Grouped(corpus, recurring=1.0)  # the sample has each text once
    # A sampled row's duplicate is in the sample only as often as any row is.
    scale = rows / max(found.rows, 1) ** 2 if found.chained >= FEWEST_SAMPLED_COPIES else 0
    share, needed = min(found.chained * scale, 1), rows * _BYTES_A_COMPARED_ROW
    are_many = (found.close + found.chained - found.copied) * scale >= _TOO_MANY_APART
    fits = needed <= corpus.data.memory or rows <= _MOST_COMPARED_ROWS
    if fits and scale and (thorough or share >= _WORTH_SAYING):
        return None
    obstacle = (
        f"about {share:.0%} of the rows have a near-duplicate or share a passage, and keeping them "
        f"together takes {needed / 2**30 + 0.05:.1f}G of memory"
    )
    with_keys = replace(corpus, data=corpus.data.view(keyed))
    return Grouped(with_keys, share, apart=True, obstacle=obstacle if are_many else "")


def _with_groups(corpus: Corpus, keys: np.ndarray, found: Grouped) -> Grouped:
    """Give the rows these keys, and one for each of the user's groups."""
    given = np.hstack(list(corpus.data.each(groups_of))) if corpus.has_groups else np.zeros(0)
    keys, count = Together.of(keys, given)
    if given.any() and count < _FEWEST_GROUPS:
        return Grouped(found.corpus, obstacle=f"{count} groups are too few to hold some out")
    return found._replace(corpus=replace(corpus, data=corpus.data.with_keys(keys), groups=count))


def grouped(corpus: Corpus, keyed: Keyed, *, thorough: bool) -> Grouped:
    """Key the rows, and give one key to those that belong together. Very many rows are compared
    only if their sample shows enough duplicates to matter or, to be `thorough`, any."""
    rows, size = corpus.size
    is_large = rows > _MOST_COMPARED_ROWS or size > _MOST_COMPARED_BYTES
    if is_large and (found := _uncompared(corpus, keyed, thorough=thorough)):
        if not corpus.has_groups:
            return found
        return _with_groups(corpus, all_keys(found.corpus.data), Grouped(found.corpus))
    duplicates, with_keys = corpus.all_duplicates, replace(corpus, data=corpus.data.view(keyed))
    recurring = len(duplicates.recurring) / rows
    found = Grouped(
        with_keys,
        duplicates.chained / rows,
        recurring if recurring and is_plain_text(corpus.sample) else 0,
    )
    if duplicates.are_long:
        found = found._replace(obstacle=_LONG_CHAINS)
    if not (duplicates.chained or recurring or corpus.has_groups):
        return found
    return _with_groups(corpus, duplicates.shared(all_keys(with_keys.data)), found)


def with_keys(corpus: Corpus, keyed: Keyed, plan: Plan, say: Say) -> tuple[Corpus, Plan]:
    """Key the rows if some will be held out, and tell what was found."""
    if not (plan.holds_rows_out or corpus.has_groups):
        return corpus, plan
    found = grouped(corpus, keyed, thorough=plan.target is not None)
    found.report(say)
    return found.corpus, unjudged(plan, found.obstacle) if found.obstacle else plan


def _grouped_by_key(part: P) -> P:
    return with_groups(part, part.row_keys + np.uint64(1))


def with_whole_chains(sample: Corpus, keyed: Keyed, plan: Plan) -> tuple[Corpus, Plan]:
    """Keep long chains of overlapping rows together. Where most rows overlap another, a held-out
    row has relatives that share no passage with it. One pass cannot find those, so compare all rows
    first, and draw the sample again."""
    if sample.whole is None or sample.has_groups:
        return sample, plan
    if (
        sample.sampled_duplicates.overlapping(sample.sample_share, sample.scale)
        < _MOSTLY_OVERLAPPING
    ):
        return sample, plan
    found = grouped(sample.all_rows(), keyed, thorough=True)
    whole = replace(found.corpus, data=found.corpus.data.view(_grouped_by_key), has_groups=True)
    plan = unjudged(plan, found.obstacle) if found.obstacle else plan
    return whole.sampled(plan.options.random_state, is_online=plan.options.is_online), plan


def all_keys(data: Dataset[Any]) -> np.ndarray:
    return np.hstack(list(data.each(operator.attrgetter("row_keys"))))


def _smallest_keys(batch: Part, classes: int) -> np.ndarray:
    labels = batch.known_labels
    keys = np.where(batch.row_weights > 0, batch.row_keys, np.int64(_KEYS))
    smallest = np.full(classes, _KEYS, np.int64)
    np.minimum.at(smallest, labels.ids, keys[labels.rows])
    return smallest


@dataclass(frozen=True)
class Fold:
    """Holds out the rows whose keys are in a range: this share of all keys, from `start` on."""

    start: int
    share: float
    anchors: np.ndarray | None  # for each class, the key of a row that always stays in training

    def holds_out(self, batch: Part) -> np.ndarray:
        keys = batch.row_keys
        held = keys - np.uint32(self.start) < self.share * _KEYS
        if self.anchors is not None:
            held[held] = ~np.isin(keys[held], self.anchors)
        return held

    def following(self) -> "Fold":
        """Return a fold that holds out the next range of keys."""
        start = int(self.start + self.share * _KEYS) % _KEYS
        return replace(self, start=start, share=_HELD_OUT_SHARE)

    def _side(self, batch: Batch, held: bool) -> Batch:
        return batch.with_targets(batch.labels, batch.row_weights * (self.holds_out(batch) == held))

    def side(self, examples: Examples, *, held: bool) -> Examples:
        """Return one side of the split. Rows of the other weigh 0 and are skipped: nothing is
        copied."""
        return examples.reweighted(examples.data.view(self._side, held))


def anchors_of(examples: Corpus) -> np.ndarray:
    """Return the key of one row of each class. It is never held out, so every fit sees the
    class."""
    return np.min(list(examples.data.bare.each(_smallest_keys, len(examples.classes))), axis=0)


def folds(share: float, count: int, seed: int, anchors: np.ndarray | None) -> list[Fold]:
    first = int(np.random.default_rng(seed).integers(_KEYS))
    return [Fold(int(first + k * share * _KEYS) % _KEYS, share, anchors) for k in range(count)]


def most_held_out(outputs: int) -> float:
    return min(_MOST_HELD_OUT, _MOST_SCORES / outputs)


def held_out_share(corpus: Corpus) -> float:
    return min(_HELD_OUT_SHARE, most_held_out(corpus.outputs) / corpus.size[0])


def one_fold(corpus: Corpus, seed: int) -> Fold:
    return folds(held_out_share(corpus), 1, seed, anchors_of(corpus))[0]


def plan_folds(
    examples: Examples, most_rows: float, blocks: int, seed: int, anchors: np.ndarray | None
) -> list[Fold]:
    """Return one split for large data, and up to five for small, where one would be too noisy.

    Each holds out at most `most_rows`. A fit costs as much as `blocks` blocks of a flat model.
    """
    rows = examples.totals.rows
    share = min(_HELD_OUT_SHARE, most_rows / rows)
    count = min(round(_ENOUGH_HELD_OUT / (share * rows)), _MOST_FOLDS)
    if count > 1:
        count = min(count, _WORK_FOR_FOLDS // (max(examples.summary.nonzeros, 1) * blocks))
    usual = folds(share, max(count, 1), seed, anchors)
    return widened(usual, _ENOUGH_HELD_GROUPS / examples.groups)


def widened(usual: list[Fold], share: float) -> list[Fold]:
    """Return folds that together hold out at least this share of the rows, or all of them."""
    first, share = usual[0], min(share, 1)
    if len(usual) * first.share >= share:
        return usual
    count = min(math.ceil(share / _HELD_OUT_SHARE), _MOST_FOLDS)
    each = max(share / count, first.share)
    starts = (int(first.start + k * each * _KEYS) % _KEYS for k in range(count))
    return [Fold(start, each, first.anchors) for start in starts]


def row_sample(examples: Examples) -> Examples:
    """Return a sample of very many rows, to choose C on; or `examples` themselves, if it saves
    little."""
    enough = max(_ENOUGH_ROWS, _ROWS_A_CLASS * len(examples.classes))
    if (share := enough / max(examples.totals.rows, 1)) > _MOST_SHARE:
        return examples
    sample = replace(examples, data=examples.data.where(partial(is_drawn, share)).mixed())
    return sample if np.count_nonzero(sample.totals.class_totals) > 1 else examples
