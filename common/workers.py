"""Prefetching in other processes, which decode clips or run a simulator."""

import copy
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterable
from multiprocessing import active_children, parent_process
from multiprocessing.pool import ThreadPool
from typing import Any

from torch.utils.data import DataLoader, Dataset, _utils

from common import devices
from common.cli import BadInput


def in_workers(
    function: Callable[[Any], Any], keys: Iterable[Any], count: int, pin: bool = False
) -> Generator[Any, None, None]:
    """`function(key)` for each key, in order. With a `count` of 0, this process does the work.

    Close the generator when you are done with it. That ends the workers.
    """
    if count == 0:
        yield from map(function, keys)
        return
    # torch's signal handler would raise a worker's death wherever the main thread happens to be,
    # even with half of the weights updated. This keeps it from being installed.
    _utils.signal_handling._SIGCHLD_handler_set = True
    loader = DataLoader(
        Calls(function),
        batch_size=None,
        sampler=keys,
        num_workers=count,
        pin_memory=pin,
        collate_fn=copy.copy,  # leaves arrays as they are
        worker_init_fn=follow_parent,
    )
    others = set(active_children())
    try:
        results: Any = iter(loader)
        workers = set(active_children()) - others
        # A thread does the waiting, since a worker may die in the middle of a message.
        with ThreadPool(1) as thread:
            while True:
                coming = thread.apply_async(next, [results, None])
                while not coming.ready():
                    check_alive(workers)
                    coming.wait(0.1)
                if not coming.successful():
                    time.sleep(0.2)  # an error may be the first sign of a death
                    check_alive(workers)
                result = coming.get()
                if result is None:
                    return
                if isinstance(result, BadInput):
                    raise result
                yield result
    finally:
        # Python would send them SIGTERM, which they ignore, and wait.
        for worker in set(active_children()) - others:
            worker.kill()
            worker.join()
        results = None  # left to the garbage collector, its pipes might be closed twice


def check_alive(workers: Iterable[Any]) -> None:
    for worker in workers:
        if worker.exitcode:
            raise BadInput(
                f"a worker died (exit code {worker.exitcode}); "
                "if it ran out of memory or /dev/shm, lower --workers"
            )


def follow_parent(worker: int) -> None:
    """A worker leaves all signals to its parent, which has work to save, and ends when that does.

    Left to torch, a killed parent's workers may wait for ever, and keep its files locked.
    """
    for number in devices.SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Calls(Dataset[Any]):
    """A function, in the form that DataLoader takes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.function(key)
        except BadInput as error:  # raised in a worker, it would come back with a traceback
            return error
