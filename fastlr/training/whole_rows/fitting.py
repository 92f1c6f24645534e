"""The steps: a sample, the fields, the texts' vocabularies, the weights, and the final fit."""

import functools
import math
from collections import Counter
from dataclasses import replace

import numpy as np

from fastlr.data import cell_values
from fastlr.data.dataset import Dataset, LocalDataset, in_memory
from fastlr.data.subset import Subset
from fastlr.errors import warn_of
from fastlr.featurisers.ngrams import Ngrams
from fastlr.featurisers.table import CODED, Table, strings_of, text_of
from fastlr.featurisers.vocabulary import learn_vocabulary, learnt_without, with_naive_bayes
from fastlr.kernels import cells
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.records import Records
from fastlr.runtime.memory import give_back_freed
from fastlr.spec import fields as kinds
from fastlr.spec.limits import HASHED_FEATURES
from fastlr.spec.plan import Plan
from fastlr.training import text_defaults
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples
from fastlr.training.learners.learner import flat_is_slow, settled
from fastlr.training.pipeline import Candidate, Corpus, train_featurised, train_matrix, with_names
from fastlr.training.splits import Fold, drawn, sample_share
from fastlr.training.whole_rows.describing import Given, fields_of
from fastlr.training.whole_rows.weighing import Weighing, first_weights

_SAMPLED_ROWS, _SAMPLED_BYTES, _SAMPLED_NONZEROS = 1 << 16, 24 << 20, 12_000_000
_MOST_CROSSED, _MOST_PAIRS = 24, 500_000_000  # columns; pairs in all rows
_MANY_ROWS = 1_000_000  # from here on, values of a single row cost too much room for what they tell
_MOSTLY_DISTINCT = 0.5


def _share(*ratios: float) -> float:
    """A power of two, so that a few bytes more in another format change nothing."""
    return 2.0 ** math.floor(math.log2(min(1, *ratios)))


def _text_hashes(records: Records, names: list[str]) -> np.ndarray:
    return np.bitwise_xor.reduce(
        [cell_values.hashes_of(strings_of(records, name)) for name in names]
    )


def _keyed_by_texts(records: Records, names: list[str]) -> Records:
    """So that no text is on both sides of a split."""
    hashes = _text_hashes(records, names)
    keys = (hashes * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32)
    return replace(records, keys=np.where(hashes == 0, records.row_keys, keys))


def _buckets(records: Records, table: Table, are_sent: bool) -> tuple[np.ndarray, Counter[str]]:
    """If they `are_sent` over a network, each is kept at most twice, which is all that counts."""
    notes: Counter[str] = Counter()
    buckets = table.buckets(table.terms(records, notes), len(records)).indices
    if are_sent:
        buckets, counts = np.unique(buckets, return_counts=True)
        buckets = np.repeat(buckets, counts.clip(max=2))
    return buckets, notes


def _with_vocabulary(table: Table, records: Dataset[Records], rows: int) -> Table:
    """This pass also counts the cells that cannot be read."""
    counts, notes = np.zeros(HASHED_FEATURES, np.uint8), Counter[str]()
    for buckets, noted in records.each(_buckets, table, not isinstance(records, LocalDataset)):
        cells.count_to_two(buckets, counts)
        notes.update(noted)
    warn_of(notes)
    ids = np.flatnonzero(counts > (rows >= _MANY_ROWS))
    return replace(table, vocabulary=Subset(ids.astype(np.int32), HASHED_FEATURES))


def _weighed(
    table: Table, sample: Records, rows: int, corpus: Corpus, plan: Plan, callbacks: Callbacks
) -> tuple[Table, float | str]:
    """Also C, which is still "auto" unless the search has settled it for all rows."""
    options, table = plan.options, first_weights(table)
    if len(np.unique(sample.known_labels.ids)) < 2 or len(table.used) < 2:
        return table, options.C
    options = replace(options, max_weights=plan.most_weights(len(corpus.classes)), n_trees=1)
    weighing = Weighing(table, sample, corpus, options, callbacks.progress)
    coded = len(table.of_kind(*CODED))
    if 2 <= coded <= _MOST_CROSSED and rows * math.comb(coded, 2) <= _MOST_PAIRS:
        weighing.try_pairs()
    weighing.try_weights()
    is_settled = weighing.table == table and len(sample) == rows
    return weighing.table, weighing.best.C if is_settled else plan.options.C


