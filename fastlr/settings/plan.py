"""From what the user gave to a full plan. The command and the library both come through here."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.settings.checks import is_number, require
from fastlr.settings.layout import Layout
from fastlr.settings.limits import KEPT_WEIGHTS
from fastlr.settings.options import TREE_OPTIONS, Options
from fastlr.settings.recipe import Recipe

PERCEPTRON: dict[str, Any] = {"C": math.inf, "tol": 0.0, "average": True, "max_iter": 10}

WORTHWHILE = 0.005  # of the held-out loss: a smaller gain does not earn a slower or larger model
_NOT_FOR_PERCEPTRON = {"C", "l1_ratio", "learning_rate", "multi_class", "early_stopping"}
_KEPT_WEIGHTS_A_CLASS = 5_000
_LEAST_SIZES = {
    "memory": (1 << 20, "a size of at least 1M, such as 512M or 4G"),
    "max_size": (1 << 10, "a size such as 200K or 2M; no model fits less than 1K"),
}
_ROUGH_TOL = 1e-2  # for weights that are pruned hard; closer fits change no measure of accuracy
_HARD_PRUNING = 8  # weights for each that is kept


class Target(NamedTuple):
    measure: str  # "precision" or "recall"
    share: float
    earlier: float | None = None  # the threshold that a model had for it


@dataclass(frozen=True)
class Plan:
    options: Options
    recipe: Recipe | None  # None leaves the features to be chosen from the training rows
    layout: Layout
    memory: int | None  # None is what the machine allows
    named: frozenset[str]  # the options that the user set
    tree_options: Options | None = None  # for a label tree, if the user has left that open
    positive: Any = None  # the name of the class that the user is looking for
    target: Target | None = None
    max_size: int | None = None  # of the model's file
    encoder: str | None = None  # a name on Hugging Face, or a folder
    text_defaults: bool = False  # for features that fastlr makes: calibrate, prune and name them
    tree_if_slow: bool = False  # a tree may be taken unasked where a flat model is only slow
    is_for_a_fold: bool = False  # the model is only scored, so it needs no names and no estimate
    is_judged: bool = True  # False where held-out rows are too like the others to tell the truth
    is_command: bool = False
    is_from_files: bool = False  # their order is unknown, so one pass over them must be judged
    is_partial: bool = False  # more rows will come, so these may be too few to learn from

    def setting(self, flag: str, parameter: str) -> str:
        """Return how this user gives a setting, for a message."""
        return flag if self.is_command else parameter

    def check_graded(self) -> None:
        """Refuse the settings that only classes have."""
        options, measure = self.options, self.target and self.target.measure
        settings = {
            self.setting(f"--target-{measure}", f"target_{measure}"): measure,
            self.setting("--positive", "positive"): self.positive is not None,
            self.setting("--class-weight", "class_weight"): options.class_weight,
            "a label tree": options.is_tree,
            "the perceptron": options.perceptron,
        }
        if name := next((name for name, is_set in settings.items() if is_set), None):
            mend = "; leave it out, or take the labels as classes with --no-graded"
            raise InputError(
                f"{name} needs classes, and these labels are grades{self.setting(mend, '')}"
            )

    def with_text_defaults(self) -> "Plan":
        is_set = "C" in self.named or self.options.perceptron
        options = self.options if is_set else replace(self.options, C="auto")
        return replace(self, options=options, text_defaults=True, tree_if_slow=True)

    @property
    def holds_rows_out(self) -> bool:
        is_searched = self.options.C == "auto" or self.options.early_stopping
        is_searched |= self.options.is_online and self.is_from_files
        return bool(is_searched or self.text_defaults or self.target or self.max_size)

    def at(self, C: float) -> "Plan":
        return replace(self, options=replace(self.options, C=C))

    def options_at(self, C: float | str, outputs: int) -> Options:
        """Return the options for a learner, with this C and the budget of weights."""
        return replace(self.options, C=C, max_weights=self.most_weights(outputs))

    def most_weights(self, outputs: int) -> int | None:
        """Return the budget of weights. Text models have one by default: most n-grams tell
        little."""
        unasked = self.text_defaults and not self.options.is_tree  # a tree has a rule of its own
        default = max(KEPT_WEIGHTS, _KEPT_WEIGHTS_A_CLASS * outputs) if unasked else None
        return self.options.max_weights or default

    def for_weights(self, features: int, outputs: int) -> "Plan":
        """Loosen the default `tol` where pruning will cost more accuracy than a rough fit does."""
        options, most = self.options, self.most_weights(outputs)
        is_open = "tol" not in self.named and options.solver == "auto" and not options.max_weights
        if not (is_open and most and most * _HARD_PRUNING <= features * outputs):
            return self
        return replace(self, options=replace(options, tol=_ROUGH_TOL))


def settings_of(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `given` that the dataclass `kind` has a field for."""
    return {entry.name: given[entry.name] for entry in fields(kind) if entry.name in given}


