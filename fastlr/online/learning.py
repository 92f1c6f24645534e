"""Training with the online solver: it learns each batch of the one pass as that comes."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastlr.calibrate.held_out import HeldOut
from fastlr.data.corpus import Corpus, class_factors
from fastlr.data.dataset import draining, gather
from fastlr.data.survey import LabelCounts
from fastlr.errors import InputError, some_of
from fastlr.featurise.featuriser import Say
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.online.state import GrowingState, OnlineState
from fastlr.parts.batch import Batch
from fastlr.parts.labels import label_text
from fastlr.parts.part import Part
from fastlr.runtime.memory import give_back_freed
from fastlr.training.examples import check_classes
from fastlr.training.one_pass import OnePass, waits
from fastlr.training.splits import Fold, grouped, one_fold, widened

_COUNTED_AHEAD = 8  # batches, at the start, so that the first rows get a fair idf
_WAITING_SHARE = 1 / 4  # of the budget
_RARE, _SURE, _LEAST_LACKING = 0.2, 3, 0.05  # of a class's usual rows; standard errors; of classes
_MOST_NAMED = 3


class Learnt(NamedTuple):
    model: Model
    held_out: HeldOut | None  # the scores of the held-out rows, from before they were learnt
    unseen: tuple[Model, Batch] | None  # for `max_size`: the model at that time, and their counts
    flaw: str  # how the order or the choice of the rows has harmed the model, if it has


def _lacking(some: np.ndarray, totals: np.ndarray, rows: int) -> np.ndarray:
    """Return the classes that `some` totals of so many rows all but lack, commonest first, unless
    that may be chance. A class counts by the root of its rows."""
    shares = totals / (totals.sum() or 1)
    is_lacking = (some <= _RARE * shares * some.sum()) & (shares > 0)
    chance = np.exp(-shares * rows * (1 - _RARE + _RARE * math.log(_RARE)))  # Chernoff's bound
    weights = np.sqrt(shares) / (np.sqrt(shares).sum() or 1)
    spread = math.sqrt(weights**2 @ (chance * (1 - chance)))
    is_sure = weights @ (is_lacking - chance) > _LEAST_LACKING + _SURE * spread
    return np.array(sorted(np.flatnonzero(is_lacking & is_sure), key=lambda k: -shares[k]), int)


def lacking_classes(state: OnlineState, counts: LabelCounts, names: Sequence[Any]) -> str:
    """Name the classes of all rows so far that some rows all but lack. Their labels point into
    `names`."""
    places = state.add_classes(names, state.multilabel)[1]
    some = np.bincount(places[list(counts.names)], list(counts.names.values()), len(state.classes))
    found = _lacking(some, state.class_totals, counts.rows)
    return some_of([repr(label_text(x)) for x in state.classes[found].tolist()], _MOST_NAMED)


def _aligned(state: OnlineState, held_out: HeldOut, rows: Batch) -> HeldOut:
    """Move the scores that an earlier state gave these rows to the mean that they have now.
    Each step moves all rows a little, by chance, and a threshold must be for the last state."""
    now = state.scored(rows)
    assert now is not None
    drift = np.average(now.scores - held_out.scores, axis=0, weights=now.sample_weight)
    return replace(held_out, scores=held_out.scores + drift)


def _check_class_weight(state: OnlineState) -> None:
    """Refuse weights for classes that have not come."""
    if isinstance(state.plan.options.class_weight, Mapping):
        class_factors(state.plan.options.class_weight, state.classes, state.class_totals)


def _flaw(corpus: Corpus, state: OnlineState, *, is_update: bool) -> str:
    if corpus.grade_range or not (is_update or corpus.scale == math.inf):
        return ""
    if not (names := lacking_classes(state, corpus.data.label_counts(), corpus.classes.tolist())):
        return ""
    if is_update:
        return (
            f"the new rows have next to no rows of {names}, so the model forgets, and has no "
            "estimate; mix them with rows like the earlier ones, or train anew on all rows"
        )
    return (
        f"the first rows have next to no rows of {names}, as if they were sorted by label, so one "
        "pass forgets, and has no estimate; leave out --no-shuffle, or use solver 'auto'"
    )


def _learning(state: OnlineState, batches: Iterator[Batch], *, is_update: bool) -> Iterator[Batch]:
    """Learn the rows that need not wait, and yield the others."""
    rng = state.generator()

    def counted(batch: Batch) -> Batch:
        multilabel = state.multilabel or bool((batch.known_labels.per_row > 1).any())
        if is_update and multilabel != state.multilabel:
            raise InputError("a row has several labels, but the model gives one a row; train anew")
        state.add(state.numbered(batch, multilabel))
        return batch

    first = list(map(counted, itertools.islice(batches, _COUNTED_AHEAD if state.grows else 0)))
    for batch in draining(first, map(counted, batches)):
        waiting = waits(batch)
        state.learn(state.numbered(batch), np.flatnonzero(~waiting), rng)
        if waiting.any():
            yield batch.take(waiting)


def learn_online(corpus: Corpus, state: OnlineState, report: TrainingReport, say: Say) -> Learnt:
    """Go on from `state` with the rows of `corpus`. `report` is that of the rows so far."""
    started, plan, is_update = time.perf_counter(), state.plan, state.rows > 0
    state.add_classes(corpus.classes.tolist(), state.multilabel)
    one_pass = OnePass(corpus, state.featuriser, state.featurise, plan, say)
    held = None if one_pass.held_out is None else corpus.named(one_pass.held_out)
    if held is not None:
        state.add(state.numbered(held))
    room = int(corpus.data.memory * _WAITING_SHARE)
    waiting = gather(_learning(state, one_pass.batches(), is_update=is_update), room, 1)
    if not plan.is_partial:
        check_classes(state.classes, state.class_totals, multilabel=state.multilabel)
        _check_class_weight(state)

    judged = unseen = None
    plan = state.plan = one_pass.final_plan()
    is_judged = plan.is_judged and len(state.classes) >= (1 if state.multilabel else 2)
    flaw = _flaw(corpus, state, is_update=is_update)
    if held is not None and is_judged and not flaw:
        judged = state.scored(state.numbered(held))
        if plan.max_size and isinstance(state, GrowingState):
            unseen = state.with_counts_of(state.numbered(held))
    rng = state.generator()
    for batch in itertools.chain(waiting.each(lambda x: x), [] if held is None else [held]):
        state.learn(state.numbered(batch), np.arange(len(batch)), rng)

    state.warn_of_losses()
    give_back_freed()
    model = state.model(None if plan.is_partial else plan.most_weights(state.outputs))
    model = replace(model, report=state.report(report, started))
    if judged is not None and held is not None:
        judged = _aligned(state, judged, state.numbered(held))
    return Learnt(model, judged, unseen, flaw)


def _is_learnt(fold: Fold, part: Part) -> np.ndarray:
    return ~fold.holds_out(part)


def held_out_on_folds(
    sample: Corpus, final: OnlineState, start: Callable[[], OnlineState], share: float
) -> HeldOut | None:
    """Score this share of all rows, by more passes that each leave some out."""
    seed, found = final.plan.options.random_state, []
    corpus = grouped(sample.all_rows(), final.featuriser.keyed, thorough=True).corpus
    for fold in widened([one_fold(corpus, seed)], share):
        state = start()
        state.add_classes(final.classes.tolist(), final.multilabel)
        rows = Corpus(
            corpus.data.where(partial(_is_learnt, fold)), corpus.classes, corpus.multilabel
        )
        rows = rows.sampled(seed, is_online=True) if state.plan.options.shuffle else rows
        plan = replace(state.plan, is_judged=False)
        one_pass = OnePass(rows, state.featuriser, state.featurise, plan, lambda _: None)
        list(_learning(state, one_pass.batches(), is_update=False))
        held = corpus.data.where(fold.holds_out).each(corpus.named)
        for part in filter(len, held):
            batch = state.numbered(replace(state.featurise(part)[0], keys=part.row_keys))
            found += [_aligned(final, x, batch) for x in [state.scored(batch)] if x]
    return HeldOut.concatenate(found) if found else None
