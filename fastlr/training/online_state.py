"""`OnlineState`: an online model while it learns, with features and classes that grow as they come.

A model keeps this state as arrays, so that it can go on. docs/model-format.md lists them.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.data.corpus import with_more_classes
from fastlr.data.repeats import Repeats
from fastlr.data.running_census import Entries, RunningCensus
from fastlr.data.survey import lots
from fastlr.data.vocabulary import Census, Subset
from fastlr.errors import InputError, warn_of
from fastlr.featurisers.featuriser import Featuriser, Matrix, Notes
from fastlr.model.decision import Decision
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels, Matcher
from fastlr.runtime import archive
from fastlr.runtime import sparse as sp
from fastlr.runtime.memory import default_memory
from fastlr.runtime.tasks import thread_count
from fastlr.spec import limits
from fastlr.spec.arrays import Rows, offsets
from fastlr.spec.options import Options
from fastlr.spec.plan import Plan
from fastlr.spec.report import TrainingReport
from fastlr.training.examples import class_factors
from fastlr.training.learners.learner import check_flat_limit
from fastlr.training.posterior import Posterior, Weights, base_rates

_USUAL_MEMORY = 2 << 30
_WEIGHTS_SHARE = 1 / 2  # of the budget
_SMALL_PART = 1 / 8


class Kept(NamedTuple):
    """The held-out rows. They were learnt last, so an update can unlearn them to judge by them."""

    rows: Batch  # counts of buckets
    steps: np.ndarray  # (rows, outputs)
    share: float  # of all keys


def _by_keys(rows: Batch) -> np.ndarray:
    """An order that is at random, and puts copies side by side."""
    return np.argsort(lots(rows.row_keys), kind="stable")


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
    """Its batches have counts of the buckets of `featuriser`, and the numbers of `classes`."""

    def __init__(
        self, featuriser: Featuriser, classes: np.ndarray, multilabel: bool, plan: Plan
    ) -> None:
        check_flat_limit(len(classes))
        self.plan = plan
        self.featuriser = featuriser.without_vocabulary().with_encoder(threads=self.threads)
        self._reader, self.classes, self.multilabel = self.featuriser, classes, multilabel
        self.class_totals, self.census = np.zeros(len(classes)), RunningCensus()
        # Outputs are numbered as the classes came. A single one stands for the label 1.
        self._outputs = np.arange(len(classes)) + (len(classes) == 1)
        self.posterior = Posterior(self.outputs, featuriser.dtype)
        self._weight, self._rates = 0.0, np.zeros(len(classes))  # which the intercepts include
        self.kept: Kept | None = None
        self._repeats = Repeats()
        self._names: dict[int, str] = {}  # of buckets, from the model that it goes on from
        self.refused = 0  # values whose features found no room

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2 and not self.multilabel

    @property
    def outputs(self) -> int:
        return 1 if self.binary else len(self.classes)

    @property
    def _options(self) -> Options:
        return self.plan.options

    @property
    def threads(self) -> int:
        return thread_count(self._options.n_jobs)

    @property
    def _columns(self) -> np.ndarray:
        """The posterior's output for each of the model's."""
        return np.zeros(1, int) if self.outputs == 1 else self._outputs

    @property
    def _most_slots(self) -> int:
        if not self.featuriser.makes_features and self.plan.memory is None:
            return limits.LARGEST_INDEX
        memory = self.plan.memory or min(default_memory(), _USUAL_MEMORY)
        size = Posterior.bytes_a_slot(self.outputs, self.posterior.dtype)
        return max(int(memory * _WEIGHTS_SHARE) // size, self.census.given)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng([self._options.random_state, self.census.rows])

    def report(self, before: TrainingReport, loss: float, started: float) -> TrainingReport:
        """The report after one more pass or batch."""
        report = before.with_epoch(loss, time.perf_counter() - started)
        return replace(report, rows=self.census.rows, C=float(self._options.C), solvers=("online",))

    def add_classes(
        self, names: Sequence[Any], multilabel: bool
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Returns the new numbers of the known classes, or None if nothing has changed; and the
        number of each of `names`."""
        classes, known, places = with_more_classes(self.classes, names)
        if len(classes) == len(known) and multilabel == self.multilabel:
            return None, places
        check_flat_limit(len(classes))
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
        if kept := self.kept:
            steps = np.zeros((len(kept.rows), self.outputs), kept.steps.dtype)
            steps[:, slice(None) if self.outputs == 1 else known] = kept.steps
            self.kept = Kept(self.renumbered(kept.rows, known), steps, kept.share)
        return known, places

    def renumbered(self, rows: Batch, places: np.ndarray) -> Batch:
        labels = rows.known_labels.renumbered(places, len(self.classes))
        return replace(
            rows, labels=replace(labels, counts=labels.per_row if self.multilabel else None)
        )

    def adapt(self, first_rows: Any) -> None:
        """Read the next rows as these spell their numbers and dates."""
        self._reader = self.featuriser.adapted(first_rows, notes := Counter[str]())
        warn_of(notes)

    def count(self, part: Any) -> tuple[Batch, Notes]:
        """A part as counts of buckets. Any thread may call it."""
        return self._reader.count_noting(part) if self._reader.makes_features else (part, Counter())

    def add(self, counts: Batch) -> Entries:
        """Count these rows, before any of them is learnt. The result is for `features`."""
        if counts.n_features > self.featuriser.n_features:  # as svmlight's indices come
            self.featuriser = Matrix(counts.n_features, self.featuriser.dtype)
        labels = counts.known_labels
        weights = counts.row_weights[labels.rows]
        self.class_totals += np.bincount(labels.ids, weights, len(self.classes))
        self._weight += counts.row_weights.sum()
        if self._options.fit_intercept:
            totals = self.class_totals * self._class_factors()
            weight = self._weight if self.multilabel else totals.sum()
            rates, moves = (
                base_rates(totals, weight, multilabel=self.multilabel),
                np.zeros(self.outputs),
            )
            moves[self._columns], self._rates = (rates - self._rates)[-self.outputs :], rates
            self.posterior.shift(moves)
        # The rest of a part that is small beside the stream would hardly change an idf.
        tells = self.featuriser.uses_frequencies and len(counts) <= self.census.rows * _SMALL_PART
        return self.census.add(counts.arrays, self.featuriser.n_features, tells=tells)

    def check_class_weight(self) -> None:
        """Refuse weights for classes that have not come."""
        if isinstance(self._options.class_weight, Mapping):
            class_factors(self._options.class_weight, self.classes, self.class_totals)

    def _class_factors(self) -> np.ndarray:
        """`"balanced"` goes by the rows so far."""
        if (given := self._options.class_weight) is None or not self.class_totals.any():
            return np.ones(len(self.classes))
        if self.multilabel:
            raise InputError("class_weight needs one label a row; sample_weight works with several")
        if isinstance(given, Mapping):
            place = Matcher(self.classes.tolist()).place
            given = {name: weight for name, weight in given.items() if place(name) >= 0}
        return class_factors(given, self.classes, self.class_totals)

    def with_class_weights(self, counts: Batch) -> Batch:
        if self._options.class_weight is None:
            return counts
        factors = self._class_factors()[counts.known_labels.ids]
        return counts.with_targets(counts.labels, counts.row_weights * factors)

    def features(self, counts: Batch, known: Entries | None = None) -> Batch:
        """Rows that were counted, as the posterior takes them: weighted, over slots and outputs."""
        rows, census, buckets = counts.arrays, self.census, self.featuriser.n_features
        slots, frequencies = known or Entries(np.zeros(len(rows.indices), np.int32))
        if self.featuriser.uses_frequencies:
            if frequencies is None:
                frequencies = census.frequencies(rows, buckets, slots)
            rows = self.featuriser.weigh_by(rows, frequencies, census.rows, self.threads)
        elif self.featuriser.weighs:
            rows = self.featuriser.weigh(rows, self.threads)
        refused = census.assign(rows, buckets, slots, most := self._most_slots)
        self.posterior.reserve(census.given, most)
        self.refused += refused
        rows = Rows(rows.indptr, slots, rows.values * (slots > 0) if refused else rows.values)
        labels = counts.known_labels.renumbered(self._outputs, max(len(self.classes), 2))
        return Batch.of(counts, rows, census.given + 1, labels=labels)

    def learn(self, features: Batch, order: np.ndarray) -> float:
        """Take a step for these rows, and return their summed loss before it."""
        return self.posterior.learn(features, order, self._options, self.threads)[0]

    def allow_for_repeats(self, counts: Batch) -> None:
        """Curvature from rows that come again is stale, and would stall a loop over them."""
        if (growth := self._repeats.add(counts)) > 1:
            self.posterior.loosen(growth**2)

    def learn_last(self, rows: Batch, share: float) -> tuple[float, np.ndarray]:
        """Learn the held-out rows, and keep them. Also returns the scores before each step."""
        arguments = self.features(rows), _by_keys(rows), self._options, self.threads
        loss, scores, steps = self.posterior.learn(*arguments, records=True)
        self.kept = Kept(rows, steps[:, self._columns], share)
        return loss, scores[:, self._columns].astype(np.float64)

    def take_back(self) -> Kept | None:
        """Undo `learn_last`."""
        kept, self.kept = self.kept, None
        if kept is not None:
            steps = kept.steps[:, self._columns.argsort()]
            rows = self.features(kept.rows), _by_keys(kept.rows)
            self.posterior.unlearn(*rows, steps, self._options, self.threads)
        return kept

    def model(self, most_weights: int | None = None, among: np.ndarray | None = None) -> Model:
        """The model so far, uncalibrated. Given some buckets, it is only for rows `among` them."""
        census, slots = self.census.census(among)
        featuriser, buckets, slots = self.featuriser, census.ids[slots > 0], slots[slots > 0]
        features = buckets
        if featuriser.makes_features:
            featuriser, vocabulary = featuriser.with_vocabulary(census)
            features = np.searchsorted(vocabulary.ids, buckets).astype(np.int32)
            is_kept = np.append(vocabulary.ids, np.int32(-1))[features] == buckets
            features, buckets, slots = features[is_kept], buckets[is_kept], slots[is_kept]
        weights = self.posterior.weights(slots, self._columns, most_weights, self.threads)
        subset = Subset(features, featuriser.n_features)
        flat = replace(weights.flat, subset=subset if len(subset) < subset.n_features else None)
        model = Model(flat, self.classes, Decision(self.multilabel, binary=self.binary), featuriser)
        if among is not None:
            return model
        named = np.flatnonzero(np.isin(buckets, np.fromiter(self._names, np.int32)))
        names = {int(features[k]): self._names[buckets[k]] for k in named}
        return replace(model, names=names, state=self._stored(census, subset, weights))

    def _stored(self, census: Census, features: Subset, weights: Weights) -> archive.Arrays:
        arrays = {
            "features": features.gaps(),
            "buckets": Subset(census.ids, 0).gaps(),
            "frequencies": archive.narrowest(census.frequencies),
            "totals": np.append(self.class_totals, self._weight),
            "base_rates": self._rates,
            "least_hashes": self._repeats.least,
            "repeats": np.array([self._repeats.rows, self._repeats.passes], float),
            **{name: x for name, x in weights._asdict().items() if name != "flat"},
        }
        if self.kept is None:
            return arrays
        rows, steps, share = self.kept
        integers = {
            "lengths": np.diff(rows.indptr),
            "indices": rows.indices,
            "label_counts": rows.known_labels.per_row,
            "labels": rows.known_labels.ids,
            "keys": rows.row_keys,
        }
        arrays |= {name: archive.narrowest(x) for name, x in integers.items()}
        numbers = {"values": rows.values, "sample_weight": rows.row_weights, "steps": steps}
        return arrays | numbers | {"share": np.array([share])}

    @staticmethod
    def of(model: Model, plan: Plan) -> "OnlineState":
        """The state that an online model keeps."""
        check_goes_on(model)
        multilabel, flat = model.decision.multilabel, model.flat
        featuriser = model.featuriser
        featuriser = (
            featuriser if featuriser.makes_features else Matrix(flat.n_features, flat.dtype)
        )
        state = OnlineState(featuriser, model.classes, multilabel, plan)
        try:
            state._restore(model)
        except (KeyError, ValueError, IndexError) as error:
            raise InputError(f"the online state of this model is damaged: {error}") from error
        return state

    def _restore(self, model: Model) -> None:
        """It checks all that a kernel will trust."""
        arrays, flat, buckets = model.state, model.flat, self.featuriser.n_features
        ids, features = (
            _subset(arrays, "buckets", buckets),
            _subset(arrays, "features", flat.n_features),
        )
        frequencies = archive.counts(arrays, "frequencies").astype(np.int64)
        archive.check(len(frequencies) == len(ids), "frequencies")
        census = Census(ids.ids, frequencies, np.zeros(len(ids), np.uint32), model.report.rows or 0)
        own = features.ids
        if self.featuriser.makes_features:
            vocabulary = self.featuriser.with_vocabulary(census)[1].ids
            own, named = vocabulary[own], vocabulary[list(model.names)].tolist()
            self._names = dict(zip(named, model.names.values(), strict=True))
        self.census = RunningCensus.of(census, own, buckets)
        flat = flat if flat.table.shape[0] == len(features) else flat.over(features)
        weights = Weights(flat, *(archive.floats(arrays, name) for name in Weights._fields[1:]))
        stored: Any = flat.table.data if sp.issparse(flat.table) else flat.table
        is_sound = all((x >= 0).all() for x in weights[1:])
        archive.check(is_sound and weights.curvatures.shape == stored.shape, "curvatures")
        self.posterior = Posterior.of(weights)
        totals = archive.floats(arrays, "totals")
        self.class_totals, self._weight = self.class_totals + totals[:-1], float(totals[-1])
        self._rates = self._rates + archive.floats(arrays, "base_rates")
        rows, passes = archive.floats(arrays, "repeats").clip(min=[0, 1])
        self._repeats = Repeats(archive.counts(arrays, "least_hashes"), rows, passes)
        if "share" in arrays:
            self.kept = self._restored_rows(arrays)

    def _restored_rows(self, arrays: archive.Arrays) -> Kept:
        names = "lengths", "indices", "label_counts", "labels", "keys"
        lengths, indices, counts, ids, keys = (archive.counts(arrays, name) for name in names)
        names = "values", "sample_weight", "steps", "share"  # type: ignore[assignment]
        values, weights, steps, (share,) = (archive.floats(arrays, name) for name in names)
        buckets, classes = self.featuriser.n_features, len(self.classes)
        is_sound = lengths.shape == counts.shape == keys.shape == weights.shape
        is_sound &= values.shape == indices.shape == (lengths.sum(),) and len(ids) == counts.sum()
        is_sound &= steps.shape == (len(keys), self.outputs) and (
            self.multilabel or (counts == 1).all()
        )
        archive.check(is_sound and (indices < buckets).all() and (ids < classes).all(), "rows")
        labels = Labels(
            ids.astype("i4"), range(classes), counts.astype("i4") if self.multilabel else None
        )
        rows = Batch(
            indptr=offsets(lengths),
            indices=indices.astype(np.int32),
            values=values.astype(self.posterior.dtype),
            n_features=buckets,
            labels=labels,
            sample_weight=weights.astype(np.float64),
            keys=keys.astype(np.uint32),
        )
        return Kept(rows, steps, float(share))
