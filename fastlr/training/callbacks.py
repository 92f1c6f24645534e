"""Progress reports and checkpoints. Neither changes the result of training.

A checkpoint is a folder from which a killed run goes on. It has a file for each wave of classes,
replaced after each epoch, or for each finished job of a tree.
"""

import hashlib
import logging
import math
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastlr.errors import InputError
from fastlr.parts.batch import Batch
from fastlr.runtime.atomic import replacing
from fastlr.settings.options import Options
from fastlr.solve.solver import State
from fastlr.training.examples import Examples

_LOGGER = logging.getLogger("fastlr")
_LOGGER.addHandler(logging.NullHandler())  # or Python would print it to standard error

_LAYOUT = 1  # raise it when the `STATE` of a solver changes


class Epoch(NamedTuple):
    loss: float  # the mean objective, added up over the wave's problems
    gap: float  # of the worst one; an estimate until it is proven
    seconds: float
    share: float  # of the way to the end, for a progress bar
    validation_loss: float = math.nan  # added up as `loss` is, under early stopping


Progress = Callable[[str, Epoch], None]


def _silent(stage: str, epoch: Epoch) -> None:
    pass


@dataclass(frozen=True)
class Callbacks:
    progress: Progress = _silent
    checkpoint: str | os.PathLike[str] | None = None
    # Not a Python warning: nothing is wrong, and `-W error` would stop the training.
    say: Callable[[str], None] = _LOGGER.warning


def _digest(batch: Batch) -> str:
    labels, digest = batch.known_labels, hashlib.sha256()
    for array in *batch.rows, batch.row_weights, labels.ids, labels.per_row, batch.doubts:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint:
    def __init__(
        self, folder: str | os.PathLike[str], examples: Examples, options: Options, *more: object
    ) -> None:
        """Open `folder`, unless it is from other examples, `options` or `more` settings."""
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {**options.settings(), "n_jobs": None}
        described = _LAYOUT, settings, examples.classes.tolist(), list(examples.data.each(_digest))
        fingerprint = hashlib.sha256(repr((*described, *more)).encode()).hexdigest().encode()
        stamp = self._folder / "fingerprint"
        if not stamp.exists() and not any(self._folder.glob("wave-*.npz")):
            with replacing(stamp) as file:
                file.write(fingerprint)
        elif not stamp.exists() or stamp.read_bytes() != fingerprint:
            raise InputError(
                f"{folder}: this checkpoint is from other data, options, memory budget or "
                "release; delete it or name another folder"
            )
        for abandoned in self._folder.glob(".wave-*.partial"):
            abandoned.unlink()

    def save(self, wave: int | str, state: dict[str, Any]) -> None:
        with replacing(self._folder / f"wave-{wave}.npz") as file:
            np.savez(file, **state)

    def load(self, wave: int | str) -> State | None:
        path = self._folder / f"wave-{wave}.npz"
        if not path.exists():
            return None
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as saved:
                return dict(saved)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise InputError(f"{path}: this checkpoint is damaged; delete its folder") from error
