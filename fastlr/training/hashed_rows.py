"""Training on rows that were hashed as they were read: those of Vowpal Wabbit's format."""

import functools
from dataclasses import replace

import numpy as np

from fastlr.data.frequencies import total_row_counts
from fastlr.data.subset import Subset
from fastlr.featurisers.namespaces import Namespaces
from fastlr.model.trained import Model
from fastlr.spec.plan import Plan
from fastlr.training.callbacks import Callbacks
from fastlr.training.examples import Examples
from fastlr.training.pipeline import train_matrix, with_names


def train_hashed(hashed: Examples, first_lines: bytes, plan: Plan, callbacks: Callbacks) -> Model:
    """The features that occur are numbered anew, once: most buckets are empty."""
    counts, _ = total_row_counts(hashed.data, hashed.n_features)
    vocabulary = Subset(np.flatnonzero(counts).astype(np.int32), hashed.n_features)
    del counts
    examples = replace(
        hashed, data=hashed.data.store(vocabulary.select), n_features=len(vocabulary)
    )
    featuriser = Namespaces(vocabulary)
    model = replace(train_matrix(examples, plan, callbacks, counted=True), featuriser=featuriser)
    return with_names(model, plan, functools.partial(featuriser.names_in, first_lines))
