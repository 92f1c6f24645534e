"""Which texts are like none that a model has learnt.

Such a text has next to no features, so its probabilities are only the classes' shares in training.
It is known by its main script, in which digits, symbols and blank count as scripts too.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastlr.featurise.scripts import BLANK, DIGITS, RANGES, SCRIPTS, SYMBOLS
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.parts.columns import Strings, as_strings
from fastlr.parts.part import Part
from fastlr.parts.records import TEXT_COLUMN
from fastlr.settings.layout import IGNORE

NOTE = (
    "{} texts are like none in training, being empty, without letters or in another script; "
    "under a threshold they get no answer, and pass no filter"
)

_WITHOUT_LETTERS = [DIGITS, SYMBOLS, BLANK]
_LEAST_SHARE, _ENOUGH_ROWS = 0.0025, 20  # either makes a script known; the rows must have letters
_SHARE_OF_ONE = 0.01  # from which a single row is no stray


@functools.cache
def _table() -> np.ndarray:
    """Return the script of each code point. The last entry stands for all later ones."""
    starts, scripts = np.array(RANGES).T
    return np.repeat(scripts.astype(np.uint8), np.diff(starts, append=starts[-1] + 1))


def _main_scripts(texts: Strings) -> np.ndarray:
    from fastlr.featurise import tokeniser_kernel  # so that a model can be described without Numba

    counts, found = np.empty(len(SCRIPTS), np.int64), np.empty(texts.rows, np.uint8)
    tokeniser_kernel.main_scripts(texts.utf8, texts.indptr, _table(), counts, found)
    return found


def scripts_of(records: Part, columns: Sequence[str]) -> np.ndarray:
    """Return the main script of each row's longest text."""
    assert records.columns is not None
    if list(columns) == [TEXT_COLUMN]:
        return _main_scripts(records.columns.strings(TEXT_COLUMN))
    texts = [Strings.from_arrow(as_strings(records.columns.arrays[name])) for name in columns]
    longest = np.argmax([np.diff(own.indptr) for own in texts], axis=0)
    return np.array(list(map(_main_scripts, texts)))[longest, np.arange(len(records))]


def script_counts(records: Part, columns: Sequence[str]) -> tuple[np.ndarray]:
    return (np.bincount(scripts_of(records, columns), minlength=len(SCRIPTS)),)


def with_scripts(model: Model, counts: np.ndarray) -> Model:
    """Add to the scripts that a model knows, from how many of some rows have each."""
    shares, is_ample = counts / max(counts.sum(), 1), counts >= _ENOUGH_ROWS
    is_ample[_WITHOUT_LETTERS] = False
    is_known = is_ample | (shares >= np.where(counts > 1, _LEAST_SHARE, _SHARE_OF_ONE))
    used = [kind for kind in (model.featuriser.kinds or {}).values() if kind != IGNORE]
    if len(used) > len(model.featuriser.text_columns):  # the other columns still speak
        is_known[_WITHOUT_LETTERS] = True
    is_known |= np.isin(SCRIPTS, model.schema.scripts or ())
    return model.with_schema(scripts=np.array(SCRIPTS)[is_known].tolist())


def marked(batch: Batch, records: Part, model: Model) -> Batch:
    """Return the features of `records` with their scripts, if the model goes by those."""
    if model.schema.scripts is None:
        return batch
    return replace(batch, scripts=scripts_of(records, model.featuriser.text_columns))
