"""What the training loop needs from a solver, and the order in which solvers visit the rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fastlr.parts.batch import Batch
from fastlr.runtime.tasks import LONGEST_CALL
from fastlr.solve.certificate import relative_gap
from fastlr.solve.problem import Problem
from fastlr.solve.wave import aligned

State = dict[str, np.ndarray]

_RUN = 16  # rows; enough that the jump to them is a small part of their time
_STRATA = 32  # runs in flight; the cache still holds the place in each
_MEMORY = 0.7  # of the last turn, beside a new draw
_LONGEST_TAIL = 16_384  # rows drawn singly, at the full price of a jump each


def stored_as(*names: str, **renamed: str) -> dict[str, str]:
    """Make a `Stateful.STATE`. `renamed` gives the attribute now behind each older name."""
    return {**{name: name for name in names}, **renamed}


class Stateful:
    """Holds in NumPy arrays all that it needs to go on after a kill."""

    # The attribute behind each name in a checkpoint. Those names are a format, and stay.
    STATE: ClassVar[dict[str, str]]

    def state(self) -> State:
        return {name: getattr(self, attribute) for name, attribute in self.STATE.items()}

    def restore(self, state: State) -> None:
        for name, attribute in self.STATE.items():
            setattr(self, attribute, aligned(state[name], state[name].dtype))


class Solver(Stateful, ABC):
    STATE = stored_as("weights", "done", "objective", "bound")

    name: ClassVar[str]
    per_example: ClassVar[bool]  # needs the rows in this process

    def __init__(self, problem: Problem, weights: np.ndarray) -> None:
        self.problem = problem
        self.weights = weights
        self.done = ~problem.wave.spread(True, False)
        self.objective = np.full(self.done.shape, np.inf)
        self.bound = np.full(self.done.shape, np.nan)  # proven; NaN until there is a proof

    @abstractmethod
    def step(self, epoch: int) -> None:
        """Run one epoch, counted from 0, and update `objective` and `done`."""

    def finish(self) -> np.ndarray:
        """Return the weights to return. Afterwards `gap` holds for them."""
        return self.current_weights()

    def current_weights(self) -> np.ndarray:
        return self.weights

    @property
    def gap(self) -> np.ndarray:
        return relative_gap(self.objective, self.bound)

    @property
    def estimated_gap(self) -> np.ndarray:
        return self.gap

    @property
    def is_stuck(self) -> bool:
        """Whether more epochs of this solver are not worth their time."""
        return False


def epoch_rng(problem: Problem, epoch: int) -> np.random.Generator | None:
    """Return a generator from the seed and the epoch alone, so that a resumed run repeats it."""
    options = problem.options
    return np.random.default_rng([options.random_state, epoch]) if options.shuffle else None


def turns(problem: Problem, epoch: int, count: int) -> np.ndarray:
    """Return a random number for each of `count` runs of rows, which leans toward its last. A run
    that came late is then unlikely to come again at once, when it has little to add. That saves
    about half an epoch of SDCA; the same order every time would take several times as many."""
    now, before = (
        np.random.default_rng([problem.options.random_state, number, count]).random(count)
        for number in (epoch + 1, epoch)
    )
    return now + _MEMORY * before


def row_order(
    count: int, rng: np.random.Generator | None, by: Callable[[int], np.ndarray] | None = None
) -> np.ndarray:
    """Return the order in which to visit `count` rows.

    A jump to a random row costs as much as sixty nonzeros, mostly in address translation. So a
    large matrix is shuffled in runs of 16 rows. 32 runs, one from each 32nd of the matrix, take
    turns row by row, which mixes the classes of a sorted file better than chance does. The
    last rows weigh most in the result, and neighbours are often alike, so those are drawn singly.
    `by` gives the runs their `turns`.
    """
    if rng is None:
        return np.arange(count, dtype=np.uint32)
    if count < 16 * _RUN * _STRATA:
        return rng.permutation(count).astype(np.uint32)
    runs = np.arange(-(-count // (_RUN * _STRATA)) * _STRATA).reshape(_STRATA, -1)
    if by is None:
        runs = rng.permuted(runs, axis=1)
    else:
        runs = runs[:, :1] + by(runs.size).reshape(runs.shape).argsort(axis=1)
    starts = rng.permuted(runs.T, axis=1).astype(np.uint32) * _RUN
    order = (starts[:, None, :] + np.arange(_RUN, dtype=np.uint32)[:, None]).ravel()
    stride = max(_RUN, count // _LONGEST_TAIL)
    tail = rng.permutation(count // stride) * stride + rng.integers(stride, size=count // stride)
    early = np.ones(len(order), bool)
    early[count:] = early[tail] = False
    return np.concatenate([order[early[order]], tail.astype(np.uint32)])


def stretches(
    order: np.ndarray, batch: Batch, problem: Problem, least: int = 1
) -> list[np.ndarray]:
    """Cut `order` into at least `least` stretches, each short enough to end soon after Ctrl-C."""
    work = batch.nonzeros * (problem.wave.blocks if problem.wave.softmax else 1)
    return np.array_split(order, max(least, work // LONGEST_CALL + 1))