def _candidates(
    table: Table, counts: list[Dataset[Batch]], corpus: Corpus, plan: Plan, uses_bayes: bool
) -> list[Candidate]:
    """Texts are weighted by tf-idf or, if that is asked for or better, by naive Bayes."""

    def as_learnt(fold: Fold | None) -> tuple[Table, Dataset[Batch]]:
        learnt = table
        if fold and counts:
            pairs = zip(table.texts, counts, strict=True)
            learnt = replace(table, texts=tuple(learnt_without(*x, fold.holds_out) for x in pairs))
        return learnt, corpus.records.store(learnt.transform)

    def naive_bayes(fold: Fold | None) -> tuple[Table, Dataset[Batch]]:
        def weighted(text: Ngrams, own: Dataset[Batch]) -> Ngrams:
            plain = replace(text, recipe=plan.recipe or replace(text.recipe, norm="l2"))
            return with_naive_bayes(
                plain, own, len(corpus.classes), fold.holds_out if fold else None
            )

        other = replace(table, texts=tuple(map(weighted, table.texts, counts)))
        return other, corpus.records.store(other.transform)

    candidates = [Candidate(as_learnt, False), *[Candidate(naive_bayes, True)] * uses_bayes]
    return candidates[-1:] if plan.recipe else candidates


def train_table(corpus: Corpus, given: Given, plan: Plan, callbacks: Callbacks) -> Model:
    records, labels = corpus.records, len(corpus.classes)
    rows, size = records.size()
    share = _share(_SAMPLED_ROWS / rows, _SAMPLED_BYTES / max(size, 1))
    sample = Records.concatenate(list(records.each(drawn, share)))
    table = Table(fields_of(sample, given, corpus, callbacks))
    names = [field.name for field in table.of_kind(kinds.TEXT)]
    if names and len(np.unique(_text_hashes(sample, names))) > _MOSTLY_DISTINCT * len(sample):
        records, sample = records.view(_keyed_by_texts, names), _keyed_by_texts(sample, names)
        corpus = replace(corpus, records=records)

    texts = [records.view(text_of, name) for name in names]
    censuses = [text_defaults.census_of(each).of_filled() for each in texts]
    others = sum(len(x.centre) or 2 for x in table.of_kind(kinds.VECTOR, *CODED))
    nonzeros = sum(text_defaults.nonzeros_of(each, plan) for each in censuses) + rows * others
    plan = settled(plan, labels, callbacks, needs_tree=flat_is_slow(labels, nonzeros))
    is_large = sample_share(rows, labels) < 1 and not (corpus.multilabel or plan.options.is_tree)
    may_use_bayes = labels == 2 and not (corpus.multilabel or is_large)
    uses_bayes = plan.recipe.weighting == "nb" if plan.recipe else may_use_bayes
    uses_bayes &= bool(texts)
    learns_by_fold = uses_bayes or (plan.target_precision is not None and not is_large)
    counts = []
    for text, census in zip(texts, censuses, strict=True):
        ngrams, counted = learn_vocabulary(text, text_defaults.recipe_for(census, plan))
        table = replace(table, texts=(*table.texts, ngrams))
        counts += [counted.mixed()] if learns_by_fold else []
        del counted

    fewer = _share(_SAMPLED_NONZEROS / max(nonzeros * share, 1))
    tried = sample.take(np.arange(len(sample)) % round(1 / fewer) == 0) if fewer < 1 else sample
    table, C = _weighed(table, tried, rows, corpus, plan, callbacks)
    give_back_freed()
    table = _with_vocabulary(table, records, rows)
    searched = replace(plan, options=replace(plan.options, C=plan.options.C if uses_bayes else C))
    if is_large and not uses_bayes:
        data = records.store(table.transform)
        examples = Examples(data, corpus.classes, False, table.n_features, np.float32)
        model = replace(train_matrix(examples, searched, callbacks), featuriser=table)
        model = with_names(model, plan, functools.partial(table.names, in_memory([sample], 1)))
    else:
        candidates = _candidates(table, counts, corpus, plan, uses_bayes)
        model = train_featurised(corpus, None, candidates, searched, callbacks)
    return model.with_report(options=plan.options, given_recipe=plan.recipe is not None)
