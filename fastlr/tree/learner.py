"""The tree learner: labels are clustered, and each node learns to tell its children apart.

Each child is a logistic regression, L2-penalised, on the rows that have a label under its parent
(Jasinska et al. 2016; Prabhu et al. 2018).
"""

import time
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastlr.errors import InputError
from fastlr.model.decision import Decision
from fastlr.model.report import EpochRecord, TrainingReport
from fastlr.model.scorer import Scorer
from fastlr.model.tree import NodeWeights, Tree, TreeShape
from fastlr.parts.batch import Batch
from fastlr.runtime.memory import give_back_freed
from fastlr.settings.options import Options
from fastlr.solve.wave import NEVER
from fastlr.training.callbacks import Callbacks, Checkpoint, Epoch, Progress
from fastlr.training.examples import Examples
from fastlr.training.learner import Learner
from fastlr.training.splits import Fold, plan_folds
from fastlr.tree import clusters
from fastlr.tree.clusters import LabelSubset, Sizes, label_sizes, rows_with_labels
from fastlr.tree.nodes import NodeFit, NodeSettings, Outcome, node_weights
from fastlr.tree.nodes_kernel import Pruning
from fastlr.tree.ranking import Ranked
from fastlr.tree.schedule import Schedule, TreeJob, TreeTraining

_TRIAL_TOL = 3e-2
_LEAST_FLOAT32_TOL = 1e-4
_UNPRUNED_WEIGHTS = 6_000_000  # a tree that cannot have more keeps them all, exactly
_PRUNING = Pruning(share=0.01, dropped_bits=16)
_CERTAIN = 40.0  # the intercept that stands for probability 0 or 1
_REPORTS = 50
_RUN = 1 << 20  # features that are renumbered at once
_MOST_HELD_OUT = 10_000  # rows
_BLOCKS = 8  # a tree costs about as much as this many blocks of a flat model
_SAMPLED_ROWS, _FEWEST_SAMPLED_LEAVES, _SAMPLED_RUNS = 25_000, 4, 4


def _seed(options: Options, tree: int) -> int:
    return int(np.random.default_rng([options.random_state, tree]).integers(1 << 62))


def _sampled(batch: Batch, subset: LabelSubset, multilabel: bool) -> Batch:
    batch = rows_with_labels(batch, subset)
    return batch if multilabel else replace(batch, labels=replace(batch.known_labels, counts=None))


@dataclass
class _TreeProgress:
    """Tells `progress` how far the jobs have come."""

    _work: int
    _total_cost: float
    _stage: str
    _progress: Progress

    def __post_init__(self) -> None:
        self._done, self._outcome, self._since = 0, Outcome(), time.perf_counter()

    def __call__(self, job: TreeJob, fits: list[NodeFit]) -> None:
        before, self._done = self._done, self._done + job.work
        so_far = self._outcome = Outcome.over([self._outcome, *(fit.outcome for fit in fits)])
        if before * _REPORTS // self._work < self._done * _REPORTS // self._work:
            earlier, self._since = self._since, time.perf_counter()
            loss, share = so_far.objective / self._total_cost, self._done / self._work
            self._progress(self._stage, Epoch(loss, so_far.gap, self._since - earlier, share))


