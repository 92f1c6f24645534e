"""The commands and their flags, and how a mistake ends the process."""

import collections
import gc
import signal
import sys
import warnings
from typing import Any

import click

from fastlr import __version__
from fastlr.cli import options
from fastlr.cli.console import say, silence
from fastlr.errors import InputError

option = click.option


class _Command(click.Command):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        _, _, order = self.make_parser(context).parse_args(list(arguments))
        for flag, times in collections.Counter(order).items():
            if times > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                say(f"warning: {flag.opts[-1]} is given {times} times, and only the last counts")
        return super().parse_args(context, arguments)

    def get_short_help_str(self, limit: int = 0) -> str:
        """Return the command's whole first paragraph, which click would cut to one line."""
        return " ".join((self.help or "").partition("\n\n")[0].split())

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        titles = {x: title for title, flags in options.GROUPS.items() for x in flags.split()}
        sections: dict[str, list[Any]] = {title: [] for title in ("Options", *options.GROUPS)}
        for flag in self.get_params(context):
            if isinstance(flag, click.Option) and (record := flag.get_help_record(context)):
                sections[titles.get(flag.opts[-1], "Options")].append(record)
        for title in options.GROUPS:
            if len(sections[title]) < 2:  # one flag needs no heading
                sections["Options"] += sections.pop(title)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


class _Group(click.Group):
    command_class = _Command

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)  # in the order of a model's life


@click.group(
    cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="fastlr")
def cli() -> None:
    """Logistic regression for large sparse text data."""


@cli.command()
@options.data
@option("-o", "--output", metavar="MODEL", required=True, help="Where to save the model.")
@options.training
def train(**flags: Any) -> None:
    """Train on texts, tables or features, and save the model.

    DATA is files, folders or globs, or - for standard input.
    """
    from fastlr.cli.train import run_train

    run_train(flags)


@cli.command()
@options.model
@options.data
@options.new_model
@options.reading
@options.label_from_path
@options.weight_column
@options.group_column
@options.memory
@options.encoder_folder
def update(**flags: Any) -> None:
    """Learn more rows into a model from `train --solver online`. They may bring new classes."""
    from fastlr.cli.train import run_update

    run_update(flags)


@cli.command()
@options.model
@options.data
@option("--top", metavar="K", type=click.IntRange(1), help="Give the K best labels.")
@options.predictions
@options.keep
@option("--probability-of", metavar="CLASS", help="Add the probability of this class.")
@option("--scores", is_flag=True, help="Add the raw score of each label.")
@options.min_probability
@options.beam
@options.encoder_folder
@options.spread
@options.reading
def predict(**flags: Any) -> None:
    """Print one JSON line for each row, in order."""
    from fastlr.cli.predict import run_predict

    run_predict(flags)


@cli.command("filter")
@options.model
@options.data
@options.rows_to(
    "-o",
    "--output",
    help="A file, which .gz, .bz2, .xz or .zst compresses. FOLDER/ gets a file for each input.",
)
@option(
    "--class",
    "classes",
    metavar="NAME",
    multiple=True,
    help="A row's score is this class's probability. Repeat it to add several up. "
    "[default: the model's positive class]",
)
@option(
    "--min-probability",
    metavar="P",
    type=float,
    help="The least score. [default: the model's threshold for its positive class, or 0.5]",
)
@option("--min-grade", metavar="G", type=float, help="For a graded model, the least grade.")
@option("--top-share", metavar="S", type=float, help="Instead, pass this share of the rows: 0.1.")
@option("--invert", is_flag=True, help="Copy the rows that do not pass.")
@options.rows_to("--rejected", unset=None, help="Write the other rows there.")
@option("--score-column", metavar="NAME", help="Add the score to each row.")
@options.as_json
@options.beam
@options.encoder_folder
@options.spread
@options.reading
def filter_rows(**flags: Any) -> None:
    """Copy the rows that score high enough, just as they are."""
    from fastlr.cli.filter import run_filter

    run_filter(flags)


