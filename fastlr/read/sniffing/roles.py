"""Which columns hold the label and the text: found when it is plain, asked for when not, and
doubted aloud where they may not be the ones that the user means."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fastlr.parts.columns import normal
from fastlr.parts.labels import flag_of, listed_labels
from fastlr.read.request import Request
from fastlr.read.sniffing.sample import Sample, filled, is_number, is_prose, repeats
from fastlr.settings.layout import ColumnReference, Layout

_LABEL_NAMES = "label class category categories target sentiment tag intent topic polarity y"
_TEXT_NAMES = (
    "text sentence review content body message document comment tweet title description "
    "question utterance headline abstract summary"
)

GIVEN, REMEMBERED, NAMED, GUESSED = "as given", "as in training", "by name", "by content"
SEVERAL = "several could be"  # and so none is taken

_KNOWN = {name + end for name in f"{_LABEL_NAMES} {_TEXT_NAMES}".split() for end in ("", "s")}

REJECTIONS = frozenset({"reject", "rejected", "ignore", "ignored", "discard", "discarded"})

_APPROVALS = frozenset({"accept", "accepted", "approve", "approved"})
_VERDICT_NAME = re.compile("^answer$|verdict|annotat|label")
_LABEL_OPTIONS = "--label-column, or give a file or folder for each class with --label-from-path"
_FEWEST_IDS, _NEARLY_ALL = 20, 0.9
_WRITTEN_LIST = re.compile(r"\[[^,]*+,.*\]", re.DOTALL)
_LONGER = 2  # times the text's length
_MOST_CHOICES, _MANY_UNUSED = 50, 5


class Role(NamedTuple):
    columns: Sequence[int] = ()
    reason: str = GUESSED


def _is_named(name: str, known: str) -> bool:
    return name.removesuffix("s") in known.split() or name in known.split()


def has_a_label_name(title: str) -> bool:
    return _is_named(normal(title), _LABEL_NAMES)


def is_given_name(cell: str, layouts: Sequence[Layout]) -> bool:
    return normal(cell) in given_names(layouts)


def given_names(layouts: Sequence[Layout]) -> set[str]:
    given = [c for layout in layouts for c in (*layout.label_columns, *layout.text_columns)]
    given += [name for layout in layouts for name, _ in layout.columns or ()]
    return {normal(c) for c in given if isinstance(c, str) and not c.isdecimal()}


def count_known_names(cells: Sequence[str], layouts: Sequence[Layout]) -> int:
    known = _KNOWN | given_names(layouts)
    return len(known.intersection(normal(cell) for cell in cells if len(cell) < 200))


def _named(sample: Sample, among: Sequence[int], known: str) -> list[int]:
    """Return the column called by the first of the `known` names, or else all called by any."""
    names = {k: normal(sample.titles[k]) for k in among}
    first = [k for k in among if _is_named(names[k], known.split()[0])]
    return first or [k for k in among if _is_named(names[k], known)]


def _named_label(sample: Sample, among: Sequence[int]) -> list[int]:
    """Return the columns named like a label. A folder called `label` beats a file's own `topic`."""
    own, folders = (_named(sample, k, _LABEL_NAMES) for k in (among, sample.folders))
    best = _named(sample, own + folders, "label")
    return [k for k in best if k in own] or best or own or folders


def _guess_label(sample: Sample, texts: Sequence[int]) -> Role:
    among = [k for k in sample.in_use if k not in texts]
    if named := _named_label(sample, among):
        return Role(named, NAMED)
    if len(sample.in_use) < 2:
        return Role()
    if texts and len(among) == 1:
        return Role(among)
    lists = [k for k in among if sample.has_lists(k) and _are_short_strings(sample.values(k))]
    repeating = [k for k in among if repeats(sample.cells(k))]
    for found in repeating, lists:
        if len(found) == 1:
            return Role(found)
    return Role([k for k in among if not is_prose(sample.cells(k))])


def _are_short_strings(lists: Sequence[object]) -> bool:
    items = [item for value in lists if isinstance(value, list) for item in value]
    return all(isinstance(item, str) and len(item) <= 80 for item in items)


def _is_one_field_of_many(sample: Sample, column: int, among: Sequence[int]) -> bool:
    """Return whether a column's phrases are a few choices, or dates and measures, and the other
    columns are more than an id."""
    cells, others = filled(sample.cells(column)), [k for k in among if k != column]
    is_a_choice = repeats(cells) and len(set(cells)) <= _MOST_CHOICES
    whole = "".join(cells)
    is_numeric = len(whole) < 40 * len(cells) and sum(map(str.isdigit, whole)) > len(whole) / 4
    are_objects = any(isinstance(value, dict) for value in sample.values(column))
    is_table = len(others) > 1 or repeats(sample.cells(others[0]))
    return are_objects or (is_table and (is_a_choice or is_numeric))


