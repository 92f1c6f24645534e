"""Fitting all nodes of one tree, wherever the rows live."""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlr.kernels.simd.lanes import WIDTH
from fastlr.parts.batch import Batch
from fastlr.runtime.threads import as_they_end
from fastlr.training.examples import Examples
from fastlr.training.learners.checkpoint import Checkpoint
from fastlr.training.learners.flat.epochs import Run
from fastlr.training.learners.tree import pieces
from fastlr.training.learners.tree.fallback import as_children, fit_flat
from fastlr.training.learners.tree.nodes import Gathered, Method, Nodes, piece_of
from fastlr.training.learners.tree.picking import Pick, picked
from fastlr.training.learners.tree.pieces import Piece
from fastlr.training.learners.tree.schedule import Group, Job, Schedule
from fastlr.training.learners.tree.scratch import Scratch

Done = tuple[Job, list[Piece]]


@dataclass(frozen=True, kw_only=True)
class _Task(Pick):
    group: Group
    method: Method
    threads: int


def _once(make: Callable[[], Gathered]) -> Callable[[], Gathered]:
    lock, cached = threading.Lock(), functools.cache(make)

    def get() -> Gathered:
        with lock:
            return cached()

    return get


def _fit_group(batch: Batch, task: _Task) -> Iterator[Done]:
    positions, shape = task.group.positions, task.method.shape
    nodes = Nodes(batch, positions.start, len(positions), task.method)

    def whole_nodes(job: Job) -> Done:
        blocks = -(-shape.fanouts[job.nodes] // WIDTH)
        pairs = zip(job.nodes, blocks.tolist(), strict=True)
        return job, [nodes.fit(nodes.gather(slot), range(count)) for slot, count in pairs]

    def some_blocks(job: Job, blocks: range, gathered: Callable[[], Gathered]) -> Done:
        return job, [nodes.fit(gathered(), blocks)]

    def calls() -> Iterator[Callable[[], Done]]:
        shared: dict[range, Callable[[], Gathered]] = {}  # the jobs of a node have one copy of it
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
class Growth:
    number: int  # of the tree
    labels: np.ndarray  # at each position
    schedule: Schedule
    method: Method
    checkpoint: Checkpoint | None

    def _name(self, job: Job) -> str:
        return f"{self.number}-{job.nodes.start}-{job.blocks.start if job.blocks else 0}"

    def _children(self, slot: int) -> Examples:
        examples, edges = self.schedule.examples, self.method.shape.child_edges(slot)
        pick = Pick(self.labels[edges[0] : edges[-1]], len(self.labels))
        change = examples.data.store if slot else examples.data.view
        data = change(as_children, pick, edges - edges[0]).mixed()
        return replace(
            examples, data=data, classes=np.arange(len(edges) - 1), multilabel=True, subset=None
        )

    def _streamed(self, job: Job) -> Done:
        def finish(wave: int, run: Run) -> np.ndarray:
            checkpoint, name = self.checkpoint, f"{self._name(job)}-{wave}"
            if checkpoint is None:
                return run.to_the_end(lambda run: None)
            if (state := checkpoint.load(name)) is not None:
                run.restore(state)
            return run.to_the_end(lambda run: checkpoint.save(name, run.state()))

        (slot,), method = job.nodes, self.method
        children = self._children(slot)
        parts = list(fit_flat(children, 0, method.options, method.pruning, finish))
        return job, [piece_of(slot, 0, parts, Scratch().places(children.n_features))]

    def _fitted(self, jobs: list[Job]) -> Generator[Done, Any, None]:
        schedule = self.schedule
        yield from (self._streamed(job) for job in jobs if job.streamed)
        tasks = [
            _Task(
                self.labels[group.positions.start : group.positions.stop],
                len(self.labels),
                group=group,
                method=self.method,
                threads=schedule.threads_for(group),
            )
            for group in schedule.groups([job for job in jobs if not job.streamed])
        ]
        yield from schedule.examples.data.regrouped(picked, _fit_group, tasks)

    def run(self, report: Callable[[Job, list[Piece]], None]) -> list[Piece]:
        """The pieces of the tree, in order. `report` hears of each job that is done."""
        found, left = [], []
        for job in self.schedule.jobs:
            if state := self.checkpoint and self.checkpoint.load(self._name(job)):
                found += (saved := pieces.from_state(state))
                report(job, saved)
            else:
                left.append(job)
        with contextlib.closing(self._fitted(left)) as results:
            for job, made in results:
                if self.checkpoint is not None:
                    self.checkpoint.save(self._name(job), pieces.to_state(made))
                found += made
                report(job, made)
        return sorted(found, key=lambda piece: piece[:2])
