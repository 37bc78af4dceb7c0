"""Prefetching in other processes, which decode clips or run a simulator."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from torch.utils.data import DataLoader, Dataset

from common import devices
from common.cli import BadInput

T = TypeVar("T")


class Workers(Generic[T]):
    """`function(key)` for each key, in order. With a `count` of 0, this process does the work."""

    def __init__(
        self, function: Callable[[Any], T], keys: Iterable[Any], count: int, pin: bool = False
    ) -> None:
        loader = DataLoader(
            Calls(function),
            batch_size=None,
            sampler=keys,
            num_workers=count,
            pin_memory=pin,
            collate_fn=copy.copy,  # leaves arrays as they are
            worker_init_fn=follow_parent,
        )
        others = set(multiprocessing.active_children())
        try:
            self.results = iter(loader)
        except BaseException:  # such as Ctrl-C, when only some have started
            kill(set(multiprocessing.active_children()) - others)
            raise
        self.processes = set(multiprocessing.active_children()) - others
        # Left to torch, a worker's death is raised wherever the main thread happens to be.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        # A worker that dies in the middle of a message would keep us waiting for the rest of it.
        signal.signal(signal.SIGCHLD, lambda number, frame: self.check_alive())
        try:
            self.check_alive()
            result = next(self.results)
        except (RuntimeError, OSError, EOFError):  # this may be the first sign of a death
            self.check_alive(wait=0.2)
            raise
        finally:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if isinstance(result, BadInput):
            raise result
        return result

    def check_alive(self, wait: float = 0.0) -> None:
        for process in self.processes:
            process.join(wait)
            if process.exitcode:
                cause = f"a worker died (exit code {process.exitcode})"
                raise BadInput(f"{cause}; if it ran out of memory or /dev/shm, lower --workers")

    def close(self) -> None:
        kill(self.processes)


def kill(processes: Iterable[multiprocessing.process.BaseProcess]) -> None:
    """Python ends its children with SIGTERM, and would wait for ever for ours."""
    for process in processes:
        process.kill()
        process.join()


def follow_parent(worker: int) -> None:
    """A worker leaves all signals to its parent, which has work to save, and ends when that does.

    Left to torch, a killed parent's workers may wait for ever, and keep its files locked.
    """
    for number in devices.SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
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
