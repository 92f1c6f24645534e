"""Training options, their defaults and the rules about them. `plan` fills them in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from fastlr.errors import InputError
from fastlr.settings.checks import fields_of, is_count, is_flag, is_number, require

SOLVERS = ("auto", "sdca", "newton", "sgd", "gd", "online")
MULTI_CLASS = ("ovr", "multinomial", "tree")
SCHEDULES = ("decay", "constant")
WEIGHTINGS = ("count", "binary", "tfidf", "nb")
TREE_OPTIONS = ("n_trees", "beam")

_MOST_TREES = 100
_SCIKIT_LEARNS = "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"


@dataclass(frozen=True)
class Options:
    C: float | str = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    class_weight: Mapping[Any, float] | str | None = None
    multi_class: str = "ovr"
    solver: str = "auto"
    tol: float = 1e-4
    max_iter: int = 1000
    learning_rate: float | str = "auto"
    schedule: str = "decay"
    average: bool = False
    shuffle: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    max_weights: int | None = None
    n_jobs: int | None = None
    random_state: int = 0
    perceptron: bool = False
    prove: bool = True  # False stops on an estimate of the gap, which is enough to compare fits
    n_trees: int = 1
    beam: int = 10

    def __post_init__(self) -> None:
        self._check_values()
        self._check_mix()
        self._check_tree()

    def settings(self) -> dict[str, Any]:
        """Return its fields as a dict. A flat model leaves out those of trees, which format 1
        lacks."""
        return {k: v for k, v in vars(self).items() if self.is_tree or k not in TREE_OPTIONS}

    def to_json(self) -> dict[str, object]:
        """Return the settings to save. `n_jobs` and `prove` must not change a model's bytes."""
        settings = sorted(self.settings().items())
        record = {k: v.item() if hasattr(v, "item") else v for k, v in settings}
        del record["n_jobs"], record["prove"]
        if isinstance(self.class_weight, Mapping):  # the keys of an object could only be strings
            record["class_weight"] = [list(pair) for pair in self.class_weight.items()]
        return record

    @staticmethod
    def from_json(value: Any, place: str) -> "Options":
        settings = dict(fields_of(Options, value, place))
        if not isinstance(pairs := settings.get("class_weight"), str | None):
            sound = isinstance(pairs, list) and all(type(x) is list and len(x) == 2 for x in pairs)
            require(sound, f"{place}.class_weight", pairs, "a list of pairs")
            settings["class_weight"] = dict(pairs)
        return Options(**settings)

    @property
    def learner(self) -> str:
        """The kind of model to learn: "flat", "tree" or "online"."""
        if self.is_online:
            return "online"
        return "flat" if self.multi_class in ("ovr", "multinomial") else self.multi_class

    @property
    def is_online(self) -> bool:
        return self.solver == "online"

    @property
    def beyond_online(self) -> str | None:
        """The first setting that the online solver cannot follow, and the solvers that can."""
        settings = {
            "label tree; solver 'auto' fits one": self.is_tree,
            "softmax; 'auto', 'sdca', 'newton', 'sgd' and 'gd' have it": self.multi_class != "ovr",
            "C=inf; 'auto', 'newton', 'sgd' and 'gd' take it": not self.penalised,
            "l1_ratio; 'auto', 'newton', 'sgd' and 'gd' take it": self.l1_ratio,
            "early_stopping, since it ends after one pass; the others have it": self.early_stopping,
        }
        return next((name for name, is_set in settings.items() if is_set), None)

    @property
    def is_tree(self) -> bool:
        return self.multi_class == "tree"

    @property
    def beyond_trees(self) -> str | None:
        """The first setting that a label tree cannot follow."""
        settings = {
            "the perceptron": self.perceptron,
            f"solver {self.solver!r}": self.solver not in ("auto", "sdca"),
            "C=inf": not self.penalised,
            "l1_ratio": self.l1_ratio,
            "early_stopping": self.early_stopping,
            "shuffle=False": not self.shuffle,
            "max_weights": self.max_weights,
        }
        return next((name for name, is_set in settings.items() if is_set), None)

    @property
    def cost(self) -> float:
        """What the loss is multiplied by: C, or 1 where there is no penalty to weigh it against."""
        return float(self.C) if self.penalised else 1.0

    @property
    def penalised(self) -> bool:
        return math.inf != self.C

    @property
    def l1(self) -> float:
        return float(self.l1_ratio) if self.penalised else 0.0

    @property
    def l2(self) -> float:
        return 1.0 - self.l1 if self.penalised else 0.0

    def _check_values(self) -> None:
        def check(name: str, holds: Any, wanted: str) -> None:
            value = getattr(self, name)
            require(holds(value), name, value, wanted)

        def number(name: str, holds: Any, wanted: str) -> None:
            check(name, lambda x: is_number(x) and holds(x), wanted)

        if self.C != "auto":
            number("C", lambda x: x > 0, "a positive number, inf or 'auto'")
        if self.learning_rate != "auto":
            number("learning_rate", lambda x: 0 < x < math.inf, "a positive number or 'auto'")
        number("l1_ratio", lambda x: 0 <= x <= 1, "between 0 and 1")
        number("tol", lambda x: 0 <= x < math.inf, "0 or a positive number")
        number("validation_fraction", lambda x: 0 < x < 1, "above 0 and below 1")
        for name in "max_iter", "n_iter_no_change", "beam":
            check(name, is_count, "a positive integer")
        check("n_trees", lambda x: is_count(x) and x <= _MOST_TREES, f"1 to {_MOST_TREES}")
        check("max_weights", lambda x: x is None or is_count(x), "a positive integer or None")
        check("random_state", lambda x: is_count(x, 0), "an integer of 0 or more")
        check(
            "n_jobs", lambda x: x is None or (isinstance(x, Integral) and x != 0), "None or not 0"
        )
        for name in "fit_intercept", "average", "shuffle", "early_stopping", "perceptron":
            check(name, is_flag, "True or False")
        if self.solver in _SCIKIT_LEARNS:
            raise InputError(
                f"solver {self.solver!r} is scikit-learn's; write solver='auto', or leave it out: "
                "that takes every penalty, and reaches the same optimum"
            )
        choices = {"solver": SOLVERS, "multi_class": MULTI_CLASS, "schedule": SCHEDULES}
        for name, allowed in choices.items():
            check(name, allowed.__contains__, f"one of {', '.join(allowed)}")
        if isinstance(self.class_weight, Mapping):
            sound = all(is_number(x) and 0 <= x < math.inf for x in self.class_weight.values())
            require(sound, "class_weight", self.class_weight, "finite and not negative")
        else:
            check("class_weight", (None, "balanced").__contains__, "None, 'balanced' or a dict")

    def _check_mix(self) -> None:
        if self.is_online and self.beyond_online:
            raise InputError(f"solver 'online' has no {self.beyond_online}")
        if self.solver == "sdca" and self.l2 != 1:
            raise InputError(
                "solver 'sdca' needs a finite C and l1_ratio=0; 'auto', 'newton', 'sgd' and 'gd' "
                "support every penalty"
            )
        if self.average and self.solver != "sgd":
            raise InputError("average needs solver 'sgd'")
        if self.average and self.l1:
            raise InputError(
                "average would undo the exact zeros of l1_ratio; 'sgd' supports either"
            )
        if self.learning_rate != "auto" and self.solver not in ("sgd", "gd"):
            raise InputError(f"learning_rate needs solver 'sgd' or 'gd'; {self.solver!r} has none")

    def _check_tree(self) -> None:
        if self.is_tree and self.beyond_trees:
            raise InputError(
                f"{self.beyond_trees} needs multi_class 'ovr' or 'multinomial'; a tree prunes "
                "itself, and takes C, tol, max_iter, fit_intercept, class_weight, n_trees and beam"
            )
        for name in TREE_OPTIONS:
            if not self.is_tree and getattr(self, name) != getattr(Options, name):
                raise InputError(f"{name} needs multi_class 'tree'; {self.multi_class!r} has none")