def _options(settings: dict[str, Any]) -> Options:
    if settings.get("perceptron"):
        if extra := settings.keys() & _NOT_FOR_PERCEPTRON:
            raise InputError(f"the perceptron has no {min(extra)}; solver 'sgd' has")
        settings = {**PERCEPTRON, **settings, "solver": "sgd"}
    if settings.keys() & set(TREE_OPTIONS) and not settings.get("perceptron"):
        settings.setdefault("multi_class", "tree")
    if settings.get("solver") == "online":
        settings.setdefault("C", "auto")
    if settings.get("multi_class") == "tree":
        settings.setdefault("tol", _ROUGH_TOL)
    if isinstance(seed := settings.get("random_state", 0), np.random.RandomState | None):
        settings["random_state"] = (seed or np.random).randint(2**31)
    if isinstance(settings.get("class_weight"), Mapping):
        settings["class_weight"] = dict(settings["class_weight"])  # the model's report keeps it
    return Options(**settings)


def _bytes(name: str, size: str | int | None) -> int | None:
    """Parse a size: a number of bytes, or text such as 512M or 1.5GB."""
    if size is None:
        return None
    match = re.fullmatch(r"\s*+(\d++\.?\d*+)\s*+([KMGT]?)(?:I?B)?\s*+", str(size).upper())
    count = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    least, wanted = _LEAST_SIZES[name]
    require(count >= least, name, size, wanted)
    return count


def _target(given: Mapping[str, Any], options: Options) -> Target | None:
    def named(name: str) -> str:
        return f"--{name.replace('_', '-')}" if given.get("is_command") else name

    names = [x for x in ("target_precision", "target_recall") if given.get(x) is not None]
    if not names:
        return None
    if names[1:]:
        raise InputError(f"{' and '.join(map(named, names))} both set the threshold; give one")
    is_sound = is_number(share := given[names[0]]) and 0 < share < 1
    require(is_sound, names[0], share, "above 0 and below 1, such as 0.95")
    if options.perceptron:
        raise InputError(f"{names[0]} needs probabilities, and a perceptron has none")
    if names[0] == "target_recall" and given.get("positive") is None:
        raise InputError(f"{named(names[0])} needs the class to find; name it: {named('positive')}")
    return Target(names[0].removeprefix("target_"), float(share))


def _encoder(name: Any) -> str | None:
    is_sound = name is None or (isinstance(name, str | os.PathLike) and os.fspath(name).strip())
    require(bool(is_sound), "encoder", name, "a name on Hugging Face, or a folder")
    return name and os.fspath(name)


def make_plan(given: Mapping[str, Any]) -> Plan:
    """Check the settings that the user named, and fill in the rest. Their names are `memory`,
    `positive`, `target_precision`, `target_recall`, `max_size`, `encoder`, `is_command` and the
    fields of `Options`, `Recipe` and `Layout`."""
    recipe = settings_of(Recipe, given)
    settings = settings_of(Options, given)
    options = _options(dict(settings))
    if options.is_online and recipe.get("weighting") == "nb":
        raise InputError(
            "solver 'online' has no weighting 'nb', which needs all labels before the first step; "
            "it takes 'tfidf', 'count' and 'binary', and the other solvers take all four"
        )
    is_open = "multi_class" not in settings and not (options.is_tree or options.beyond_trees)
    tree = {"C": "auto", **settings, "multi_class": "tree", "random_state": options.random_state}
    plan = Plan(
        options=options,
        layout=Layout(**settings_of(Layout, given)),
        recipe=Recipe(**recipe) if recipe else None,
        memory=_bytes("memory", given.get("memory")),
        max_size=_bytes("max_size", given.get("max_size")),
        encoder=_encoder(given.get("encoder")),
        named=frozenset(settings),
        tree_options=_options(tree) if is_open else None,
        positive=given.get("positive"),
        target=_target(given, options),
        is_command=given.get("is_command", False),
    )
    if plan.layout.graded:
        plan.check_graded()
    return plan
