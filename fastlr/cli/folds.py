"""`fastlr cv` and `fastlr audit`."""

import functools
from typing import Any

from fastlr import jobs
from fastlr.cli import writing
from fastlr.cli.flags import Flags, given
from fastlr.cli.summary import show
from fastlr.cli.train import training
from fastlr.parts import carried
from fastlr.parts.part import Part
from fastlr.spec.plan import make_plan
from fastlr.training.folds import auditing, crossing
from fastlr.training.folds.dealing import Scheme, groups_in


def _scheme(flags: Flags) -> tuple[Scheme, tuple[str, ...]]:
    """Also the columns that it needs."""
    column, ordered = flags["group_column"], flags.get("ordered", False)
    if column is None:
        return Scheme(flags["folds"], None, ordered), ()
    return Scheme(flags["folds"], functools.partial(groups_in, column), ordered), (column,)


def run_cv(flags: Flags) -> None:
    scheme, columns = _scheme(flags)
    with training(flags, for_folds=True, carried=columns) as (loaded, plan, watch):
        task = jobs.task_of(loaded)
        report = crossing.cross_validate(task, scheme, plan, watch)
    show(report, multilabel=task.multilabel, as_json=flags["as_json"])


def _place(row: Part, column: str) -> Any:
    assert row.columns is not None
    return row.columns.arrays[column][0].as_py()


def run_audit(flags: Flags) -> None:
    (scheme, columns), kept, path = (
        _scheme(flags),
        tuple(dict.fromkeys(flags["keep"])),
        flags["output"],
    )
    auditing.check(flags["top"], make_plan(given(flags)))
    columns = tuple(dict.fromkeys(columns + kept))
    with training(flags, for_folds=True, carried=columns, traced=True) as (loaded, plan, watch):
        task = jobs.task_of(loaded)
        suspects = auditing.audit(task, scheme, flags["top"], plan, watch)
        has_several = len(set().union(*task.data.each(carried.files_of))) > 1
    places = {"file": carried.FILE} if has_several else {}
    own = {
        name: [_place(suspect.row, column) for suspect in suspects]
        for name, column in (places | {"line": carried.LINE}).items()
    }
    own |= {key: [suspect.finding[key] for suspect in suspects] for key in suspects[0].finding}
    if task.multilabel and writing.is_flat(path):
        for key in "label", "suggested":
            own[key] = [writing.joined(labels, loaded.layout) for labels in own[key]]
    theirs = [[carried.cells_of(suspect.row, name)[0] for suspect in suspects] for name in kept]
    names = [*writing.kept_names(kept, list(own)), *own]
    writing.write(path, names, iter([[*theirs, *own.values()]]), {})
