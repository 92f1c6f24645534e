"""From parsed flags to settings."""

import os
from collections.abc import Iterator
from typing import Any

from fastlr import jobs
from fastlr.cli.console import announce_compilation
from fastlr.errors import InputError
from fastlr.model import storage
from fastlr.model.scorers.tree import Tree
from fastlr.model.trained import Model
from fastlr.parts.batch import Batch
from fastlr.readers.paths import all_files
from fastlr.spec.layout import Layout
from fastlr.spec.plan import settings_of

Flags = dict[str, Any]


def given(flags: Flags) -> dict[str, Any]:
    """The flags that were set, as `make_plan` takes them."""
    settings = {name: value for name, value in flags.items() if value is not None}
    return {**settings, "perceptron": settings.get("solver") == "perceptron"}


def check_output(path: str, inputs: list[str]) -> None:
    """Before the work, not after it."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not path:
        raise InputError(f"{path} is a folder; name a file to write")
    if not os.path.isdir(folder):
        raise InputError(f"{path}: the folder {folder} does not exist")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise InputError(f"{path}: no permission to write here")
    if os.path.isfile(path) and any(
        p != "-" and os.path.samefile(path, p) for p in all_files(inputs)
    ):
        raise InputError(f"{path} is also an input, and would be lost; name another file to write")


def load_model(flags: Flags) -> Model:
    model = storage.load(flags["model"])
    if flags["beam"] and not isinstance(model.scorer, Tree):
        raise InputError(f"{flags['model']} is no label tree, so --beam does not apply")
    return model.with_beam(flags["beam"]).with_min_probability(flags["min_probability"])


def batches(
    model: Model, flags: Flags, *, labelled: bool, carried: tuple[str, ...] = ()
) -> Iterator[Batch]:
    if not flags["quiet"]:
        announce_compilation()
    layout = Layout(**settings_of(Layout, given(flags)))
    return jobs.batches(
        model, flags["data"], layout, flags["n_jobs"], labelled=labelled, carried=carried
    )
