"""Training on large data: features that are frozen on a sample, and one fit of all rows."""

import functools
from dataclasses import replace

from fastlr.calibrate.held_out import HeldOut, Resources
from fastlr.calibrate.thresholds import judged
from fastlr.choose.features import frozen
from fastlr.data.corpus import Corpus, class_factors, with_all_classes
from fastlr.data.dataset import store_final
from fastlr.data.grades import on_full_scale, rescaled
from fastlr.data.packing import row_norms
from fastlr.data.sampling import drawn_share
from fastlr.featurise.featuriser import Featuriser, NoteCounts
from fastlr.kernels.arrays import PACKED_FEATURES
from fastlr.kernels.simd import NARROW, WIDTH
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.part import Part
from fastlr.runtime.memory import give_back_freed
from fastlr.runtime.progress import stage
from fastlr.settings.plan import Plan
from fastlr.solve.problem import summarise
from fastlr.solve.wave import NARROW_BLOCKS, Wave
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples, prepared, room_for_rows, weighted
from fastlr.training.learner import FEW_LABELS, check_flat_limit, learner_for
from fastlr.training.one_pass import OnePass, waits, weights_budget
from fastlr.training.search import share_to_show
from fastlr.training.splits import held_out_share

_FEWEST_BUCKETS, _FEWEST_ONLINE_BUCKETS = 1 << 18, 1 << 21
_BYTES_A_WEIGHT, _BYTES_AN_ONLINE_WEIGHT = 24, 8  # the first is of a solver with its proof
_ROOM_FOR_COUNTS = 8  # times the bytes of the rows: they, their counts and their weighted copy
_FEWEST_ROWS_A_COLUMN = 64  # with fewer, a sample cannot tell which columns of a table matter


def needs_all_rows(corpus: Corpus, featuriser: Featuriser, plan: Plan) -> bool:
    """Return whether no sample can settle the features, so that drawing one would be wasted. A tree
    leans on rare features, and the other cases here need the counts of all rows."""
    options = plan.options
    if options.is_tree or options.l1 or plan.max_size or not 1 < len(corpus.classes) <= FEW_LABELS:
        return True
    if not featuriser.kinds:
        return False
    rows, size = corpus.size
    return rows * drawn_share(rows, size) < _FEWEST_ROWS_A_COLUMN * len(featuriser.kinds)


def can_show_target(sample: Corpus, plan: Plan) -> bool:
    """Return whether the rows that this sample holds out are enough for the plan's target."""
    return share_to_show(plan, sample) * sample.scale < held_out_share(sample)


def _has_room_for_counts(sample: Corpus) -> bool:
    return sample.size[1] * sample.scale * _ROOM_FOR_COUNTS <= sample.data.memory


def with_buckets(sample: Corpus, featuriser: Featuriser, plan: Plan) -> Featuriser | None:
    """Return the featuriser with as many buckets as the budget holds, and factors from the sample.
    Return None if its features need a vocabulary."""
    narrow = 1 if plan.options.is_online else NARROW_BLOCKS
    softmax = plan.options.multi_class == "multinomial"
    wave = Wave.of(sample.outputs, binary=sample.binary, softmax=softmax, narrow_blocks=narrow)
    if plan.options.is_online:
        buckets = weights_budget(plan) // (wave.blocks * wave.width * _BYTES_AN_ONLINE_WEIGHT)
        if buckets < _FEWEST_ONLINE_BUCKETS or plan.max_size:
            return None
    elif sample.outputs > NARROW and _has_room_for_counts(sample):
        return None  # many classes lean on rare features, which collide in buckets
    else:
        lanes = wave.blocks * wave.width
        lanes = lanes if softmax else min(lanes, WIDTH)  # else they can go a wave at a time
        buckets = max(sample.data.memory // (lanes * _BYTES_A_WEIGHT), _FEWEST_BUCKETS)
    with stage("weighing features"):
        return frozen(featuriser, sample, min(buckets, PACKED_FEATURES), plan)


def _without_waiting(batch: Batch) -> Batch:
    return batch.with_targets(batch.labels, batch.row_weights * ~waits(batch))


def _measured(featuriser: Featuriser, part: Part) -> tuple[Batch, NoteCounts]:
    """Featurise a part, and take the lengths of its rows while the CPU's cache has them."""
    batch, notes = featuriser.packed(part)
    return batch.with_norms(row_norms(batch)), notes


def _stored(sample: Corpus, featuriser: Featuriser, one_pass: OnePass) -> Examples:
    """Make the pass, and keep its rows."""
    some, data = one_pass.held_out, sample.data
    if some is None:
        some = next(data.each(featuriser.packed))[0]
    rows = sample.size[0] * sample.scale
    room = room_for_rows(data.memory, rows, featuriser.n_features, sample.outputs)
    expected = some.nbytes / len(some) * rows
    stored = store_final(one_pass.all_batches(), data.memory, data.threads, room, expected)
    corpus = with_all_classes(stored, sample)
    check_flat_limit(len(corpus.classes))
    corpus = on_full_scale(corpus, sample.grade_range) if sample.grade_range else corpus
    like = summarise(some, len(sample.classes), 1)
    return replace(Examples.of(corpus, corpus.data, featuriser), is_packed=True, like=like)


def fit_large(
    sample: Corpus, featuriser: Featuriser, C: float, plan: Plan, callbacks: Callbacks
) -> Model:
    """Fit all rows. The held-out ones are scored when the fit is nearly done, and then join it."""
    with stage("reading"):
        featurise = functools.partial(_measured, featuriser)
        one_pass = OnePass(sample, featuriser, featurise, plan, callbacks.say)
        unweighted = _stored(sample, featuriser, one_pass)
    give_back_freed()
    examples = prepared(unweighted, plan.options)
    plan = one_pass.final_plan().for_weights(examples.n_features, examples.outputs)
    options = plan.options_at(C, examples.outputs)
    kind = learner_for(options)
    decision, held_out, start = kind.decision(examples, options), None, None

    if plan.is_judged and one_pass.held_out is not None:
        others = examples.reweighted(examples.data.view(_without_waiting))
        learner = kind(others, options)
        if plan.target is None:
            scorer, start = learner.trial(options, callbacks.progress), learner.warm_start()
        else:  # see `refit_on_folds`
            more = examples.totals.total_weight / others.totals.total_weight
            scorer = learner.refit(replace(options, C=C * more), callbacks.progress)
        rows = examples.numbered(sample.named(one_pass.held_out))
        if sample.grade_range and examples.grade_range:
            rows = rescaled(rows, sample.grade_range, examples.grade_range)
        if (given := options.class_weight) is not None:
            totals = unweighted.totals.class_totals
            rows = weighted(rows, class_factors(given, examples.classes, totals))
        resources = Resources(sample.data.threads, sample.data.memory)
        held_out = HeldOut.of(rows.without_zero_weights(), scorer, decision, True, resources)
        del others, learner, scorer
        give_back_freed()

    scorer, report = kind(examples, options).fit(options, callbacks, start)
    report = replace(report, options=plan.options, rows=examples.totals.rows, C=C)
    report = replace(report, class_totals=examples.class_totals)
    model = Model(scorer, examples.classes, decision, featuriser, report=report)
    return judged(model, held_out, plan)
