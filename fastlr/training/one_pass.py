"""Training an online model on a stream: the rows that a corpus holds, shuffled, and then the rest.

Threads count the features of the next parts while the learner takes one after another. Some rows
are held out by their keys until the end. Each is then scored and learnt, which gives the estimate.
"""

import itertools
import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.data.corpus import Corpus, Keyed
from fastlr.data.dataset import InMemory, draining
from fastlr.data.running_census import Entries
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurisers.featuriser import Notes
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import label_text
from fastlr.parts.part import Part
from fastlr.runtime.memory import give_back_freed
from fastlr.runtime.threads import in_threads
from fastlr.spec.report import TrainingReport
from fastlr.training.calibration import HeldOut
from fastlr.training.examples import check_classes
from fastlr.training.online_state import OnlineState
from fastlr.training.splits import folds

_NAMING_BYTES = 16 << 20
_NONZEROS_A_PART, _MOST_SPLITS = 1 << 20, 16
_COUNTED_AHEAD = 8  # parts, at the start, so that the first rows get a fair idf
_PARTS_A_RELEASE = 32  # gaps in the heap add up
_HELD_OUT_SHARE = 0.2
_MOST_KEPT_ROWS, _MOST_KEPT_SCORES, _MOST_KEPT_NONZEROS = 30_000, 1_000_000, 2_000_000
_RECENT_SHARE, _PIECES_A_PART = 0.1, 64
_GONE, _SURE, _LEAST_GONE = 0.2, 3, 0.05  # of a class's usual rows; standard errors; of the classes
_LEAST_FALL = 0.02  # of the accuracy
_MOST_NAMED, _LOOKED_AT = 3, 1000


def shuffled(parts: Sequence[Part], size: float, rng: np.random.Generator) -> Iterator[Any]:
    """The rows, dealt at random into parts of at most about `size` bytes."""
    rows, total = sum(map(len, parts)), sum(part.nbytes for part in parts)
    count = min(math.ceil(total / size - 0.25), _MOST_SPLITS, rows)
    if count <= 1:
        yield from [parts[0].concatenate(parts)] if rows else []
        return
    lots = np.split(rng.permutation(rows) % count, np.cumsum([len(x) for x in parts])[:-1])
    for lot in range(count):
        taken = [part.take(own == lot) for part, own in zip(parts, lots, strict=True)]
        yield from shuffled([taken[0].concatenate(taken)], size, rng)


