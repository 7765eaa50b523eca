"""Work on all cores. Compiled calls and NumPy's loops release the GIL, so threads will do."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gradlib._core.machine import core_count

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(
    function: Callable[[T], U], items: Sequence[T], threads: int | None = None, *, in_background: bool = False
) -> Iterator[U]:
    """`map` on several threads. It stays only a little ahead, so that the results need not all fit in memory."""
    cores = threads or core_count()
    if len(items) < 2 or (cores == 1 and not in_background):
        yield from map(function, items)
        return
    pending: collections.deque[Future[U]] = collections.deque()
    pool = ThreadPoolExecutor(cores, thread_name_prefix="gradlib")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def fold_in_parallel(add: Callable[[T, U], U], items: Sequence[T], start: Callable[[], U]) -> list[U]:
    """A running total for each core. Each takes a fixed share of `items`, so that rounding is the same in every run."""
    lanes, stopped = min(core_count(), len(items)), threading.Event()

    def fold(lane: int) -> U:
        total = start()
        for item in itertools.takewhile(lambda _: not stopped.is_set(), items[lane::lanes]):
            total = add(item, total)
        return total

    with ThreadPoolExecutor(max(1, lanes - 1), thread_name_prefix="gradlib") as pool:
        try:
            others = pool.map(fold, range(1, lanes))
            return [fold(0), *others]
        finally:
            stopped.set()  # after Ctrl-C
