"""svmlight and LIBSVM files. A column's number is its index as written, whatever the base."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.data.validation import to_csr
from fastlr.errors import InputError
from fastlr.kernels import svmlight_parser
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels
from fastlr.readers.source import Block, Source, count_lines
from fastlr.runtime.tasks import in_threads
from fastlr.spec import limits
from fastlr.spec.layout import Layout

_FIELD = re.compile(rb"[^ \t\r\n#]*")
_NUMBER = re.compile(rb"[-+.0-9eE]+")
_LARGEST_VALUE = 1e150  # its square is finite

_PROBLEMS = {
    svmlight_parser.BAD_LABEL: "the label {} is not a number",
    svmlight_parser.BAD_PAIR: "expected index:value, with an index of 0 or more, but found {}",
    svmlight_parser.BAD_VALUE: "{} has no finite number after the colon",
    svmlight_parser.INDEX_TOO_LARGE: f"the index of {{}} is past the limit of {limits.LARGEST_INDEX:,}",
}


class _Parser:
    def __init__(self, source: Source, block: Block) -> None:
        self._source, self._block = source, block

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
        self, out: svmlight_parser.Parsed, batch: Batch, entry: Any, problem: str
    ) -> InputError:
        return self._error(out.starts[np.searchsorted(batch.indptr, entry, "right") - 1], problem)

    def batch(self, dtype: Any) -> Batch:
        text = np.frombuffer(self._block.text, np.uint8)
        # Upper bounds; the pages that stay untouched cost nothing.
        rows, pairs = len(text) // 2 + 1, np.count_nonzero(text == ord(":"))
        out = svmlight_parser.Parsed(
            indptr=np.empty(rows + 1, np.int64),
            indices=np.empty(pairs, np.int32),
            values=np.empty(pairs),
            label_counts=np.empty(rows, np.int32),
            labels=np.empty(rows),
            starts=np.empty(rows, np.int32),
            hard_labels=np.empty(rows, np.int32),
            hard_values=np.empty(pairs, np.int32),
        )
        status, offset, rows, label_count, rising = svmlight_parser.parse(text, out)
        if status != svmlight_parser.FINE:
            raise self._refuse_field(status, offset)
        indptr = out.indptr[: rows + 1].copy()
        indices, values, labels = (
            out.indices[: indptr[-1]],
            out.values[: indptr[-1]],
            out.labels[:label_count],
        )
        self._finish(values, out.hard_values)
        self._finish(labels, out.hard_labels)
        width = int(indices.max(initial=-1)) + 1
        batch = Batch(indptr=indptr, indices=indices, values=values, width=width)
        if not rising:
            (matrix := to_csr(batch)).sort_indices()
            batch = replace(batch, indices=matrix.indices, values=matrix.data)
            repeats = np.setdiff1d(np.flatnonzero(np.diff(batch.indices) == 0) + 1, indptr)
            if len(repeats):
                problem = f"the index {batch.indices[repeats[0]]} occurs twice"
                raise self._refuse_entry(out, batch, repeats[0], problem)
        if dtype != np.float64 and (large := np.abs(batch.values) > np.finfo(dtype).max).any():
            raise self._refuse_entry(out, batch, large.argmax(), "a value is too large for float32")
        labelled = _labels(labels + 0.0, out.label_counts[:rows].copy())
        return replace(batch, values=batch.values.astype(dtype, copy=False), labels=labelled)


def _labels(values: np.ndarray, counts: np.ndarray) -> Labels:
    names, ids = np.unique(values, return_inverse=True)
    labels = Labels(ids.astype(np.int32), names.tolist(), None if (counts == 1).all() else counts)
    if counts.max(initial=0) < 2:
        return labels
    rows, ids = np.divmod(np.unique(labels.rows * len(names) + ids), len(names))  # drops "1,1"
    counts = np.bincount(rows, minlength=len(counts)).astype(np.int32)
    return Labels(ids.astype(np.int32), labels.names, counts)


def read(
    source: Source, layout: Layout, part_bytes: int, threads: int, dtype: Any = np.float64
) -> Iterator[Batch]:
    blocks = source.blocks(layout, part_bytes)
    return in_threads(lambda block: _Parser(source, block).batch(dtype), blocks, threads)


def has_index_zero(batch: Batch) -> bool:
    return bool(batch.indices.min(initial=1) == 0)


def to_columns(batch: Batch, base: int, width: int) -> Batch:
    """Number the columns from `base`, dropping the indices that fall outside `width` of them."""
    if batch.width <= width + base and not (base and has_index_zero(batch)):
        return replace(batch, indices=batch.indices - base if base else batch.indices, width=width)
    known = (batch.indices >= base) & (batch.indices < width + base)
    indptr = np.concatenate([[0], np.cumsum(known)])[batch.indptr]
    indices, values = batch.indices[known] - base, batch.values[known]
    return replace(batch, indptr=indptr, indices=indices, values=values, width=width)
