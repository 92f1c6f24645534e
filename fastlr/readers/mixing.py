"""Reading files once, in an order that mixes their rows: a sorted file would ruin a single pass.

Several files are read side by side. A plain file is read in pieces from all over it, which `Source`
does for lines, and the reader of Parquet for row groups.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastlr.errors import InputError
from fastlr.readers.opening import Files
from fastlr.readers.request import Notes, Request
from fastlr.readers.source import RowWasCut, Source
from fastlr.runtime.threads import in_threads

_MOST_OPEN, _MOST_DECOMPRESSORS = 128, 32  # but for gzip's, each may take megabytes
_SMALLEST_SHARE = 1 / 32  # of a part, for each file
_USUAL_RATIO, _MOST_PARTS_A_TURN = 4, 8  # of compression


class MixedFiles(Files):
    """The files are dealt to lanes, which keep the same pace. A part has rows of each."""

    def __init__(
        self, sources: Sequence[Source], request: Request, part_bytes: int, threads: int, seed: int
    ) -> None:
        self._in_order = sources, replace(request, notes=Notes()), part_bytes, threads
        rng = np.random.default_rng(seed)
        sources = [
            replace(x, scatters=True, members=tuple(rng.permutation(np.array(x.members))))
            for x in self.filled(sources)
        ]
        is_light = not sources[0].is_compressed or sources[0].magic.startswith(b"\x1f\x8b")
        count = min(len(sources), _MOST_OPEN if is_light else _MOST_DECOMPRESSORS)
        self._lanes = np.array_split(rng.permutation(len(sources)), count)
        super().__init__(sources, request, part_bytes, threads)

    def _reading(self, k: int) -> tuple[Request, int, int]:
        """With several lanes each has one thread, so that none reads ahead and changes the pace."""
        request, count = replace(self._request, notes=self._notes[k]), len(self._lanes)
        size = int(self._part_bytes * max(1 / count, _SMALLEST_SHARE))
        return request, size, self._threads if count == 1 else 1

    def _turns(self) -> Iterator[list[Any]]:
        """Yield the parts that the lanes give in each turn."""
        lanes = {
            k: itertools.chain.from_iterable(map(self._parts, x)) for k, x in enumerate(self._lanes)
        }
        sizes = [sum(self._sizes[k] for k in lane) for lane in self._lanes]
        turns = math.ceil(
            self.size * (_USUAL_RATIO if self._sources[0].is_compressed else 1) / self._part_bytes
        )

        def pull(k: int) -> list[Any]:
            parts: list[Any] = []
            meters = [self._sources[number].meter for number in self._lanes[k]]
            while len(parts) < _MOST_PARTS_A_TURN and sum(x[0] for x in meters) <= share * sizes[k]:
                if (part := next(lanes[k], None)) is None:
                    del lanes[k]
                    break
                parts.append(part)
            return parts

        for turn in itertools.count(1):
            if not lanes:
                return
            share = turn / turns if turn < turns else math.inf
            yield [part for parts in in_threads(pull, list(lanes), self._threads) for part in parts]

    def _joined(self) -> Iterator[Any]:
        turns = ([part] for part in self._parts(0)) if len(self._lanes) == 1 else self._turns()
        held: list[Any] = []
        for parts in itertools.chain(turns, [None]):
            held += parts or ()
            if held and (parts is None or sum(x.nbytes for x in held) >= self._part_bytes / 2):
                yield held[0].concatenate(held)
                held = []

    def __iter__(self) -> Iterator[Any]:
        self.show_progress()
        try:
            yield from self._joined()
        except RowWasCut:
            raise
        except InputError as error:
            # Pieces know no line numbers. If the files have no error in order, a row was cut.
            if not any(source.pipe for source in self._sources):
                collections.deque(Files(*self._in_order), 0)
                raise RowWasCut(str(error)) from error
            raise
        for k in range(len(self._sources)):
            self._tell(k)
