"""Which columns are read for a model of whole rows. Their kinds are found later, from all rows."""

from collections.abc import Sequence
from typing import NamedTuple

from fastlr.errors import InputError
from fastlr.parts.cells import holds_vectors
from fastlr.readers.request import Request
from fastlr.readers.sniffing.sample import Sample
from fastlr.spec.fields import IGNORE, TEXT
from fastlr.spec.layout import Layout

Kinds = tuple[tuple[str, str | None], ...]


class Wanted(NamedTuple):
    name: str  # as in training
    column: int
    is_list: bool


def is_asked_for(request: Request) -> bool:
    return bool(request.given.all_columns or request.given.columns or request.remembered.columns)


def first_kinds(sample: Sample, labels: Sequence[int], given: Layout) -> Kinds:
    """Of a training file: every column but the label and the weight."""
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
    columns = sorted({*sample.in_use, *sample.folders, *kinds} - {*labels, sample.weights})
    return tuple((str(sample.reference(k)), kinds.get(k, rest)) for k in columns)


def _by_place(sample: Sample, name: str, remembered: Layout) -> int | None:
    """With no header, the label and the weight are either in their places or left out."""
    others = [*remembered.label_columns, remembered.weight_column]
    gaps = [column for column in others if isinstance(column, int)]
    width = len(remembered.columns or ()) + len(gaps)
    if len(sample.in_use) == width - len(gaps) and sample.weights is None:
        return int(name) - 1 - sum(gap < int(name) for gap in gaps)
    return sample.find(name)


def wanted(sample: Sample, kinds: Kinds, remembered: Layout) -> list[Wanted]:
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
    return [Wanted(name, k, holds_vectors(sample.values(k))) for name, k in found.items()]
