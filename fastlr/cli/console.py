"""Writing to the terminal. Whatever came from a user's file passes through `printable`."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from fastlr.errors import printable
from fastlr.runtime import progress


def strict(value: object) -> Any:
    """Replace NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "inf"
    return value


def say(message: object) -> None:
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


class _Bar:
    """One line on the terminal, for the stage that is running and the time that it has left."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def show(self, stage: str, share: float, remark: str = "") -> None:
        bar = self._bar
        bar.set_postfix_str(remark, refresh=False)
        if stage != bar.desc or not (share or remark):
            bar.set_description_str(stage, refresh=False)
            bar.reset()
        bar.update(min(share, 1) - bar.n)  # an estimate may fall

    def show_epoch(self, stage: str, epoch: Any) -> None:
        gap = "" if math.isnan(epoch.gap) else f", gap {epoch.gap:.1e}"
        is_new = stage != self._bar.desc
        self.show(stage, epoch.share, f"loss {epoch.loss:.4f}{gap}")
        if is_new:  # its first epoch is over already
            self._bar.start_t -= epoch.seconds
        self._bar.refresh()


@contextlib.contextmanager
def progress_bar(*, quiet: bool) -> Iterator[Callable[[str, Any], None]]:
    """Show each stage of the work, on a terminal only. Yields the callback for epochs."""
    if quiet or sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage, epoch: None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left{postfix}"
    line = tqdm(total=1.0, desc="starting", bar_format=layout, leave=False, smoothing=0, miniters=0)
    with line, progress.shown((bar := _Bar(line)).show):
        yield bar.show_epoch
