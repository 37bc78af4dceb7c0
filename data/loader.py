"""Micro-batches of clips, made ahead by worker processes."""

import math
import multiprocessing
import signal
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from common import distributed, hardware, stopping
from common.cli import BadInput
from data.clips import Episodes, Key, Skipped, Source, Videos


class Part(NamedTuple):
    """Where a micro-batch lies in the whole batch: some rows of one group."""

    group: int
    rows: slice

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


def split(batch: int, largest: int, group: int) -> list[Part]:
    """Cut this process's share of a batch into equal micro-batches, each within one group."""
    processes = distributed.WORLD_SIZE
    share, left = divmod(batch, processes)
    if left:
        nearest = " or ".join(str(n * processes) for n in (share, share + 1) if n)
        cause = f"{processes} processes cannot share a batch of {batch}"
        raise BadInput(f"{cause}; use --batch {nearest}")
    size = max(n for n in range(1, min(largest, group) + 1) if math.gcd(share, group) % n == 0)
    firsts = range(distributed.RANK * share, (distributed.RANK + 1) * share, size)
    return [Part(first // group, slice(first % group, first % group + size)) for first in firsts]


class MicroBatches(Dataset[tuple[Tensor | str, Skipped]]):
    """An item is the clips, or else why there are none, and the files that were skipped."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __getitem__(self, item: tuple[Key, slice]) -> tuple[Tensor | str, Skipped]:
        skipped: Skipped = {}
        try:
            clips = self.source.clips(*item, skipped)
        except BadInput as error:  # raised in a worker, it would come back with a traceback
            return str(error), skipped
        if get_worker_info():
            clips.share_memory_()  # left to the queue, a full /dev/shm would hang and not fail
        return clips, skipped


class Loader:
    """This process's clips, in order: each of its parts of each step's batch."""

    def __init__(
        self,
        source: Source,
        seed: int,
        parts: list[Part],
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.source, self.seed, self.parts, self.device = source, seed, parts, device
        self.skipped: Skipped = {}
        if isinstance(source, Episodes):  # they are in memory, and each worker would hold a copy
            workers = 0
        elif workers is None:  # on a CPU, toy clips are too cheap to be worth another process
            worthwhile = device.type != "cpu" or isinstance(source, Videos)
            workers = min(hardware.cores(), 12) if worthwhile else 0
        self.workers = workers

    def start(self, steps: range) -> None:
        items = (
            ((self.seed, step, part.group), part.rows) for step in steps for part in self.parts
        )
        loader = DataLoader(
            MicroBatches(self.source),
            batch_size=None,
            sampler=items,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=stopping.ignore_signals,
        )
        others = set(multiprocessing.active_children())
        self.items: Iterator[tuple[Tensor | str, Skipped]] = iter(loader)
        self.processes = set(multiprocessing.active_children()) - others
        # Left to torch, a worker's death is raised wherever the main thread happens to be.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def __next__(self) -> Tensor:
        try:
            clips, skipped = next(self.items)
        except (RuntimeError, ConnectionError, EOFError, FileNotFoundError) as error:
            if not self.workers:
                raise
            cause = f"a loader worker died or ran out of memory ({str(error).splitlines()[-1:]})"
            raise BadInput(f"{cause}; lower --workers, or give /dev/shm more room") from error
        self.skipped |= skipped
        if isinstance(clips, str):
            raise BadInput(clips)
        return clips.to(self.device, non_blocking=self.device.type == "cuda")

    def close(self) -> None:
        """Python ends its children with SIGTERM, and would wait for ever for these."""
        for process in self.processes:
            process.kill()
            process.join()
