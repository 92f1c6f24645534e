"""svmlight and LIBSVM files. A feature's number is its index as written, whatever the base."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastlr.data.validation import to_csr
from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Columns
from fastlr.parts.labels import Labels
from fastlr.parts.passthrough import VERBATIM
from fastlr.read.chunks import Task, done, parsed_lines
from fastlr.read.formats import svmlight_kernel as parser
from fastlr.read.request import Notes, Request
from fastlr.read.sniffing.detection import Counts, check_limits, counts_of
from fastlr.read.source import Block, Source, count_lines
from fastlr.runtime.threads import in_threads
from fastlr.settings import limits
from fastlr.settings.layout import Layout

_FIELD = re.compile(rb"[^ \t\r\n#]*")
_NUMBER = re.compile(rb"[-+.0-9eE]+")
_LARGEST_VALUE = 1e150  # its square is finite

BASE_IN_DOUBT = "took indices to start at {}; if not, use --index-base 0"
WEIGHTED_LABELS = (
    "no row starts with a plain label. If the first pair is label:weight, which fastlr does not "
    "read, write the label alone"
)
_PROBLEMS = {
    parser.BAD_LABEL: "the label {} is not a number",
    parser.BAD_PAIR: "expected index:value, with an index of 0 or more, but found {}",
    parser.BAD_VALUE: "{} has no finite number after the colon",
    parser.INDEX_TOO_LARGE: f"the index of {{}} is past the limit of {limits.LARGEST_INDEX:,}",
}


class _Parser:
    def __init__(
        self, source: Source, block: Block, counts: Counts | None, base: int, labelled: bool
    ) -> None:
        self._source, self._counts, self._base, self._labelled = source, counts, base, labelled
        self._block = block if counts is None or source.start else counts.removed_from(block)

    def _error(self, offset: Any, problem: str) -> InputError:
        text, line = self._block
        return self._source.error(line + count_lines(text[:offset]), problem)

    def _refuse_field(self, status: int, offset: int) -> InputError:
        match = _FIELD.match(self._block.text, offset, offset + 40)
        field = match[0] if match else b""
        if b"\0" in field or field.startswith((b"\xff\xfe", b"\xfe\xff")):
            return self._error(
                offset, "this is not UTF-8; name the file's encoding with --encoding"
            )
        if field.lower().startswith((b"cost:", b"sid:")):
            name = field.partition(b":")[0].decode()
            return self._error(offset, f"fastlr does not read SVM-light's {name}: field; remove it")
        return self._error(offset, _PROBLEMS[status].format(repr(field.decode(errors="replace"))))

    def _finish(self, numbers: np.ndarray, offsets: np.ndarray) -> None:
        """Fill in the numbers that the kernel left as NaN."""
        places = np.flatnonzero(np.isnan(numbers))
        for place, offset in zip(places.tolist(), offsets[: len(places)].tolist(), strict=True):
            match = _NUMBER.match(self._block.text, offset)
            numbers[place] = float(match[0] if match else "nan")
            if not abs(numbers[place]) <= _LARGEST_VALUE:
                raise self._error(offset, f"a number is past the limit of {_LARGEST_VALUE:g}")

    def _refuse_entry(
        self, out: parser.Parsed, batch: Batch, entry: Any, problem: str
    ) -> InputError:
        return self._error(out.starts[np.searchsorted(batch.indptr, entry, "right") - 1], problem)

    def _within(self, counts: Counts, out: parser.Parsed, batch: Batch) -> Batch:
        end, labels = counts.features + self._base, batch.known_labels
        counted = f"that line {counts.line} counts"
        if batch.n_features > end:
            entry = (batch.indices >= end).argmax()
            index = batch.indices[entry]
            problem = f"the index {index} is past the {counts.features:,} features {counted}"
            if batch.n_features - 1 == counts.features:
                problem += "; if indices start at 1, use --index-base 1"
            raise self._refuse_entry(out, batch, entry, problem)
        names = np.array(labels.names)
        if (wrong := (names < 0) | (names % 1 != 0) | (names >= counts.labels)).any():
            place = wrong[labels.ids].argmax()
            label = f"{names[labels.ids[place]]:.15g}"
            problem = f"the label {label} is not among the {counts.labels:,} {counted}, from 0 up"
            raise self._error(out.starts[labels.rows[place]], problem)
        return replace(batch, n_features=end)

    def batch(self, dtype: DTypeLike, traced: bool, verbatim: bool) -> Batch:
        text = np.frombuffer(self._block.text.replace(b"\r", b" "), np.uint8)
        # Upper bounds; the pages that stay untouched cost nothing.
        rows, pairs = len(text) // 2 + 1, np.count_nonzero(text == ord(":"))
        out = parser.Parsed(
            indptr=np.empty(rows + 1, np.int64),
            indices=np.empty(pairs, np.int32),
            values=np.empty(pairs),
            label_counts=np.empty(rows, np.int32),
            labels=np.empty(rows),
            starts=np.empty(rows, np.int32),
            hard_labels=np.empty(rows, np.int32),
            hard_values=np.empty(pairs, np.int32),
        )
        status, offset, rows, label_count, rising = parser.parse(text, out, self._labelled)
        if status != parser.FINE:
            raise self._refuse_field(status, offset)
        indptr = out.indptr[: rows + 1].copy()
        indices, values = out.indices[: indptr[-1]], out.values[: indptr[-1]]
        labels = out.labels[:label_count]
        self._finish(values, out.hard_values)
        self._finish(labels, out.hard_labels)
        n_features = int(indices.max(initial=-1)) + 1
        batch = Batch(indptr=indptr, indices=indices, values=values, n_features=n_features)
        if not rising:
            (matrix := to_csr(batch)).sort_indices()
            batch = replace(batch, indices=matrix.indices, values=matrix.data)
            repeats = np.setdiff1d(np.flatnonzero(np.diff(batch.indices) == 0) + 1, indptr)
            if len(repeats):
                problem = f"the index {batch.indices[repeats[0]]} occurs twice"
                raise self._refuse_entry(out, batch, repeats[0], problem)
        if dtype != np.float64 and (large := np.abs(batch.values) > np.finfo(dtype).max).any():
            raise self._refuse_entry(out, batch, large.argmax(), "a value is too large for float32")
        labelled = Labels.of_numbers(labels, out.label_counts[:rows])
        batch = replace(batch, values=batch.values.astype(dtype, copy=False), labels=labelled)
        if traced or verbatim:
            lines = self._block.lines_at(out.starts[:rows])
            arrays = self._source.places(lines) if traced else {}
            arrays |= {VERBATIM: self._block.verbatim(lines)} if verbatim else {}
            batch = replace(batch, columns=Columns(arrays))
        return batch if self._counts is None else self._within(self._counts, out, batch)


def described(source: Source, layout: Layout) -> tuple[Layout, Counts | None]:
    """Return the layout, and any first line of counts, which means that indices start at 0 by
    default."""
    layout = replace(layout, format="svmlight")
    if (counts := counts_of(source, layout)) is None:
        return layout, None
    check_limits(source, counts)
    return replace(layout, index_base=layout.index_base or 0), counts


def _has_plain_labels(source: Source, layout: Layout) -> bool:
    rows = (line.partition(b"#")[0].split() for line in source.opening(layout).split(b"\n"))
    return any(b":" not in fields[0] for fields in rows if fields)


def tasks(
    source: Source,
    layout: Layout,
    request: Request,
    blocks: Iterable[Block],
    counts: Counts | None,
    threads: int,
    dtype: DTypeLike = np.float64,
) -> Iterator[Task]:
    """Yield a task for each block. With `counts`, the blocks are parsed here on so many threads, to
    check the number of rows."""

    def parse(block: Block, _: Notes) -> Batch:
        try:
            parsing = _Parser(source, block, counts, layout.index_base or 0, request.labelled)
            return parsing.batch(dtype, request.traced, request.verbatim)
        except InputError as error:
            if not request.labelled or _has_plain_labels(source, layout):
                raise
            raise InputError(f"{error}; {WEIGHTED_LABELS}") from error

    if counts is None or source.stop is not None:
        yield from (functools.partial(parsed_lines, source, block, parse) for block in blocks)
        return
    rows, last = 0, Block(b"", 1)
    each = in_threads(lambda block: (block, parsed_lines(source, block, parse)), blocks, threads)
    for last, parsed in each:  # noqa: B007
        rows += len(parsed.part or ()) + len(parsed.notes.bad_rows)
        yield done(parsed)
    lines = last.first_line + count_lines(last.text) - 1
    counts.check_rows(source, layout, rows, lines).warn()


class Extent(NamedTuple):
    """The range of the indices as they are written."""

    has_zero: bool
    end: int  # one past the largest

    @staticmethod
    def of(batch: Batch) -> "Extent":
        return Extent(_has_index_zero(batch), batch.n_features)

    @staticmethod
    def over(extents: Iterable["Extent"]) -> "Extent":
        zeros, ends = zip(*extents, strict=True)
        return Extent(any(zeros), max(ends))

    def index_base(self, given: int | None, n_features: int = 0) -> tuple[int, bool]:
        """Return the first index: `given`, or else 1 unless there is a 0. And whether that is in
        doubt, because `n_features` are expected and indices from 0 would fit them too."""
        if given is not None:
            return given, False
        return int(not self.has_zero), not self.has_zero and 0 < n_features >= self.end

    def n_features(self, base: int) -> int:
        return max(self.end - base, 1)


def _has_index_zero(batch: Batch) -> bool:
    return bool(batch.indices.min(initial=1) == 0)


def fits(batch: Batch, base: int, n_features: int) -> bool:
    return batch.n_features <= n_features + base and not (base and _has_index_zero(batch))


def shifted(batch: Batch, base: int, n_features: int, in_place: bool = False) -> Batch:
    """Do as `to_features`, for a batch that `fits`."""
    out = batch.indices if in_place else None
    indices = np.subtract(batch.indices, base, out=out) if base else batch.indices
    return replace(batch, indices=indices, n_features=n_features)


def to_features(batch: Batch, base: int, n_features: int) -> Batch:
    """Number the features from `base`, dropping the indices that fall outside `n_features`."""
    if fits(batch, base, n_features):
        return shifted(batch, base, n_features)
    known = (batch.indices >= base) & (batch.indices < n_features + base)
    indptr = np.concatenate([[0], np.cumsum(known)])[batch.indptr]
    indices, values = batch.indices[known] - base, batch.values[known]
    return replace(batch, indptr=indptr, indices=indices, values=values, n_features=n_features)
