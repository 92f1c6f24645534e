"""`fastlr train` and `update`; and `cv` and `audit`, which take the flags of `train`."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fastlr import loading
from fastlr.cli.console import announce_compilation, progress_bar, say
from fastlr.cli.describe import opened_model
from fastlr.cli.options import Flags, given
from fastlr.cli.reports import estimates, show
from fastlr.errors import InputError, some_of
from fastlr.featurise.ngrams import Ngrams
from fastlr.folds import audit, cross_validation
from fastlr.folds.cross_validation import Scheme
from fastlr.model import storage
from fastlr.model.trained import Model
from fastlr.model.tree import Tree
from fastlr.online.state import check_goes_on
from fastlr.parts import passthrough
from fastlr.parts.labels import label_text, plain_label
from fastlr.parts.part import Part
from fastlr.runtime.memory import reuse_freed, share_one_heap
from fastlr.settings.options import Options
from fastlr.settings.plan import Plan, make_plan, settings_of
from fastlr.settings.recipe import Recipe
from fastlr.training.callbacks import Callbacks
from fastlr.write import results
from fastlr.write.cells import Kept, kept_column
from fastlr.write.files import check_results, claimed

_MOST_NAMED = 10


def _outcome(model: Model) -> str:
    report = model.report
    gap, pruned = report.pruned_gap or report.gap, " after pruning" if report.pruned_gap else ""
    proof = "" if math.isnan(gap) else f", within {gap:.1e} of the optimum{pruned}"
    passes = "one pass" if "online" in report.solvers else f"{report.epochs} epochs"
    fit = f"C={report.C:g}, {passes}{proof}"
    if isinstance(tree := model.scorer, Tree):
        trees = "a label tree" if tree.trees == 1 else f"{tree.trees} label trees"
        fit = (
            f"{trees} of {tree.shape.nodes:,} nodes, C={report.C:g}, tau={tree.tau:g}, "
            f"each node within {report.pruned_gap:.1e} of its optimum"
        )
    ends = model.decision.grade_range
    labels = (
        f"grades from {ends[0]:g} to {ends[1]:g}" if ends else f"{len(model.classes):,} classes"
    )
    return f"{report.rows:,} rows, {labels}, {model.scorer.n_features:,} features; {fit}"


def _recipe(ngrams: Ngrams) -> str:
    sizes, weighting = ngrams.recipe.char_ngrams, ngrams.recipe.weighting
    characters = f"character {sizes[0]}-{sizes[1]}-grams" if sizes else "no character n-grams"
    return (
        f"word 1-{ngrams.recipe.ngrams}-grams (--ngrams), {characters} (--char-ngrams), "
        f"{weighting} weighting (--weighting)"
    )


def _choices(model: Model) -> str:
    """Return what the user left open, and the flags that set it."""
    report = model.report
    choices = []
    if isinstance(text := model.featuriser.without_encoder, Ngrams) and not report.given_recipe:
        choices.append(_recipe(text))
    if report.options and report.options.C == "auto":
        choices.append(f"C={report.C:g} (-C)")
    return ", ".join(choices)


@contextlib.contextmanager
def training(
    flags: Flags, plan: Plan | None = None, **reading: Any
) -> Iterator[tuple[loading.Loaded, Plan, Callbacks]]:
    """Read the files, for any command that takes the flags of `train`."""
    quiet, settings = flags["quiet"], given(flags)
    plan, scheduler = plan or make_plan(settings), flags.get("scheduler")
    reuse_freed()
    if plan.memory:
        share_one_heap()
    if not quiet:
        announce_compilation()
    with (
        progress_bar(quiet=quiet) as progress,
        loading.load_files(flags["data"], plan, scheduler, **reading) as loaded,
    ):
        if plan.recipe and not loaded.layout.is_text:
            flag, content = min(settings_of(Recipe, settings)), loaded.layout.content
            raise InputError(f"{flags['data'][0]} is {content}, so --{flag} does not apply")
        tell = (lambda _: None) if quiet else say
        tell(loaded.description.account)
        yield loaded, plan, Callbacks(progress, flags.get("checkpoint"), tell)


def _claiming(run: Callable[[Flags], None]) -> Callable[[Flags], None]:
    """Hold the output from the start, or another run could change a model that this has read."""

    def claiming(flags: Flags) -> None:
        with claimed(flags["output"], [] if flags.get("scheduler") else flags["data"]):
            run(flags)

    return claiming


def _class_weights(model: Model) -> str:
    if not (options := model.report.options) or not options.class_weight or options.perceptron:
        return ""
    classes = "equal classes" if options.class_weight == "balanced" else "classes in those weights"
    return (
        f"with --class-weight, the probabilities are for {classes}; fastlr calibrate on new rows "
        "makes them true"
    )


def _save(model: Model, flags: Flags, started: float, remark: str) -> None:
    storage.save(model, flags["output"])
    if not flags["quiet"]:
        say(f"{_outcome(model)}; saved {flags['output']} in {time.perf_counter() - started:.1f} s")
        for line in filter(None, [remark, _class_weights(model), *estimates(model)]):
            say(line)


@_claiming
def run_train(flags: Flags) -> None:
    started = time.perf_counter()
    with training(flags) as (loaded, plan, callbacks):
        model = loading.train_on(loaded, plan, callbacks)
    if message := model.report.shortfall:
        warnings.warn(message, stacklevel=1)
    _save(model, flags, started, (chosen := _choices(model)) and f"chose {chosen}")


@_claiming
def run_update(flags: Flags) -> None:
    from fastlr.cli import predict  # train starts sooner without

    started, earlier = time.perf_counter(), opened_model(flags)
    check_goes_on(earlier)
    flags = predict.with_labels_as_trained(flags, earlier)
    options = earlier.report.options or Options()
    settings = given(flags) | options.settings() | {"n_jobs": flags["n_jobs"], "solver": "online"}
    plan = make_plan(settings | earlier.targets() | {"encoder": None})
    with training(flags, plan, earlier=earlier) as (loaded, _, callbacks):
        model, flaw = loading.update_with(earlier, loaded, plan, callbacks)
    predict.check_replacement(flags, flaw)
    known = set(map(label_text, earlier.labels))
    new = [repr(x) for x in map(label_text, model.labels) if x not in known]
    rows = (model.report.rows or 0) - (earlier.report.rows or 0)
    remark = f"learnt {rows:,} more row" + ("s" if rows != 1 else "")
    if new:
        remark += f", with the new classes {some_of(new, _MOST_NAMED)}"
    _save(model, flags, started, remark)


def run_cv(flags: Flags) -> None:
    scheme = Scheme(flags["folds"], flags["ordered"])
    with training(flags, for_folds=True) as (loaded, plan, callbacks):
        corpus, featuriser, plan, _ = loading.training_set(loaded, plan)
        report = cross_validation.cross_validate(corpus, featuriser, scheme, plan, callbacks)
    show(
        report, list(map(plain_label, corpus.classes.tolist())), flags, multilabel=corpus.multilabel
    )


def _place(row: Part, column: str) -> Any:
    assert row.columns is not None
    return row.columns.arrays[column][0].as_py()


@_claiming
def run_audit(flags: Flags) -> None:
    scheme = Scheme(flags["folds"])
    kept, path = tuple(dict.fromkeys(flags["keep"])), flags["output"]
    check_results(path, [] if flags["scheduler"] else flags["data"])
    audit.check_audit(flags["top"], make_plan(given(flags)))
    reading: dict[str, Any] = {"for_folds": True, "passthrough": kept, "traced": True}
    with training(flags, **reading) as (loaded, plan, callbacks):
        corpus, featuriser, plan, _ = loading.training_set(loaded, plan)
        suspects = audit.find_suspects(corpus, featuriser, scheme, flags["top"], plan, callbacks)
        has_several = len(set().union(*corpus.data.each(passthrough.files_of))) > 1
    places = {"file": passthrough.FILE} if has_several else {}
    own = {
        name: [_place(suspect.row, column) for suspect in suspects]
        for name, column in (places | {"line": passthrough.LINE}).items()
    }
    own |= {key: [suspect.finding[key] for suspect in suspects] for key in suspects[0].finding}
    if corpus.multilabel and results.is_flat(path):
        for key in "label", "suggested":
            own[key] = [results.separator_of(loaded.layout).join(map(str, x)) for x in own[key]]
    rows = suspects[0].row.concatenate([suspect.row for suspect in suspects])
    cells = [kept_column(name, passthrough.kept_cells(rows, name)) for name in kept]
    cells += [Kept.of(name, values) for name, values in own.items()]
    out = results.Output(path, [*results.kept_names(kept, list(own)), *own])
    out.write(iter([out.encoded(cells)]))
