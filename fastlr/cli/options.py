"""The arguments and flags that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from fastlr.settings.layout import FORMATS, KINDS
from fastlr.settings.options import MULTI_CLASS, SCHEDULES, SOLVERS, WEIGHTINGS, Options

Command = Callable[..., Any]
option = click.option

data = click.argument("data", nargs=-1, required=True)
model = click.argument("model")
new_model = option(
    "-o", "--output", metavar="NEW", required=True, help="Where to save it. May be MODEL."
)
as_json = option("--json", "as_json", is_flag=True, help="Print one JSON object.")
beam = option(
    "--beam",
    type=click.IntRange(1),
    help=f"Nodes of a label tree to keep on each level. [default: the model's, or {Options.beam}]",
)
min_probability = option(
    "--min-probability",
    metavar="P",
    type=float,
    help="Give no label that is less likely; or, with a positive class, give that from here on. "
    "[default: the model's threshold, if it has one]",
)
encoder_folder = option("--encoder", metavar="FOLDER", help="Where the model's encoder now lies.")
keep = option(
    "--keep", metavar="COLUMN", multiple=True, help="Copy it into the output. May repeat."
)
weight_column = option("--weight-column", metavar="COLUMN", help="What each row counts for.")
group_column = option(
    "--group-column",
    metavar="COLUMN",
    help="Keep rows with one value of it on one side of a split.",
)
memory = option("--memory", metavar="SIZE", help="Most data to hold at once, such as 512M.")
_STANDARD_OUTPUT = "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"
_RESULTS = "Write .csv, .tsv, .parquet or else JSON Lines; .gz, .bz2, .xz or .zst compresses it."


def rows_to(*names: str, help: str, unset: str | None = "-") -> Callable[[Command], Command]:
    """Make an option that says where rows go. `-` is standard output, whatever the user calls
    that."""

    def named(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
        return unset if path is None else "-" if path in _STANDARD_OUTPUT else path

    return option(*names, metavar="OUT", callback=named, help=help)


results = rows_to("-o", "--output", help=_RESULTS)
predictions = rows_to("-o", "--output", help=f"{_RESULTS} FOLDER/ gets a file for each input.")
spread = option("--scheduler", metavar="ADDRESS", help="Spread the files over this Dask cluster.")
label_from_path = option(
    "--label-from-path",
    flag_value=True,
    default=None,
    help="Each DATA is a class, named after its file or folder, or as in NAME=PATH.",
)

Flags = dict[str, Any]


def top(default: int, help: str) -> Any:
    return option(
        "--top", metavar="N", type=click.IntRange(1), default=default, show_default=True, help=help
    )


def _choice(values: Any) -> click.Choice:
    return click.Choice(values, case_sensitive=False)


def _together(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _number_or_auto(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> float | str | None:
    try:
        return value and ("auto" if value.lower() == "auto" else float(value))
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither a number nor auto") from None


def _class_weight(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    if value is None or value.lower() == "balanced":
        return value and "balanced"
    try:
        pairs = [pair.rsplit("=", 1) for pair in value.split(",")]
        return {label.strip(): float(weight) for label, weight in pairs}
    except ValueError:
        raise click.BadParameter("expected balanced, or pairs such as spam=5,ham=1") from None


def _sizes(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[int, int] | None:
    try:
        return None if value is None else (int(value.split("-")[0]), int(value.split("-")[-1]))
    except ValueError:
        raise click.BadParameter("expected sizes such as 2-5") from None


def _kinds(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> dict[str, str] | None:
    pairs = [value.rpartition("=") for value in values]
    if not all(name and kind.strip() for name, _, kind in pairs):
        raise click.BadParameter(f"expected NAME=KIND, with a kind among {', '.join(KINDS)}")
    return {name.strip(): kind for name, _, kind in pairs} or None


def _off(name: str, target: str, help: str) -> Any:
    return option(name, target, flag_value=False, default=None, help=help)


def _on(name: str, help: str) -> Any:
    return option(name, flag_value=True, default=None, help=help)


reading = _together(
    option("--format", type=_choice(FORMATS), help="Found from the content if not given."),
    option(
        "--label-column",
        metavar="COLUMN",
        multiple=True,
        help="A name, or a number from 1. Repeat it for a 0/1 column for each label.",
    ),
    option(
        "--text-column",
        "text_columns",
        metavar="COLUMN",
        multiple=True,
        help="Has the text. May repeat.",
    ),
    option("--label-separator", metavar="TEXT", help="Cuts a cell into several labels."),
    _off("--no-header", "header", "The first row is data."),
    option("--delimiter", metavar="CHAR", help="One character, or tab."),
    option("--quotechar", metavar="CHAR", help="One character, or none."),
    option("--escapechar", metavar="CHAR", help='For CSV that writes a quote as \\".'),
    option("--sheet", metavar="SHEET", help="Of a workbook: a name or a number. [default: 1]"),
    option("--encoding", metavar="NAME", help="Of the text. [default: utf-8]"),
    _on("--skip-bad-rows", "Skip and count the rows that cannot be parsed."),
    option("--index-base", type=click.IntRange(0, 1), help="The first svmlight index."),
    option(
        "--threads", "n_jobs", type=click.IntRange(1), help="How many to use. [default: all cores]"
    ),
    option("-q", "--quiet", is_flag=True, help="Show only warnings and errors."),
)
_training_options = _together(
    option(
        "-C",
        "C",
        metavar="NUMBER",
        callback=_number_or_auto,
        help="A number, inf or auto. [default: auto, but 1 for svmlight unless it is online]",
    ),
    option("--l1-ratio", type=float, help="0 is L2 and 1 is L1. [default: 0]"),
    option(
        "--solver",
        type=_choice([*SOLVERS, "perceptron"]),
        help="online reads DATA once, and can be updated. [default: auto]",
    ),
    option(
        "--multi-class",
        type=_choice(MULTI_CLASS),
        help="One-vs-all, softmax or a label tree. [default: ovr, or tree for very many labels]",
    ),
    option("--trees", "n_trees", type=int, help="Label trees to average. [default: 1]"),
    beam,
    option(
        "--tol", type=float, help=f"The gap to prove. [default: {Options.tol}; 0.01 for a tree]"
    ),
    option("--max-iter", type=int, help=f"Most epochs. [default: {Options.max_iter}]"),
    option(
        "--class-weight",
        metavar="WEIGHTS",
        callback=_class_weight,
        help="balanced, or pairs such as spam=5,ham=1.",
    ),
    _off("--no-intercept", "fit_intercept", "Fix the intercept at 0."),
    option("--max-weights", type=int, help="Keep only this many of the largest weights."),
    option(
        "--learning-rate",
        metavar="NUMBER",
        callback=_number_or_auto,
        help="For sgd and gd. [default: auto]",
    ),
    option("--schedule", type=_choice(SCHEDULES), help="For sgd and gd. [default: decay]"),
    option("--average/--no-average", default=None, help="Average the steps of sgd or perceptron."),
    _off("--no-shuffle", "shuffle", "Visit the rows in a fixed order."),
    _on("--early-stopping", "Stop when held-out loss rises."),
    option(
        "--validation-fraction",
        type=float,
        help=f"The share held out for that. [default: {Options.validation_fraction}]",
    ),
    option(
        "--n-iter-no-change",
        type=int,
        help=f"Epochs with no gain before it stops. [default: {Options.n_iter_no_change}]",
    ),
    option(
        "--seed",
        "random_state",
        type=int,
        help=f"For shuffling and splits. [default: {Options.random_state}]",
    ),
)
_text_options = _together(
    option(
        "--ngrams",
        type=int,
        help="Longest word n-gram. Any text option turns off the automatic choice of features.",
    ),
    option(
        "--char-ngrams", metavar="MIN-MAX", callback=_sizes, help="Character n-grams, such as 2-5."
    ),
    option("--weighting", type=_choice(WEIGHTINGS), help="How counts become values."),
    option("--min-df", type=int, help="Drop features of fewer texts."),
    _on("--drop-handles", "Drop @handles."),
    _on("--drop-urls", "Drop URLs."),
    option("--stop-words", type=_choice(["english"]), help="Drop the commonest words."),
    option("--stem", metavar="LANGUAGE", help="Cut words to their stems. Needs the stem extra."),
)

positive = option("--positive", metavar="CLASS", help="The class that you are looking for.")
targets = _together(
    positive,
    option(
        "--target-precision",
        metavar="P",
        type=float,
        help="Be right this often, with 95% confidence: on the positive class if there is one, and "
        "otherwise on all answers, by abstaining.",
    ),
    option(
        "--target-recall",
        metavar="R",
        type=float,
        help="Instead, find this share of the positive class's rows, with 95% confidence.",
    ),
)
training = _together(
    reading,
    label_from_path,
    option(
        "--graded/--no-graded",
        default=None,
        help="Learn the labels as numbers on a scale, such as ratings, and not as classes. "
        "[default: if there are over 20 numbers, and some are neither whole nor halves]",
    ),
    option(
        "--grade-range",
        metavar="LOW HIGH",
        type=(float, float),
        help="The ends of that scale. [default: the least and the greatest label]",
    ),
    _on("--all-columns", "Learn from every column but the label, each as a kind found by rule."),
    option(
        "--column",
        "columns",
        metavar="NAME=KIND",
        multiple=True,
        callback=_kinds,
        help=f"Use this column as {', '.join(KINDS[:-1])}, or ignore it. May repeat.",
    ),
    weight_column,
    group_column,
    targets,
    option("--max-size", metavar="SIZE", help="Save the best model that fits it, such as 2M."),
    option(
        "--encoder",
        metavar="NAME",
        help="Learn from a sentence encoder too: its Hugging Face name or its folder. Far slower.",
    ),
    _training_options,
    _text_options,
    memory,
    option("--checkpoint", metavar="DIR", help="Save each epoch here, and go on from it."),
    option("--scheduler", metavar="ADDRESS", help="Train on this Dask cluster."),
)
folds = option("--folds", metavar="K", type=int, default=5, show_default=True, help="2 or more.")


def given(flags: Flags) -> dict[str, Any]:
    """Return the flags that were set, as `make_plan` takes them."""
    settings = {name: value for name, value in flags.items() if value is not None}
    return {**settings, "perceptron": settings.get("solver") == "perceptron", "is_command": True}


# The headings of --help, and the flags under each. Any other comes first, under "Options".
GROUPS = {
    "Reading the data": "--format --label-column --text-column --label-separator --label-from-path "
    "--no-header --delimiter --quotechar --escapechar --sheet --encoding --index-base "
    "--skip-bad-rows",
    "Graded labels": "--graded --grade-range",
    "Columns of a table": "--all-columns --column --weight-column --group-column",
    "What to aim for": "--positive --target-precision --target-recall --class-weight --max-size",
    "Features of texts": "--encoder --ngrams --char-ngrams --weighting --min-df --drop-handles "
    "--drop-urls --stop-words --stem",
    "The model": "-C --l1-ratio --multi-class --trees --beam --no-intercept --max-weights",
    "The solver": "--solver --tol --max-iter --learning-rate --schedule --average --no-shuffle "
    "--early-stopping --validation-fraction --n-iter-no-change --seed",
    "Running": "--threads --memory --checkpoint --scheduler --quiet --help",
}
