"""From the texts of records to counts of buckets under a recipe, and from buckets back to text."""

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.data.subset import Subset
from fastlr.featurisers.tokeniser import hashing
from fastlr.featurisers.tokeniser.cleaning import cleaned
from fastlr.parts.records import Records
from fastlr.spec.arrays import Rows
from fastlr.spec.recipe import Recipe


def count(records: Records, recipe: Recipe) -> Rows:
    return hashing.count(cleaned(records.texts, recipe), recipe.grams)


def _spell(records: Records, recipe: Recipe, wanted: Subset) -> tuple[np.ndarray, np.ndarray]:
    return hashing.spell(cleaned(records.texts, recipe), recipe.grams, wanted)


def spellings(records: Dataset[Records], recipe: Recipe, buckets: np.ndarray) -> list[str]:
    """Hashing forgets the words, so the texts are read once more. Character n-grams go in
    brackets, which also shows the blanks at their ends."""
    grams = recipe.grams
    names, votes = np.zeros(len(buckets), hashing.NAME), np.full(len(buckets), -1)
    for spelled, lead in records.each(_spell, recipe, Subset(buckets, grams.buckets)):
        better = np.flatnonzero(lead > votes)
        better = better[spelled[better] != ""]
        names[better], votes[better] = spelled[better], lead[better]
    pairs = zip(names.tolist(), buckets.tolist(), strict=True)
    return [name if bucket < grams.word_end else f"[{name}]" for name, bucket in pairs]
