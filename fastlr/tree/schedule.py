"""Training all nodes of one tree, wherever the rows live.

Nodes are cut into jobs, and jobs into groups that share their rows. Jobs follow from the data
alone, so threads and workers change nothing in the result.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.arrays import offsets
from fastlr.kernels.simd import WIDTH
from fastlr.model.tree import TreeShape
from fastlr.parts.batch import Batch
from fastlr.runtime.threads import as_they_end
from fastlr.training.callbacks import Checkpoint
from fastlr.training.examples import Examples
from fastlr.training.waves import SolverRun
from fastlr.tree import nodes
from fastlr.tree.clusters import (
    LabelSubset,
    Sizes,
    budget,
    bytes_of,
    rows_with_labels,
)
from fastlr.tree.nodes import (
    NodeFit,
    NodeRows,
    Nodes,
    NodeSettings,
    Scratch,
    as_children,
    fit_flat,
    node_fit,
)

_JOBS = 128
_SMALLEST_JOB = 200_000  # visits of a nonzero by a block
_GROUPS_A_WORKER = 4
_BLOCK_BYTES_A_FEATURE, _BLOCK_BYTES_A_ROW = 2 * 4 * WIDTH, 4 * WIDTH + 8


class TreeJob(NamedTuple):
    """Whole nodes of one level, or some blocks of one node."""

    nodes: range
    blocks: range | None
    work: int
    streamed: bool = False  # one node, whose rows are too many to hold


class NodeGroup(NamedTuple):
    positions: range  # of the labels whose rows its jobs need
    jobs: list[TreeJob]


@dataclass(frozen=True)
class Schedule:
    examples: Examples
    shape: TreeShape
    sizes: Sizes  # by position

    @cached_property
    def _sums(self) -> Sizes:
        return Sizes(*map(offsets, self.sizes))

    def _under(self, starts: np.ndarray, stops: np.ndarray) -> Sizes:
        """Return upper bounds on the sizes of runs of positions. A row with two labels counts
        twice."""
        summary, is_all = self.examples.summary, stops - starts == self.shape.labels
        pairs = zip(self._sums, (summary.rows, summary.nonzeros), strict=True)
        return Sizes(*(np.where(is_all, n, np.minimum(s[stops] - s[starts], n)) for s, n in pairs))

    @cached_property
    def _nodes(self) -> Sizes:
        return self._under(*self.shape.spans[: self.shape.nodes].T)

    @property
    def most_weights(self) -> int:
        """An upper bound on the tree's weights, before pruning."""
        return int(np.minimum(self._nodes.nonzeros, self.examples.n_features) @ self.shape.fanouts)

    @cached_property
    def _block_bytes(self) -> np.ndarray:
        shared = np.minimum(self._nodes.nonzeros // 2, self.examples.n_features)
        return shared * _BLOCK_BYTES_A_FEATURE + self._nodes.rows * _BLOCK_BYTES_A_ROW

    @cached_property
    def _budget(self) -> int:
        return budget(self.examples)

    @cached_property
    def _streamed(self) -> np.ndarray:
        """Which nodes have no room for their rows, a copy of those, and one block."""
        return 2 * bytes_of(self.examples, *self._nodes) + self._block_bytes > self._budget

    @cached_property
    def jobs(self) -> list[TreeJob]:
        """Cut the nodes into jobs. They go from the top down, which puts the long ones first."""
        blocks = -(-self.shape.fanouts // WIDTH)
        works = (self._nodes.nonzeros + self._nodes.rows + 1) * blocks
        usual, jobs = max(int(works.sum()) // _JOBS, _SMALLEST_JOB), []
        sizes = bytes_of(self.examples, *self._nodes)
        bundled = np.inf  # bytes in the last job, if more nodes may join it
        for node, (work, count) in enumerate(zip(works.tolist(), blocks.tolist(), strict=True)):
            alone, parts = range(node, node + 1), min(work // usual, count)
            starts_level = self.shape.spans[node, 0] == 0
            bundled += np.inf if starts_level else sizes[node]
            if self._streamed[node]:
                jobs.append(TreeJob(alone, None, work, streamed=True))
                bundled = np.inf
            elif parts > 1:
                runs = (range(k * count // parts, (k + 1) * count // parts) for k in range(parts))
                jobs += [TreeJob(alone, run, work * len(run) // count) for run in runs]
                bundled = np.inf
            elif bundled <= self._budget / 3 and jobs[-1].work + work <= usual:
                jobs[-1] = TreeJob(
                    range(jobs[-1].nodes.start, node + 1), None, jobs[-1].work + work
                )
            else:
                jobs.append(TreeJob(alone, None, work))
                bundled = sizes[node]
        return jobs

    def _bytes(self, positions: range) -> int:
        sizes = self._under(np.array(positions.start), np.array(positions.stop))
        return int(bytes_of(self.examples, *sizes))

    def groups(self, jobs: list[TreeJob]) -> list[NodeGroup]:
        """Group the jobs: few and large on one machine, and on a cluster enough for all workers."""
        workers = self.examples.data.groups_at_once
        most_work = sum(job.work for job in jobs) / (
            1 if workers == 1 else _GROUPS_A_WORKER * workers
        )
        groups: list[NodeGroup] = []
        spans, work = self.shape.spans, 0
        for job in jobs:
            own = range(spans[job.nodes[0], 0], spans[job.nodes[-1], 1])
            if groups and work + job.work <= most_work:
                last = groups[-1]
                both = range(
                    min(last.positions.start, own.start), max(last.positions.stop, own.stop)
                )
                if both == last.positions or self._bytes(both) <= self._budget / 3:
                    groups[-1], work = NodeGroup(both, [*last.jobs, job]), work + job.work
                    continue
            groups.append(NodeGroup(own, [job]))
            work = job.work
        return groups

    def threads_for(self, group: NodeGroup) -> int:
        """Return how many threads have room for a block each."""
        block = max(self._block_bytes[job.nodes.start : job.nodes.stop].max() for job in group.jobs)
        room = (self._budget - 2 * self._bytes(group.positions)) // max(block, 1)
        return int(np.clip(room, 1, min(self.examples.data.threads, len(group.jobs))))


Done = tuple[TreeJob, list[NodeFit]]


@dataclass(frozen=True, kw_only=True)
class _Task(LabelSubset):
    group: NodeGroup
    settings: NodeSettings
    threads: int


def _once(make: Callable[[], NodeRows]) -> Callable[[], NodeRows]:
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> NodeRows:
        with lock:
            return cached()

    return get


def _fit_group(batch: Batch, task: _Task) -> Iterator[Done]:
    positions, shape = task.group.positions, task.settings.shape
    nodes = Nodes(batch, positions.start, len(positions), task.settings)

    def whole_nodes(job: TreeJob) -> Done:
        blocks = -(-shape.fanouts[job.nodes] // WIDTH)
        pairs = zip(job.nodes, blocks.tolist(), strict=True)
        return job, [nodes.fit(nodes.gather(slot), range(count)) for slot, count in pairs]

    def some_blocks(job: TreeJob, blocks: range, gathered: Callable[[], NodeRows]) -> Done:
        return job, [nodes.fit(gathered(), blocks)]

    def calls() -> Iterator[Callable[[], Done]]:
        shared: dict[range, Callable[[], NodeRows]] = {}  # the jobs of a node have one copy of it
        for job in task.group.jobs:
            if job.nodes not in shared:
                shared = {
                    job.nodes: _once(functools.partial(nodes.gather, job.nodes[0], lasting=True))
                }
            if job.blocks is None:
                yield functools.partial(whole_nodes, job)
            else:
                yield functools.partial(some_blocks, job, job.blocks, shared[job.nodes])

    return as_they_end(calls(), task.threads, nodes.unwanted.set)


@dataclass(frozen=True)
class TreeTraining:
    number: int  # of the tree
    labels: np.ndarray  # at each position
    schedule: Schedule
    settings: NodeSettings
    checkpoint: Checkpoint | None

    def _name(self, job: TreeJob) -> str:
        return f"{self.number}-{job.nodes.start}-{job.blocks.start if job.blocks else 0}"

    def _children(self, slot: int) -> Examples:
        examples, edges = self.schedule.examples, self.settings.shape.child_edges(slot)
        subset = LabelSubset(self.labels[edges[0] : edges[-1]], len(self.labels))
        change = examples.data.store if slot else examples.data.view
        data = change(as_children, subset, edges - edges[0]).mixed()
        return replace(
            examples, data=data, classes=np.arange(len(edges) - 1), multilabel=True, subset=None
        )

    def _streamed(self, job: TreeJob) -> Done:
        def finish(wave: int, run: SolverRun) -> np.ndarray:
            checkpoint, name = self.checkpoint, f"{self._name(job)}-{wave}"
            if checkpoint is None:
                return run.to_the_end(lambda run: None)
            if (state := checkpoint.load(name)) is not None:
                run.restore(state)
            return run.to_the_end(lambda run: checkpoint.save(name, run.state()))

        (slot,), settings = job.nodes, self.settings
        children = self._children(slot)
        parts = list(fit_flat(children, 0, settings.options, settings.pruning, finish))
        return job, [node_fit(slot, 0, parts, Scratch().places(children.n_features))]

    def _fitted(self, jobs: list[TreeJob]) -> Generator[Done, Any, None]:
        schedule = self.schedule
        yield from (self._streamed(job) for job in jobs if job.streamed)
        tasks = [
            _Task(
                self.labels[group.positions.start : group.positions.stop],
                len(self.labels),
                group=group,
                settings=self.settings,
                threads=schedule.threads_for(group),
            )
            for group in schedule.groups([job for job in jobs if not job.streamed])
        ]
        yield from schedule.examples.data.regrouped(rows_with_labels, _fit_group, tasks)

    def run(self, report: Callable[[TreeJob, list[NodeFit]], None]) -> list[NodeFit]:
        """Fit all nodes, and return the fits in order. `report` is called after each job."""
        found, left = [], []
        for job in self.schedule.jobs:
            if state := self.checkpoint and self.checkpoint.load(self._name(job)):
                found += (saved := nodes.from_state(state))
                report(job, saved)
            else:
                left.append(job)
        with contextlib.closing(self._fitted(left)) as results:
            for job, made in results:
                if self.checkpoint is not None:
                    self.checkpoint.save(self._name(job), nodes.to_state(made))
                found += made
                report(job, made)
        return sorted(found, key=lambda fit: fit[:2])
