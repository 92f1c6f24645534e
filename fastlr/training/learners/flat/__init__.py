"""A weight for each feature and class, fitted by the solvers."""

from fastlr.training.learners.flat.whole import FlatLearner

__all__ = ["FlatLearner"]
