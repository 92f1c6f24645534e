"""`partial_fit` with the online solver.

Where features or C are to be chosen, the first rows are kept until they fill a sample, and training
starts again each time that they double. They are never stored: after a model is loaded, the rows
since then are kept, and learnt again on top of it. Every other batch takes a step for each of its
rows.
"""

import copy
import time
import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.calibrate.thresholds import with_positive
from fastlr.data.corpus import Corpus, with_more_classes
from fastlr.data.dataset import in_memory
from fastlr.data.survey import LabelCounts, sample_share
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurise.featuriser import Featuriser
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.online.learning import lacking_classes
from fastlr.online.state import OnlineState, new_state, state_of
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.parts.part import Part
from fastlr.runtime.tasks import thread_count
from fastlr.runtime.threads import in_threads
from fastlr.settings.plan import Plan
from fastlr.train import train, with_names, with_scripts_of
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import NO_WEIGHT
from fastlr.update.more_rows import update, without_early_choices

_NARROW = 1 / 16  # of the features: with fewer values, picking out theirs is quicker than all
_BYTES_A_VALUE = 4
_ROWS_A_LOOK = 50  # at the order of the labels
_NAMING_BYTES = 16 << 20


class StreamSample:
    """Parts from all over a stream, up to a size, in which to find the names of features."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._seen, self._stride, self._size = 0, 1, 0

    def add(self, part: Part) -> None:
        if self._seen % self._stride == 0:
            self.parts.append(part)
            self._size += part.nbytes
        self._seen += 1
        if self._size > _NAMING_BYTES and len(self.parts) > 1:
            self.parts, self._stride = self.parts[::2], 2 * self._stride
            self._size = sum(part.nbytes for part in self.parts)


class FirstRows(NamedTuple):
    """All rows so far, while they are fewer than a sample. Their labels have their own names."""

    parts: list[Any]
    trained: int  # how many rows the last start had
    base: Model | None = None  # which has learnt the rows before these


def _named(corpus: Corpus) -> list[Any]:
    return list(corpus.data.each(corpus.named))


class Incremental:
    """An online model between two batches. Models are made of it only when they are asked for."""

    def __init__(
        self, state: OnlineState, like: Model, first_rows: FirstRows | None = None
    ) -> None:
        self._state, self.first_rows, self._examples = state, first_rows, StreamSample()
        self._recent, self._has_warned = list[Any](), False  # the labels since the last look
        self.like = replace(like, state={}, report=like.report.unjudged())  # but for its features

    @staticmethod
    def of(model: Model, plan: Plan, first_rows: FirstRows | None = None) -> "Incremental":
        return Incremental(state_of(model, plan.at(model.report.C)), model, first_rows)

    @staticmethod
    def resumed(model: Model, plan: Plan) -> "Incremental":
        """Go on from a model that was loaded, or fitted at once."""
        model, rows = without_early_choices(model), model.report.rows or 0
        is_open = model.featuriser.makes_features or plan.options.C == "auto"
        is_early = is_open and sample_share(rows, 0) == 1 and plan.target is None
        return Incremental.of(model, plan, FirstRows([], rows, model) if is_early else None)

    @staticmethod
    def started(
        corpus: Corpus, featuriser: Featuriser, plan: Plan, callbacks: Callbacks
    ) -> "Incremental":
        """Start with the first batch."""
        if featuriser.makes_features or plan.options.C == "auto":
            return Incremental._trained(corpus, featuriser, plan, callbacks)
        state = new_state(corpus, featuriser, plan)
        like = replace(state.model(among=np.zeros(0, int)), report=TrainingReport(plan.options))
        return Incremental(state, like)._stepped(corpus, plan)

    @staticmethod
    def _trained(
        corpus: Corpus,
        featuriser: Featuriser,
        plan: Plan,
        callbacks: Callbacks,
        base: Model | None = None,
    ) -> "Incremental":
        whole = replace(plan, options=replace(plan.options, max_weights=None), is_partial=True)
        if base is None:
            model = train(corpus, featuriser, whole, callbacks)
        else:
            model, _ = update(
                replace(base, report=base.report.unjudged()), corpus, whole, callbacks
            )
        first_rows = None
        if sample_share(*corpus.size) == 1:  # the caller may write the next batch into these arrays
            first_rows = FirstRows(copy.deepcopy(_named(corpus)), model.report.rows or 0, base)
        return Incremental.of(model.with_report(options=plan.options), plan, first_rows)

    def after(
        self, corpus: Corpus, featuriser: Featuriser, plan: Plan, callbacks: Callbacks
    ) -> "Incremental":
        """Learn one more batch, which may change this object. `featuriser` has learnt nothing."""
        if corpus.multilabel != self._state.multilabel:
            raise InputError("y must be a 0/1 matrix or lists of labels in every batch or in none")
        later = (
            self._stepped(corpus, plan)
            if self.first_rows is None
            else self._kept(corpus, featuriser, plan, callbacks)
        )
        later._recent, later._has_warned = self._recent, self._has_warned
        later._watch_the_order(corpus)
        return later

    def _watch_the_order(self, corpus: Corpus) -> None:
        if self._has_warned or corpus.multilabel or corpus.grade_range:
            return
        self._recent += [part.known_labels for part in _named(corpus)]
        if sum(map(len, self._recent)) < _ROWS_A_LOOK:
            return
        labels, self._recent = Labels.concatenate(self._recent), []
        counts = LabelCounts(Counter(labels.ids.tolist()), len(labels), 0, False)
        if names := lacking_classes(self._state, counts, labels.names):
            self._has_warned = True
            warnings.warn(
                f"the latest rows have next to no rows of {names}, as if the batches were sorted "
                "by label, so the model forgets; shuffle the rows before you cut them into batches",
                DataWarning,
                stacklevel=5,
            )

    def _kept(
        self, corpus: Corpus, featuriser: Featuriser, plan: Plan, callbacks: Callbacks
    ) -> "Incremental":
        assert self.first_rows is not None
        parts = [*self.first_rows.parts, *copy.deepcopy(_named(corpus))]
        rows, size = sum(map(len, parts)), sum(part.nbytes for part in parts)
        if (
            self._state.rows + corpus.size[0] < 2 * self.first_rows.trained
            and sample_share(rows, size) == 1
        ):
            self._stepped(corpus, plan).first_rows = self.first_rows._replace(parts=parts)
            return self
        whole = replace(parts[0].concatenate(parts), keys=None)
        classes, _, places = with_more_classes(self._state.classes, whole.labels.names)
        whole = replace(whole, labels=whole.labels.renumbered(places, len(classes)))
        corpus = replace(corpus, data=in_memory(whole.runs(), corpus.data.threads), classes=classes)
        later = self._trained(corpus, featuriser, plan, callbacks, self.first_rows.base)
        last = later.like.report.history[-1]
        history = self.like.report.with_epoch(last["loss"], last["seconds"]).history
        later.like = later.like.with_report(history=history)
        return later

    def _stepped(self, corpus: Corpus, plan: Plan) -> "Incremental":
        state, started, before = self._state, time.perf_counter(), self.like
        state.plan = plan.at(before.report.C) if plan.options.C == "auto" else plan
        state.threads, parts = thread_count(plan.options.n_jobs), _named(corpus)
        state.adapt(parts[0])
        counted = list(in_threads(state.featurise, parts, min(state.threads, len(parts))))
        counts = Batch.concatenate([batch for batch, _ in counted])
        if not counts.row_weights.any():
            raise InputError(NO_WEIGHT)
        for _, notes in counted:
            warn_of(notes)
        for name in "whole", "named":
            vars(self).pop(name, None)
        known = state.add_classes(counts.known_labels.names, corpus.multilabel)[0]
        counts, rng = state.numbered(counts), state.generator()
        state.allow_for_repeats(counts)
        state.add(counts)
        state.learn(counts, np.arange(len(counts)), rng)
        for part in parts if state.featuriser.makes_features else ():
            self._examples.add(part)
        report = replace(state.report(before.report, started), options=plan.options)
        now = state.model(among=np.zeros(0, int))
        # A calibration does not hold for other classes.
        uncalibrated = replace(now.decision, min_probability=before.decision.min_probability)
        decision = before.decision if known is None else uncalibrated
        if (
            decision.adjusts and not decision.multilabel
        ):  # nor does a shift, once further steps have moved the scores
            decision = decision.uncalibrated
        self.like = replace(now, decision=decision, schema=before.schema, report=report)
        if before.schema.scripts is not None:
            self.like = with_scripts_of(corpus, self.like)
        if known is not None:
            positive = before.targets()["positive"] if plan.positive is None else plan.positive
            self.like = with_positive(self.like, replace(plan, positive=positive, is_partial=True))
        return self

    def _with_metadata(self, model: Model) -> Model:
        like = self.like
        return replace(model, decision=like.decision, schema=like.schema, report=like.report)

    @property
    def _most_weights(self) -> int | None:
        return self._state.plan.options.max_weights

    @cached_property
    def whole(self) -> Model:
        """The model, without the names of its newer features."""
        model = self._with_metadata(self._state.model(self._most_weights))
        if not model.featuriser.makes_features:
            model = replace(model, scorer=model.scorer.expanded())
        return replace(model, state={}) if self._most_weights else model

    @cached_property
    def named(self) -> Model:
        if not (parts := self._examples.parts):
            return self.whole
        rows = in_memory(parts[0].concatenate(parts).runs(), self._state.threads)
        corpus = Corpus(rows, self._state.classes, self._state.multilabel)
        return with_names(self.whole, corpus, self._state.plan.with_text_defaults())

    def model_for(self, part: Part) -> Model:
        """Return a model that scores these rows as the whole one does."""
        state = self._state
        is_narrow = part.nbytes < _BYTES_A_VALUE * _NARROW * state.posterior.slots
        is_narrow &= state.featuriser.encoder is None  # or the rows would be encoded twice
        if "whole" in vars(self) or self._most_weights or not is_narrow:
            return self.whole
        featuriser = state.featuriser
        counts = featuriser.adapted(part, Counter()).count(part, Counter())
        return self._with_metadata(state.model(among=counts.indices))
