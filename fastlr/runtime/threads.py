"""Python threads, for steps that mix Python and kernels. `tasks` has the compiled threads."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map`, in order. It reads `threads` items ahead."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def as_they_end(
    calls: Iterable[Callable[[], Result]], threads: int, give_up: Callable[[], None]
) -> Iterator[Result]:
    """Their results in any order, so that a long call holds up no thread. If those are no longer
    wanted, `give_up` is to make the running calls end soon."""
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
