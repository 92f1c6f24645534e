"""`Corpus`: the labelled rows to train on. Numbering their classes."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastlr.data.dataset import Dataset, LocalDataset, OnDisk, in_memory
from fastlr.data.sampling import ReadBlock, is_large
from fastlr.data.survey import (
    LabelCounts,
    is_drawn,
    joined_sample,
    keyed_sample_of,
    power_of_two_share,
    sample_share,
)
from fastlr.errors import DataWarning, InputError
from fastlr.parts.labels import Matcher, are_grades, composed, fractions_among, label_text
from fastlr.parts.part import P, Part
from fastlr.settings import limits
from fastlr.settings.layout import Range

if TYPE_CHECKING:  # it imports Numba, which describing a model must not
    from fastlr.data.duplicates import Duplicates

Keyed = Callable[[Any], Any]  # from a part to the same with keys

_SCALE_OF_A_PIPE = 8
_PASSAGE_BYTES_A_BYTE, _LEAST_FOR_PASSAGES = 1.5, 64 << 20  # of memory, to find the shared
_FEWEST_IDS = 50
_LABELS_A_ROW = 4  # allowed for in multilabel data, before its labels look like ids
_MOST_NAMED = 5
_WELL_FILLED = 10  # rows of a class
_FEWEST_SCORES = 6  # distinct labels that are neither whole nor half numbers


@dataclass(frozen=True)
class Corpus:
    data: Dataset[Any]  # `Records`, or a `Batch` of features; label ids point into `classes`
    classes: np.ndarray
    multilabel: bool
    # Of large data, `data` may be a sample. The other rows then have their labels by name.
    rest: Iterable[ReadBlock] = field(default=(), kw_only=True)
    scale: float = field(default=1.0, kw_only=True)  # about how many rows in all for each in `data`
    whole: Callable[[], "Corpus"] | None = field(default=None, kw_only=True)  # reads them all
    has_groups: bool = field(default=False, kw_only=True)  # see `groups.groups_of`
    groups: float = field(default=np.inf, kw_only=True)  # of rows with one key, if they are few
    unchecked: LabelCounts | None = field(default=None, kw_only=True)  # of the sample, for warnings
    grade_range: Range | None = field(default=None, kw_only=True)  # see `data.grades`

    @property
    def binary(self) -> bool:
        return len(self.classes) == 2 and not self.multilabel

    @property
    def outputs(self) -> int:
        return 1 if self.binary else len(self.classes)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The numbers of rows and of bytes."""
        return self.data.size()

    @property
    def sample_share(self) -> float:
        return sample_share(*self.size)

    @property
    def likely_scale(self) -> float:
        """`scale`, with a guess for a pipe, where that is infinite."""
        return _SCALE_OF_A_PIPE if self.scale == np.inf else self.scale

    @property
    def is_large_sample(self) -> bool:
        return self.scale > 1 and is_large(*(x * self.likely_scale for x in self.size))

    def all_rows(self) -> "Corpus":
        return self if self.whole is None else self.whole()

    def sampled(self, seed: int, *, is_online: bool) -> "Corpus":
        """Return large data as a sample and the rest. The online solver needs that to mix any rows
        that are on disk."""
        data = self.data
        if self.scale > 1 or not isinstance(data, LocalDataset):
            return self
        if not (is_large(*self.size) or (is_online and isinstance(data, OnDisk))):
            return self
        sample, rest, scale = data.seekable().draw(*self.size, seed, mixes=is_online)
        named = (functools.partial(self._read_named, read) for read in rest)
        held = in_memory(sample, data.threads, data.memory)
        return replace(self, data=held, rest=named, scale=scale, whole=lambda: self)

    def _read_named(self, read: ReadBlock) -> Part | None:
        return None if (part := read()) is None else self.named(part)

    def named(self, part: P) -> P:
        """Return rows of this corpus with the names of their classes in place of the numbers."""
        return part.with_metadata(labels=replace(part.known_labels, names=self._names))

    def numbered(self, part: P) -> P:
        """Undo `named`, for rows of these classes from anywhere."""
        names = list(part.known_labels.names)
        places = dict(zip(names, with_more_classes(self.classes, names)[2], strict=True))
        return _numbered(part, places, len(self.classes), self.multilabel)

    @cached_property
    def _names(self) -> list[Any]:
        return self.classes.tolist()

    def with_classes(self, names: Sequence[object]) -> "Corpus":
        """Add these classes, though no row may have them."""
        classes, known, _ = with_more_classes(self.classes, names)
        data = self.data.view(_numbered, dict(enumerate(known)), len(classes), self.multilabel)
        return replace(self, data=data, classes=classes)

    @cached_property
    def _drawn(self) -> Any:
        return joined_sample(self.data.each(keyed_sample_of, self.sample_share), self.sample_share)

    @cached_property
    def sample(self) -> Any:
        """Rows from all over the data, as one part in this process; or all of them. Duplicates
        among them have one key."""
        return replace(
            self._drawn, keys=self.sampled_duplicates.shared(self._drawn.row_keys, chains=False)
        )

    def keyed_sample(self, keyed: Keyed, share: float) -> Any:
        """Return a smaller sample to hold rows out of. `keyed` gives the keys that duplicates then
        share."""
        from fastlr.data.groups import Together, groups_of

        keys = self.sampled_duplicates.shared(keyed(self._drawn).row_keys)
        rows = replace(self.sample, keys=Together.of(keys, groups_of(self._drawn)).keys)
        return rows if share >= 1 else rows.take(is_drawn(share, self.sample))

    @cached_property
    def sampled_duplicates(self) -> "Duplicates":
        if self.sample_share == 1:
            return self.all_duplicates
        return _duplicates_in(in_memory([self._drawn], self.data.threads))

    @cached_property
    def all_duplicates(self) -> "Duplicates":
        return _duplicates_in(self.data)