def _guess_texts(sample: Sample, among: Sequence[int]) -> list[int]:
    if len(among) == 1:
        return list(among)
    prose = [k for k in among if is_prose(sample.cells(k))]
    prose = [k for k in prose if not _is_one_field_of_many(sample, k, among)]
    return prose if len(prose) < 2 else [k for k in prose if not repeats(sample.cells(k))]


def _is_mostly_flags(cells: Sequence[str]) -> bool:
    cells = filled(cells)
    return 2 * sum(flag_of(cell) is not None for cell in cells) >= len(cells)


def _given_labels(sample: Sample, request: Request) -> list[int]:
    columns = [sample.require(c, "--label-column") for c in request.given.label_columns]
    columns = list(dict.fromkeys(columns))
    if len(columns) > 1 and not all(_is_mostly_flags(sample.cells(k)) for k in columns):
        request.notes.doubt(
            f"several label columns must each hold 0 or 1, and {sample.listed(columns)} do not; "
            f"only the last is used, so give --label-column once"
        )
        return columns[-1:]
    return columns


def _recalled(sample: Sample, remembered: Layout) -> tuple[list[int], list[int]]:
    """Return the label and text columns of training, each if all of them are here."""

    def found(columns: Sequence[ColumnReference]) -> list[int]:
        places = [k for k in map(sample.find, columns) if k is not None]
        return places if len(places) == len(columns) else []

    texts, labels = found(remembered.text_columns), found(remembered.label_columns)
    by_place = any(isinstance(column, int) for column in remembered.text_columns)
    if by_place and len(sample.in_use) <= len(texts):  # the label has gone, and the others moved
        return [], []
    if not texts and remembered.text_columns:
        is_by_name = all(isinstance(column, str) for column in remembered.label_columns)
        return labels if is_by_name and len(sample.in_use) > 1 else [], []
    return labels, texts


def choose(sample: Sample, request: Request) -> tuple[Role, Role]:
    """Choose the label and text columns: by the options, then as in training, then by looking."""
    given, in_use = request.given, sample.in_use
    texts = Role([sample.require(column, "--text-column") for column in given.text_columns], GIVEN)
    labels = Role(_given_labels(sample, request), GIVEN)
    old_labels, old_texts = _recalled(sample, request.remembered)
    if not texts.columns:
        texts = Role([k for k in old_texts if k not in labels.columns], REMEMBERED)
    if not labels.columns:
        labels = Role(old_labels, REMEMBERED)
    if not texts.columns:
        named = _named(sample, [k for k in in_use if k not in labels.columns], _TEXT_NAMES)
        if len(named) > 1 and not labels.columns and not _named_label(sample, in_use):
            named = [k for k in named if not repeats(sample.cells(k))] or named
        if len({normal(sample.titles[k]) for k in named}) < len(named):
            raise sample.refusal("two text columns have the same name", "--text-column")
        texts = Role(named, NAMED)
    if not labels.columns and (request.labelled or (not texts.columns and len(in_use) > 1)):
        labels = _guess_label(sample, texts.columns)
        labels = labels if len(labels.columns) == 1 else Role()
    if request.labelled and (not labels.columns or set(labels.columns) & set(texts.columns)):
        raise sample.refusal("cannot tell which column is the label", _LABEL_OPTIONS)
    if not texts.columns:
        guessed = _guess_texts(sample, [k for k in in_use if k not in labels.columns])
        texts = Role(reason=SEVERAL) if guessed[1:] else Role(guessed)
    return labels, texts


def _missing(sample: Sample, columns: Sequence[ColumnReference]) -> str:
    names = [column for column in columns if isinstance(column, str)]
    return " and ".join(repr(name) for name in names if sample.find(name) is None)


