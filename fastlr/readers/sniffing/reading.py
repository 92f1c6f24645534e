"""The one step that decides what is read from a table's columns, and gives its reasons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastlr.parts.labels import indicator_length, listed_labels
from fastlr.readers.request import Request
from fastlr.readers.sniffing import doubts, roles
from fastlr.readers.sniffing.sample import Sample
from fastlr.spec.layout import Layout


@dataclass(frozen=True)
class Reading:
    """The defaults are those of a format that has a label and a text, and no columns to choose."""

    layout: Layout  # complete
    labels: Sequence[int] = (0,)  # none, if labels are not wanted
    texts: Sequence[int] = (1,)
    carried: Sequence[int] = ()
    verdicts: Sequence[int] = ()
    lists: bool = False  # whether the labels are lists, even of one
    whole_numbers: bool = False  # labels that are floats only because some are missing
    sample: Sample | None = None
    reasons: str = ""

    @property
    def wanted(self) -> set[int]:
        return {*self.labels, *self.texts, *self.carried, *self.verdicts}

    @property
    def columns(self) -> list[int]:
        """All that the file itself must give."""
        return sorted(k for k in self.wanted if self.sample is None or k < self.sample.width)

    @property
    def account(self) -> str:
        sheet = f", sheet {self.layout.sheet!r}" * (self.layout.sheet is not None)
        return f"read as {self.layout.format}{sheet}" + f": {self.reasons}" * bool(self.reasons)


def _indicators(sample: Sample, column: int, layout: Layout, request: Request) -> int | None:
    separator = layout.label_separator
    if not (separator or sample.has_lists(column)):
        return None
    rows = [row for value in sample.values(column) if (row := listed_labels(value, separator))]
    known = request.setting("indicators")
    if (length := indicator_length(rows, known)) and length != known:
        request.notes.doubt(
            f"took each list of 0s and 1s in {sample.listed([column])} as a flag for each of "
            f"{length} labels, numbered from 0"
        )
    return length


def _reasons(sample: Sample, labels: roles.Role, texts: roles.Role, unused: Sequence[int]) -> str:
    several = "labels are the 0/1 columns" if labels.columns[1:] else "label is column"
    reasons = [
        f"the {several} {sample.listed(labels.columns)}, the text {sample.listed(texts.columns)} "
        f"({' and '.join(dict.fromkeys([labels.reason, texts.reason]))})"
    ]
    reasons += ["no header"] * (sample.names is None)
    return "; ".join(reasons + [f"not used: {sample.listed(unused, ', ')}"] * bool(unused))


def decide(sample: Sample | None, layout: Layout, request: Request) -> Reading:
    """`layout` has the format and, for a table, its shape."""
    lists = bool(layout.label_separator)
    if sample is None:
        return Reading(layout, labels=(0,) * request.labelled, lists=lists)
    labels, texts = roles.choose(sample, request)
    doubts.check_stand_ins(sample, labels, texts, request)
    carried = [sample.require(column, "its name or number") for column in request.carried]
    used = {*labels.columns, *texts.columns, *carried}
    unused = [k for k in (*sample.in_use, *sample.folders) if k not in used]
    doubts.doubt_guesses(sample, labels, texts, unused, request)
    layout = replace(layout, text_columns=tuple(map(sample.reference, texts.columns)))
    if not request.labelled:
        return Reading(layout, (), texts.columns, carried, sample=sample)

    first, several = labels.columns[0], len(labels.columns) > 1
    floats = [
        value for value in sample.values(first) if isinstance(value, float) and value == value
    ]
    layout = replace(
        layout,
        label_column=tuple(map(sample.reference, labels.columns)),
        indicators=None if several else _indicators(sample, first, layout, request),
    )
    return Reading(
        layout,
        labels.columns,
        texts.columns,
        carried,
        doubts.verdict_columns(sample, unused),
        lists=lists or several or sample.has_lists(first),
        whole_numbers=all(map(float.is_integer, floats)),
        sample=sample,
        reasons=_reasons(sample, labels, texts, unused),
    )
