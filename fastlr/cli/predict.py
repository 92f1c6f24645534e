"""`fastlr predict` and `evaluate`, which run a model over files."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastlr import loading
from fastlr.cli.console import announce_compilation
from fastlr.cli.describe import show
from fastlr.cli.options import Flags, given
from fastlr.cli.output import Run, check_output, is_flat, is_parquet, joined, kept_names, write
from fastlr.errors import DataWarning, InputError
from fastlr.model import storage
from fastlr.model.metrics import Evaluation
from fastlr.model.trained import Model
from fastlr.parts import passthrough
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Matcher
from fastlr.spec.layout import Layout
from fastlr.spec.plan import settings_of

_ANSWERS_AT_ONCE = 1 << 18
_MOST_LISTED = 12


def load_model(flags: Flags) -> Model:
    model = storage.load(flags["model"])
    if flags["beam"] and model.scorer.with_beam(flags["beam"]) is None:
        raise InputError(f"{flags['model']} is no label tree, so --beam does not apply")
    return model.with_beam(flags["beam"]).with_min_probability(flags["min_probability"])


def batches(
    model: Model, flags: Flags, *, labelled: bool, passthrough: tuple[str, ...] = ()
) -> Iterator[Batch]:
    if not flags["quiet"]:
        announce_compilation()
    layout = Layout(**settings_of(Layout, given(flags)))
    return loading.batches(
        model, flags["data"], layout, flags["n_jobs"], labelled=labelled, passthrough=passthrough
    )


def _number_of(model: Model, name: str) -> int:
    model.decision.require_probabilities()
    if (number := Matcher(model.classes.tolist()).place(name)) < 0:
        listed = ", ".join(map(repr, model.labels[:_MOST_LISTED]))
        more = ", … (fastlr info --json lists all)" * (len(model.classes) > _MOST_LISTED)
        raise InputError(f"--probability-of: the model has no class {name!r}, but {listed}{more}")
    return number


@dataclass(frozen=True)
class _Output:
    model: Model
    path: str | None
    top: int | None
    probability_of: int | None
    scores: bool

    @cached_property
    def _labels(self) -> np.ndarray:
        labels = self.model.labels
        are_whole = all(type(label) is int and abs(label) < 2**63 for label in labels)
        as_text = is_flat(self.path) or (is_parquet(self.path) and not are_whole)
        return np.fromiter(map(str, labels) if as_text else labels, object, len(labels))

    @property
    def _nouns(self) -> list[tuple[str, str]]:
        return [
            ("label", "labels"),
            ("probability", "probabilities"),
            *[("score", "scores")] * self.scores,
        ]

    @property
    def _ranks(self) -> int:
        """How many of a row's best labels get columns of their own."""
        if self.top and is_flat(self.path):
            return min(self.top, len(self._labels))
        return int(not self.model.decision.multilabel)

    @property
    def _has_lists(self) -> bool:
        return not self._ranks or bool(self.top and not is_flat(self.path))

    @property
    def names(self) -> list[str]:
        ends = [f"_{rank + 1}" * bool(rank) for rank in range(self._ranks)]
        names = [noun + end for end in ends for noun, _ in self._nouns]
        names += [plural for _, plural in self._nouns] * self._has_lists
        return names + ["probability_of"] * (self.probability_of is not None)

    @property
    def kinds(self) -> dict[str, Any]:
        if not is_parquet(self.path):
            return {}
        import pyarrow as pa

        label = pa.string() if isinstance(self._labels[0], str) else pa.int64()
        kinds = {"probability_of": pa.float64()}
        for (noun, plural), kind in zip(
            self._nouns, (label, pa.float64(), pa.float64()), strict=False
        ):
            kinds |= {noun: kind, plural: pa.list_(kind)}
        return {name: kind for name, kind in kinds.items() if name in self.names}

    def _lists(self, cells: np.ndarray, indptr: np.ndarray) -> Sequence[Any]:
        flat = cells.tolist()
        lists = [flat[start:stop] for start, stop in itertools.pairwise(indptr.tolist())]
        if not is_flat(self.path):
            return lists
        return [joined(each, self.model.schema.layout) for each in lists]

    def _columns(self, rows: Batch) -> Run:
        model, decision = self.model, self.model.decision
        least = decision.min_probability
        found = model.answers(rows, self.top, probabilities=decision.probabilistic)
        if decision.multilabel and least is not None:
            found = found.from_probability(least)
        (indptr, ids, p, scores), columns = found, []
        cells = [self._labels[ids], np.full(len(ids), None) if p is None else p]
        cells += [scores] * self.scores
        for rank in range(self._ranks):
            places = indptr[:-1] + rank
            is_there = places < indptr[1:]
            for each in cells:
                columns.append(column := np.full(len(rows), None))
                column[is_there] = each[places[is_there]]
        if least is not None and p is not None and not decision.multilabel:
            columns[0][p[indptr[:-1]] < least] = None
        run: Run = [column.tolist() for column in columns]
        run += [self._lists(each, indptr) for each in cells if self._has_lists]
        if self.probability_of is not None:
            run.append(model.probability_of(rows, self.probability_of, self.top or 1).tolist())
        return run

    def runs(self, data: Iterator[Batch], kept: Sequence[str]) -> Iterator[Run]:
        size = max(1, _ANSWERS_AT_ONCE // min(self.top or 1, len(self._labels)))
        for batch in data:
            for start in range(0, len(batch), size):
                rows = batch.run(start, start + size)
                yield [*(passthrough.cells_of(rows, name) for name in kept), *self._columns(rows)]


def run_predict(flags: Flags) -> None:
    model, path, kept = load_model(flags), flags["output"], tuple(dict.fromkeys(flags["keep"]))
    wanted = None if flags["probability_of"] is None else _number_of(model, flags["probability_of"])
    output = _Output(model, path, flags["top"], wanted, flags["scores"])
    if path not in (None, "-"):
        check_output(path, [flags["model"], *flags["data"]])
    runs = output.runs(batches(model, flags, labelled=False, passthrough=kept), kept)
    names = [*kept_names(kept, output.names), *output.names]
    write(path, names, runs, output.kinds)


def run_evaluate(flags: Flags) -> None:
    model = load_model(flags)
    if flags["plot"]:
        from fastlr.cli import plot

        check_output(flags["plot"], [flags["model"], *flags["data"]])
        plot.check_name(flags["plot"])
    evaluation = Evaluation(model)
    for batch in batches(model, flags, labelled=True):
        evaluation.add(batch)
    if not evaluation.rows:
        raise InputError(f"{flags['data'][0]}: there are no labelled rows to evaluate")
    if unknown := evaluation.unknown:
        message = (
            f"{unknown.total():,} labels, such as {next(iter(unknown))!r}, are unknown to the model"
        )
        warnings.warn(f"{message} and count as mistakes", DataWarning, stacklevel=1)
    if flags["plot"]:  # first, since a closed pipe ends the command
        plot.draw(evaluation, flags["plot"])
    show(evaluation.report(), multilabel=model.decision.multilabel, as_json=flags["as_json"])