def check_stand_ins(sample: Sample, labels: Role, texts: Role, request: Request) -> None:
    """Refuse, or warn, if other columns stand in for those of training."""
    remembered, has_header = request.remembered, sample.names is not None
    text = _missing(sample, remembered.text_columns) if texts.reason != GIVEN else ""
    lacks = f"there is no column {text}, which had the text in training"
    if not texts.columns:
        is_training = request.labelled and remembered.format is None
        option = "--text-column" + (", or take them all with --all-columns" if is_training else "")
        raise sample.refusal(lacks if text else "cannot tell which column is the text", option)
    old_labels = [sample.find(x) for x in remembered.label_columns if isinstance(x, str)]
    if text and request.has_model and texts.columns == old_labels:
        raise sample.refusal(f"{lacks}, but only the one that had the label", "--text-column")
    if text and has_header and (len(sample.in_use) > 1 or remembered.text_columns[1:]):
        taken = sample.listed(texts.columns)
        is_prose_like = texts.reason == NAMED or is_prose(sample.cells(texts.columns[0]))
        if len(sample.in_use) > 1 and not is_prose_like:
            raise sample.refusal(f"{lacks}, and {taken} does not look like text", "--text-column")
        others = [k for k in sample.in_use if k not in (*labels.columns, texts.columns[0])]
        if others := [k for k in others if k in texts.columns or _is_text(sample, k)]:
            either = sample.listed([texts.columns[0], *others], " or ")
            raise sample.refusal(f"{lacks}, and it could be {either}", "--text-column")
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
    """Return a label that is in brackets, or is made of other labels, and its separator."""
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
            if request.has_model:
                either = sample.listed([*texts.columns, *longer], " or ")
                raise sample.refusal(f"the text could be {either}", "--text-column")
            doubt(
                f"took {sample.listed(texts.columns)} as the text, but the longer "
                f"{sample.listed(longer)} is not used; --text-column, which may repeat, settles it"
            )
        is_thin = repeats(sample.cells(texts.columns[0])) or texts.reason == GUESSED
        if request.labelled and is_thin and not longer and len(unused) >= _MANY_UNUSED:
            doubt(
                f"took only {sample.listed(texts.columns)}, as the text, and left {len(unused):,} "
                "columns unused; --all-columns takes them all, and --text-column settles it"
            )
        if numeric := [k for k in texts.columns if _has_only_numbers(sample, k)]:
            taken = sample.listed(numeric)
            if request.has_model and texts.reason == GUESSED and len(sample.in_use) > 1:
                raise sample.refusal(f"{taken} has only numbers, so it is no text", "--text-column")
            doubt(
                f"took {taken} as text, but it has only numbers; --text-column settles it, and "
                "--all-columns reads a table"
            )
    if (
        request.labelled
        and texts.reason == GUESSED
        and has_a_label_name(sample.titles[texts.columns[0]])
    ):
        doubt(f"took {sample.listed(texts.columns)} as the text; --text-column settles it")


def refuse_ids(sample: Sample, labels: Role) -> None:
    """Refuse a guessed label that differs in nearly every row."""
    if labels.reason != GUESSED or sample.has_lists(column := labels.columns[0]):
        return
    cells, words = filled(sample.cells(column)), normal(sample.titles[column]).split()
    fewest = 2 if {"id", "uuid", "url"}.intersection(words) else _FEWEST_IDS
    if len(cells) >= fewest and len(set(cells)) > _NEARLY_ALL * len(cells):
        problem = f"{sample.listed([column])} differs in nearly every row, so it is no label"
        raise sample.refusal(problem, _LABEL_OPTIONS)


def doubt_labels(sample: Sample, labels: Role, request: Request) -> None:
    def doubt(message: str) -> None:
        request.notes.doubt(f"{sample.file}: {message}")

    if labels.reason == GUESSED and sample.names is not None and sample.folders:
        doubt(
            f"took {sample.listed(labels.columns)} as the label, not the folders' "
            f"{sample.listed(sample.folders, ' or ')}; --label-column settles it"
        )
    values = sample.values(labels.columns[0])
    cells = filled([x for x in values if isinstance(x, str) and listed_labels(x, None) is None])
    if not request.setting("label_separator") and (found := _likely_list(set(cells))):
        doubt(
            f"labels such as {found[0]!r:.40} look like lists, but each is taken as one class; "
            f"--label-separator '{found[1]}' reads them as lists"
        )


def verdict_columns(sample: Sample, unused: Sequence[int], request: Request) -> list[int]:
    """Return the columns in which an annotation tool says whether a row's label was accepted."""

    def has_verdicts(column: int) -> bool:
        values = sample.values(column)
        words = {value.strip().lower()[:20] for value in values if isinstance(value, str)} - {""}
        return bool(words) and words <= REJECTIONS | _APPROVALS

    names = {k: normal(sample.titles[k]) for k in unused}
    for k in (k for k in unused if names[k].endswith(("status", "decision"))):
        if not _VERDICT_NAME.search(names[k]) and has_verdicts(k):
            request.notes.doubt(
                f"{sample.file}: rows are learnt whatever {sample.listed([k])} says; if it rejects "
                "their labels, call it 'verdict', and those rows are skipped"
            )
    return [k for k in unused if _VERDICT_NAME.search(names[k]) and has_verdicts(k)]