class Thinned:
    """Parts from all over a stream, up to a size, in which to find the names of features."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._seen, self._stride, self._size = 0, 1, 0

    def add(self, part: Part) -> None:
        if self._seen % self._stride == 0:
            self.parts.append(part)
            self._size += part.nbytes
        self._seen += 1
        if self._size > _NAMING_BYTES and len(self.parts) > 1:
            self.parts, self._stride = self.parts[::2], 2 * self._stride
            self._size = sum(part.nbytes for part in self.parts)


class _Reservoir:
    """The rows with the least keys from a seeded start on. Their share shrinks as more come."""

    def __init__(self, state: OnlineState, holds: bool) -> None:
        kept = state.take_back()
        self.parts, self.share = (
            ([kept.rows], kept.share) if kept else ([], _HELD_OUT_SHARE * holds)
        )
        self._start = folds(1, 1, state.plan.options.random_state, None)[0].start

    def _places(self, rows: Batch) -> np.ndarray:
        return (rows.row_keys - np.uint32(self._start)) / 2.0**32

    def take_from(self, counts: Batch) -> np.ndarray:
        """Keep those of the rows that are held out. Returns the numbers of the others."""
        held = (self._places(counts) < self.share) & (counts.row_weights > 0)
        self.parts += [replace(counts.take(held), columns=None)] if held.any() else []
        return np.flatnonzero(~held)

    def surplus(self, outputs: int, slack: float) -> Batch | None:
        """Lower the share if there are `slack` times too many rows, and return those that go."""
        rows, nonzeros = sum(map(len, self.parts)), sum(part.nonzeros for part in self.parts)
        most = min(_MOST_KEPT_ROWS, _MOST_KEPT_SCORES / outputs)
        if (excess := max(rows / most, nonzeros / _MOST_KEPT_NONZEROS)) <= slack:
            return None
        places = self._places(whole := Batch.concatenate(self.parts))
        self.share = float(np.sort(places)[int(rows / excess)])
        self.parts = [whole.take(places < self.share)]
        return whole.take(places >= self.share)


def gone(recent: np.ndarray, totals: np.ndarray, draws: float) -> np.ndarray:
    """The classes that recent rows all but lack, commonest first, unless that may be the chance of
    so many independent `draws`. A class counts by the root of its rows."""
    shares = totals / (totals.sum() or 1)
    is_gone = (recent <= _GONE * shares * recent.sum()) & (shares > 0)
    chance = np.exp(-shares * draws * (1 - _GONE + _GONE * math.log(_GONE)))  # Chernoff's bound
    weights = np.sqrt(shares) / (np.sqrt(shares).sum() or 1)
    spread = math.sqrt(weights**2 @ (chance * (1 - chance)))
    is_sure = weights @ (is_gone - chance) > _LEAST_GONE + _SURE * spread
    return np.array(sorted(np.flatnonzero(is_gone & is_sure), key=lambda k: -shares[k]), int)


class OnePass:
    def __init__(self, state: OnlineState, report: TrainingReport) -> None:
        self.state, self._report, self._started = state, report, time.perf_counter()
        # Parts are dealt ahead of the learner, by as many as there are threads.
        self._dealer, self._rng = state.generator().spawn(2)
        self._reservoir = _Reservoir(state, state.plan.holds_rows_out)
        self._notes: Notes = Counter()
        self._loss = self._weight = 0.0
        # The class totals from before each part, back to a tenth of the rows or more.
        self._earlier: list[tuple[int, np.ndarray]] = []
        self.examples = Thinned()

    def _count(self, part: Any) -> tuple[Any, Batch, Notes]:
        return part, *self.state.count(part)

    def _numbered(self, counts: Batch) -> Batch:
        """The rows with the numbers of the classes, which grow by those that are new."""
        state, labels = self.state, counts.known_labels
        multilabel = state.multilabel or bool((labels.per_row > 1).any())
        if multilabel != state.multilabel and self._report.rows:
            raise InputError("a row has several labels, but the model gives one a row; train anew")
        if not multilabel and not (has_label := labels.per_row > 0).all():
            self._notes["skipped {} rows with no label"] += int((~has_label).sum())
            counts = counts.take(has_label)
        known, places = state.add_classes(labels.names, multilabel)
        if known is not None:
            self._earlier = [
                (n, np.bincount(known, x, len(state.classes))) for n, x in self._earlier
            ]
            self._reservoir.parts = [state.renumbered(x, known) for x in self._reservoir.parts]
        return state.renumbered(counts, places)

    def _add(self, counted: tuple[Any, Batch, Notes]) -> Callable[[], None]:
        """Count a part's rows. The result learns them."""
        state, (part, counts, notes) = self.state, counted
        self._notes.update(notes)
        if not isinstance(part, Batch):
            self.examples.add(part)
        counts = self._numbered(counts)
        self._earlier.append((rows := state.census.rows, state.class_totals.copy()))
        while len(self._earlier) > 2 and self._earlier[1][0] <= rows * (1 - _RECENT_SHARE):
            del self._earlier[0]
        known = state.add(counts)

        def learn() -> None:
            rows = state.with_class_weights(counts)
            self._learn(rows, self._reservoir.take_from(rows), known)
            self._learn_surplus(1.5)

        return learn

    def _learn(self, counts: Batch, rows: np.ndarray, known: Entries | None = None) -> None:
        rows = self._rng.permutation(rows) if self.state.plan.options.shuffle else rows
        self._loss += self.state.learn(self.state.features(counts, known), rows)
        self._weight += counts.row_weights[rows].sum()

    def _learn_surplus(self, slack: float) -> None:
        if rows := self._reservoir.surplus(self.state.outputs, slack):
            self._learn(rows, np.arange(len(rows)))

    def _mixed(self, parts: Sequence[Part], size: float) -> Iterable[Any]:
        return shuffled(parts, size, self._dealer) if self.state.plan.options.shuffle else parts

    def run(self, corpus: Corpus, keyed: Keyed) -> None:
        """Learn the corpus and the rest of its stream, which `keyed` gives its keys."""
        assert isinstance(corpus.data, InMemory)
        state, held, size, names = self.state, corpus.data.held, math.inf, corpus.classes.tolist()
        if not isinstance(held[0], Batch):
            some = max(held, key=len).run(0, _LOOKED_AT)
            size = _NONZEROS_A_PART * some.nbytes / (state.count(some)[0].nonzeros + len(some))
        parts = (replace(x, labels=replace(x.labels, names=names)) for x in self._mixed(held, size))
        counted = in_threads(self._count, parts, state.threads)
        ahead = _COUNTED_AHEAD * state.featuriser.uses_frequencies
        first = list(map(self._add, itertools.islice(counted, ahead)))
        parts = (part for whole in corpus.rest for part in self._mixed([whole], 2 * size))
        rest = in_threads(lambda part: self._count(keyed(part)), parts, state.threads)
        steps = draining(first, map(self._add, itertools.chain(counted, rest)))
        for number, learn in enumerate(steps, 1):
            learn()
            if number % _PARTS_A_RELEASE == 0:
                give_back_freed()
        self._learn_surplus(1)
        warn_of(self._notes)

    def _lacking(self) -> str | None:
        """The classes that the last rows lack, in words; or None if those are like all rows."""
        state = self.state
        # Neighbouring rows of a file may be alike, so the last parts count as their pieces.
        spans = (self._earlier[0], math.inf), (self._earlier[-2:][0], _PIECES_A_PART)
        for (rows, before), most in spans:
            draws = min(state.census.rows - rows, most)
            if len(found := gone(state.class_totals - before, state.class_totals, draws)):
                names = [repr(label_text(x)) for x in state.classes[found[:_MOST_NAMED]].tolist()]
                more = len(found) - len(names)
                return ", ".join(names) + f" and {more:,} more" * (more > 0)
        return None

    def warn_of_forgetting(
        self, model: Model, held_out: HeldOut | None, earlier: Model | None
    ) -> None:
        """Warn if the last rows lack some classes, or the held-out rows of the `earlier` model
        have become harder."""
        lacking = self._lacking() if self.state.plan.holds_rows_out else None
        cause = lacking and f"have next to no rows of {lacking}"
        if earlier and held_out and (before := earlier.report.held_out) and "keys" in earlier.state:
            scored, is_old = held_out.scored(model), np.isin(held_out.keys, earlier.state["keys"])
            right = scored.truth()[0][is_old, scored.found.scores.argmax(axis=1)[is_old]]
            then, now = before.precision_at_1, right.mean() if len(right) else 1
            if (
                then - now
                > _LEAST_FALL + _SURE * math.sqrt(then * (1 - then) / max(len(right), 1)) / 2
            ):
                fall = f"lower the accuracy on earlier rows from {then:.1%} to {now:.1%}"
                cause = f"{cause}, and {fall}" if cause else fall
        if cause and earlier:
            way_out = "mix them with rows like the earlier ones, or train anew on all rows"
            message = f"the new rows {cause}, so the model forgets; {way_out}"
        elif cause:
            message = (
                f"the last rows {cause}, as if they were sorted by label, so one pass forgets what "
                "came before; shuffle them, give an uncompressed file, or use solver 'auto'"
            )
        else:
            return
        warnings.warn(message, DataWarning, stacklevel=2)

    def so_far(self) -> tuple[Model, Batch] | None:
        """The model before `finish`, and the held-out rows as counts of its features; if any."""
        state, parts = self.state, self._reservoir.parts
        if not any(parts) or len(state.classes) < 2 - state.multilabel:
            return None
        model, rows = state.model(state.plan.most_weights(state.outputs)), Batch.concatenate(parts)
        if not state.featuriser.makes_features:
            return model, rows
        return model, state.featuriser.with_vocabulary(state.census.census(None)[0])[1].select(rows)

    def finish(self) -> tuple[Model, HeldOut | None]:
        """Learn the held-out rows. Returns the model, and their scores from before that."""
        state, plan, parts = self.state, self.state.plan, self._reservoir.parts
        if not plan.is_partial:
            check_classes(state.classes, state.class_totals, multilabel=state.multilabel)
            state.check_class_weight()
        rows = Batch.concatenate(parts) if any(parts) else None
        if rows is not None:
            loss, scores = state.learn_last(rows, self._reservoir.share)
            self._loss, self._weight = self._loss + loss, self._weight + rows.row_weights.sum()
        if state.refused:
            flag = plan.setting("--memory", "memory")
            warnings.warn(
                f"the weights of {state.census.given:,} features fill their half of the memory "
                f"budget, so later ones were not learnt; raise {flag}",
                DataWarning,
                stacklevel=2,
            )
        if plan.text_defaults:
            give_back_freed()
        report = state.report(self._report, self._loss / (self._weight or 1), self._started)
        model = replace(
            state.model(None if plan.is_partial else plan.most_weights(state.outputs)),
            report=report,
        )
        if rows is None or len(state.classes) < 2 - state.multilabel:
            return model, None
        # A copy must not be judged by what the first has taught.
        _, firsts, own = np.unique(rows.row_keys, return_index=True, return_inverse=True)
        judged = scores[firsts[own]], rows.known_labels, rows.row_weights, rows.row_keys
        return model, HeldOut(model.decision, plan.text_defaults, *judged)
