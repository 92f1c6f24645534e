"""What the training loop needs from a solver."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from fastlr.solvers.certificate import relative_gap
from fastlr.solvers.problem import Problem
from fastlr.solvers.wave import aligned

State = dict[str, np.ndarray]


def stored_as(*names: str, **renamed: str) -> dict[str, str]:
    """For `Stateful.STATE`. `renamed` gives the attribute now behind each older name."""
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
        """The weights to return. Afterwards `gap` holds for them."""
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
        """More epochs of this solver are not worth their time."""
        return False
