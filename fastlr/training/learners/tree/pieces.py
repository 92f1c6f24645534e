"""What fitting some children of a node gives, and how those pieces become a tree."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastlr.kernels.tree import gathering
from fastlr.kernels.tree.gathering import Entries
from fastlr.model.scorers.tree_weights import Weights
from fastlr.training.learners.tree.scratch import Scratch


class Outcome(NamedTuple):
    epochs: float = 0
    gap: float = 0.0  # of the worst child
    pruned_gap: float = 0.0
    used_newton: float = 0
    objective: float = 0.0  # of all children

    @staticmethod
    def over(outcomes: Sequence["Outcome"]) -> "Outcome":
        table = np.array([Outcome(), *outcomes])
        return Outcome(*table.max(axis=0).tolist())._replace(objective=float(table[:, -1].sum()))


class Piece(NamedTuple):
    node: int
    first_child: int
    intercepts: np.ndarray
    weights: Weights
    outcome: Outcome


def by_feature(parts: Sequence[Entries], places: np.ndarray) -> Weights:
    """`places` has a zero for each feature."""
    entries = Entries(*(np.concatenate(field) for field in zip(*parts, strict=True)))
    distinct = np.empty(min(len(entries.features), len(places)) + 1, np.uint32)
    features = np.sort(distinct[: gathering.tally(entries.features, places, distinct)])
    out = Entries(features, np.empty_like(entries.children), np.empty_like(entries.values))
    counts = np.empty(len(features), np.uint16)
    gathering.arrange(entries, places, out, counts)
    return Weights(features, counts, out.children, out.values)


def node_weights(pieces: Sequence[Piece], n_features: int) -> list[Weights]:
    """From pieces that are in order, the weights of each node."""
    merged, scratch = [], Scratch()
    for _, group in itertools.groupby(pieces, lambda piece: piece.node):
        parts = [piece.weights for piece in group]
        if len(parts) > 1:
            spread = [Entries(np.repeat(w.features, w.counts), w.children, w.values) for w in parts]
            parts = [by_feature(spread, scratch.places(n_features))]
        merged += parts
    return merged


def to_state(pieces: Sequence[Piece]) -> dict[str, Any]:
    """As plain arrays, for a checkpoint."""
    state: dict[str, Any] = {"places": np.array([piece[:2] for piece in pieces])}
    for k, piece in enumerate(pieces):
        arrays = {
            "intercepts": piece.intercepts,
            "outcome": piece.outcome,
            **piece.weights._asdict(),
        }
        state.update({f"{k}.{name}": array for name, array in arrays.items()})
    return state


def from_state(state: dict[str, np.ndarray]) -> list[Piece]:
    return [
        Piece(
            node,
            first_child,
            state[f"{k}.intercepts"],
            Weights(*(state[f"{k}.{name}"] for name in Weights._fields)),
            Outcome(*state[f"{k}.outcome"].tolist()),
        )
        for k, (node, first_child) in enumerate(state["places"].tolist())
    ]
