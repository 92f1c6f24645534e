"""Labelled rows and the way to a model of them, or of any of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlr.data.dataset import Dataset
from fastlr.model.trained import Model
from fastlr.spec.plan import Plan
from fastlr.training.callbacks import Callbacks


@dataclass(frozen=True)
class Task:
    data: Dataset[Any]  # its label ids point into `classes`
    classes: np.ndarray
    multilabel: bool
    learn: Callable[[Dataset[Any], Plan, Callbacks], Model]

    def train(self, plan: Plan, callbacks: Callbacks) -> Model:
        return self.learn(self.data, plan, callbacks)
