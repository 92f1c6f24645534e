"""Writing to the terminal. Whatever came from a user's file passes through `printable`."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: Any) -> str:
    """Text with control characters escaped as in JSON, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", str(value))


def strict(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "inf"
    return value


def say(message: Any) -> None:
    """Print to standard error. If that is closed, the work goes on."""
    if sys.stderr is None:
        return
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # a progress bar may be on this line
    try:
        print(clear + printable(message), file=sys.stderr, flush=True)
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Point a closed pipe at the null device, or flushing it at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def table(rows: Sequence[Sequence[Any]], align: str) -> str:
    """Lay out rows in columns. `align` has a < or > for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 50) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=False)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)


def announce_compilation() -> None:
    from fastlr.runtime.jit import on_first_compilation

    on_first_compilation(lambda: say("compiling kernels; this happens once for each kind of job"))


@contextlib.contextmanager
def progress_bar(*, quiet: bool) -> Iterator[Callable[[str, Any], None]]:
    """A callback for each epoch. It draws only on a terminal."""
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage, epoch: None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
    with tqdm(total=1.0, desc="training", bar_format=layout, leave=False) as bar:

        def show(stage: str, epoch: Any) -> None:
            bar.set_description_str(stage, refresh=False)
            gap = "" if math.isnan(epoch.gap) else f", gap {epoch.gap:.1e}"
            bar.set_postfix_str(f"loss {epoch.loss:.4f}{gap}", refresh=False)
            bar.n = epoch.share
            bar.refresh()

        yield show
