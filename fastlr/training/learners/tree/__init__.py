"""Label trees: labels are clustered, and each node learns to tell its children apart."""

from fastlr.training.learners.tree.whole import TreeLearner

__all__ = ["TreeLearner"]
