"""`OnlineState`: an online model while it learns, with classes that grow as they come.

A model keeps this state as arrays, so that it can go on. docs/model-format.md lists them.
"""

import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.calibrate.held_out import HeldOut
from fastlr.data.corpus import Corpus, class_factors, with_more_classes
from fastlr.data.dataset import in_memory
from fastlr.data.packing import unpacked
from fastlr.data.vocabulary import Census, Subset
from fastlr.errors import DataWarning, InputError, warn_of
from fastlr.featurise.featuriser import FEW_ROWS, Featuriser, Matrix, NoteCounts
from fastlr.featurise.fitting import texts_of, weighed_by, with_vocabulary, without_vocabulary
from fastlr.kernels.arrays import Rows
from fastlr.model.decision import Decision
from fastlr.model.flat import Flat
from fastlr.model.report import TrainingReport
from fastlr.model.trained import Model
from fastlr.online.census import RunningCensus
from fastlr.online.posterior import OnlineWeights, Posterior, base_rates
from fastlr.online.repeats import Repeats
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher
from fastlr.parts.part import Part
from fastlr.runtime import archive
from fastlr.runtime import sparse as sp
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.settings import limits
from fastlr.settings.checks import size_in_words
from fastlr.settings.layout import Range
from fastlr.settings.plan import Plan
from fastlr.training.centring import Centres
from fastlr.training.learner import check_flat_limit
from fastlr.training.one_pass import USUAL_MEMORY, weights_budget

_NEAR = 0.05  # of the scale; a grade that is no further outside is not worth a warning


class _Vocabulary(NamedTuple):
    """The features that have weights, and for each its bucket and its slot."""

    featuriser: Featuriser
    features: np.ndarray
    buckets: np.ndarray
    slots: np.ndarray
    arrays: archive.Arrays  # from which it is restored


def _subset(arrays: archive.Arrays, name: str, n_features: int) -> Subset:
    if (subset := Subset.from_gaps(arrays, name, n_features)) is None:
        raise KeyError(name)
    return subset


def check_goes_on(model: Model) -> None:
    if model.state:
        return
    cause = "is not an online one"
    if "online" in model.report.solvers:
        cause = "max_size (--max-size)" if model.report.budget else "max_weights (--max-weights)"
        cause = f"was saved with {cause}, which leaves out what that needs"
    raise InputError(
        f"this model cannot learn more rows, since it {cause}; train anew on all rows, with "
        "solver='online' (--solver online) if more will come"
    )


