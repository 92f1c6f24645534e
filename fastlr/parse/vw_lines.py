"""Lines in Vowpal Wabbit's format as rows of hashed features, for its reader and its featuriser."""

import re
from collections.abc import Callable

import numpy as np

from fastlr.errors import InputError
from fastlr.kernels.hashing import BUCKETS
from fastlr.parse import vw_kernel as parser
from fastlr.parts.batch import Batch
from fastlr.parts.labels import Labels

LineError = Callable[[int, str], InputError]  # from an offset in the text and its problem

_FIELD = re.compile(rb"[^ \t\r\n|]*")
_UNSUPPORTED = "fastlr does not read costs, bandits or examples of several lines"
_PROBLEMS = {
    parser.NO_BAR: "expected a | before the features, in the line that starts with {}",
    parser.BAD_LABEL: f"the label {{}} is not a number, or numbers with commas; {_UNSUPPORTED}",
    parser.COSTS: f"the label {{}} has a cost; {_UNSUPPORTED}",
    parser.BAD_WEIGHT: "{} is neither an importance of 0 or more nor a tag, which starts with ' "
    "or touches the |",
    parser.BASE: "{} is a base prediction, which fastlr does not take",
    parser.BAD_VALUE: f"{{}} has no number within ±{parser.LARGEST_VALUE:g} after the colon",
}


def _field(text: bytes, offset: int) -> str:
    match = _FIELD.match(text, offset, offset + 200)
    return (match[0] if match else b"").decode(errors="replace")


def _parsed(text: bytes, refusal: LineError, *, labelled: bool, traced: bool) -> parser.Parsed:
    most = len(text) // 2 + 1  # of rows and of entries; pages that stay untouched cost nothing
    out = parser.Parsed(
        indptr=np.empty(most + 1, np.int64),
        indices=np.empty(most, np.int32),
        values=np.empty(most, np.float32),
        label_counts=np.empty(most, np.int32),
        labels=np.empty(most),
        weights=np.empty(most),
        origins=np.empty((most if traced else 0, 2), np.int64),
        slots=np.empty(64 << (most // 64).bit_length(), np.int32),
        totals=np.zeros(4, np.int64),
    )
    status, offset = parser.parse(np.frombuffer(text.replace(b"\r", b" "), np.uint8), out, labelled)
    if status != parser.FINE:
        raise refusal(offset, _PROBLEMS[status].format(f"{_field(text, offset)!r:.42}"))
    return out


def rows_of(text: bytes, refusal: LineError, *, labelled: bool) -> tuple[Batch, int]:
    """Parse whole lines. Return their rows, and how many values were taken as words."""
    out = _parsed(text, refusal, labelled=labelled, traced=False)
    rows, labels, entries, words = out.totals.tolist()
    weights = out.weights[:rows]
    batch = Batch(
        indptr=out.indptr[: rows + 1].copy(),
        indices=out.indices[:entries].copy(),
        values=out.values[:entries].copy(),
        n_features=BUCKETS,
        labels=Labels.of_numbers(out.labels[:labels], out.label_counts[:rows]),
        sample_weight=weights.copy() if (weights != 1).any() else None,
    )
    return batch, words


def spellings(text: bytes, buckets: np.ndarray, enough: int) -> list[tuple[str, int]]:
    """Return `namespace^feature` for each bucket, and how many distinct lines of `text` have that,
    up to `enough`."""
    text = b"\n".join(dict.fromkeys(text.split(b"\n"))) + b"\n"
    out = _parsed(text, lambda _, problem: InputError(problem), labelled=False, traced=True)
    entries = np.flatnonzero(np.isin(out.indices[: out.totals[2]], buckets))
    rows = np.searchsorted(out.indptr[: out.totals[0] + 1], entries, "right")
    found: dict[int, tuple[str, set[int]]] = {}
    for entry, row in zip(entries.tolist(), rows.tolist(), strict=True):
        known, lines = found.get(bucket := int(out.indices[entry]), ("", set()))
        if len(lines) < enough:
            space, feature = (_field(text, offset) for offset in out.origins[entry].tolist())
            space, feature = space.partition(":")[0], re.sub(r":[-+.\deE]+$", "", feature)
            name = (f"{space}^" if space else "") + (feature or "(unnamed)")
            if known in ("", name):
                found[bucket] = name, lines | {row}
    counted = {bucket: (name, len(lines)) for bucket, (name, lines) in found.items()}
    return [counted.get(bucket, (f"(hash {bucket})", enough)) for bucket in buckets.tolist()]