class TreeLearner(Learner):
    first_C = 30.0
    held_out = Ranked
    needs_calibration = leans_on_rare_features = True

    def __init__(self, examples: Examples, options: Options) -> None:
        super().__init__(examples, options)
        self._shape = TreeShape.of(len(examples.classes))
        self._orders: dict[int, np.ndarray] = {}  # by their seeds

    @classmethod
    def decision(cls, examples: Examples, options: Options) -> Decision:
        return Decision(
            examples.multilabel, not examples.multilabel, of_logarithms=examples.multilabel
        )

    @classmethod
    def folds(cls, examples: Examples, options: Options) -> list[Fold]:
        """Return folds with no anchors, which would keep rare labels from being held out, and bias
        τ."""
        return plan_folds(examples, _MOST_HELD_OUT, _BLOCKS, options.random_state, None)

    @cached_property
    def _sizes(self) -> Sizes:
        return label_sizes(self.examples)

    def _labels(self, options: Options) -> np.ndarray:
        """Cluster the labels. Return the label at each position, as (trees, labels)."""
        examples, shape = self.examples, self._shape
        if shape.nodes == 1:
            return np.tile(np.arange(shape.labels, dtype=np.int32), (options.n_trees, 1))
        seeds = [_seed(options, tree) for tree in range(options.n_trees)]
        if missing := [seed for seed in seeds if seed not in self._orders]:
            arguments = clusters.profiles_of(examples, self._sizes), examples.n_features, shape
            for seed in missing:
                self._orders[seed] = clusters.cluster(*arguments, seed, examples.data.threads)
        return np.array([self._orders[seed] for seed in seeds])

    def _settings(self, options: Options, schedule: Schedule, tree: int) -> NodeSettings:
        summary = self.examples.summary
        sizes = options.cost, summary.weighted_norms / (summary.total_weight or 1) or 1
        single = options.tol >= _LEAST_FLOAT32_TOL and all(1e-12 < size < 1e12 for size in sizes)
        pruning = _PRUNING if schedule.most_weights > _UNPRUNED_WEIGHTS else Pruning(0.0, 0)
        dtype = np.float32 if single else np.float64
        return NodeSettings(self._shape, options, pruning, dtype, _seed(options, tree))

    def _grow(self, options: Options, callbacks: Callbacks) -> tuple[Tree, Outcome]:
        examples, shape, labels = self.examples, self._shape, self._labels(options)
        if examples.is_cached:
            give_back_freed()  # of the clustering, and of the trial before
        schedules = [
            Schedule(examples, shape, Sizes(*(x[order] for x in self._sizes))) for order in labels
        ]
        jobs, checkpoint = [job for schedule in schedules for job in schedule.jobs], None
        if callbacks.checkpoint:
            checkpoint = Checkpoint(callbacks.checkpoint, examples, options, jobs, labels.tobytes())
        work, stage = sum(job.work for job in jobs), f"C={options.C:g}, tree"
        report = _TreeProgress(work, self._total_cost(options), stage, callbacks.progress)
        intercepts, nodes, outcomes = [], [], []
        for tree, schedule in enumerate(schedules):
            settings = self._settings(options, schedule, tree)
            fits = TreeTraining(tree, labels[tree], schedule, settings, checkpoint).run(report)
            intercepts.append(np.concatenate([[0.0], *(fit.intercepts for fit in fits)]))
            nodes += node_weights(fits, examples.n_features)
            outcomes += [fit.outcome for fit in fits]
            fits.clear()
        table = np.array(intercepts)
        table = np.where(np.abs(table) == -NEVER, np.sign(table) * _CERTAIN, table)
        sizes = np.array([len(node.features) for node in nodes])
        weights = NodeWeights.joined(nodes)
        if not (np.isfinite(weights.values.sum(dtype=float)) and np.isfinite(table).all()):
            raise InputError(
                "the values are too large for a tree's float32; scale the columns down"
            )
        arrays = labels, table, sizes, weights, self._sizes.rows
        return Tree(shape, *arrays, examples.n_features, beam=options.beam), Outcome.over(outcomes)

    def _total_cost(self, options: Options) -> float:
        return options.cost * (self.examples.summary.total_weight or 1) * options.n_trees

    def fewer_classes(
        self, whole: Examples, fold: Fold, options: Options
    ) -> tuple[Examples, Fold] | None:
        """Return a few runs of neighbouring leaves, with the training rows that reach them."""
        examples, leaves = self.examples, self._shape.levels[-2]
        count = max(
            leaves * _SAMPLED_ROWS // max(self._sizes.rows.sum(), 1), _FEWEST_SAMPLED_LEAVES
        )
        if 3 * count > leaves:
            return None
        order, run = self._labels(replace(options, n_trees=1))[0], -(-count // _SAMPLED_RUNS)
        edges = self._shape.edges(len(self._shape.levels) - 2)
        firsts = np.arange(_SAMPLED_RUNS) * leaves // _SAMPLED_RUNS
        labels = np.concatenate([order[edges[first] : edges[first + run]] for first in firsts])
        data = examples.data.store(
            _sampled, LabelSubset(labels, len(order)), examples.multilabel
        ).mixed()
        return replace(examples, data=data, classes=examples.classes[labels]), fold.following()

    def trial(self, options: Options, progress: Progress) -> Scorer:
        rough = replace(options, tol=max(options.tol, _TRIAL_TOL), prove=False)
        return self._grow(rough, Callbacks(progress))[0]

    def refit(self, options: Options, progress: Progress) -> Scorer:
        return self._grow(options, Callbacks(progress))[0]

    def fit(
        self, options: Options, callbacks: Callbacks, start: object = None
    ) -> tuple[Scorer, TrainingReport]:
        started = time.perf_counter()
        tree, outcome = self._grow(options, callbacks)
        if (subset := self.examples.subset) is not None:
            for run in np.array_split(features := tree.weights.features, len(features) // _RUN + 1):
                run[:] = subset.ids[run]
            tree = replace(tree, width=subset.n_features)
        record = EpochRecord(
            epoch=int(outcome.epochs),
            loss=outcome.objective / self._total_cost(options),
            seconds=time.perf_counter() - started,
            gap=outcome.gap,
        )
        report = TrainingReport(
            solvers=("sdca", "newton") if outcome.used_newton else ("sdca",),
            converged=outcome.gap <= options.tol or not options.tol,
            gap=outcome.gap,
            pruned_gap=outcome.pruned_gap,
            history=[record],
        )
        return tree, report
