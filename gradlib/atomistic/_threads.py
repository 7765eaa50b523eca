"""Work on all cores. Compiled calls and NumPy's loops release the GIL, so threads will do."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gradlib._core.machine import core_count

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """`map`, in order, and never far ahead of its consumer, so that the results need not all fit in memory."""
    cores = core_count()
    if len(items) < 2:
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
