"""Columns that give the label away."""

from typing import Any

import numpy as np

from fastlr.parts.labels import label_text
from fastlr.training.whole_rows.evidence import missed_share

_FEWEST_ROWS = 30
_MOST_MISSED = 0.02  # of what chance would miss
_EXPECTED_CELLS = 10  # in a class that has none, for that to be no chance
_MOST_NAMED = 3


def _only_in(marked: np.ndarray, labels: np.ndarray, least_rate: float) -> np.ndarray | None:
    """The classes that have marked rows, if another surely lacks them."""
    rows, counts = np.bincount(labels), np.bincount(labels, marked)
    has = counts > 0
    rate = counts.sum() / max(rows[has].sum(), 1)
    is_usual = rate >= least_rate or (rate >= least_rate / 5 and rows[has].sum() <= len(labels) / 2)
    is_sure = counts.sum() >= _EXPECTED_CELLS and (rows[~has] * rate >= _EXPECTED_CELLS).any()
    return np.flatnonzero(has) if is_usual and is_sure else None


def _listed(classes: np.ndarray) -> str:
    names = [repr(label_text(name)) for name in classes[:_MOST_NAMED].tolist()]
    return ", ".join(names) + f" and {len(classes) - len(names)} more" * (len(classes) > len(names))


def _decides(values: np.ndarray, labels: np.ndarray) -> bool:
    """Hashes must be equal to count; numbers need only be near."""
    # A file sorted by label would make neighbours of equal values agree.
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(values[order], kind="stable")]
    is_tied = (values[order][1:] == values[order][:-1]) | (values.dtype.kind == "f")
    unavoidable = 2 * (labels.max() + 1) / len(labels)  # where one class gives way to the next
    if values.dtype.kind != "f":
        unavoidable = min(unavoidable, (~is_tied).mean() * 2)
    return missed_share(order, labels, is_tied) <= _MOST_MISSED + min(unavoidable, 0.15)


def leak_in(filled: np.ndarray, values: Any, labels: np.ndarray, classes: np.ndarray) -> str | None:
    """How the column does so, in words. `values` are hashes, numbers or None."""
    if len(labels) < _FEWEST_ROWS:
        return None
    if (some := _only_in(filled, labels, 0.5)) is not None:
        return f"it is filled in only for {_listed(classes[some])}"
    if values is not None and _decides(values, labels):
        return "its value alone tells the label"
    some = _only_in(~filled, labels, 0.5)
    if some is not None and not filled[np.isin(labels, some)].any():
        return f"it is empty only for {_listed(classes[some])}"
    return None
