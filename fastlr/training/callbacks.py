"""What goes on beside training, and changes nothing in its result."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Epoch(NamedTuple):
    loss: float  # the mean objective, added up over the wave's problems
    gap: float  # of the worst one; an estimate until it is proven
    seconds: float
    share: float  # of the way to the end, for a progress bar


Progress = Callable[[str, Epoch], None]


def _silent(stage: str, epoch: Epoch) -> None:
    pass


@dataclass(frozen=True)
class Callbacks:
    progress: Progress = _silent
    checkpoint: str | os.PathLike[str] | None = None
    # Not a Python warning: nothing is wrong, and `-W error` would stop the training.
    say: Callable[[str], None] = logging.getLogger("fastlr").warning
