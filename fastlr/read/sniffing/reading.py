"""The one step that decides which of a table's columns are read, and gives its reasons. Their kinds
are found later, on a sample of all rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastlr.errors import InputError
from fastlr.parts.columns import as_dict, normal
from fastlr.parts.labels import are_grades, indicator_length, listed_labels
from fastlr.parts.records import is_vector
from fastlr.read.request import Request
from fastlr.read.sniffing import roles
from fastlr.read.sniffing.roles import Role
from fastlr.read.sniffing.sample import Sample, filled
from fastlr.settings.layout import FILLED_SINCE, IGNORE, TEXT, Layout

Kinds = tuple[tuple[str, str | None], ...]

_REPEAT = re.compile(r"(.+)\.\d+")


class Wanted(NamedTuple):
    name: str  # as in training
    column: int
    is_list: bool


def _wants_table(request: Request) -> bool:
    return bool(request.given.all_columns or request.given.columns or request.remembered.columns)


def _with_repeats(sample: Sample, request: Request) -> Sample:
    """Tell apart the columns of one name, as pandas does. A tool such as Jira writes as many as its
    fullest row needs, so those that only training had are empty."""
    labels = {normal(name) for layout in request.layouts for name in layout.label_columns}
    names = [x for x in sample.names or () if x.strip() and normal(x) not in labels]
    repeated = {
        x for x, times in Counter(names).items() if times > 1 and not roles.has_a_label_name(x)
    }
    sample, trained = (
        replace(sample, repeated=frozenset(repeated)),
        dict(request.remembered.columns or ()),
    )
    further = [x for x in trained if (found := _REPEAT.fullmatch(x)) and found[1] in trained]
    lacking = [(name, "") for name in further if sample.find(name) is None]
    if lacking:
        request.notes.doubt(
            f"{sample.file} has no column {lacking[0][0]!r}, so that counts as empty"
        )
    return replace(sample, partition=(*sample.partition, *lacking))


def first_kinds(sample: Sample, labels: Sequence[int], given: Layout) -> Kinds:
    """Return the columns to train on, all but the label and the weight, with any kinds that were
    given."""
    kinds: dict[int, str | None] = {
        sample.require(column, "--text-column"): TEXT for column in given.text_columns
    }
    kinds |= {sample.require(name, "--column"): kind for name, kind in given.columns or ()}
    if taken := [k for k in (*labels, sample.weights) if k is not None and k in kinds]:
        raise InputError(
            f"{sample.file}: the column {sample.listed(taken)} is the label or the weight, "
            "so it can have no kind"
        )
    named = {kind for _, kind in given.columns or ()} - {IGNORE}
    rest = None if given.all_columns or not named else IGNORE
    # An object would bring the field within it, which may be the label, a second time.
    titles = [sample.titles[k] for k in (*labels, sample.weights, *kinds) if k is not None]
    outer = {normal(title.partition(".")[0]) for title in titles if "." in title}
    for k in sample.in_use:
        if normal(sample.titles[k]) in outer and any(
            type(x) in (dict, list) for x in sample.values(k)
        ):
            kinds.setdefault(k, IGNORE)
    columns = sorted({*sample.in_use, *sample.folders, *kinds} - {*labels, sample.weights})
    return tuple((str(sample.reference(k)), kinds.get(k, rest)) for k in columns)


def _by_place(sample: Sample, name: str, remembered: Layout) -> int | None:
    """Find a column by number in a file with no header, which may lack the label and the weight."""
    others = [*remembered.label_columns, remembered.weight_column]
    gaps = [column for column in others if isinstance(column, int)]
    width = len(remembered.columns or ()) + len(gaps)
    if len(sample.in_use) == width - len(gaps) and sample.weights is None:
        return int(name) - 1 - sum(gap < int(name) for gap in gaps)
    return sample.find(name)


def _wanted_columns(sample: Sample, kinds: Kinds, remembered: Layout) -> list[Wanted]:
    def find(name: str) -> int | None:
        is_by_place = remembered.header is False and remembered.columns and name.isdecimal()
        return _by_place(sample, name, remembered) if is_by_place else sample.find(name)

    places = {name: find(name) for name, kind in kinds if kind != IGNORE}
    if missing := [repr(name) for name, column in places.items() if column is None]:
        has = sample.listed(sample.in_use, ", ") if sample.names else "no header"
        raise InputError(
            f"{sample.file}: there is no column {' or '.join(missing[:8])}, which training used; "
            f"the file has {has}"
        )
    if not places:
        raise sample.refusal("no column is left to learn from", "--column")
    found = {name: column for name, column in places.items() if column is not None}
    kind_of = dict(kinds)
    return [Wanted(x, k, is_vector(kind_of[x], sample.values(k))) for x, k in found.items()]


@dataclass(frozen=True)
class Reading:
    """Which columns are read, in which roles. The defaults suit a format with no columns."""

    layout: Layout  # complete
    labels: Sequence[int] = (0,)  # none, if labels are not wanted
    texts: Sequence[int] = (1,)
    passthrough: Sequence[int] = ()
    verdicts: Sequence[int] = ()
    lists: bool = False  # whether the labels are lists, even of one
    whole_numbers: bool = False  # labels that are floats only because some are missing
    sample: Sample | None = None
    reasons: str = ""
    fields: Sequence[Wanted] = ()  # of a table, which has no `texts`

    @property
    def inputs(self) -> Sequence[int]:
        return self.texts or [field.column for field in self.fields]

    @property
    def takes_new_columns(self) -> bool:
        """Whether the user would expect any further column to be learnt from."""
        return any(kind is None for _, kind in self.layout.columns or ())

    @property
    def wanted(self) -> set[int]:
        weights = [] if self.weights is None else [self.weights]
        return {*self.labels, *self.inputs, *self.passthrough, *self.verdicts, *weights}

    @property
    def weights(self) -> int | None:
        return None if self.sample is None else self.sample.weights

    @property
    def columns(self) -> list[int]:
        """The wanted columns that the file itself has, as against its folders."""
        return sorted(k for k in self.wanted if self.sample is None or k < self.sample.width)

    @property
    def account(self) -> str:
        sheet = f", sheet {self.layout.sheet!r}" if self.layout.sheet is not None else ""
        reasons = f": {self.reasons}" if self.reasons else ""
        return f"read as {self.layout.format}{sheet}{reasons}"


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


def _are_lists(values: Sequence[object]) -> bool:
    """Return whether these labels are multilabel. Objects that each choose one class are not."""
    cells = list(map(as_dict, values))
    if any(isinstance(x, list) and not (x and isinstance(x[0], dict)) for x in cells):
        return True
    return any(len(found) != 1 for x in cells if (found := listed_labels(x, None)) is not None)


def _are_graded(sample: Sample, labels: Role, layout: Layout, request: Request) -> bool:
    if (known := request.setting("graded")) is not None:
        if known and labels.columns[1:]:
            raise InputError("a grade is one number, so give --label-column once")
        return bool(known)
    mark = "," if layout.delimiter == ";" else "."  # as spreadsheets write decimals beside that
    cells = {cell.replace(mark, ".") for cell in filled(sample.cells(labels.columns[0]))}
    return not layout.label_separator and are_grades(cells)


def _label_words(sample: Sample, labels: Role) -> str:
    several = "labels are the 0/1 columns" if labels.columns[1:] else "label is column"
    return f"the {several} {sample.listed(labels.columns)}"


def _of_text(
    sample: Sample, layout: Layout, chosen: tuple[Role, Role], request: Request
) -> Reading:
    labels, texts = chosen
    roles.check_stand_ins(sample, labels, texts, request)
    passthrough = [sample.require(column, "its name or number") for column in request.passthrough]
    used = {*labels.columns, *texts.columns, *passthrough}
    unused = [k for k in (*sample.in_use, *sample.folders) if k not in used]
    roles.doubt_texts(sample, texts, unused, request)
    layout = replace(layout, text_columns=tuple(map(sample.reference, texts.columns)))
    reading = Reading(layout, (), texts.columns, passthrough, sample=sample)
    if not request.labelled:
        text = f"the text is {sample.listed(texts.columns)} ({texts.reason})"
        return replace(reading, reasons=text)
    reasons = [
        f"{_label_words(sample, labels)}, the text {sample.listed(texts.columns)} "
        f"({' and '.join(dict.fromkeys([labels.reason, texts.reason]))})"
    ]
    if sample.names is None:
        reasons.append("no header")
    if unused:
        reasons.append(f"not used: {sample.listed(unused, ', ')} (--all-columns takes them all)")
    verdicts = roles.verdict_columns(sample, unused, request)
    return replace(reading, verdicts=verdicts, reasons="; ".join(reasons))


def _of_table(sample: Sample, layout: Layout, labels: Role, request: Request) -> Reading:
    remembered = request.remembered
    kinds = remembered.columns or first_kinds(sample, labels.columns, request.given)
    fields = _wanted_columns(sample, kinds, remembered)
    if request.labelled and set(labels.columns) & {field.column for field in fields}:
        raise sample.refusal("cannot tell which column is the label", "--label-column")
    roles.check_label(sample, labels, request)
    if request.labelled and labels.reason == roles.GUESSED and len(fields) > 1:
        taken = sample.listed(labels.columns)
        request.notes.doubt(f"{sample.file}: took {taken} as the label; --label-column settles it")
    passthrough = [sample.require(column, "its name or number") for column in request.passthrough]
    reasons = [f"{_label_words(sample, labels)} ({labels.reason})"] if labels.columns else []
    if sample.names is None:
        reasons.append("no header")
    if not _wants_table(request):
        reasons.append("no column is a text, so all are taken, as by --all-columns")
    layout = replace(layout, columns=kinds)
    reading = Reading(
        layout, (), (), passthrough, sample=sample, reasons="; ".join(reasons), fields=fields
    )
    for name in request.unfilled:
        if (column := sample.find(name)) is not None and len(set(sample.cells(column))) > 1:
            request.notes.doubt(FILLED_SINCE.format(repr(name)))
    if remembered.columns and reading.takes_new_columns and sample.names is not None:
        known = {*labels.columns, *(sample.find(name) for name, _ in kinds)}
        if more := [k for k in sample.in_use if k not in known]:
            request.notes.doubt(
                f"later files have {sample.listed(more)}, which the first lacks and which is not "
                "used; name a file first that has all columns"
            )
    return reading


def decide(sample: Sample | None, layout: Layout, request: Request) -> Reading:
    """Choose the columns' roles. `layout` has the format and, for a table, its dialect."""
    lists, given = bool(layout.label_separator), request.given
    if sample is None:
        return Reading(layout, labels=(0,) if request.labelled else (), lists=lists)
    if given.weight_column is not None:
        weights = sample.require(given.weight_column, "--weight-column")
        sample = replace(sample, weights=weights)
        layout = replace(layout, weight_column=sample.reference(weights))
    is_table = _wants_table(request)
    sample = _with_repeats(sample, request) if is_table and layout.header else sample
    labels, texts = (
        (Role(), Role()) if is_table and not request.labelled else roles.choose(sample, request)
    )
    if sample.weights in (*labels.columns, *texts.columns):
        raise sample.refusal("the weight is also the label or the text", "--weight-column")
    labels = Role() if given.label_from_path else labels
    is_first = (request.labelled or given.label_from_path) and request.remembered.format is None
    has_others = len(sample.in_use) > len(labels.columns)
    lacks_text = has_others and not texts.columns and texts.reason != roles.SEVERAL
    if is_table or (is_first and lacks_text and given.all_columns is None):
        reading = _of_table(sample, layout, labels, request)
    else:
        reading = _of_text(sample, layout, (labels, texts), request)
    if not request.labelled:
        return reading

    if not (graded := _are_graded(sample, labels, layout, request)):
        roles.refuse_ids(sample, labels)
    roles.doubt_labels(sample, labels, request)
    first, several = labels.columns[0], len(labels.columns) > 1
    floats = [
        value for value in sample.values(first) if isinstance(value, float) and value == value
    ]
    layout = replace(
        reading.layout,
        label_column=tuple(map(sample.reference, labels.columns)),
        graded=graded,
        indicators=None if several else _indicators(sample, first, layout, request),
    )
    return replace(
        reading,
        layout=layout,
        labels=labels.columns,
        lists=lists or several or _are_lists(sample.values(first)),
        whole_numbers=all(map(float.is_integer, floats)),
    )
