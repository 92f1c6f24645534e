"""Python threads, for steps that mix Python and kernels. `tasks` has the compiled threads.

BLAS runs on these too. Its own would spin beside the kernels afterwards, and ignore `n_jobs`.
"""

import collections
import contextlib
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

_VALUES_A_TASK = 1 << 20
_limiting = threading.Lock()


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, depth: int = 1
) -> Iterator[Result]:
    """Map on threads, in order. With one thread, no item is read ahead."""
    return map(function, items) if threads == 1 else ahead(function, items, threads, depth)


def _done(call: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()
    try:
        future.set_result(call())
    except Exception as error:  # it is raised in its turn
        future.set_exception(error)
    return future


def shared(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, depth: int
) -> Iterator[Result]:
    """Map on threads for a caller with much to do. It is one of the threads, and takes an item
    itself while its next result is not ready. One thread too many would often be paused with the
    GIL."""
    if threads == 1:
        yield from map(function, items)
        return
    waiting: list[tuple[Item, Future[Result]]] = []

    def next_result() -> Result:
        for k, (item, future) in enumerate(waiting):
            if not waiting[0][1].done() and future.cancel():
                waiting[k] = item, _done(functools.partial(function, item))
        return waiting.pop(0)[1].result()

    with ThreadPoolExecutor(threads - 1) as pool:
        for item in items:
            waiting.append((item, pool.submit(function, item)))
            if len(waiting) > threads * depth:
                yield next_result()
        while waiting:
            yield next_result()


def ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, depth: int = 1
) -> Iterator[Result]:
    """Map in order. While the caller has one result, `threads` others work on the next, each up to
    `depth` results ahead."""
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads * depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class _Ahead(Iterator[Item]):
    """An iterator that a thread of its own runs, up to `room` items ahead."""

    def __init__(self, items: Iterator[Item], room: int) -> None:
        self._ready: queue.SimpleQueue[list[Item] | BaseException] = queue.SimpleQueue()
        self._room, self._is_wanted = threading.Semaphore(room), True
        self._thread = threading.Thread(target=self._run, args=(items,), daemon=True)
        self._thread.start()

    def _run(self, items: Iterator[Item]) -> None:
        try:
            while self._room.acquire() and self._is_wanted:
                self._ready.put([next(items)])
        except BaseException as end:  # StopIteration too
            self._ready.put(end)

    def __next__(self) -> Item:
        if isinstance(found := self._ready.get(), BaseException):
            raise found
        self._room.release()
        return found.pop()

    def close(self) -> None:
        self._is_wanted = False
        self._room.release()
        self._thread.join()


def side_by_side(
    iterators: Iterable[Iterator[Item]], threads: int, room: int
) -> Iterator[Iterator[Item]]:
    """Yield the same iterators, to be used up in turn. The next `threads` of them run ahead, each
    by up to `room` items. An error is raised when its turn comes."""
    remaining, running = iter(iterators), collections.deque[_Ahead[Item]]()
    try:
        while True:
            running += (
                _Ahead(x, room) for x in itertools.islice(remaining, threads - len(running))
            )
            if not running:
                return
            yield running[0]
            running.popleft().close()
    finally:
        for ahead in running:
            ahead.close()


def as_they_end(
    calls: Iterable[Callable[[], Result]], threads: int, give_up: Callable[[], None]
) -> Iterator[Result]:
    """Yield the calls' results as they finish, so that a long call holds up no thread. `give_up` is
    called if they are no longer wanted, and should end the running calls soon."""
    if threads == 1:
        yield from (call() for call in calls)
        return
    remaining, pool = iter(calls), ThreadPoolExecutor(threads)
    running: set[Future[Result]] = set()
    try:
        while True:
            running |= set(
                map(pool.submit, itertools.islice(remaining, 2 * threads - len(running)))
            )
            if not running:
                return
            ended, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in ended)
    finally:
        give_up()
        pool.shutdown(cancel_futures=True)


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Limit BLAS to one thread. The setting is global, so only the first caller restores it."""
    with contextlib.ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_libraries().limit(limits=1))
        yield


def blas_product(left: np.ndarray, right: np.ndarray, threads: int) -> np.ndarray:
    """Return left·right as float64, computed in the wider of their types."""
    out = np.empty((len(left), right.shape[1]))
    right = right.astype(np.result_type(left, right), copy=False)
    step = max(256, _VALUES_A_TASK // left.shape[1])

    def multiply(start: int) -> None:
        with np.errstate(all="ignore"):
            out[start : start + step] = left[start : start + step] @ right

    starts = range(0, len(left), step)
    with _one_thread():
        list(in_threads(multiply, starts, min(threads, len(starts))))
    return out