def _duplicates_in(data: Dataset[Any]) -> "Duplicates":
    from fastlr.data.duplicates import Duplicates, Sketched, sketch

    room = max(data.memory // 8, _LEAST_FOR_PASSAGES) / (data.size()[1] * _PASSAGE_BYTES_A_BYTE + 1)
    share = power_of_two_share(room)
    return Duplicates.among(Sketched.joined(data.each(sketch, data.threads, share)), data.threads)


def sort_classes(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct names in order, and the number of each name among them."""
    if names.dtype.kind in "biuf":  # two classes, the commonest case, need no sort
        ends = np.array([names.min(), names.max()])
        high = names == ends[1]
        if ends[0] != ends[1] and (high | (names == ends[0])).all():
            return ends, high
    try:
        return np.unique(names, return_inverse=True)
    except TypeError as error:
        raise InputError("Unknown label type: labels must all be of one sortable type") from error


def check_class_count(classes: int, rows: int, *, multilabel: bool = False) -> None:
    doubt = f"{rows:,} rows have {classes:,} different labels"
    if classes > limits.MOST_CLASSES:
        raise InputError(
            f"{doubt}, past the limit of {limits.MOST_CLASSES:,}: is the label a column of ids?"
        )
    if classes > max(_FEWEST_IDS, rows * (_LABELS_A_ROW if multilabel else 1) / 2):
        warnings.warn(f"{doubt}: is the label a column of ids?", DataWarning, stacklevel=2)


def _warn_of_lookalikes(names: Sequence[str]) -> None:
    groups = collections.defaultdict(list)
    for name in names:
        try:
            groups[repr(float(name))].append(name)
        except ValueError:
            groups[name.casefold()].append(name)
    for group in [group for group in groups.values() if len(group) > 1][:_MOST_NAMED]:
        listed = " and ".join(map(repr, group))
        message = f"the labels {listed} look alike, but are kept as different classes"
        warnings.warn(message, DataWarning, stacklevel=2)


def _warn_of_scores(names: Sequence[object]) -> None:
    if len(odd := fractions_among(names)) >= _FEWEST_SCORES and not are_grades(names):
        listed = ", ".join(map(label_text, odd[:3]))
        warnings.warn(
            f"the labels look like scores ({listed}, …), but each of the {len(names):,} is taken "
            "as a class; --graded learns them as numbers",
            DataWarning,
            stacklevel=2,
        )


def one_spelling(names: Sequence[Any]) -> list[Any]:
    """Give the composed form to labels that differ only in how their accents are encoded."""
    forms = {name: composed(name) for name in names if isinstance(name, str) and not name.isascii()}
    spellings = collections.Counter(forms.values())
    return [forms[name] if spellings[forms.get(name, "")] > 1 else name for name in names]


def _warn_of_strays(sizes: collections.Counter[Any]) -> None:
    """Warn of classes of one row among large ones. Such a row often holds totals, units or a
    spreadsheet's error value."""
    strays = [label_text(name) for name, size in sizes.items() if size == 1]
    others = [size for size in sizes.values() if size > 1]
    if 0 < len(strays) <= _MOST_NAMED and others and np.median(others) >= _WELL_FILLED:
        listed = " or ".join(map(repr, strays))
        message = f"only one row has the label {listed}; it is kept as a class, so check that row"
        warnings.warn(message, DataWarning, stacklevel=2)


def _is_labelled(part: P) -> np.ndarray:
    return part.known_labels.per_row > 0


def _numbered(part: P, places: dict[Any, int], classes: int, multilabel: bool) -> P:
    labels = part.known_labels
    labels = labels.renumbered(np.array([places[name] for name in labels.names]), classes)
    labels = labels.without_repeats() if len(places) > classes else labels
    return part.with_metadata(labels=replace(labels, counts=labels.per_row if multilabel else None))


def check_labels(counts: LabelCounts, *, multilabel: bool, is_update: bool = False) -> None:
    """Warn of labels that look wrong. The classes of an update may have had more rows before."""
    names = counts.names
    if counts.unlabelled and not multilabel:
        message = f"skipped {counts.unlabelled:,} rows with no label"
        warnings.warn(message, DataWarning, stacklevel=2)
    check_class_count(len(names), counts.rows, multilabel=multilabel)
    classes = _classes(list(names))[0].tolist()
    if isinstance(classes[0], str):
        _warn_of_lookalikes(classes)
    if not multilabel:
        _warn_of_scores(classes)
        _warn_of_strays(collections.Counter() if is_update else names)


def _classes(names: list[object]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of labels from files, and the number of each label."""
    if any(isinstance(name, str) for name in names):
        return sort_classes(np.array(one_spelling(list(map(label_text, names))), object))
    classes, numbers = sort_classes(np.array(names, object))
    return np.array(classes.tolist()), numbers


def number_classes(
    data: Dataset[Any],
    counts: LabelCounts,
    *,
    lists: bool,
    hint: str = "",
    is_sample: bool = False,
    is_update: bool = False,
) -> Corpus:
    """Number the classes in sorted order, and check the labels, unless the rows are a sample.

    The corpus is multilabel if the labels came as `lists`, or any row has several. `hint` is added
    to the error for rows that all lack a label.
    """
    names, rows, unlabelled, has_several = counts
    multilabel = lists or has_several
    if not names:
        raise InputError(
            "there are no labelled rows to train on" + (f": {hint}" if rows and hint else "")
        )
    if not is_sample:
        check_labels(counts, multilabel=multilabel, is_update=is_update)
    if unlabelled and not multilabel:
        data = data.where(_is_labelled)
    classes, numbers = _classes(list(names))
    places = dict(zip(names, numbers.tolist(), strict=True))
    data = data.view(_numbered, places, len(classes), multilabel)
    return Corpus(data, classes, multilabel, unchecked=counts if is_sample else None)


def with_all_classes(data: Dataset[Any], sample: Corpus) -> Corpus:
    """Number the labels of all rows, which may have classes that their `sample` lacks."""
    counts = data.label_counts()
    classes, _, numbers = with_more_classes(sample.classes, list(counts.names))
    multilabel = sample.multilabel or counts.has_several
    places = dict(zip(counts.names, numbers.tolist(), strict=True))
    return Corpus(data.view(_numbered, places, len(classes), multilabel), classes, multilabel)


def with_more_classes(
    classes: np.ndarray, names: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted classes and any new `names`; the numbers of the former, and of each
    name."""
    listed = classes.tolist()
    exact, are_texts = {name: k for k, name in enumerate(listed)}, isinstance(listed[0], str)
    places = np.array([exact.get(name, -1) for name in names], int)
    if (places >= 0).all():
        return classes, np.arange(len(classes)), places
    matcher = Matcher(listed)
    for k in np.flatnonzero(places < 0).tolist():  # another format may give it another type
        is_alike = isinstance(names[k], str) and are_texts
        places[k] = exact.get(composed(names[k]), -1) if is_alike else matcher.place(names[k])
    listed += [name for name, place in zip(names, places, strict=True) if place < 0]
    has_text = any(isinstance(name, str) for name in listed)
    listed = list(map(label_text, listed)) if has_text else listed
    merged, numbers = sort_classes(np.array(listed, object if classes.dtype.hasobject else None))
    if has_text and len(merged) > len(classes):
        _warn_of_lookalikes(merged.tolist())
    places[places < 0] = np.arange(len(classes), len(listed))
    return merged, numbers[: len(classes)].astype(int), numbers[places].astype(int)


def class_factors(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    if not isinstance(class_weight, Mapping):
        share = totals.sum() / np.count_nonzero(totals)
        return np.divide(share, totals, out=np.zeros_like(totals), where=totals > 0)
    # The command's 1=5 finds the label 1.0, and 1 finds True.
    place = Matcher(classes.tolist()).place
    given = {place(name): weight for name, weight in class_weight.items()}
    if -1 in given and len(given) <= len(classes):
        unknown = min(label_text(name) for name in class_weight if place(name) < 0)
        raise InputError(f"class_weight names {unknown!r}, which is not among the classes")
    return np.array([given.get(k, 1.0) for k in range(len(classes))], float)


def keyed_by_number(part: P) -> P:
    """Make each row's number its key, by which cross-validation finds its fold."""
    return replace(part, keys=np.arange(len(part), dtype=np.uint32) + np.uint32(part.first_row))