@cli.command()
@options.model
@options.data
@options.as_json
@option("--plot", metavar="FILE", help="Draw confusions, reliability and the curves.")
@options.positive
@options.min_probability
@option("--against", metavar="OTHER", help="Compare it with this model, on the same rows.")
@options.beam
@options.encoder_folder
@options.reading
@options.label_from_path
@options.weight_column
def evaluate(**flags: Any) -> None:
    """Report how well the model does on labelled rows."""
    from fastlr.cli.evaluate import run_evaluate

    run_evaluate(flags)


@cli.command()
@options.model
@options.data
@options.new_model
@options.targets
@options.encoder_folder
@options.reading
@options.label_from_path
@options.weight_column
def calibrate(**flags: Any) -> None:
    """Set the probabilities and the threshold again, on recent labelled rows.

    The weights stay. With no flags, it keeps the model's positive class and target.
    """
    from fastlr.cli.evaluate import run_calibrate

    run_calibrate(flags)


@cli.command()
@options.data
@options.folds
@option("--ordered", is_flag=True, help="Test only on rows after those trained on.")
@options.as_json
@options.training
def cv(**flags: Any) -> None:
    """Cross-validate: report how well `train` with these flags does on rows that it did not see."""
    from fastlr.cli.train import run_cv

    run_cv(flags)


@cli.command()
@options.data
@options.top(100, "Rows to list.")
@options.results
@options.keep
@options.folds
@options.training
def audit(**flags: Any) -> None:
    """Print one JSON line for each of the rows most likely mislabelled, worst first."""
    from fastlr.cli.train import run_audit

    run_audit(flags)


@cli.command()
@options.model
@click.argument("text", required=False)
@options.top(10, "Features to show.")
@option("--class", "label", metavar="NAME", help="Explain this class alone.")
@options.as_json
@options.encoder_folder
def explain(text: str | None, top: int, label: str | None, as_json: bool, **flags: Any) -> None:
    """Show each class's strongest features, or why TEXT gets its label.

    For a model of a table, TEXT is a JSON object of the columns.
    """
    from fastlr.cli.describe import opened_model, run_explain

    run_explain(opened_model(flags, encodes=text is not None), text, top, label, as_json=as_json)


@cli.command()
@options.model
@options.as_json
@options.encoder_folder
def info(as_json: bool, **flags: Any) -> None:
    """Say what the model is and how it was trained."""
    from fastlr.cli.describe import opened_model, run_info

    run_info(opened_model(flags, encodes=False), as_json=as_json)


@cli.command()
@options.model
@option("-o", "--output", metavar="PATH", required=True, help="A folder, or FILE.onnx.")
def export(model: str, output: str) -> None:
    """Write a Python package that predicts with NumPy alone, or an ONNX file."""
    from fastlr.export import export, is_onnx
    from fastlr.model import storage
    from fastlr.write.files import check_output

    if is_onnx(output):
        check_output(output, [model])
    export(storage.load(model), output)


@cli.command()
@option(
    "-o", "--output", metavar="FOLDER", help="Instead, write the tutorial's sample files there."
)
def demo(output: str | None) -> None:
    """Train and evaluate on data that needs no download."""
    if output is not None:
        from fastlr.cli.sample import write

        write(output)
        return
    from fastlr.cli.demo import run

    run()


def _fail(message: object, status: int = 1) -> None:
    say(f"fastlr: {message}")
    sys.exit(status)


def main(arguments: list[str] | None = None) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    try:
        # On Windows, click would expand a * or ~ in any argument, even in a text to explain.
        cli.main(arguments, "fastlr", standalone_mode=False, windows_expand_args=False)
        if sys.stdout is not None:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
    except click.ClickException as error:
        _fail(f"{' '.join(error.format_message().split())} (see --help)", error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except InputError as error:
        _fail(error)
    except BrokenPipeError:
        silence(sys.stdout)
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError:
        _fail("out of memory; set --memory lower, or --max-weights")


def _end(number: int, frame: object) -> None:
    """Exit by an exception, so that partial and temporary files are removed on the way out."""
    sys.exit(128 + number)


def process() -> None:
    """Run `main` with less garbage collection, which would take a tenth of a short run."""
    gc.set_threshold(100_000)
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(getattr(signal, name), _end)
    main()
    gc.freeze()  # or the last collections would walk all of Numba
