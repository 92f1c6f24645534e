"""Where the columns that were chosen may not be the ones that the user means."""

import re
from collections.abc import Sequence

from fastlr.parts.columns import normal
from fastlr.readers.request import Request
from fastlr.readers.sniffing.roles import GIVEN, GUESSED, NAMED, Role, has_a_label_name
from fastlr.readers.sniffing.sample import Sample, filled, is_number, is_prose
from fastlr.spec.layout import Column

REJECTIONS = frozenset({"reject", "rejected", "ignore", "ignored", "discard", "discarded"})

_APPROVALS = frozenset({"accept", "accepted", "approve", "approved"})
_VERDICT_NAMES = {"answer", "verdict", "status", "decision"}
_WRITTEN_LIST = re.compile(r"\[.*,.*\]", re.DOTALL)
_LONGER = 2  # times the text's length


def _missing(sample: Sample, columns: Sequence[Column]) -> str:
    names = [column for column in columns if isinstance(column, str)]
    return " and ".join(repr(name) for name in names if sample.find(name) is None)


def check_stand_ins(sample: Sample, labels: Role, texts: Role, request: Request) -> None:
    """Holds a file to the columns of training."""
    remembered, has_header = request.remembered, sample.names is not None
    text = _missing(sample, remembered.text_columns) if texts.reason != GIVEN else ""
    lacks = f"there is no column {text}, which had the text in training"
    if not texts.columns:
        is_training = request.labelled and remembered.format is None
        option = "--text-column" + ", or take them all with --all-columns" * is_training
        raise sample.refusal(lacks if text else "cannot tell which column is the text", option)
    if text and has_header and (len(sample.in_use) > 1 or remembered.text_columns[1:]):
        taken = sample.listed(texts.columns)
        is_prose_like = texts.reason == NAMED or is_prose(sample.cells(texts.columns[0]))
        if len(sample.in_use) > 1 and not is_prose_like:
            raise sample.refusal(f"{lacks}, and {taken} does not look like text", "--text-column")
        request.notes.doubt(f"{sample.file}: {lacks}; took {taken}, or name one with --text-column")
    check_label(sample, labels, request)


def check_label(sample: Sample, labels: Role, request: Request) -> None:
    label = _missing(sample, request.remembered.label_columns)
    if label and sample.names is not None and request.labelled and labels.reason != GIVEN:
        request.notes.doubt(
            f"{sample.file}: there is no column {label}, which had the label in training; "
            f"took {sample.listed(labels.columns)}, or name one with --label-column"
        )


def _mean_length(sample: Sample, column: int) -> float:
    cells = filled(sample.cells(column))
    return sum(map(len, cells)) / max(len(cells), 1)


def _has_only_numbers(sample: Sample, column: int) -> bool:
    cells = filled(sample.cells(column))
    return len(cells) > 1 and all(is_number(cell) and " " not in cell for cell in cells)


def _is_text(sample: Sample, column: int) -> bool:
    is_plain = all(isinstance(value, str | None) for value in sample.values(column))
    return is_plain and is_prose(sample.cells(column))


def _longer_texts(sample: Sample, texts: Role, unused: Sequence[int]) -> list[int]:
    least = _LONGER * sum(_mean_length(sample, k) for k in texts.columns)
    long = [k for k in unused if _mean_length(sample, k) > least]
    return [k for k in long if _is_text(sample, k)]


def _likely_list(labels: set[str]) -> tuple[str, str] | None:
    """A label that is in brackets, or is made of other labels, and its separator."""
    for label in sorted(labels):
        if _WRITTEN_LIST.fullmatch(label):
            return label, ","
        for separator in "|;,":
            if separator in label and labels.intersection(filled(label.split(separator))):
                return label, separator
    return None


def doubt_texts(sample: Sample, texts: Role, unused: Sequence[int], request: Request) -> None:
    def doubt(message: str) -> None:
        request.notes.doubt(f"{sample.file}: {message}")

    is_called_text = any(normal(sample.titles[k]) in ("text", "texts") for k in texts.columns)
    if texts.reason in (NAMED, GUESSED) and not is_called_text:
        if longer := _longer_texts(sample, texts, [k for k in unused if k < sample.width]):
            doubt(
                f"took {sample.listed(texts.columns)} as the text, but the longer "
                f"{sample.listed(longer)} is not used; --text-column, which may repeat, settles it"
            )
        if numeric := [k for k in texts.columns if _has_only_numbers(sample, k)]:
            taken = sample.listed(numeric)
            doubt(f"took {taken} as text, but it has only numbers; --text-column settles it")
    if (
        request.labelled
        and texts.reason == GUESSED
        and has_a_label_name(sample.titles[texts.columns[0]])
    ):
        doubt(f"took {sample.listed(texts.columns)} as the text; --text-column settles it")


def doubt_labels(sample: Sample, labels: Role, request: Request) -> None:
    def doubt(message: str) -> None:
        request.notes.doubt(f"{sample.file}: {message}")

    if labels.reason == GUESSED and sample.names is not None and sample.folders:
        doubt(
            f"took {sample.listed(labels.columns)} as the label, not the folders' "
            f"{sample.listed(sample.folders, ' or ')}; --label-column settles it"
        )
    cells = filled([x for x in sample.values(labels.columns[0]) if isinstance(x, str)])
    if not request.setting("label_separator") and (found := _likely_list(set(cells))):
        doubt(
            f"labels such as {found[0]!r:.40} look like lists, but each is taken as one class; "
            f"--label-separator '{found[1]}' reads them as lists"
        )


def verdict_columns(sample: Sample, unused: Sequence[int]) -> list[int]:
    """Those in which an annotation tool says whether a row's label was accepted."""
    if sample.is_costly:
        unused = [k for k in unused if normal(sample.titles[k]) in _VERDICT_NAMES]

    def has_verdicts(column: int) -> bool:
        values = sample.values(column)
        words = {value.strip().lower()[:20] for value in values if isinstance(value, str)} - {""}
        return bool(words) and words <= REJECTIONS | _APPROVALS

    return list(filter(has_verdicts, unused))
