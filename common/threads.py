"""Prefetching in threads, which decode while the main thread runs the model."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from common import hardware

T = TypeVar("T")
THREADS = min(hardware.cores(), 16)
POOL = ThreadPoolExecutor(THREADS)  # it starts no thread until it is given work


def prefetch(items: Iterator[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def look_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each taken a few turns early, so that there is work for all of `POOL`."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > THREADS:
            yield waiting.popleft()
    yield from waiting