class OnlineState:
    """The features are frozen, and each has its weights. `GrowingState` has the other case."""

    grows = False

    def __init__(
        self, featuriser: Featuriser, classes: np.ndarray, multilabel: bool, plan: Plan
    ) -> None:
        check_flat_limit(len(classes))
        self.plan, self.classes, self.multilabel = plan, classes, multilabel
        self.threads = thread_count(plan.options.n_jobs)
        self._reader = self.featuriser = featuriser.with_encoder(threads=self.threads)
        self.class_totals, self.rows = np.zeros(len(classes)), 0
        # Outputs are numbered as the classes came. A single one stands for the label 1.
        self._outputs = np.array([1]) if len(classes) == 1 else np.arange(len(classes))
        slots = 0 if self.grows else featuriser.n_features
        self.posterior = Posterior(
            self.outputs, featuriser.dtype, slots, intercept=slots, is_large=not self.grows
        )
        self._weight, self._rates = 0.0, np.zeros(len(classes))  # which the intercepts include
        self._loss = self._learnt_weight = 0.0  # since the last report
        self._repeats = Repeats()
        self._names: dict[int, str] = {}  # of buckets, from the model that it goes on from
        self._named_rows = 0  # that it had; among few, rare words are spelt too
        self.ignores_case = False  # in labels, when they are matched to the classes
        self.grade_range: Range | None = None
        self._far_grades = 0

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2 and not self.multilabel

    @property
    def outputs(self) -> int:
        return 1 if self.binary else len(self.classes)

    @property
    def _columns(self) -> np.ndarray:
        """The posterior's output for each of the model's."""
        return np.zeros(1, int) if self.outputs == 1 else self._outputs

    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self.plan.options.random_state, self.rows])

    def report(self, before: TrainingReport, started: float) -> TrainingReport:
        """Return the report after one more pass or batch."""
        loss, self._loss, self._learnt_weight = self._loss / (self._learnt_weight or 1), 0, 0
        report = before.with_epoch(loss, time.perf_counter() - started)
        report = replace(
            report, class_totals=None if self.multilabel else self.class_totals.tolist()
        )
        return replace(report, rows=self.rows, C=float(self.plan.options.C), solvers=("online",))

    def add_classes(
        self, names: Sequence[object], multilabel: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the new numbers of the known classes, or None if nothing has changed; and the
        number of each of `names`."""
        if self.ignores_case:
            listed, place = self.classes.tolist(), Matcher(self.classes.tolist()).place_of_label
            names = [listed[k] if (k := place(name)) >= 0 else name for name in names]
        classes, known, places = with_more_classes(self.classes, names)
        if len(classes) == len(known) and multilabel == self.multilabel:
            return None, places
        check_flat_limit(len(classes))
        self._check_room(len(classes))
        outputs, before = np.full(len(classes), -1), self.outputs
        outputs[known] = self._outputs
        outputs[outputs < 0] = np.setdiff1d(np.arange(len(classes)), self._outputs)[
            : len(classes) - len(known)
        ]
        self.class_totals, self._rates = (
            np.bincount(known, x, len(classes)).astype(float)
            for x in (self.class_totals, self._rates)
        )
        self.classes, self.multilabel = classes, multilabel
        if self.outputs > before:
            self.posterior.widen(self.outputs)
        elif self.binary and outputs[0]:
            self.posterior.negate()
            outputs = np.arange(2)
        self._outputs = outputs
        return known, places

    def _check_room(self, classes: int) -> None:
        """Refuse more classes than there is room for: each new one has all the features."""
        size = classes * self.posterior.slots * 2 * self.posterior.dtype.itemsize
        if size > (self.plan.memory or max(default_memory(), USUAL_MEMORY)):
            raise InputError(
                f"with the new labels there are {classes:,} classes, whose weights would take "
                f"{size_in_words(size)}; check the labels, train anew on rows of all classes, or "
                f"raise {self.plan.setting('--memory', 'memory')}"
            )

    def numbered(self, rows: Batch, multilabel: bool = False) -> Batch:
        """Return the rows with the numbers of the classes, which grow by those that are new."""
        places = self.add_classes(rows.known_labels.names, self.multilabel or multilabel)[1]
        labels = rows.known_labels.renumbered(places, len(self.classes))
        labels = labels.without_repeats() if self.ignores_case else labels
        return replace(
            rows, labels=replace(labels, counts=labels.per_row if self.multilabel else None)
        )

    def adapt(self, first_rows: Part) -> None:
        """Read the next rows as these spell their numbers and dates."""
        self._reader = self.featuriser.adapted(first_rows, notes := Counter[str]())
        warn_of(notes)

    def featurise(self, part: Part) -> tuple[Batch, NoteCounts]:
        """Return a part as the other methods take it. Any thread may call it."""
        return self._reader.packed(part)

    def add(self, counts: Batch) -> None:
        """Count these rows, before any of them is learnt."""
        self.rows += len(counts)
        self.class_totals += counts.class_totals(len(self.classes))
        if counts.grades is not None:
            self._far_grades += int(np.count_nonzero(np.abs(counts.grades - 0.5) > 0.5 + _NEAR))
        self._weight += counts.row_weights.sum()
        if self.plan.options.fit_intercept:
            totals = self.class_totals * self._class_factors()
            weight = self._weight if self.multilabel else totals.sum()
            rates, moves = (
                base_rates(totals, weight, multilabel=self.multilabel),
                np.zeros(self.outputs),
            )
            moves[self._columns], self._rates = (rates - self._rates)[-self.outputs :], rates
            self.posterior.shift(moves)

    def _class_factors(self) -> np.ndarray:
        """Return the weight of each class. `"balanced"` goes by the rows so far."""
        if (given := self.plan.options.class_weight) is None or not self.class_totals.any():
            return np.ones(len(self.classes))
        if self.multilabel:
            raise InputError("class_weight needs one label a row; sample_weight works with several")
        if isinstance(given, Mapping):
            place = Matcher(self.classes.tolist()).place
            given = {name: weight for name, weight in given.items() if place(name) >= 0}
        return class_factors(given, self.classes, self.class_totals)

    def _with_class_weights(self, counts: Batch) -> Batch:
        if self.plan.options.class_weight is None:
            return counts
        factors = self._class_factors()[counts.known_labels.ids]
        return counts.with_targets(counts.labels, counts.row_weights * factors)

    def _features(self, rows: Batch) -> Batch:
        """Return the rows as the posterior takes them, over its slots."""
        return rows

    def learn(self, rows: Batch, wanted: np.ndarray, rng: np.random.Generator) -> None:
        """Take a step for each of the `wanted` rows, which have been added."""
        labels = rows.known_labels.renumbered(self._outputs, max(len(self.classes), 2))
        batch = replace(self._features(self._with_class_weights(rows)), labels=labels)
        order = rng.permutation(wanted) if self.plan.options.shuffle else wanted
        self._loss += self.posterior.learn(batch, order, self.plan.options, self.threads)
        self._learnt_weight += batch.row_weights[wanted].sum()

    def scored(self, rows: Batch) -> HeldOut | None:
        """Score rows that have been added, but not learnt."""
        rows = self._with_class_weights(rows)
        if not len(rows := rows.without_zero_weights()):
            return None
        scores = self.posterior.scores(self._features(rows), self._columns, self.threads)
        judged = scores, rows.known_labels, rows.row_weights, rows.row_keys
        return HeldOut(self._decision, self.plan.text_defaults, *judged, grades=rows.grades)

    def allow_for_repeats(self, counts: Batch) -> None:
        """Loosen the curvature as rows come again. It is stale then, and would stall a loop over
        them."""
        if (growth := self._repeats.add(unpacked(counts))) > 1:
            self.posterior.loosen(growth**2)

    def warn_of_losses(self) -> None:
        """Warn of what it could not learn."""
        low, high = self.grade_range or (0, 1)
        note = (
            f"{{}} labels lie outside the model's scale of {low:g} to {high:g}, and were learnt as "
            f"its ends; train with {self.plan.setting('--grade-range', 'grade_range')} to widen it"
        )
        warn_of({note: self._far_grades})

    @property
    def _decision(self) -> Decision:
        return Decision(self.multilabel, binary=self.binary, grade_range=self.grade_range)

    def _uncentred(self, flat: Flat, buckets: np.ndarray, sign: int = 1) -> Flat:
        """Convert weights of these buckets to those for the rows as they come, or with −1 back."""
        return flat

    def _vocabulary(self, among: np.ndarray | None) -> _Vocabulary:
        ids = np.arange(self.featuriser.n_features) if among is None else np.unique(among)
        return _Vocabulary(self.featuriser, ids.astype(np.int32), ids, ids, {})

    def model(self, most_weights: int | None = None, among: np.ndarray | None = None) -> Model:
        """Return the model so far, uncalibrated. Given some buckets, it is only for rows `among`
        them."""
        featuriser, features, buckets, slots, arrays = self._vocabulary(among)
        weights = self.posterior.weights(slots, self._columns, most_weights, self.threads)
        subset = Subset(features, featuriser.n_features)
        flat = self._uncentred(weights.flat, buckets)
        flat = replace(flat, subset=subset if len(subset) < subset.n_features else None)
        model = Model(flat, self.classes, self._decision, featuriser)
        if among is not None:
            return model
        named = np.flatnonzero(np.isin(buckets, np.fromiter(self._names, np.int32)))
        arrays |= {
            "totals": np.append(self.class_totals, self._weight),
            "base_rates": self._rates,
            "least_hashes": self._repeats.least,
            "repeats": np.array([self._repeats.rows, self._repeats.passes], float),
            **{name: x for name, x in weights._asdict().items() if name != "flat"},
        }
        names = {int(features[k]): self._names[buckets[k]] for k in named}
        names = {} if self._named_rows < FEW_ROWS <= self.rows else names
        return replace(model, names=names, state=arrays)

    def _restore_features(self, model: Model) -> Flat:
        """Return the weights of its slots."""
        archive.check(model.flat.subset is None, "columns")
        self._names = dict(model.names)
        return model.flat

    def restore(self, model: Model) -> None:
        """Take the state of a model, and check all that a kernel will trust."""
        arrays, flat, self.rows = model.state, self._restore_features(model), model.report.rows or 0
        self._named_rows = self.rows
        weights = OnlineWeights(
            flat, *(archive.floats(arrays, name) for name in OnlineWeights._fields[1:])
        )
        stored: Any = flat.table.data if sp.issparse(flat.table) else flat.table
        is_sound = all((x >= 0).all() for x in weights[1:])
        archive.check(is_sound and weights.curvatures.shape == stored.shape, "curvatures")
        self.posterior = Posterior.of(weights, is_large=not self.grows)
        totals = archive.floats(arrays, "totals")
        self.class_totals, self._weight = self.class_totals + totals[:-1], float(totals[-1])
        self._rates = self._rates + archive.floats(arrays, "base_rates")
        rows, passes = archive.floats(arrays, "repeats").clip(min=[0, 1])
        self._repeats = Repeats(archive.counts(arrays, "least_hashes"), rows, passes)


class GrowingState(OnlineState):
    """The vocabulary grows too. Its batches have counts of buckets, and a bucket gets a slot for
    its weights when it first counts."""

    grows = True

    def __init__(
        self, featuriser: Featuriser, classes: np.ndarray, multilabel: bool, plan: Plan
    ) -> None:
        super().__init__(without_vocabulary(featuriser), classes, multilabel, plan)
        self._census = RunningCensus()
        self._refused = 0  # values whose features found no room
        self._centres: Centres | None = None  # of buckets

    @property
    def _most_slots(self) -> int:
        if not self.featuriser.makes_features and self.plan.memory is None:
            return limits.LARGEST_INDEX
        size = Posterior.bytes_a_slot(self.posterior.wave, self.posterior.dtype)
        return max(weights_budget(self.plan) // size, self._census.given)

    def featurise(self, part: Any) -> tuple[Batch, NoteCounts]:
        return self._reader.count_noting(part) if self._reader.makes_features else (part, Counter())

    def add(self, counts: Batch) -> None:
        has_numbers = not (self.featuriser.text_columns or self.featuriser.kinds)
        if not self.rows and has_numbers and self.plan.options.fit_intercept and len(counts):
            self._centres = Centres.of(in_memory([counts], 1), counts.values.dtype, is_online=True)
        super().add(counts)
        if counts.n_features > self.featuriser.n_features:  # as svmlight's indices come
            self.featuriser = Matrix(counts.n_features, self.featuriser.dtype)
        self._census.add(counts.arrays, self.featuriser.n_features)

    def _features(self, rows: Batch) -> Batch:
        counts, census, buckets = rows.arrays, self._census, self.featuriser.n_features
        has_idf = any(text.recipe.learns for text in texts_of(self.featuriser))
        slots, frequencies = census.look_up(counts, buckets, has_idf)
        if has_idf:
            counts = weighed_by(self.featuriser, counts, frequencies, self.rows, self.threads)
        elif self.featuriser.weighs:
            counts = self.featuriser.weigh(counts, self.threads)
        refused = census.assign(counts, buckets, slots, most := self._most_slots)
        self.posterior.reserve(census.given, most)
        self._refused += refused
        values = counts.values if self._centres is None else self._centres.applied(rows).values
        values = values * (slots > 0) if refused else values
        return Batch.of(rows, Rows(counts.indptr, slots, values), census.given + 1)

    def _uncentred(self, flat: Flat, buckets: np.ndarray, sign: int = 1) -> Flat:
        if self._centres is None:
            return flat
        _, rows, own = np.intersect1d(buckets, self._centres.features, return_indices=True)
        shift = self._centres.values[own].astype(float) @ flat.table[rows]
        return replace(flat, intercept=flat.intercept - sign * shift)

    def with_counts_of(self, rows: Batch) -> tuple[Model, Batch]:
        model = self.model(self.plan.most_weights(self.outputs))
        if not self.featuriser.makes_features:
            return model, rows
        census = self._census.census(self.rows)[0]
        return model, with_vocabulary(self.featuriser, census)[1].select(rows)

    def warn_of_losses(self) -> None:
        super().warn_of_losses()
        if self._refused:
            flag = self.plan.setting("--memory", "memory")
            warnings.warn(
                f"the weights of {self._census.given:,} features fill their half of the memory "
                f"budget, so later ones were not learnt; raise {flag}",
                DataWarning,
                stacklevel=2,
            )

    def _vocabulary(self, among: np.ndarray | None) -> _Vocabulary:
        if among is not None and self._centres is not None:
            among = np.append(among, self._centres.features)
        census, slots = self._census.census(self.rows, among)
        featuriser, buckets, slots = self.featuriser, census.ids[slots > 0], slots[slots > 0]
        features = buckets
        if featuriser.makes_features:
            featuriser, vocabulary = with_vocabulary(featuriser, census)
            features = np.searchsorted(vocabulary.ids, buckets).astype(np.int32)
            is_kept = np.append(vocabulary.ids, np.int32(-1))[features] == buckets
            features, buckets, slots = features[is_kept], buckets[is_kept], slots[is_kept]
        arrays = {
            "features": Subset(features, 0).gaps(),
            "buckets": Subset(census.ids, 0).gaps(),
            "frequencies": archive.narrowest(census.frequencies),
        }
        if self._centres is not None:
            arrays["centred"] = Subset(self._centres.features, 0).gaps()
            arrays["centres"] = self._centres.values
        return _Vocabulary(featuriser, features, buckets, slots, arrays)

    def _restore_features(self, model: Model) -> Flat:
        arrays, flat, buckets = model.state, model.flat, self.featuriser.n_features
        ids = _subset(arrays, "buckets", buckets)
        features = _subset(arrays, "features", flat.n_features)
        frequencies = archive.counts(arrays, "frequencies").astype(np.int64)
        archive.check(len(frequencies) == len(ids), "frequencies")
        census = Census(ids.ids, frequencies, model.report.rows or 0)
        own = features.ids
        if self.featuriser.makes_features:
            vocabulary = with_vocabulary(self.featuriser, census)[1].ids
            own, named = vocabulary[own], vocabulary[list(model.names)].tolist()
            self._names = dict(zip(named, model.names.values(), strict=True))
        self._census = RunningCensus.of(census, own, buckets)
        if "centres" in arrays:
            centred, values = (
                _subset(arrays, "centred", buckets).ids,
                archive.floats(arrays, "centres"),
            )
            archive.check(centred.shape == values.shape, "centres")
            self._centres = Centres(centred, values)
        flat = flat if flat.table.shape[0] == len(features) else flat.over(features)
        return self._uncentred(flat, own, -1)


def new_state(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> OnlineState:
    kind = OnlineState if featuriser.is_rounded else GrowingState
    state = kind(featuriser, corpus.classes, corpus.multilabel, plan)
    state.grade_range = corpus.grade_range
    return state


def state_of(model: Model, plan: Plan) -> OnlineState:
    """Return the state that an online model keeps."""
    check_goes_on(model)
    featuriser = model.featuriser
    if not featuriser.makes_features:
        featuriser = Matrix(model.flat.n_features, model.flat.dtype)
    kind = OnlineState if featuriser.is_rounded else GrowingState
    state = kind(featuriser, model.classes, model.decision.multilabel, plan)
    state.grade_range = model.decision.grade_range
    try:
        state.restore(model)
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(f"the online state of this model is damaged: {error}") from error
    return state
